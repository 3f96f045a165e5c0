"""Runs a head that drafts one token in each pass: MTP, EAGLE, EAGLE3 or a plug-in."""

from collections.abc import Hashable, Sequence
from functools import partial

import torch
from torch import Tensor

from ....kernels.attention.metadata import AttentionMetadata
from ....kernels.inputs.head_rows import DraftingRows, ExtendRows, TargetRows, prepare_extend
from ....kernels.inputs.progress import ModelInputs
from ....models.decoder import Decoder
from ....models.heads.head import DraftHead, HeadPass, run_head
from ...config.engine_config import EngineConfig
from ...messages import StepHeader
from ..batch.attention import BackendFactory
from ..batch.inputs import DeviceTable, RequestInput, stage_next_tokens
from ..batch.request_state import RequestState
from ..batch.shapes import PassShape, PassShapes
from ..batch.two_shapes import attention_builder
from ..cuda_graphs import GraphSet
from ..sampling.sampler import Sampler
from .proposer import DraftPass, Proposer


class AutoregressiveProposer(Proposer):
    """The extend pass fills the head's KV cache for the target's rows. Each draft takes a pass with one row a request.

    A head of one layer needs only its KV projection for that. A deeper one runs whole, which also gives the state for
    the first draft. An MTP head with several layers runs all of these stages at each position. A stage reads the
    previous stage's state from the previous position.
    """

    _head: DraftHead

    def __init__(self, config: EngineConfig, target: Decoder, request_state: RequestState, sampler: Sampler) -> None:
        super().__init__(config, target, request_state, sampler)
        self._is_deep = len(self._spec.cached_blocks.sublayers("attention")) > 1
        rows, width, max_drafting = config.max_batch_rows, self._spec.state_width, self.drafts.max_size
        ints, floats = (partial(torch.zeros, dtype=each, device=self._device) for each in (torch.int32, self._dtype))
        self._next_tokens = DeviceTable(1, rows, self._device)
        self._shifted = ModelInputs(ints(rows), ints(rows), ints(rows))
        self._last_accepted_of = ints(rows).long()
        self._row_numbers = torch.arange(max_drafting, dtype=torch.int32, device=self._device)
        self._leaders_tokens = ints(max_drafting)
        # By request, at its last accepted token. A deep head's first stage's state for logits, and each stage's
        # fed-back state. For any other head, the latter is its input.
        self._last_logit_states = floats(request_state.padding_index + 1, width)
        self._last_states = floats(self._spec.num_stages, request_state.padding_index + 1, width)
        self._fed_back = floats(self._spec.num_stages, max_drafting, width)
        self._attention = attention_builder(
            config, self._local_spec, self._last_states, is_fp8=config.has_fp8_head_cache
        )
        # The extend pass is tiled for the deepest drafts only, since it is a small part of a step.
        self._shapes = PassShapes(config, self._attention, [config.num_speculative_tokens + 1])

    def capture(self, graphs: GraphSet, rows: TargetRows) -> None:
        size = len(rows.states)
        self._next_tokens.upload(stage_next_tokens([], size))
        if self._is_deep:
            for shape in self._shapes.of_graphs(size):
                backend = self._attention.stage([], shape.attention, is_graph=True)
                graphs.capture(("extend", shape), partial(self._extend, rows, shape, backend))
        else:
            graphs.capture(("fill", size), partial(self._fill_cache, rows))
        if size <= self.drafts.max_size:
            self.drafts.stage([], size)
            passes = dict(self._draft_pass(size, level) for level in range(self._config.num_speculative_tokens))
            for key, work in passes.items():
                graphs.capture(key, work)

    def extend(
        self, inputs: Sequence[RequestInput], header: StepHeader, rows: TargetRows, graphs: GraphSet | None
    ) -> None:
        self._next_tokens.upload(stage_next_tokens(inputs, size := len(rows.states)))
        if not self._is_deep:
            return graphs.replay(("fill", size)) if graphs else self._fill_cache(rows)
        shape = self._shapes.choose(inputs, header)
        backend = self._attention.stage(inputs, shape.attention, header.use_graph)
        return graphs.replay(("extend", shape)) if graphs else self._extend(rows, shape, backend)

    def _passes(self, count: int, size: int, graphs: GraphSet | None) -> list[DraftPass]:
        passes = (self._draft_pass(size, level) for level in range(count))
        return [partial(graphs.replay, key) if graphs else work for key, work in passes]

    def _draft_pass(self, size: int, level: int) -> tuple[Hashable, DraftPass]:
        if level == 0:
            return ("first draft", size), partial(self._first_draft, size)
        stage = level % self._spec.num_stages
        return ("next draft", size, stage), partial(self._next_draft, size, stage)

    def _head_pass(
        self,
        stage: int,
        inputs: ModelInputs,
        rows: TargetRows | DraftingRows,
        backend: BackendFactory,
        ep_rows: int = 0,
    ) -> HeadPass:
        batch = AttentionMetadata(
            request_indices=rows.request_indices,
            positions=inputs.positions,
            slot_mapping=inputs.slot_mapping,
            block_table=self._request_state.block_table,
            block_size=self._config.options.block_size,
            backend=backend(),
            first_position=stage + 1,
            is_live=rows.is_live,
            ep_rows=ep_rows,
        )
        return HeadPass(stage, self.cache, batch)

    def _shift(self, target: TargetRows) -> tuple[ModelInputs, Tensor, Tensor]:
        """The head's rows, their states, and the request whose last accepted token each one is."""
        size, state = len(target.states), self._request_state
        (next_tokens,) = self._next_tokens.fields(size)
        rows = ExtendRows(
            target.request_indices, target.positions, target.slot_mapping, next_tokens, self._last_accepted_of[:size]
        )
        inputs = ModelInputs(*(field[:size] for field in self._shifted))
        prepare_extend(state.block_table, self.drafts.bounds, rows, state.progress, inputs)
        return inputs, self._head.read_target(target.states), rows.last_accepted_of

    def _fill_cache(self, target: TargetRows) -> None:
        inputs, states, last_accepted_of = self._shift(target)
        self._last_states[0].index_copy_(0, last_accepted_of, states)
        unused = self._attention.for_single_rows(self._row_numbers, self._row_numbers)
        self._head.fill_cache(inputs.tokens, states, self._head_pass(0, inputs, target, unused))

    def _extend(self, target: TargetRows, shape: PassShape, backend: BackendFactory) -> None:
        inputs, states, last_accepted_of = self._shift(target)
        for stage, last_states in enumerate(self._last_states):
            step = self._head_pass(stage, inputs, target, backend, shape.ep_rows)
            output = run_head(self._head, inputs.tokens, states, step)
            if stage == 0:
                self._last_logit_states.index_copy_(0, last_accepted_of, output.for_logits)
            if stage + 1 < len(self._last_states):
                is_first = (target.offsets == 0)[:, None]
                states = torch.where(
                    is_first, last_states.index_select(0, target.request_indices), output.fed_back.roll(1, 0)
                )
            last_states.index_copy_(0, last_accepted_of, output.fed_back)

    def _first_draft(self, size: int) -> None:
        rows = self.drafts.rows(size)
        self._begin(rows)
        for last_states, fed_back in zip(self._last_states, self._fed_back, strict=True):
            torch.index_select(last_states, 0, rows.request_indices, out=fed_back[:size])
        if self._is_deep:
            self._sample(rows, self._last_logit_states.index_select(0, rows.request_indices))
        else:
            self._next_draft(size, 0)

    def _begin(self, rows: DraftingRows) -> None:
        self.drafts.begin(rows)

    def _next_draft(self, size: int, drafting_stage: int) -> None:
        rows, inputs, num_stages = self.drafts.rows(size), self.drafts.inputs(size), self._spec.num_stages
        backend = self._attention.for_single_rows(self._row_numbers[:size], rows.is_live)
        # A stage that has drafted is skipped, unless the depth wraps round to it again.
        stages = range(drafting_stage if self._config.num_speculative_tokens == num_stages else 0, num_stages)
        outputs = {}
        for stage in stages:
            states, step = self._fed_back[stage - 1, :size], self._head_pass(stage, inputs, rows, backend)
            outputs[stage] = run_head(self._head, inputs.tokens, states, step)
        self._sample(rows, outputs[drafting_stage].for_logits)
        for stage, output in outputs.items():
            self._fed_back[stage, :size] = output.fed_back

    def _sample(self, rows: DraftingRows, states: Tensor) -> None:
        logits = self.drafts.in_target_ids(self._head.logits(states))
        if logits.shape != (wanted := (len(states), self._config.target.spec.vocab_size)):
            raise TypeError(f"{type(self._head).__name__}.logits must return {wanted}, not {tuple(logits.shape)}")
        tokens = self.drafts.sample(rows, logits) if self._parallel.is_leader else self._leaders_tokens[: len(states)]
        self._parallel.broadcast_tokens(tokens)
        self.drafts.append(rows, tokens)
