"""Draws a head's drafts one position at a time, under the target's noise, and keeps them on the device."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ....kernels.attention.metadata import PAD_SLOT_ID
from ....kernels.inputs.head_rows import DraftingRows, HeadBounds, advance_drafts
from ....kernels.inputs.progress import ModelInputs
from ....kernels.sampling.rejection_sample import DraftLogits
from ...config.engine_config import EngineConfig
from ..batch.inputs import DeviceTable, RequestInput, stage_drafting
from ..batch.request_state import RequestState
from ..sampling.sampler import Sampler


class DraftSampler:
    """`target_ids` has the target's id for each column of a reduced vocabulary."""

    def __init__(
        self, config: EngineConfig, state: RequestState, sampler: Sampler, target_ids: Tensor | None, is_leader: bool
    ) -> None:
        assert config.head is not None
        self._config, self._spec, self._state, self._sampler = config, config.head.spec, state, sampler
        self._dtype, self._target_ids = getattr(torch, config.dtype), target_ids
        self.max_size, device = config.padded_size(config.max_requests), state.block_table.device
        self.bounds = HeadBounds(config.options.block_size, self._spec.blocks.max_positions, state.padding_index)
        ints, floats = (partial(torch.zeros, dtype=each, device=device) for each in (torch.int32, self._dtype))
        self._table = DeviceTable(2, self.max_size, device)
        self._is_live, self._sampled = ints(self.max_size), ints(self.max_size)
        self._inputs = ModelInputs(*(ints(self.max_size) for _ in ModelInputs._fields))
        # Logits of a reduced vocabulary are scattered to the target's ids, by which the noise and the processors go.
        vocab_size = config.target.spec.vocab_size
        self._scattered = floats(0 if target_ids is None else self.max_size, vocab_size).fill_(-math.inf)
        self.logits = None
        if config.speculation.uses_ratio_rule and is_leader:
            shape = (state.padding_index + 1, config.num_speculative_tokens)
            self.logits = DraftLogits(floats(*shape, vocab_size), ints(shape))

    def use_vocabulary(self, target_ids: Tensor | None) -> None:
        """Of a new head, which has as many tokens. No logit may stay in the columns that it lacks."""
        self._target_ids = target_ids
        self._scattered.fill_(-math.inf)

    def stage(self, drafting: Sequence[RequestInput], size: int) -> None:
        # A pass makes all its drafts, even if the plan has rows for fewer.
        depths = [self._spec.num_passes(each.next_drafts) * self._spec.drafts_per_pass for each in drafting]
        self._table.upload(stage_drafting(drafting, depths, size, self._state.padding_index))

    def rows(self, size: int) -> DraftingRows:
        return DraftingRows._make((*self._table.fields(size), self._is_live[:size]))

    def inputs(self, size: int) -> ModelInputs:
        """For each request, the token that the next draft follows."""
        return ModelInputs(*(field[:size] for field in self._inputs))

    def begin(self, rows: DraftingRows) -> None:
        """Starts again from each request's last token."""
        self.append(rows, None)

    def append(self, rows: DraftingRows, tokens: Tensor | None) -> None:
        out = self.inputs(len(rows.request_indices))
        advance_drafts(self._state.block_table, self.bounds, tokens, rows, self._state.progress, out)

    def in_target_ids(self, logits: Tensor) -> Tensor:
        """A head's logits as the sampler reads them."""
        logits = logits.to(self._dtype).contiguous()
        if (scale := self._config.speculation.draft_temperature_scale) != 1:
            logits = logits / scale
        if self._target_ids is None:
            return logits
        return self._scattered[: len(logits)].index_copy_(1, self._target_ids, logits)

    def sample(self, rows: DraftingRows, logits: Tensor, gaps: Tensor | None = None) -> Tensor:
        """Only for TP rank 0."""
        size, depth = len(logits), self._config.num_speculative_tokens
        inputs, sampled = self.inputs(size), self._sampled[:size]
        is_greedy = self._config.speculation.drafts_greedily
        self._sampler.draft(logits, rows.request_indices, inputs, is_greedy, sampled, gaps)
        if self.logits:
            owners = torch.where(inputs.slot_mapping != PAD_SLOT_ID, rows.request_indices, self._state.padding_index)
            places = (owners * depth + inputs.positions % depth).long()
            self.logits.logits.flatten(0, 1).index_copy_(0, places, logits)
            self.logits.forced.flatten().index_copy_(0, places, self._sampler.state.rows.forced[:size])
        return sampled
