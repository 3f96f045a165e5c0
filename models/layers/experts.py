"""A rank's routed experts. Under DP+EP they serve every rank's rows, through the exchange. No row is dropped."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels import dispatch
from ...kernels.collectives.packed_rows import RowFormat, pack_rows
from ...kernels.linear.fp8_matrix import Rows
from ...kernels.linear.matrix import Matrix, as_dtype, concat_outputs, stack_experts
from ...kernels.moe.epilogue import BiasedSwiGLU
from ...kernels.moe.expert_gemv import SharedExpert, experts_gemv_triton, max_gemv_rows
from ...kernels.moe.fused_moe import ExpertWeights, ListedExperts
from ...kernels.moe.pair_sums import ExpertOutputs, sum_pairs
from ...kernels.moe.routing import Routing, list_pairs
from ...kernels.trace import Operation
from ..parallel.exchange import MAX_EXCHANGED_ROWS
from ..spec import ExpertSpec
from ..weights.checkpoint import Weights
from ..weights.stored import ALL
from .quant_methods import ExpertKernels, QuantMethod, method_of


def _load_swiglu(
    weights: Weights, prefix: str, spec: ExpertSpec, outer: int, columns: slice, own: Sequence[int]
) -> BiasedSwiGLU | None:
    if spec.swiglu_limit is None:
        return None
    shard = weights.parallel.shard
    local, picks = slice(min(own), max(own) + 1), [each - min(own) for each in own]
    up, down = (
        weights.take(f"{prefix}.experts.{name}_bias", spec.count, size, dtype=torch.float32, part=(local,))[picks]
        for name, size in zip(spec.layout.matrices, (2 * spec.width, outer), strict=True)
    )
    # The TP shards' results are summed, so only one adds the bias.
    down = down if shard.ep_size > 1 or weights.parallel.is_leader else torch.zeros_like(down)
    return BiasedSwiGLU(up.unflatten(1, (-1, 2))[:, columns].mT.flatten(1).contiguous(), down, spec.swiglu_limit)


def _load_up(weights: Weights, expert: str, spec: ExpertSpec, outer: int, columns: slice) -> Matrix:
    """The gate's rows come before the others."""
    names = [f"{expert}.{name}.weight" for name in spec.layout.matrices[:-1]]
    if spec.swiglu_limit is None:
        parts = [weights.take_matrix(name, spec.width, outer, part=(columns,)) for name in names]
        return concat_outputs(parts, weights.dtype)
    own = range(spec.width)[columns]
    both = weights.take_matrix(names[0], 2 * spec.width, outer, part=(slice(2 * own.start, 2 * own.stop),))
    return both if weights.device.type == "meta" else concat_outputs([both[0::2], both[1::2]], weights.dtype)


def _load_stacks(weights: Weights, prefix: str, spec: ExpertSpec, outer: int, experts: Sequence[int]) -> ExpertWeights:
    """Under EP a rank holds some whole experts. Otherwise it holds a TP shard of each."""
    down_name, shard = spec.layout.matrices[-1], weights.parallel.shard
    own = [f"{prefix}.experts.{index}" for index in experts]
    columns = shard.columns(spec.width) if shard.ep_size == 1 else ALL
    ups = (_load_up(weights, at, spec, outer, columns) for at in own)
    downs = (weights.take_matrix(f"{at}.{down_name}.weight", outer, spec.width, part=(ALL, columns)) for at in own)
    up, down = (stack_experts(each, len(own), weights.dtype) for each in (ups, downs))
    if method_of(up) is not method_of(down):
        up, down = as_dtype(up, weights.dtype), as_dtype(down, weights.dtype)
    return ExpertWeights(up, down, _load_swiglu(weights, prefix, spec, outer, columns, experts), spec.uses_gelu)


class LoadedExperts(NamedTuple):
    method: QuantMethod
    kernels: ExpertKernels
    stacks: ExpertWeights | None  # unless the kernels have repacked them
    swiglu: BiasedSwiGLU | None

    @property
    def tensors(self) -> list[Tensor]:
        """Each has the expert as its first axis."""
        matrices = [[each] if isinstance(each, Tensor) else each.tensors for each in (self.stacks or ())[:2]]
        return [tensor for each in (*matrices, (self.swiglu or ())[:2]) for tensor in each]

    def put(self, index: int, other: "LoadedExperts") -> None:
        """`other` has one expert."""
        for whole, own in zip(self.tensors, other.tensors, strict=True):
            whole[index : index + 1].copy_(own)
        if isinstance(self.kernels, ListedExperts) and isinstance(other.kernels, ListedExperts):
            self.kernels.put(index, other.kernels)


