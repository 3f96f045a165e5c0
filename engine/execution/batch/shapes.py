"""A pass's shape: all that its kernel launches depend on. Each shape of a CUDA graph size has a graph of its own."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ....kernels.attention.metadata import Tiling
from ....models.spec import ModelSpec
from ...config.engine_config import MAX_DECODE_QUERY_LEN, EngineConfig
from ...messages import StepHeader
from .inputs import RequestInput
from .tiling import tiling_for


class PassShape(NamedTuple):
    num_rows: int
    tiling: Tiling
    max_tiles: int
    has_prompts: bool = False  # for recurrent layers, which then launch their chunked scan
    ep_rows: int = 0  # in an eager pass under DP+EP, which pads only what it dispatches


class PassShapes:
    """For one model. `like` has its device and dtype. `query_lens` are those of decode that it has tilings for."""

    def __init__(
        self, config: EngineConfig, spec: ModelSpec, like: Tensor, query_lens: list[int], is_invariant: bool = False
    ) -> None:
        self._config, self._spec, self._like, self._is_invariant = config, spec, like, is_invariant
        self._query_lens = query_lens

    def of(self, num_rows: int, query_len: int | None) -> PassShape:
        tiling = tiling_for(self._spec, self._like, num_rows, query_len, self._is_invariant)
        # Only a request's last tile can be short.
        max_tiles = self._config.max_requests + num_rows // tiling.tile_rows if query_len is None else num_rows
        return PassShape(num_rows, tiling, min(num_rows, max_tiles), query_len is None and bool(self._spec.recurrent))

    def _nearest_query_len(self, mean_rows: float) -> int:
        return next((rows for rows in self._query_lens if mean_rows <= 1.25 * rows), self._query_lens[-1])

    def of_graphs(self, size: int) -> list[PassShape]:
        query_lens = [*self._query_lens, *([None] if size > MAX_DECODE_QUERY_LEN else [])]
        return sorted({self.of(size, query_len) for query_len in query_lens})

    def choose(self, inputs: Sequence[RequestInput], header: StepHeader) -> PassShape:
        """Under DP+EP the header alone picks the graph, since NCCL pairs the buffers of graphs captured together."""
        lengths = [len(request_input.token_ids) for request_input in inputs]
        longest, mean_rows = max(lengths, default=1), sum(lengths) / max(1, len(lengths))
        if header.use_graph and header.busiest:
            longest, mean_rows = header.max_query_len, header.busiest.rows / header.busiest.num_requests
        query_len = self._nearest_query_len(mean_rows) if longest <= MAX_DECODE_QUERY_LEN else None
        if header.use_graph:
            return self.of(self._config.graph_size(max(header.rows, sum(lengths))), query_len)
        shape = self.of(max(1, sum(lengths)), query_len)
        return shape._replace(has_prompts=longest > self._query_lens[-1], ep_rows=header.rows)
