"""Back ends over symmetric memory, for ranks on one host. Kernels read the other ranks' buffers directly.

Their sums are in float32 and in rank order, so they are batch-invariant.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ...kernels.collectives.all_reduce import publish, sum_published
from ...kernels.collectives.barrier import Signals, barrier
from ...kernels.collectives.packed_rows import PackedRows, RowFormat
from ...kernels.collectives.routed_reads import read_rows, sum_replies
from ...kernels.moe.pair_sums import ExpertOutputs, sum_pairs
from ..errors import PeerLost
from .exchange import MAX_EXCHANGED_ROWS

# Every rank reads all of every tensor, so for a larger one a ring moves much less.
_MAX_ALL_REDUCE_BYTES = 512 * 1024
# Room for the arrivals of the largest group, at the start of a rank's memory.
SIGNAL_BYTES = 4096


class SymmetricBuffers:
    """A zeroed block of bytes on each rank of a group, which all of them map."""

    def __init__(self, blocks: list[Tensor], rank: int) -> None:
        self.rank, self._data = rank, [block[SIGNAL_BYTES:] for block in blocks]
        arrivals = tuple(block[:SIGNAL_BYTES].view(torch.int64)[: len(blocks)] for block in blocks)
        self._signals = Signals(arrivals, torch.zeros(1, dtype=torch.int32, pin_memory=blocks[rank].is_cuda))
        self.num_barriers = arrivals[rank][rank : rank + 1]

    def views(self, offset_bytes: int, shape: tuple[int, int], dtype: torch.dtype) -> tuple[Tensor, ...]:
        """The same part of each rank's block."""
        size_bytes = shape[0] * shape[1] * dtype.itemsize
        return tuple(data[offset_bytes : offset_bytes + size_bytes].view(dtype).view(shape) for data in self._data)

    def barrier(self) -> None:
        barrier(self._signals.arrivals[self.rank], self._signals, self.rank)
        if self._signals.is_aborted:
            raise PeerLost("a wait for the other ranks was aborted")

    def abort(self) -> None:
        """Ends every wait, now and later. It is thread-safe."""
        self._signals.is_aborted.fill_(1)


class SymmetricAllReduce:
    SIZE_BYTES = 2 * _MAX_ALL_REDUCE_BYTES

    def __init__(self, buffers: SymmetricBuffers, for_large: Callable[[Tensor], None]) -> None:
        self._buffers, self._for_large = buffers, for_large

    def __call__(self, x: Tensor) -> None:
        if x.nbytes > _MAX_ALL_REDUCE_BYTES:
            return self._for_large(x)
        buffers = self._buffers
        halves = buffers.views(0, (2, _MAX_ALL_REDUCE_BYTES // x.element_size()), x.dtype)
        publish(x, halves[buffers.rank], buffers.num_barriers)
        buffers.barrier()
        sum_published(x, halves, buffers.num_barriers)


class SymmetricExchange:
    """Each row goes only to the ranks of its experts. A rank's block holds its rows, and then its replies.

    Each of the two barriers also shows that every rank has finished reading the other part, so that it can be reused.
    """

    def __init__(self, buffers: SymmetricBuffers, num_ranks: int, widest: RowFormat) -> None:
        self._buffers, self._replies_offset = buffers, self._rows_bytes(num_ranks, widest)

    @staticmethod
    def _rows_bytes(num_ranks: int, widest: RowFormat) -> int:
        return MAX_EXCHANGED_ROWS // num_ranks * widest.row_words * 4

    @classmethod
    def size_bytes(cls, num_ranks: int, widest: RowFormat) -> int:
        """`widest` has the activations' dtype, in which rows are at least as long as in FP8."""
        return cls._rows_bytes(num_ranks, widest) + MAX_EXCHANGED_ROWS * widest.value_words * 4

    def _sent(self, num_rows: int, form: RowFormat) -> tuple[Tensor, ...]:
        return self._buffers.views(0, (num_rows, form.row_words), torch.int32)

    def send_buffer(self, num_rows: int, form: RowFormat, device: torch.device) -> PackedRows:
        return PackedRows(self._sent(num_rows, form)[self._buffers.rank], form)

    def dispatch(self, sent: PackedRows, experts: tuple[range, ...]) -> PackedRows:
        num_rows, form = len(sent.words), sent.format
        received = PackedRows(sent.words.new_empty(len(experts) * num_rows, form.row_words), form)
        self._buffers.barrier()
        read_rows(sent.words, self._sent(num_rows, form), experts[self._buffers.rank], received)
        return received

    def combine(self, outputs: ExpertOutputs, sent: PackedRows, experts: tuple[range, ...], out: Tensor) -> None:
        rank, (num_rows, width) = self._buffers.rank, out.shape
        replies = self._buffers.views(self._replies_offset, (len(outputs.pairs), width), out.dtype)
        sum_pairs(replies[rank], outputs, writes_zeros=False)
        self._buffers.barrier()
        sum_replies(out, tuple(each.narrow(0, rank * num_rows, num_rows) for each in replies), sent.topk_ids, experts)
