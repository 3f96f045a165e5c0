"""A pass's shape: all that its kernel launches depend on. Each shape of a CUDA graph size has a graph of its own."""

from collections.abc import Sequence
from typing import NamedTuple

from ...config.engine_config import MAX_DECODE_QUERY_LEN, EngineConfig
from ...messages import StepHeader
from .attention import AttentionShape
from .inputs import RequestInput
from .two_shapes import Builder


class PassShape(NamedTuple):
    num_rows: int
    attention: AttentionShape
    has_prompts: bool = False  # for recurrent layers, which then launch their chunked scan
    ep_rows: int = 0  # in an eager pass under DP+EP, which pads only what it dispatches


def query_len_choices(max_query_len: int) -> list[int]:
    """The query lengths that attention has tilings for. Tiles for deep drafts would slow a plain step by 12%."""
    return sorted({1, min(2, max_query_len), max_query_len})


class PassShapes:
    """For one model. `query_lens` are those of decode that it has tilings for."""

    def __init__(
        self, config: EngineConfig, attention: Builder, query_lens: list[int], is_recurrent: bool = False
    ) -> None:
        self._config, self._attention, self._is_recurrent = config, attention, is_recurrent
        self._query_lens = query_lens

    def of(self, num_rows: int, query_len: int | None) -> PassShape:
        """`query_len` is None for a pass with prefill."""
        attention = self._attention.shape(num_rows, query_len or self._query_lens[-1], query_len is None)
        return PassShape(num_rows, attention, query_len is None and self._is_recurrent)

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
