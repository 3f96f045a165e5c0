"""Runs a draft head after each target pass, on the target's rank. The drafts stay on the device for the next step."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial

import torch
from torch import Tensor

from ...kernels.attention.metadata import PAD_SLOT_ID, AttentionMetadata
from ...kernels.inputs.head_rows import DraftingRows, ExtendRows, HeadBounds, TargetRows, advance_drafts, prepare_extend
from ...kernels.inputs.progress import ModelInputs
from ...kernels.sampling.rejection_sample import DraftLogits
from ...models.cache import Cache, new_cache
from ...models.decoder import Decoder
from ...models.heads.head import HeadPass, run_head
from ...models.heads.loading import load_head, open_head_weights
from ..config.engine_config import EngineConfig
from ..messages import StepHeader
from .batch.attention import BackendFactory
from .batch.inputs import DeviceTable, RequestInput, stage_drafting, stage_next_tokens
from .batch.request_state import RequestState
from .batch.shapes import PassShape, PassShapes
from .batch.two_shapes import attention_builder
from .cuda_graphs import GraphSet
from .sampling.sampler import Sampler


class HeadRunner:
    """The extend pass fills the head's KV cache for the target's rows. Each draft takes a pass with one row a request.

    A head of one layer needs only its KV projection for that. A deeper one runs whole, which also gives the state for
    the first draft. An MTP head with several layers runs all of these stages at each position. A stage reads the
    previous stage's state from the previous position.
    """

    def __init__(self, config: EngineConfig, target: Decoder, request_state: RequestState, sampler: Sampler) -> None:
        assert config.head is not None
        self._config, self._spec, self._request_state, self._sampler = (
            config,
            config.head.spec,
            request_state,
            sampler,
        )
        self._device = device = request_state.block_table.device
        self._dtype: torch.dtype = getattr(torch, config.dtype)
        self._head = load_head(
            self._spec, open_head_weights(*config.head, self._dtype, device, target.parallel), target
        )
        self._local_spec = target.parallel.shard.local_spec(self._spec.blocks)
        self._bounds = HeadBounds(
            config.options.block_size, self._spec.blocks.max_positions, request_state.padding_index
        )
        self._is_deep = len(self._spec.cached_blocks.sublayers("attention")) > 1

        rows, width, vocab_size = config.max_batch_rows, self._spec.state_width, config.target.spec.vocab_size
        max_drafting = config.padded_size(config.max_requests)
        ints, floats = (partial(torch.zeros, dtype=each, device=device) for each in (torch.int32, self._dtype))
        self._next_tokens = DeviceTable(1, rows, device)
        self._drafting_table = DeviceTable(2, max_drafting, device)
        self._model_inputs = ModelInputs(ints(rows), ints(rows), ints(rows))
        self._last_accepted_of = ints(rows).long()
        self._is_live, self._sampled = ints(max_drafting), ints(max_drafting)
        self._row_numbers = torch.arange(max_drafting, dtype=torch.int32, device=device)
        # By request, at its last accepted token. A deep head's first stage's state for logits, and each stage's
        # fed-back state. For any other head, the latter is its input.
        self._last_logit_states = floats(request_state.padding_index + 1, width)
        self._last_states = floats(self._spec.num_stages, request_state.padding_index + 1, width)
        self._fed_back = floats(self._spec.num_stages, max_drafting, width)
        # Logits of a reduced vocabulary are scattered to the target's ids, by which the noise and the processors go.
        self._full_vocab_logits = floats(0 if self._head.target_ids is None else max_drafting, vocab_size).fill_(
            -math.inf
        )
        is_fp8 = config.has_fp8_cache and self._spec.assistant is not None
        self._attention = attention_builder(config, self._local_spec, self._last_states, is_fp8=is_fp8)
        # The extend pass is tiled for the deepest drafts only, since it is a small part of a step.
        self._shapes = PassShapes(config, self._attention, [config.num_speculative_tokens + 1])
        self.draft_logits = None
        if config.speculation.uses_ratio_rule and target.parallel.is_leader:
            shape = (request_state.padding_index + 1, config.num_speculative_tokens)
            self.draft_logits = DraftLogits(floats(*shape, vocab_size), ints(shape))

    def allocate(self, num_blocks: int, target: Cache) -> None:
        """Call it whenever the target has a new cache."""
        self.cache = new_cache(self._local_spec, num_blocks, self._bounds.block_size, self._dtype, self._device)

    def capture(self, graphs: GraphSet, rows: TargetRows) -> None:
        """`rows` is a dummy batch of one graph size."""
        size = len(rows.states)
        self._next_tokens.upload(stage_next_tokens([], size))
        if self._is_deep:
            for shape in self._shapes.of_graphs(size):
                backend = self._attention.stage([], shape.attention, is_graph=True)
                graphs.capture(("extend", shape), partial(self._extend, rows, shape, backend))
        else:
            graphs.capture(("fill", size), partial(self._fill_cache, rows))
        if size <= len(self._sampled):
            self._drafting_table.upload(stage_drafting([], size, self._request_state.padding_index))
            for key, work in dict(
                self._draft_pass(size, level) for level in range(self._config.num_speculative_tokens)
            ).items():
                graphs.capture(key, work)

    def extend(
        self, inputs: Sequence[RequestInput], header: StepHeader, rows: TargetRows, graphs: GraphSet | None
    ) -> None:
        """Launches the extend pass. Call it after the target has accepted its drafts."""
        self._next_tokens.upload(stage_next_tokens(inputs, size := len(rows.states)))
        if not self._is_deep:
            return graphs.replay(("fill", size)) if graphs else self._fill_cache(rows)
        shape = self._shapes.choose(inputs, header)
        backend = self._attention.stage(inputs, shape.attention, header.use_graph)
        return graphs.replay(("extend", shape)) if graphs else self._extend(rows, shape, backend)

    def draft_passes(
        self, inputs: Sequence[RequestInput], depth: int, size: int, graphs: GraphSet | None
    ) -> list[Callable[[], None]]:
        """`depth` passes of at least `size` rows. All EP ranks run the same number, whatever their requests need."""
        if not depth:
            return []
        drafting = [request_input for request_input in inputs if request_input.next_drafts]
        size = max(size, self._config.padded_size(len(drafting)))
        self._drafting_table.upload(stage_drafting(drafting, size, self._request_state.padding_index))
        passes = [self._draft_pass(size, level) for level in range(depth)]
        if graphs and size in self._config.graph_sizes:
            return [partial(graphs.replay, key) for key, _ in passes]
        return [work for _, work in passes]

    def _draft_pass(self, size: int, level: int) -> tuple[Hashable, Callable[[], None]]:
        if level == 0:
            return ("first draft", size), partial(self._first_draft, size)
        stage = level % self._spec.num_stages
        return ("next draft", size, stage), partial(self._next_draft, size, stage)

    def _stage_inputs(
        self,
        stage: int,
        states: Tensor,
        rows: TargetRows | DraftingRows,
        backend: BackendFactory,
        ep_rows: int = 0,
    ) -> tuple[Tensor, Tensor, HeadPass]:
        tokens, positions, slot_mapping = (field[: len(states)] for field in self._model_inputs)
        batch = AttentionMetadata(
            request_indices=rows.request_indices,
            positions=positions,
            slot_mapping=slot_mapping,
            block_table=self._request_state.block_table,
            block_size=self._bounds.block_size,
            backend=backend(),
            first_position=stage + 1,
            is_live=rows.is_live,
            ep_rows=ep_rows,
        )
        return tokens, states, HeadPass(stage, self.cache, batch)

    def _shift(self, target: TargetRows) -> tuple[Tensor, Tensor]:
        """Prepares the head's rows. Returns their states, and the request whose last accepted token each one is."""
        size = len(target.states)
        (next_tokens,) = self._next_tokens.fields(size)
        rows = ExtendRows(
            target.request_indices, target.positions, target.slot_mapping, next_tokens, self._last_accepted_of[:size]
        )
        out = ModelInputs(*(field[:size] for field in self._model_inputs))
        prepare_extend(self._request_state.block_table, self._bounds, rows, self._request_state.progress, out)
        return self._head.read_target(target.states), rows.last_accepted_of

    def _fill_cache(self, target: TargetRows) -> None:
        states, last_accepted_of = self._shift(target)
        self._last_states[0].index_copy_(0, last_accepted_of, states)
        unused = self._attention.for_single_rows(self._row_numbers, self._is_live)
        self._head.fill_cache(*self._stage_inputs(0, states, target, unused))

    def _extend(self, target: TargetRows, shape: PassShape, backend: BackendFactory) -> None:
        states, last_accepted_of = self._shift(target)
        for stage, last_states in enumerate(self._last_states):
            inputs = self._stage_inputs(stage, states, target, backend, shape.ep_rows)
            output = run_head(self._head, *inputs)
            if stage == 0:
                self._last_logit_states.index_copy_(0, last_accepted_of, output.for_logits)
            if stage + 1 < len(self._last_states):
                is_first = (target.offsets == 0)[:, None]
                states = torch.where(
                    is_first, last_states.index_select(0, target.request_indices), output.fed_back.roll(1, 0)
                )
            last_states.index_copy_(0, last_accepted_of, output.fed_back)

    def _first_draft(self, size: int) -> None:
        rows = self._drafting_rows(size)
        self._advance(rows, None)
        for last_states, fed_back in zip(self._last_states, self._fed_back, strict=True):
            torch.index_select(last_states, 0, rows.request_indices, out=fed_back[:size])
        if self._is_deep:
            self._sample_drafts(rows, self._last_logit_states.index_select(0, rows.request_indices))
        else:
            self._next_draft(size, 0)

    def _next_draft(self, size: int, drafting_stage: int) -> None:
        rows, num_stages = self._drafting_rows(size), self._spec.num_stages
        backend = self._attention.for_single_rows(self._row_numbers[:size], rows.is_live)
        # A stage that has drafted is skipped, unless the depth wraps round to it again.
        stages = range(drafting_stage if self._config.num_speculative_tokens == num_stages else 0, num_stages)
        outputs = {}
        for stage in stages:
            states = self._fed_back[stage - 1, :size]
            inputs = self._stage_inputs(stage, states, rows, backend)
            outputs[stage] = run_head(self._head, *inputs)
        self._sample_drafts(rows, outputs[drafting_stage].for_logits)
        for stage, output in outputs.items():
            self._fed_back[stage, :size] = output.fed_back

    def _drafting_rows(self, size: int) -> DraftingRows:
        return DraftingRows._make((*self._drafting_table.fields(size), self._is_live[:size]))

    def _advance(self, rows: DraftingRows, sampled: Tensor | None) -> None:
        out = ModelInputs(*(field[: len(rows.request_indices)] for field in self._model_inputs))
        advance_drafts(self._request_state.block_table, self._bounds, sampled, rows, self._request_state.progress, out)

    def _sample_drafts(self, rows: DraftingRows, states: Tensor) -> None:
        size = len(states)
        logits = self._head.logits(states).to(self._dtype).contiguous()
        if self._head.target_ids is not None:
            logits = self._full_vocab_logits[:size].index_copy_(1, self._head.target_ids, logits)
        if logits.shape != (wanted := (size, self._full_vocab_logits.shape[1])):
            raise TypeError(f"{type(self._head).__name__}.logits must return {wanted}, not {tuple(logits.shape)}")
        is_greedy = self._config.speculation.drafts_greedily
        self._sampler.draft(logits, rows.request_indices, self._model_inputs, is_greedy, self._sampled[:size])
        if self.draft_logits:
            request_indices = torch.where(
                self._model_inputs.slot_mapping[:size] != PAD_SLOT_ID,
                rows.request_indices,
                self._request_state.padding_index,
            )
            places = (
                request_indices * self._config.num_speculative_tokens
                + self._model_inputs.positions[:size] % self._config.num_speculative_tokens
            ).long()
            self.draft_logits.logits.flatten(0, 1).index_copy_(0, places, logits)
            self.draft_logits.forced.flatten().index_copy_(0, places, self._sampler.state.rows.forced[:size])
        self._advance(rows, self._sampled[:size])
