"""Launches a model's passes over its paged KV cache, without waiting for the device.

The target and a draft model each have one.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch

from ...kernels.attention.metadata import AttentionMetadata
from ...kernels.inputs.head_rows import TargetRows
from ...kernels.inputs.progress import ModelInputs, PlannedRows, Runs, prepare_inputs
from ...kernels.row_copies import gather_rows
from ...models.cache import new_cache
from ...models.cache_layout import single_table
from ...models.decoder import Decoder
from ...models.errors import StartupError
from ...models.layers.block import iter_caches
from ...models.parallel.state import ParallelState
from ..config.engine_config import EngineConfig, ModelSource
from ..messages import NewRequest, PlanEntry, StepHeader
from ..startup.stages import Stage
from ..transfer.protocol import DRAFTER, POOLS_BY_KV_SHAPE
from .batch.attention import BackendFactory
from .batch.aux_states import AuxStates
from .batch.inputs import ROW_FIELDS, RUN_FIELDS, DeviceTable, RequestInput, stage_rows, stage_runs, upload
from .batch.recurrent_state import RecurrentStates, StateCopier
from .batch.request_state import RequestState
from .batch.sampled_rows import may_narrow, sampled_rows
from .batch.shapes import PassShape, PassShapes, query_len_choices
from .batch.stage_states import StageStates
from .batch.two_shapes import attention_builder
from .cuda_graphs import GraphSet
from .proposers.proposer import Proposer
from .proposers.registry import PROPOSERS
from .sampling.logprobs import PROMPT_SLICE_ROWS, LogprobsProcessor, PendingLogprobs
from .sampling.pending import PendingPass
from .sampling.sampler import Sampler


class StagedPass(NamedTuple):
    """A pass whose tables are uploaded. The runner holds one at a time."""

    inputs: Sequence[RequestInput]
    header: StepHeader
    shape: PassShape
    backend: BackendFactory


class ForwardPass(NamedTuple):
    """A pass whose forward part is launched. The runner holds one at a time."""

    inputs: Sequence[RequestInput]
    header: StepHeader
    num_rows: int
    graphs: GraphSet | None


@contextmanager
def explaining_oom() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise StartupError(
            "too little memory: the GPU filled up during start-up. Stop other programs on it, or lower "
            "max_num_batched_tokens, max_num_seqs or gpu_memory_utilization."
        ) from None


def start_stage(parallel: ParallelState, is_target: bool, name: str, total: int = 0) -> Stage:
    """`name` has a `{}` for the model. Of the ranks that step together, only one logs it."""
    is_shown = parallel.is_leader and not parallel.shard.ep_rank and parallel.shard.is_last_stage
    return Stage(name.format("model" if is_target else "draft model"), total, is_shown)


class ModelRunner:
    """`query_len` is the most rows of a decoding request. Only a target has grammar masks, logprobs or a head.

    An earlier pipeline stage has only the forward pass.
    """

    def __init__(
        self, config: EngineConfig, source: ModelSource, model: Decoder, query_len: int, is_target: bool
    ) -> None:
        self._config, self._model, self._parallel = config, model, model.parallel
        self._is_target, self._spec, shard = is_target, source.spec, model.parallel.shard
        self._local_spec, self._samples = shard.stage_spec(source.spec), shard.is_last_stage
        self._head_spec = config.head.spec if config.head and self._samples else None
        self._device = device = torch.device(config.device)
        self._dtype: torch.dtype = getattr(torch, config.dtype)
        self._graphs: GraphSet | None = None

        max_blocks, head_depth = (
            config.cache.blocks_for(config.max_model_len),
            config.num_speculative_tokens if config.head else 0,
        )
        self.layout = config.cache_layout_of(shard) if is_target else single_table(self._spec)
        self._scales = source.cache_scales and source.cache_scales[shard.attention_layers(self._spec)]
        self.request_state = RequestState(
            config.max_requests, max_blocks, source.max_len, device, head_depth, self.layout.views
        )
        self._states = None
        if self._local_spec.recurrent:
            self._states = RecurrentStates(self._local_spec, config.max_requests, query_len, self._dtype, device)

        # CUDA graphs need their inputs and outputs at fixed addresses.
        rows = config.max_batch_rows
        self._row_table = DeviceTable(ROW_FIELDS, rows, device)
        self._run_table = DeviceTable(RUN_FIELDS, rows, device)
        self._model_inputs = ModelInputs(*(torch.zeros(rows, dtype=torch.int32, device=device) for _ in range(3)))
        self._hidden = torch.zeros((rows, self._spec.hidden_size), dtype=self._dtype, device=device)
        self._sampled = torch.zeros(rows, dtype=torch.int32, device=device)
        is_fp8 = source.cache_scales is not None
        self.attention = attention_builder(config, self._local_spec, self._hidden, self._parallel.is_invariant, is_fp8)
        if is_target and self._local_spec.sublayers("attention"):
            self.attention.use_cudnn()
        self._last_attention, self._query_len = None, query_len
        if is_target and self._samples and may_narrow(config, self._spec):
            self._last_attention = attention_builder(config, self._local_spec, self._hidden, is_fp8=is_fp8)
        self._shapes = PassShapes(config, self.attention, query_len_choices(query_len), bool(self._states))
        reports = is_target and self._parallel.is_leader
        read = config.head.spec.aux_layers if config.head else ()
        captured = config.capture.states if config.capture and reports else ()
        self._aux_states = AuxStates(*((read, captured) if self._samples else ((), ())), self._hidden)
        self._incoming, self._outgoing = (
            StageStates(layer, {*read, *captured}, self._hidden) if 0 < layer < len(self._spec.layers) else None
            for layer in (model.layers.start, model.layers.stop)
        )
        self._logprobs: LogprobsProcessor | None = None
        self.proposer: Proposer | None = None
        self._head_rows_in_graphs: dict[int, TargetRows] = {}
        if self._samples:
            self._set_up_sampling(reports)
        self._make_cache(1)
        if self._states and config.saves_states:
            self._copier = StateCopier(config.cache, self._spec, self._states, self._cache)

    def _set_up_sampling(self, reports: bool) -> None:
        config = self._config
        self._sampler = Sampler(
            self.request_state.progress,
            self._spec.vocab_size,
            config.thinking_markers,
            rows=max(PROMPT_SLICE_ROWS, config.padded_size(config.max_logit_rows)),
            masks=config.max_logit_rows if reports else 1,
            parallel=self._parallel,
        )
        if reports:
            self._logprobs = LogprobsProcessor(
                self._sampler.state, config.options.logprobs_mode, config.options.max_logprobs
            )
        if self._head_spec:
            self.proposer = PROPOSERS[type(self._head_spec)](config, self._model, self.request_state, self._sampler)

    def _make_cache(self, num_blocks: int) -> None:
        self._num_blocks, block_size = num_blocks, self._config.options.block_size
        self._cache = new_cache(
            self._local_spec, num_blocks, block_size, self._dtype, self._device, self.layout, self._scales
        )
        if self.proposer:
            self.proposer.allocate(num_blocks, self._cache)

    def free_cache(self) -> None:
        """Keeps one block, for dummy batches."""
        self.drop_graphs()
        self._make_cache(1)

    def allocate(self, num_blocks: int, graph_sizes: Sequence[int] | None = None) -> None:
        """Allocates the KV cache and captures the graphs, of all sizes by default, unless an earlier epoch left them.

        All ranks call this together.
        """
        graph_sizes = self._config.graph_sizes if graph_sizes is None else graph_sizes
        with explaining_oom():
            if num_blocks != self._num_blocks:
                self._make_cache(num_blocks)
            if graph_sizes and not self._graphs:
                self._graphs = GraphSet()
                stage = start_stage(self._parallel, self._is_target, "Capturing the {}'s CUDA graphs", len(graph_sizes))
                with self._graphs.capturing():
                    # Largest first: smaller graphs then fit in memory that the pool already has.
                    for size in sorted(graph_sizes, reverse=True):
                        self._capture(self._graphs, size)
                        stage.advance()

    def _capture(self, graphs: GraphSet, size: int) -> None:
        self._row_table.upload(stage_rows([], size, self.request_state.padding_index))
        if self._states:
            self._states.stage([], size, True)
        for shape in self._shapes.of_graphs(size):
            backend = self.attention.stage([], shape.attention, is_graph=True)
            graphs.capture(("forward", shape), partial(self._run_model, shape, backend))
        if self._samples and size in self._config.decode_graph_sizes:
            self._run_table.upload(stage_runs([], size, {}))
            graphs.capture(("verify", size), partial(self._verify, size))
        if self.proposer:
            self._head_rows_in_graphs[size] = self._rows_for_head(size)
            self.proposer.capture(graphs, self._head_rows_in_graphs[size])

    def pools(self) -> dict[str, tuple[torch.Tensor, int]]:
        """The KV cache tensors by their names in a transfer, each with the index of its first KV head in the model."""
        caches = [("" if self._is_target else DRAFTER, self._cache, self._spec)]
        if self.proposer and self._head_spec and self._head_spec.has_cache:
            caches.append((DRAFTER, self.proposer.cache, self._head_spec.blocks))
        return {
            owner + name: (tensor, self._parallel.shard.heads(own.num_kv_heads, 1).start)
            for owner, cache, spec in caches
            for names, tensors, own in zip(POOLS_BY_KV_SHAPE, cache.by_kv_shape, spec.by_kv_shape(), strict=False)
            for name, tensor in zip(names, tensors, strict=False)
        }

    def drop_graphs(self) -> None:
        """Graphs keep the process groups that they were captured with alive."""
        if self._graphs:
            self._graphs.clear()
        self._graphs = None

    def apply(self, new_requests: Sequence[NewRequest], entries: Sequence[PlanEntry]) -> None:
        """Takes in a plan's new requests, with their recurrent states, and its new blocks."""
        self.request_state.apply(new_requests, entries)
        for each in filter(attrgetter("restored_state"), new_requests if self._states else ()):
            start = next(entry.start for entry in entries if entry.request_index == each.request_index)
            self._copier.restore(each.request_index, start, each.restored_state, self._cache)
        if new_requests and self._parallel.is_leader and self._samples:
            self._sampler.add_requests(new_requests)
            if self._logprobs:
                self._logprobs.add_requests(new_requests)

    def save_states(self, entries: Sequence[PlanEntry]) -> None:
        """Call it after the plan's forward pass."""
        for entry in filter(attrgetter("saved_state"), entries if self._states else ()):
            self._copier.save(entry.request_index, entry.start + entry.num_tokens, entry.saved_state, self._cache)

    def launch(self, inputs: Sequence[RequestInput]) -> PendingPass:
        """A whole step, for a model that takes its steps alone."""
        forward_pass = self.forward(self.stage(inputs))
        if not self._samples:
            return PendingPass([], self._sampled[:0], None, {})
        pending = self.sample(forward_pass, {})
        self.extend(forward_pass)
        depth = min(self._config.num_speculative_tokens, max(request_input.next_drafts for request_input in inputs))
        for run_pass in self.draft_passes(inputs, self._config.num_draft_passes(depth)):
            run_pass()
        return pending

    def stage(self, inputs: Sequence[RequestInput], header: StepHeader | None = None) -> StagedPass:
        """Without `inputs` it is a dummy batch. Without a plan, it takes any graph that fits."""
        if header is None:
            num_rows = sum(len(request_input.token_ids) for request_input in inputs)
            header = StepHeader(step=0, use_graph=self._graphs is not None and self._config.fits_graph(num_rows))
        shape = self._shapes.choose(inputs, header)
        self._row_table.upload(stage_rows(inputs, shape.num_rows, self.request_state.padding_index))
        backend = self.attention.stage(inputs, shape.attention, header.use_graph)
        if self._states:
            self._states.stage(inputs, shape.num_rows, header.use_graph)
        return StagedPass(inputs, header, shape, backend)

    def forward(self, staged: StagedPass) -> ForwardPass:
        inputs, header, shape, backend = staged
        graphs = self._graphs if header.use_graph else None
        if self._incoming:
            self._parallel.receive_states(self._incoming.packet(shape.num_rows))
        if graphs:
            graphs.replay(("forward", shape))
        else:
            self._run_model(shape, backend, inputs)
        if self._outgoing:
            self._parallel.send_states(self._outgoing.packet(shape.num_rows))
        return ForwardPass(inputs, header, shape.num_rows, graphs)

    def hidden_states_to_save(self) -> tuple[torch.Tensor, ModelInputs]:
        """The current pass's hidden states to save, with each row's token and position."""
        return self._aux_states.for_capture, self._model_inputs

    def states_for_training(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The current pass's states that the head reads, and its final ones."""
        return self._aux_states.for_head.flatten(1), self._hidden

    def set_masks(self, masks: np.ndarray) -> None:
        upload(self._sampler.state.rows.masks[: len(masks)], masks)

    def sample(self, forward_pass: ForwardPass, mask_indices: Mapping[int, list[int]]) -> PendingPass:
        """Launches the logits, sampling, draft acceptance and logprobs."""
        inputs, graphs = forward_pass.inputs, forward_pass.graphs
        num_logits = sum(request_input.num_logits for request_input in inputs)
        if num_logits:
            size = self._config.graph_size(num_logits) if graphs else num_logits
            self._run_table.upload(stage_runs(inputs, size, mask_indices))
            if graphs:
                graphs.replay(("verify", size))
            else:
                self._verify(size)
        request_indices = [request_input.request_index for request_input in inputs if request_input.num_logits]
        logprobs = self._logprobs.fetch(request_indices, num_logits) if self._logprobs else None
        return PendingPass(inputs, self._sampled[:num_logits], logprobs, self._prompt_logprobs(inputs))

    def _prompt_logprobs(self, inputs: Sequence[RequestInput]) -> dict[int, list[PendingLogprobs]]:
        found, first = {}, 0
        for each in inputs:
            if each.logprob_token_ids:
                slices = self._hidden[first : first + len(each.logprob_token_ids)].split(PROMPT_SLICE_ROWS)
                if self._logprobs:
                    found[each.request_index] = self._logprobs.compute_for_prompt(each, map(self._model.logits, slices))
                else:
                    # Only TP rank 0 reads the logits, but every rank must enter their all-gather.
                    for states in slices:
                        self._model.logits(states)
            first += len(each.token_ids)
        return found

    def extend(self, forward_pass: ForwardPass) -> None:
        """Launches the draft head's extend pass, if there is a head."""
        if self.proposer:
            inputs, header, num_rows, graphs = forward_pass
            rows = self._head_rows_in_graphs[num_rows] if graphs else self._rows_for_head(num_rows)
            self.proposer.extend(inputs, header, rows, graphs)

    def draft_passes(
        self, inputs: Sequence[RequestInput], count: int, common_rows: int = 0
    ) -> list[Callable[[], None]]:
        """The head's draft passes, for the caller to launch in order."""
        return self.proposer.draft_passes(inputs, count, common_rows, self._graphs) if self.proposer else []

    @property
    def confidences(self) -> torch.Tensor | None:
        return self.proposer.confidences if self.proposer else None

    def _rows(self, num_rows: int) -> tuple[PlannedRows, ModelInputs]:
        planned = PlannedRows(*self._row_table.fields(num_rows)[: len(PlannedRows._fields)])
        return planned, ModelInputs(*(field[:num_rows] for field in self._model_inputs))

    def _rows_for_head(self, num_rows: int) -> TargetRows:
        (planned, model_inputs), aux = self._rows(num_rows), self._aux_states.for_head
        states = aux[:num_rows].flatten(1) if aux.numel() else self._hidden[:num_rows]
        *_, is_live = self._row_table.fields(num_rows)
        return TargetRows(
            planned.request_indices, planned.offsets, model_inputs.positions, model_inputs.slot_mapping, is_live, states
        )

    def _run_model(self, shape: PassShape, backend: BackendFactory, inputs: Sequence[RequestInput] = ()) -> None:
        """Only an eager pass knows its `inputs`."""
        num_rows = shape.num_rows
        *_, is_live = self._row_table.fields(num_rows)
        planned, model_inputs = self._rows(num_rows)
        block_table, block_size = self.request_state.block_table, self._config.options.block_size
        prepare_inputs(block_table, block_size, planned, self.request_state.progress, model_inputs)
        batch = AttentionMetadata(
            request_indices=planned.request_indices,
            positions=model_inputs.positions,
            slot_mapping=model_inputs.slot_mapping,
            block_table=block_table,
            block_size=block_size,
            backend=backend(),
            is_invariant=self._parallel.is_invariant,
            is_live=is_live,
            ep_rows=shape.ep_rows,
            has_prompts=shape.has_prompts,
            other_tables=self.request_state.other_tables,
        )
        if self._states:
            batch.runs = self._states.find_runs(planned, model_inputs, self.request_state.progress.first_uncached)
        caches = iter_caches(self._cache, self._states.layers if self._states else ())
        last = None
        if inputs and self._last_attention:
            last = sampled_rows(inputs, batch, self._last_attention, self._query_len)
        places = (self._outgoing or self._aux_states).places(num_rows)
        received = self._incoming.places(num_rows) if self._incoming else {}
        for layer in sorted(received.keys() & places.keys()):
            places[layer].copy_(received[layer])
        hidden = self._model(model_inputs.tokens, caches, batch, places, last, received.get(self._model.layers.start))
        if self._samples:
            self._hidden[last.rows if last else slice(num_rows)] = hidden
            self._aux_states.complete(num_rows)

    def _verify(self, num_logits: int) -> None:
        *fields, mask_indices = self._run_table.fields(num_logits)
        runs = Runs(*fields)
        # This is the row table's first field, so its address does not depend on the forward pass's size.
        request_indices = self._row_table.fields(self._config.max_batch_rows)[0]
        logits = self._model.logits(gather_rows(self._hidden, runs.rows))
        sampled = self._sampled[:num_logits]
        draft_logits = self.proposer.drafts.logits if self.proposer else None
        state = self._sampler.verify(
            logits, runs, mask_indices, request_indices, self._model_inputs, sampled, draft_logits
        )
        if self._is_target and self._config.num_speculative_tokens:
            self._parallel.trace.count_drafts(sampled, runs, self._model_inputs.slot_mapping)
        if self._logprobs:
            self._logprobs.compute(logits, sampled, state)
