"""Chooses each pass's attention back end, and stages the tables that it reads."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from ....kernels import dispatch
from ....kernels.attention import tiling as tilings
from ....kernels.attention.backends.cudnn_prefill import Chunk, CudnnAttention
from ....kernels.attention.backends.torch_sdpa import TorchAttention
from ....kernels.attention.backends.triton_paged import TritonAttention
from ....kernels.attention.cudnn import DenseAttention, open_cudnn
from ....kernels.attention.metadata import AttentionBackend
from ....kernels.attention.tiling import Tiles, Tiling
from ....models.spec import ModelSpec
from ...config.engine_config import MIN_EXPANDED_ROWS, EngineConfig
from .inputs import DeviceTable, RequestInput, int_table

_CPU_TILE_ROWS = 512
# The fewest rows, and scores over all heads, of a chunk for cuDNN. It has no split-KV, and each chunk is a launch of
# its own. MLA gains from it sooner, since it also spares the absorbed form.
GQA_CHUNK, MLA_CHUNK = (768, 2**28), (MIN_EXPANDED_ROWS, 2**26)
_MAX_CUDNN_HEAD_DIM = 256

# A back end keeps what it works out for its pass, so each run of a pass needs a new one.
BackendFactory = Callable[[], AttentionBackend]


class TileShape(NamedTuple):
    tiling: Tiling
    max_tiles: int
    kv_shape: int = 0  # in a model with two


# What a pass's attention launches depend on. With two parts, the first is for decode and the second for prefill.
AttentionShape = tuple[TileShape, ...]


class AttentionBuilder:
    """For one model, like vLLM's metadata builder. `like` has its device and dtype. `is_fp8` is of its cache."""

    def __init__(
        self, config: EngineConfig, spec: ModelSpec, like: Tensor, is_invariant: bool = False, is_fp8: bool = False
    ) -> None:
        self._config, self._spec, self._like, self._is_invariant = config, spec, like, is_invariant
        self._is_fp8 = is_fp8
        self._table = DeviceTable(4, config.max_batch_rows, like.device)
        self.dense: DenseAttention | None = None  # for long prefill chunks

    def use_cudnn(self) -> None:
        """For long prefill chunks, if it suits the model. Each of their positions must be live, and have KV."""
        config, spec = self._config, self._spec
        if config.suits_cudnn and spec.head_dim <= _MAX_CUDNN_HEAD_DIM:
            shapes = [(spec.num_heads, spec.head_dim), *[(spec.num_kv_heads, spec.head_dim)] * 2]
            if latent := spec.latent:
                shapes = [*[(spec.num_heads, latent.plain_dim + spec.head_dim)] * 2, (spec.num_heads, latent.value_dim)]
            self.dense = open_cudnn(config.max_batch_rows, config.max_model_len, shapes, self._like, spec.has_sinks)

    def warm_up_chunks(self) -> Iterator[tuple[int, int]]:
        """The start and rows of short chunks that make cuDNN build its plans, and take its memory."""
        if not self.dense:
            return
        # MLA expands fewer heads at a time as the context grows, and each number has a plan.
        for halvings in range(self.dense.max_len.bit_length() if self._spec.latent else 1):
            end = self.dense.max_len >> halvings
            most_rows = min(end, self.dense.max_rows)
            counts = (min(most_rows, 2**power) for power in range(most_rows.bit_length() + 1))
            if count := next((each for each in counts if is_long_chunk(self._spec, end - each, each)), 0):
                yield end - count, count

    def _tiling(self, num_rows: int, query_len: int | None) -> Tiling:
        spec, dtype, is_hopper = self._spec, self._like.dtype, dispatch.is_hopper(self._like.device)
        if not dispatch.runs_triton(self._like):
            return Tiling(1 if self._is_invariant else _CPU_TILE_ROWS)
        if spec.latent and self._is_invariant:
            return tilings.invariant_mla_tiling(num_rows, spec.num_heads, dtype)
        if spec.latent:
            return tilings.mla_tiling(spec.num_heads, spec.head_dim, spec.latent.rank, dtype, is_hopper, self._is_fp8)
        sizes = (spec.num_heads, spec.num_kv_heads, spec.head_dim, dtype)
        if self._is_invariant:
            return tilings.invariant_gqa_tiling(-(-num_rows // query_len) if query_len else 2**20, *sizes)
        return tilings.gqa_tiling(query_len, *sizes, is_hopper, self._is_fp8)

    def shape(self, num_rows: int, query_len: int, has_prefill: bool = False) -> AttentionShape:
        """`query_len` is a decoding request's usual number of rows."""

        def part(tiling: Tiling, max_requests: int) -> TileShape:
            # Only a request's last tile can be short.
            return TileShape(tiling, min(num_rows, max_requests + num_rows // tiling.tile_rows))

        decode, prefill = self._tiling(num_rows, query_len), self._tiling(num_rows, None)
        max_requests = self._config.max_requests
        if not has_prefill or prefill.is_gluon or prefill.tile_rows == decode.tile_rows:
            return (part(prefill if has_prefill else decode, max_requests),)
        return part(decode, max_requests), part(prefill, min(max_requests, num_rows // prefill.tile_rows))

    def _backend(self, parts: Sequence[Tiles]) -> AttentionBackend:
        return (TritonAttention if dispatch.runs_triton(self._like) else TorchAttention)(parts)

    def for_single_rows(self, rows: Tensor, is_live: Tensor) -> BackendFactory:
        return lambda: self._backend([Tiles(rows, is_live, self._tiling(len(rows), 1))])

    def for_equal_runs(self, max_requests: int, query_len: int) -> Callable[[int], AttentionBackend]:
        """For passes of any number of requests, each of which has `query_len` rows."""
        tiling = self._tiling(max_requests * query_len, query_len)
        offsets = range(0, query_len, tiling.tile_rows)
        starts = [request * query_len + offset for request in range(max_requests) for offset in offsets]
        lengths = [min(tiling.tile_rows, query_len - offset) for offset in offsets] * max_requests
        table = torch.from_numpy(int_table((starts, lengths), len(starts))).to(self._like.device)
        return lambda count: self._backend([Tiles._make((*table[:, : count * len(offsets)], tiling))])

    def stage(self, inputs: Sequence[RequestInput], shape: AttentionShape, is_graph: bool) -> BackendFactory:
        """A graph's tables are sized for the most tiles that it could have."""
        dense, chunks = None if is_graph else self.dense, []
        columns: list[list[int]] = [[], [], [], []]
        ends = list(accumulate(len(each.token_ids) for each in inputs))
        # A prefill's later tiles have more to read, so they start first.
        for each, end in zip(reversed(inputs), reversed(ends), strict=True):
            count = len(each.token_ids)
            if dense and each.start + count <= dense.max_len and is_long_chunk(self._spec, each.start, count):
                chunks.append(Chunk(slice(end - count, end), each.request_index, each.start))
                continue
            part = len(shape) - 1 if count >= shape[-1].tiling.tile_rows else 0
            tile_rows = shape[part].tiling.tile_rows
            for start in reversed(range(end - count, end, tile_rows)):
                columns[2 * part].append(start)
                columns[2 * part + 1].append(min(tile_rows, end - start))
        counts = [part.max_tiles if is_graph else len(columns[2 * n]) for n, part in enumerate(shape)]
        self._table.upload(int_table(columns, max(counts)))

        def backend() -> AttentionBackend:
            fields = self._table.fields(max(1, *counts))
            parts = [
                Tiles(fields[2 * n][:count], fields[2 * n + 1][:count], part.tiling)
                for n, (part, count) in enumerate(zip(shape, counts, strict=True))
            ]
            tiled = self._backend(parts)
            return CudnnAttention(chunks[::-1], tiled, dense) if dense and chunks else tiled

        return backend


def is_long_chunk(spec: ModelSpec, start: int, num_rows: int) -> bool:
    min_rows, min_scores = MLA_CHUNK if spec.latent else GQA_CHUNK
    return num_rows >= min_rows and spec.num_heads * num_rows * (start + num_rows) >= min_scores
