"""Runs passes of one model over its paged cache, without waiting for the device. Target and draft model share it."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from ...kernels import fp8
from ...kernels.head_rows import TargetRows
from ...kernels.paged import PagedBatch, Tiling
from ...kernels.progress import LocatedRows, PlannedRows, Runs, locate_rows
from ...models.block import in_turn
from ...models.cache import new_cache
from ...models.decoder import Decoder, open_weights, weight_shapes
from ...models.errors import StartupError
from ...models.peers import Peers
from ..assembly import gib
from ..config.hub import first_line
from ..config.resolved import EngineConfig, ModelSource
from ..messages import Entry, Join
from ..progress import Stage
from ..role import Footprint
from ..transfer.protocol import DRAFTER_POOLS, TARGET_POOLS
from .graphs import GraphSet
from .head_runner import HeadRunner
from .memory import free_and_total_bytes, memory_name
from .pending import PendingPass
from .sampler import Sampler
from .scorer import PROMPT_SLICE_ROWS, Scorer
from .sizes import check_fit, size_model
from .slots import SlotState
from .staging import ROW_FIELDS, RUN_FIELDS, DeviceTable, Feed, stage_rows, stage_runs, upload
from .states import RecurrentStates
from .taps import Taps
from .tiling import nearest_run_rows, run_row_choices, tiling_for
from .timing import MeasuredTimes, measure_times


class ForwardPass(NamedTuple):
    """A pass whose first part is launched. The runner holds one at a time."""

    feeds: Sequence[Feed]
    num_rows: int
    graphs: GraphSet | None


@contextmanager
def _explaining_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise StartupError(
            "too little memory: the GPU filled up during start-up. Stop other programs on it, or lower "
            "max_num_batched_tokens, max_num_seqs or gpu_memory_utilization."
        ) from None


class ModelRunner:
    """`run_rows` is the most rows that a decoding request usually has. Only a target has masks, logprobs or a head."""

    def __init__(self, config: EngineConfig, source: ModelSource, peers: Peers, run_rows: int, is_target: bool) -> None:
        self._peers = peers
        self._config = config
        self._is_target = is_target
        self._spec = source.spec
        self._attention = peers.shard.attention_of(source.spec)
        self._num_blocks = 0
        self._run_rows = run_rows
        self._device = torch.device(config.device)
        self._dtype: torch.dtype = getattr(torch, config.dtype)
        self._graphs: GraphSet | None = None
        self.times: MeasuredTimes | None = None
        self._head_spec = config.head.spec if config.head else None
        keeps_fp8 = fp8.multiplies_fp8(self._device, self._dtype)
        self._sizes = size_model(config, self._spec, peers.shard, run_rows, keeps_fp8)
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
        check_fit(config, self._sizes, free_and_total_bytes(self._device)[0])
        with _explaining_memory():
            self.footprint = self._load(source)

    def _stage(self, name: str, total: int = 0) -> Stage:
        """One rank speaks for those that work in step."""
        is_shown = self._peers.is_leader and not self._peers.shard.expert_rank
        return Stage(name.format("model" if self._is_target else "draft model"), total, is_shown)

    def _load_weights(self, source: ModelSource) -> Decoder:
        peers, pulse = self._peers, self._peers.pulse
        weights = open_weights(self._spec, source.folder, self._dtype, self._device, peers)
        num_tensors = len(weight_shapes(self._spec, peers.shard))
        stage = self._stage(f"Loading the {{}}'s weights ({gib(self._sizes.weight_bytes)} on each rank)", num_tensors)

        def count_tensor() -> None:
            pulse()
            stage.advance()

        peers.pulse = count_tensor
        model = Decoder(self._spec, weights, source.max_len)
        peers.pulse = pulse
        return model

    def _load(self, source: ModelSource) -> Footprint:
        config, device, rows = self._config, self._device, self._config.max_batch_rows
        on_gpu = device.type == "cuda"
        used_before_bytes = torch.cuda.memory_reserved() if on_gpu else 0
        self._model = self._load_weights(source)
        max_blocks, head_depth = config.blocks_for(config.max_model_len), config.depth if config.head else 0
        self.slots = SlotState(config.max_requests, max_blocks, source.max_len, device, head_depth)
        self._states = None
        if self._spec.recurrent:
            self._states = RecurrentStates(self._attention, config.max_requests, self._run_rows, self._dtype, device)
        self._row_table = DeviceTable(ROW_FIELDS, rows, device)
        self._run_table = DeviceTable(RUN_FIELDS, rows, device)
        self._located = LocatedRows(*(torch.zeros(rows, dtype=torch.int32, device=device) for _ in range(3)))
        self._hidden = torch.zeros((rows, self._spec.hidden_size), dtype=self._dtype, device=device)
        self._drawn = torch.zeros(rows, dtype=torch.int32, device=device)
        vocab_size, options = self._spec.vocab_size, config.options
        most_rows = max(PROMPT_SLICE_ROWS, config.max_draws, *config.graph_sizes)
        scores = self._is_target and self._peers.is_leader
        captured = config.capture.states if config.capture and scores else ()
        self._taps = Taps(self._head_spec.taps if self._head_spec else (), captured, self._hidden)
        sizes = (most_rows, config.max_draws if scores else 1)
        self._sampler = Sampler(self.slots.progress, vocab_size, config.thinking_markers, *sizes, self._peers)
        self._scorer = None
        if scores:
            self._scorer = Scorer(self._sampler.state, options.logprobs_mode, options.max_logprobs)
        self._head = HeadRunner(config, self._model, self.slots, self._sampler) if config.head else None
        self._make_cache(1)
        used_bytes = self._sizes.weight_bytes + self._sizes.state_bytes
        if self._head:
            self._try_head()
        if config.adapts_depth and self._peers.is_leader:
            self._stage("Warming up the {}, and timing its passes")
            head_share = self._sizes.head_block_bytes / self._sizes.own_block_bytes
            self.times = measure_times(self, config, source, self._run_rows, head_share)
            self.drop_graphs()
            self._make_cache(1)
        if on_gpu:
            torch.cuda.empty_cache()
            self._stage("Warming up the {}'s kernels")
            self._rehearse()
            # The allocator keeps what the largest step needed, so the free memory below excludes it.
            used_bytes = torch.cuda.memory_reserved() - used_before_bytes
        return Footprint(used_bytes, self._sizes.block_bytes, *free_and_total_bytes(device), memory_name(device))

    def _make_cache(self, num_blocks: int) -> None:
        self._num_blocks, num_cells = num_blocks, num_blocks * self._config.options.block_size
        self._cache = new_cache(self._attention, num_cells, self._dtype, self._device)
        if self._head:
            self._head.allocate(num_blocks)

    def _try_head(self) -> None:
        """A plug-in's mistakes should stop start-up, not the first request."""
        try:
            self.launch([Feed(self.slots.padding_slot, 0, [0], 1, next_drafts=2)], False)
        except (TypeError, RuntimeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise StartupError(f"the draft head failed its first pass: {first_line(error)}") from error

    def _rehearse(self) -> None:
        """Runs the largest step, and each kernel variant, on padding, so that no request waits for a compiler."""
        rows, slot = self._config.max_batch_rows, self.slots.padding_slot
        most_draws = min(rows, self._config.max_requests * self._run_rows)
        self.launch([Feed(slot, 0, [0] * rows, 1, scored_ids=[0] * rows)], use_graph=False)
        for run_rows in run_row_choices(self._run_rows):
            for count in (most_draws // run_rows, 1) if run_rows <= most_draws else ():
                self.launch([Feed(slot, 0, [0] * run_rows, run_rows)] * count, use_graph=False).runs()
        feeds = [Feed(slot, 0, [0], 1, next_drafts=1)] * self._config.max_requests
        for run_pass in self.draft_passes(feeds, self._config.depth):
            run_pass()

    def allocate(self, num_blocks: int) -> None:
        """Makes the cache and the graphs, unless they are left from an earlier epoch. All linked ranks call this."""
        with _explaining_memory():
            if num_blocks != self._num_blocks:
                self._make_cache(num_blocks)
            if self._config.graph_sizes and not self._graphs:
                self._graphs, self._peers.is_padded = GraphSet(), True
                stage = self._stage("Capturing the {}'s CUDA graphs", len(self._config.graph_sizes))
                # Largest first: smaller graphs then fit in memory that the pool already has.
                for size in reversed(self._config.graph_sizes):
                    self._row_table.upload(stage_rows([], size, 1, self.slots.padding_slot)[0])
                    self._run_table.upload(stage_runs([], size, {}))
                    if self._states:
                        self._states.stage([], size, True)
                    for tiling in sorted({self._tiling(size, rows, []) for rows in run_row_choices(self._run_rows)}):
                        self._graphs.capture(("forward", size, tiling), partial(self._forward, size, size, tiling))
                    self._graphs.capture(("verify", size), partial(self._verify, size))
                    if self._head:
                        self._head.capture(self._graphs, self._rows_for_head(size))
                    stage.advance()

    def pools(self) -> dict[str, tuple[torch.Tensor, int]]:
        """The caches' tensors by their names in a transfer, each with the first of the model's KV heads in it."""
        caches = [(TARGET_POOLS if self._is_target else DRAFTER_POOLS, self._cache, self._spec)]
        if self._head and self._head_spec:
            caches.append((DRAFTER_POOLS, self._head.cache, self._head_spec.blocks))
        return {
            name: (tensor, self._peers.shard.heads(spec.num_kv_heads, 1).start)
            for names, cache, spec in caches
            for name, tensor in zip(names, cache.wholes, strict=False)
        }

    def drop_graphs(self) -> None:
        """They hold on to the links that they were captured with."""
        if self._graphs:
            self._graphs.clear()
        self._graphs = None

    def apply(self, joins: Sequence[Join], entries: Sequence[Entry]) -> None:
        """Takes in a plan's new requests and new blocks."""
        if joins and self._head:
            self._head.catch_up()
        self.slots.apply(joins, entries)
        if joins and self._peers.is_leader:
            self._sampler.join(joins)
            if self._scorer:
                self._scorer.join(joins)

    def launch(self, feeds: Sequence[Feed], use_graph: bool) -> PendingPass:
        forward = self.begin(feeds, use_graph)
        pending = self.finish(forward, {})
        self.follow(forward, True)
        for run_pass in self.draft_passes(feeds, min(self._config.depth, max(feed.next_drafts for feed in feeds))):
            run_pass()
        return pending

    def begin(self, feeds: Sequence[Feed], use_graph: bool, common_rows: int = 0, mean_rows: float = 0) -> ForwardPass:
        """Ranks that share the experts pad to `common_rows`, and pick one graph by `mean_rows` a request.

        A pass without feeds is all padding.
        """
        graphs = self._graphs if use_graph else None
        self._peers.is_padded = common_rows > 0
        own_rows = sum(len(feed.token_ids) for feed in feeds)
        num_rows = max(1, common_rows, own_rows)
        if graphs:
            num_rows = self._config.graph_size(num_rows)
        run_rows = nearest_run_rows(mean_rows or own_rows / max(1, len(feeds)), self._run_rows)
        tiling = self._tiling(num_rows, run_rows, feeds)
        row_table, num_tiles = stage_rows(feeds, num_rows, tiling.tile_rows, self.slots.padding_slot)
        self._row_table.upload(row_table)
        if self._states:
            self._states.stage(feeds, num_rows, graphs is not None)
        if graphs:
            graphs.replay(("forward", num_rows, tiling))
        else:
            self._forward(num_rows, num_tiles, tiling)
        return ForwardPass(feeds, num_rows, graphs)

    def captured(self) -> tuple[torch.Tensor, LocatedRows]:
        """The states to save of the pass that has begun, with each row's token and position."""
        return self._taps.for_capture, self._located

    def set_masks(self, masks: np.ndarray) -> None:
        upload(self._sampler.state.rows.masks[: len(masks)], masks)

    def finish(self, forward: ForwardPass, mask_lines: Mapping[int, list[int]]) -> PendingPass:
        """The second part of a pass: logits, draws, acceptance and logprobs."""
        feeds, _, graphs = forward
        num_draws = sum(feed.num_draws for feed in feeds)
        if num_draws:
            size = self._config.graph_size(num_draws) if graphs else num_draws
            self._run_table.upload(stage_runs(feeds, size, mask_lines))
            if graphs:
                graphs.replay(("verify", size))
            else:
                self._verify(size)
        slots = [feed.slot for feed in feeds if feed.num_draws]
        scores = self._scorer.fetch(slots, num_draws) if self._scorer else None
        prompt_scores, first = {}, 0
        for feed in feeds:
            if feed.scored_ids:
                # Every rank has a part in these logits, though only the leader scores them.
                slices = map(
                    self._model.logits, self._hidden[first : first + len(feed.scored_ids)].split(PROMPT_SLICE_ROWS)
                )
                if self._scorer:
                    prompt_scores[feed.slot] = self._scorer.score_prompt(feed, slices)
                deque(slices, maxlen=0)
            first += len(feed.token_ids)
        return PendingPass(feeds, self._drawn[:num_draws], scores, prompt_scores)

    def follow(self, forward: ForwardPass, is_drafting: bool) -> None:
        """The third part of a pass, if there is a head."""
        if self._head:
            feeds, num_rows, graphs = forward
            self._head.follow(feeds, self._rows_for_head(num_rows), graphs, is_drafting)

    def draft_passes(self, feeds: Sequence[Feed], depth: int, common_rows: int = 0) -> list[Callable[[], None]]:
        """The last part, for the caller to run in order."""
        self._peers.is_padded = True
        return self._head.draft_passes(feeds, depth, common_rows, self._graphs) if self._head else []

    def _tiling(self, num_rows: int, run_rows: int, feeds: Sequence[Feed]) -> Tiling:
        return tiling_for(self._attention, self._hidden, num_rows, run_rows, feeds, self._peers.is_invariant)

    def _rows(self, num_rows: int) -> tuple[PlannedRows, LocatedRows]:
        planned = PlannedRows(*self._row_table.fields(num_rows)[: len(PlannedRows._fields)])
        return planned, LocatedRows(*(field[:num_rows] for field in self._located))

    def _rows_for_head(self, num_rows: int) -> TargetRows:
        (planned, located), tapped = self._rows(num_rows), self._taps.for_head
        states = tapped[:num_rows].flatten(1) if tapped.numel() else self._hidden[:num_rows]
        return TargetRows(planned.slots, planned.offsets, located.positions, located.cells, states)

    def _forward(self, num_rows: int, num_tiles: int, tiling: Tiling) -> None:
        *_, tile_starts, tile_lengths = self._row_table.fields(num_rows)
        planned, located = self._rows(num_rows)
        block_table, block_size = self.slots.block_table, self._config.options.block_size
        locate_rows(block_table, block_size, planned, self.slots.progress, located)
        batch = PagedBatch(
            slots=planned.slots,
            positions=located.positions,
            cells=located.cells,
            tile_starts=tile_starts[:num_tiles],
            tile_lengths=tile_lengths[:num_tiles],
            block_table=block_table,
            block_size=block_size,
            tiling=tiling,
        )
        if self._states:
            batch.runs, batch.has_prompts = self._states.find_runs(planned, located), self._states.has_prompts
        caches = in_turn(self._cache, self._states.layers if self._states else ())
        self._hidden[:num_rows] = self._model(located.tokens, caches, batch, self._taps.places(num_rows))
        self._taps.complete(num_rows)

    def _verify(self, num_draws: int) -> None:
        *fields, mask_lines = self._run_table.fields(num_draws)
        runs = Runs(*fields)
        # Slots are the row table's first field, so they lie at the same address whatever the forward pass's size.
        slots = self._row_table.fields(self._config.max_batch_rows)[0]
        logits = self._model.logits(self._hidden.index_select(0, runs.rows))
        drawn = self._drawn[:num_draws]
        draft_logits = self._head.draft_logits if self._head else None
        state = self._sampler.verify(logits, runs, mask_lines, slots, self._located, drawn, draft_logits)
        if self._is_target and self._config.depth:
            self._peers.trace.count_drafts(drawn, runs, self._located.cells)
        if self._scorer:
            self._scorer.score(logits, drawn, state)