class RoutedExperts:
    def __init__(self, weights: Weights, prefix: str, spec: ExpertSpec, width: int) -> None:
        self._parallel, shard = weights.parallel, weights.parallel.shard
        self._prefix, self._spec, self._width = prefix, spec, width
        self._by_rank = tuple(shard.slots(spec.count, rank) for rank in range(shard.ep_size))
        self._local = shard.slots(spec.count)
        self._loaded = self._load(weights, shard.first_experts(spec.count))
        self._method, self._kernels, stacks, _ = self._loaded
        self._format = RowFormat(spec.per_token, width, self._method.expert_rows_dtype(weights.dtype))
        is_tuned = dispatch.is_hopper(weights.device) and not (weights.parallel.is_invariant or shard.exchanges_rows)
        self._gemv_rows = max_gemv_rows(stacks, spec.per_token, spec.count) if stacks and is_tuned else 0
        self._gemv_stacks = stacks if self._gemv_rows else None

    def _load(self, weights: Weights, experts: Sequence[int]) -> LoadedExperts:
        stacks = _load_stacks(weights, self._prefix, self._spec, self._width, experts)
        method = method_of(stacks.up)
        if weights.device.type == "meta" or dispatch.runs_triton(torch.empty(0, device=weights.device)):
            kernels = method.experts_triton(stacks, self._by_rank[-1].stop, weights.dtype)
        else:
            kernels = method.experts_torch(stacks, weights.dtype, weights.parallel.is_invariant)
        return LoadedExperts(method, kernels, None if isinstance(kernels, ListedExperts) else stacks, stacks.swiglu)

    def can_fuse(self, shared: SharedExpert) -> bool:
        """Whether a single row's kernels can take this shared expert too."""
        stacks = self._gemv_stacks or ()
        return [each.shape[1:] for each in stacks if isinstance(each, Tensor)] == [shared.up.shape, shared.down.shape]

    def listed(self, num_rows: int) -> range:
        """The experts that the router lists pairs for. With an exchange, the lists are made after the dispatch."""
        return range(0) if self._parallel.shard.exchanges_rows or num_rows <= self._gemv_rows else self._local

    def __call__(self, hidden: Tensor, routing: Routing, ep_rows: int, shared: SharedExpert | None = None) -> Tensor:
        """This rank's term of the result, which the TP ranks then sum. `ep_rows` is the most rows of any DP group."""
        if self._gemv_stacks and len(hidden) <= self._gemv_rows:
            return experts_gemv_triton(self._gemv_stacks, hidden, routing, self._local, shared)
        rows = self._method.expert_rows(hidden)
        if not self._parallel.shard.exchanges_rows:
            return sum_pairs(torch.empty_like(hidden), self._run(rows, routing))
        # TP ranks hold the same rows, so each dispatches an equal part of them and leaves the rest zero.
        shard = self._parallel.shard
        part_rows, chunk_rows = -(-max(ep_rows, len(hidden)) // shard.tp_size), MAX_EXCHANGED_ROWS // shard.ep_size
        out = (hidden.new_zeros if shard.tp_size > 1 else hidden.new_empty)(part_rows * shard.tp_size, hidden.shape[1])
        end = (shard.tp_rank + 1) * part_rows
        for first in range(end - part_rows, end, chunk_rows):
            chunk = out[first : min(end, first + chunk_rows)]
            self._exchange(rows, routing, range(first, min(first + len(chunk), len(hidden))), chunk)
        return out[: len(hidden)]

    def _run(self, rows: Rows, routing: Routing) -> ExpertOutputs:
        return ExpertOutputs(self._kernels(rows, routing), routing.topk_ids, self._local)

    def _exchange(self, rows: Rows, routing: Routing, own_rows: range, out: Tensor) -> None:
        trace, exchange = self._parallel.trace, self._parallel.exchange
        sent = exchange.send_buffer(len(out), self._format, out.device)
        pack_rows(trace.tag, rows, routing, own_rows, sent)
        trace.collective(Operation.DISPATCH, sent.words.nbytes)
        received = exchange.dispatch(sent, self._by_rank)
        trace.check_tags(received.words[:: len(out)])
        outputs = self._run(received.rows, list_pairs(received.topk_ids, received.weights, self._local))
        trace.collective(Operation.COMBINE, out.nbytes * len(self._by_rank))
        exchange.combine(outputs, sent, self._by_rank, out)
