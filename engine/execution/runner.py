"""Runs passes of one model over its paged cache, without waiting for the device. Target and draft model share it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from ...kernels import dispatch
from ...kernels.attention import choose_latent_tiling, choose_tiling
from ...kernels.paged import PagedBatch, Tiling
from ...kernels.progress import LocatedRows, PlannedRows, Runs, locate_rows
from ...models.decoder import Decoder, open_weights, weight_bytes
from ...models.errors import StartupError
from ..assembly import gib
from ..config.resolved import MAX_GRAPH_RUN_ROWS, EngineConfig, ModelSource
from ..messages import Entry, Join
from ..role import Footprint
from .graphs import GraphSet
from .memory import free_and_total_bytes
from .pending import PendingPass
from .sampler import Sampler
from .scorer import PROMPT_SLICE_ROWS, Scorer
from .slots import SlotState
from .staging import ROW_FIELDS, RUN_FIELDS, DeviceTable, Feed, stage_rows, stage_runs, upload

_CPU_TILE_ROWS = 512


class ForwardPass(NamedTuple):
    """A pass whose first part is launched. The runner holds one at a time."""

    feeds: Sequence[Feed]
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
    """`run_rows` is how many rows a decoding request usually has in a pass. Only a target has masks and logprobs."""

    def __init__(self, config: EngineConfig, source: ModelSource, run_rows: int, is_target: bool) -> None:
        self._config = config
        self._is_target = is_target
        self._spec = source.spec
        self._run_rows = run_rows
        self._device = torch.device(config.device)
        self._dtype: torch.dtype = getattr(torch, config.dtype)
        self._graphs: GraphSet | None = None
        self._check_weights_fit()
        with _explaining_memory():
            self.footprint = self._load(source)

    def _check_weights_fit(self) -> None:
        needed_bytes = weight_bytes(self._spec, self._dtype, self._device)
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
        free_bytes, _ = free_and_total_bytes(self._device)
        if needed_bytes > free_bytes:
            raise StartupError(
                f"too little memory: the weights need {gib(needed_bytes)} in {self._config.dtype}, and "
                f"{gib(free_bytes)} is free on the {self._device}. Use a smaller model or dtype, or a larger device."
            )

    def _load(self, source: ModelSource) -> Footprint:
        config, device, rows = self._config, self._device, self._config.max_batch_rows
        on_gpu = device.type == "cuda"
        used_before_bytes = torch.cuda.memory_reserved() if on_gpu else 0
        self._model = Decoder(self._spec, open_weights(self._spec, source.folder, self._dtype, device), source.max_len)
        self.slots = SlotState(config.max_requests, config.blocks_for(config.max_model_len), source.max_len, device)
        self._row_table = DeviceTable(ROW_FIELDS, rows, device)
        self._run_table = DeviceTable(RUN_FIELDS, rows, device)
        self._located = LocatedRows(*(torch.zeros(rows, dtype=torch.int32, device=device) for _ in range(3)))
        self._hidden = torch.zeros((rows, self._spec.hidden_size), dtype=self._dtype, device=device)
        self._drawn = torch.zeros(rows, dtype=torch.int32, device=device)
        vocab_size, options = self._spec.vocab_size, config.options
        most_rows = max(PROMPT_SLICE_ROWS, config.max_draws, *config.graph_sizes)
        num_masks = config.max_draws if self._is_target else 1
        self._sampler = Sampler(self.slots.progress, vocab_size, config.thinking_markers, most_rows, num_masks)
        self._scorer = None
        if self._is_target:
            self._scorer = Scorer(self._sampler.state, options.logprobs_mode, options.max_logprobs)
        self._cache = self._model.new_cache(config.options.block_size)
        used_bytes = weight_bytes(self._spec, self._dtype, device)
        if on_gpu:
            torch.cuda.empty_cache()
            self._rehearse()
            # The allocator keeps what the largest step needed, so the free memory below excludes it.
            used_bytes = torch.cuda.memory_reserved() - used_before_bytes
        block_bytes = self._model.cache_bytes_per_token * config.options.block_size
        return Footprint(used_bytes, block_bytes, *free_and_total_bytes(device))

    def _rehearse(self) -> None:
        """Runs the largest step, and each kernel variant, on padding, so that no request waits for a compiler."""
        rows, slot = self._config.max_batch_rows, self.slots.padding_slot
        most_draws = min(rows, self._config.max_requests * self._run_rows)
        self.launch([Feed(slot, 0, [0] * rows, 1, scored_ids=[0] * rows)], use_graph=False)
        for count in (most_draws, 1):
            self.launch([Feed(slot, 0, [0], 1)] * count, use_graph=False).runs()

    def allocate(self, num_blocks: int) -> None:
        with _explaining_memory():
            self._cache = self._model.new_cache(num_blocks * self._config.options.block_size)
            if self._config.graph_sizes:
                self._graphs = GraphSet()
                # Largest first: smaller graphs then fit in memory that the pool already has.
                for size in reversed(self._config.graph_sizes):
                    tiling = self._tiling(size, is_decode=True)
                    self._row_table.upload(stage_rows([], size, tiling.tile_rows, self.slots.padding_slot)[0])
                    self._run_table.upload(stage_runs([], size, {}))
                    self._graphs.capture(("forward", size), partial(self._forward, size, size, tiling))
                    self._graphs.capture(("verify", size), partial(self._verify, size))

    def apply(self, joins: Sequence[Join], entries: Sequence[Entry]) -> None:
        """Takes in a plan's new requests and new blocks."""
        self.slots.apply(joins, entries)
        if joins:
            self._sampler.join(joins)
            if self._scorer:
                self._scorer.join(joins)

    def launch(self, feeds: Sequence[Feed], use_graph: bool) -> PendingPass:
        return self.finish(self.begin(feeds, use_graph), {})

    def begin(self, feeds: Sequence[Feed], use_graph: bool) -> ForwardPass:
        graphs = self._graphs if use_graph else None
        num_rows = sum(len(feed.token_ids) for feed in feeds)
        if graphs:
            num_rows = self._config.graph_size(num_rows)
        tiling = self._tiling(num_rows, all(len(feed.token_ids) <= MAX_GRAPH_RUN_ROWS for feed in feeds))
        row_table, num_tiles = stage_rows(feeds, num_rows, tiling.tile_rows, self.slots.padding_slot)
        self._row_table.upload(row_table)
        if graphs:
            graphs.replay(("forward", num_rows))
        else:
            self._forward(num_rows, num_tiles, tiling)
        return ForwardPass(feeds, graphs)

    def set_masks(self, masks: np.ndarray) -> None:
        upload(self._sampler.state.rows.masks[: len(masks)], masks)

    def finish(self, forward: ForwardPass, mask_lines: Mapping[int, list[int]]) -> PendingPass:
        """The second part of a pass: logits, draws, acceptance and logprobs."""
        feeds, graphs = forward
        num_draws = sum(feed.num_draws for feed in feeds)
        if num_draws:
            size = self._config.graph_size(num_draws) if graphs else num_draws
            self._run_table.upload(stage_runs(feeds, size, mask_lines))
            if graphs:
                graphs.replay(("verify", size))
            else:
                self._verify(size)
        if not self._scorer:
            return PendingPass(feeds, self._drawn[:num_draws], None, {})
        scores = self._scorer.fetch([feed.slot for feed in feeds if feed.num_draws], num_draws)
        prompt_scores, first = {}, 0
        for feed in feeds:
            if feed.scored_ids:
                hidden = self._hidden[first : first + len(feed.scored_ids)]
                prompt_scores[feed.slot] = self._scorer.score_prompt(feed, hidden, self._model.logits)
            first += len(feed.token_ids)
        return PendingPass(feeds, self._drawn[:num_draws], scores, prompt_scores)

    def _tiling(self, num_rows: int, is_decode: bool) -> Tiling:
        if not dispatch.runs_triton(self._hidden):
            return Tiling(_CPU_TILE_ROWS, 1)
        if self._spec.latent:
            return choose_latent_tiling(num_rows, self._spec.num_heads, self._dtype)
        kv_heads = self._spec.num_kv_heads
        run_rows = self._run_rows if is_decode else None
        return choose_tiling(num_rows, run_rows, self._spec.num_heads // kv_heads, kv_heads, self._dtype)

    def _forward(self, num_rows: int, num_tiles: int, tiling: Tiling) -> None:
        *fields, tile_starts, tile_lengths = self._row_table.fields(num_rows)
        planned = PlannedRows(*fields)
        located = LocatedRows(*(field[:num_rows] for field in self._located))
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
        self._hidden[:num_rows] = self._model(located.tokens, self._cache, batch)

    def _verify(self, num_draws: int) -> None:
        *fields, mask_lines = self._run_table.fields(num_draws)
        runs = Runs(*fields)
        # Slots are the row table's first field, so they lie at the same address whatever the forward pass's size.
        slots = self._row_table.fields(self._config.max_batch_rows)[0]
        logits = self._model.logits(self._hidden.index_select(0, runs.rows))
        drawn = self._drawn[:num_draws]
        state = self._sampler.verify(logits, runs, mask_lines, slots, self._located, drawn)
        if self._scorer:
            self._scorer.score(logits, drawn, state)
