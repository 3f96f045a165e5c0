"""Runs Gemma 4's assistant, a head that reads the target's KV cache."""

import torch

from ....kernels.attention.metadata import AttentionMetadata
from ....kernels.inputs.head_rows import DraftingRows, TargetRows
from ....models.cache import Cache
from ....models.decoder import Decoder
from ....models.heads.head import HeadPass
from ....models.heads.spec import AssistantSpec
from ...config.engine_config import EngineConfig
from ..batch.request_state import RequestState
from ..sampling.sampler import Sampler
from .autoregressive import AutoregressiveProposer


class AssistantProposer(AutoregressiveProposer):
    """It reads what the row of the last accepted token read in the same step, so a window is always still held."""

    _spec: AssistantSpec

    def __init__(self, config: EngineConfig, target: Decoder, request_state: RequestState, sampler: Sampler) -> None:
        super().__init__(config, target, request_state, sampler)
        # For each request that drafts, its last position with KV.
        self._last_positions = torch.zeros_like(self._row_numbers)

    def allocate(self, num_blocks: int, target: Cache) -> None:
        first = self._parallel.shard.attention_layers(self._config.target.spec).start
        self._target_layers = [target[layer - first] for layer in self._spec.target_layers]

    def _fill_cache(self, target: TargetRows) -> None:
        """There is no cache to fill, so it only keeps each request's last state."""
        _, states, last_accepted_of = self._shift(target)
        self._last_states[0].index_copy_(0, last_accepted_of, states)

    def _begin(self, rows: DraftingRows) -> None:
        super()._begin(rows)
        size = len(rows.request_indices)
        torch.sub(self.drafts.inputs(size).positions, 1, out=self._last_positions[:size]).clamp_(min=0)

    def _next_draft(self, size: int, drafting_stage: int) -> None:
        rows, inputs, states = self.drafts.rows(size), self.drafts.inputs(size), self._fed_back[0, :size]
        batch = AttentionMetadata(
            request_indices=rows.request_indices,
            positions=self._last_positions[:size],
            slot_mapping=inputs.slot_mapping,
            block_table=self._request_state.block_table,
            block_size=self._config.options.block_size,
            backend=self._attention.for_single_rows(self._row_numbers[:size], rows.is_live)(),
            other_tables=self._request_state.other_tables,
            writes_kv=False,
        )
        for_logits, fed_back = self._head.forward(inputs.tokens, states, HeadPass(0, self._target_layers, batch))
        self._sample(rows, for_logits)
        states.copy_(fed_back)
