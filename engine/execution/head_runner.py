"""Runs a draft head after each of the target's passes. Its drafts stay on the device for the next one."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial

import torch
from torch import Tensor

from ...kernels.head_rows import DraftingRows, FollowedRows, HeadBounds, TargetRows, advance_drafts, follow_rows
from ...kernels.paged import NO_CELL, PagedBatch, Tiling
from ...kernels.progress import LocatedRows
from ...kernels.ratio import DraftLogits
from ...models.cache import new_cache
from ...models.decoder import Decoder
from ...models.heads.head import HeadPass, run_head
from ...models.heads.loading import load_head, open_head_weights
from ..config.resolved import EngineConfig
from .graphs import GraphSet
from .put_off import PutOffRows
from .sampler import Sampler
from .slots import SlotState
from .staging import FOLLOW_FIELDS, DeviceTable, Feed, stage_drafting, stage_following
from .tiling import tiling_for


class HeadRunner:
    """First the head follows the target over the same rows, which fills its cache and gives the first draft's state.
    Each further draft takes a pass of one row a request.

    A head of several stages runs them all at each position. A stage takes the state that the one before it had at
    the position before. Where no draft is wanted, a head of one stage only fills its cache.
    """

    def __init__(self, config: EngineConfig, target: Decoder, slots: SlotState, sampler: Sampler) -> None:
        assert config.head is not None
        self._config, self._spec, self._slots, self._sampler = config, config.head.spec, slots, sampler
        self._device = device = slots.block_table.device
        self._dtype: torch.dtype = getattr(torch, config.dtype)
        self._head = load_head(self._spec, open_head_weights(*config.head, self._dtype, device, target.peers), target)
        self._attention = target.peers.shard.attention_of(self._spec.blocks)
        self._bounds = HeadBounds(config.options.block_size, self._spec.blocks.max_positions, slots.padding_slot)
        self._can_only_fill = self._spec.num_stages == 1
        self.allocate(1)

        rows, width, vocab_size = config.max_batch_rows, self._spec.blocks.hidden_size, config.target.spec.vocab_size
        most_drafting = config.padded_size(config.max_requests)
        ints, floats = (partial(torch.zeros, dtype=each, device=device) for each in (torch.int32, self._dtype))
        self._follow_table = DeviceTable(FOLLOW_FIELDS, rows, device)
        self._drafting_table = DeviceTable(2, most_drafting, device)
        self._located = LocatedRows(ints(rows), ints(rows), ints(rows))
        self._newest_of = ints(rows).long()
        self._is_live, self._drawn = ints(most_drafting), ints(most_drafting)
        self._tile_starts = torch.arange(most_drafting, dtype=torch.int32, device=device)
        # By slot, at its last standing row: the first stage's state for logits, and what each stage feeds back.
        self._standing_for_logits = floats(slots.padding_slot + 1, width)
        self._standing = floats(self._spec.num_stages, slots.padding_slot + 1, width)
        self._fed_back = floats(self._spec.num_stages, most_drafting, width)
        # A reduced vocabulary is spread over the target's, so that noise and processors go by the target's ids.
        self._spread = floats(0 if self._head.target_ids is None else most_drafting, vocab_size).fill_(-math.inf)
        self.draft_logits = None
        if config.speculation.uses_ratio_rule and target.peers.is_leader:
            shape = (slots.padding_slot + 1, config.depth)
            self.draft_logits = DraftLogits(floats(*shape, vocab_size), ints(shape))

    def allocate(self, num_blocks: int) -> None:
        self.cache = new_cache(self._attention, num_blocks * self._bounds.block_size, self._dtype, self._device)
        self._put_off = PutOffRows(self._config)

    def capture(self, graphs: GraphSet, rows: TargetRows) -> None:
        """Takes padding rows of one graph size."""
        size = len(rows.states)
        tiling = self._following_tiling([], size)
        self._follow_table.upload(stage_following([], size, tiling.tile_rows)[0])
        for kind in ("follow", "fill")[: 1 + self._can_only_fill]:
            graphs.capture((kind, size), partial(self._follow, rows, size, tiling, kind == "fill"))
        if size <= len(self._drawn):
            self._drafting_table.upload(stage_drafting([], size, self._slots.padding_slot))
            for key, work in dict(self._draft_pass(size, level) for level in range(self._config.depth)).items():
                graphs.capture(key, work)

    def follow(self, feeds: Sequence[Feed], rows: TargetRows, graphs: GraphSet | None, is_drafting: bool) -> None:
        """Takes the rows of the target's pass, once it has accepted."""
        only_fills = self._can_only_fill and not is_drafting
        if not (only_fills and self._put_off.keep(feeds, rows)):
            self.catch_up()
            self._launch_following(feeds, rows, graphs, only_fills)

    def catch_up(self) -> None:
        """Must come before a request joins, which may take a slot of the rows put off, or read their blocks."""
        if self._put_off:
            self._launch_following(*self._put_off.take(), None, True)

    def _launch_following(
        self, feeds: Sequence[Feed], rows: TargetRows, graphs: GraphSet | None, only_fills: bool
    ) -> None:
        size = len(rows.states)
        tiling = self._following_tiling(feeds, size)
        table, num_tiles = stage_following(feeds, size, tiling.tile_rows)
        self._follow_table.upload(table)
        if graphs:
            graphs.replay(("fill" if only_fills else "follow", size))
        else:
            self._follow(rows, num_tiles, tiling, only_fills)

    def draft_passes(
        self, feeds: Sequence[Feed], depth: int, size: int, graphs: GraphSet | None
    ) -> list[Callable[[], None]]:
        """`depth` passes of at least `size` rows, however many drafts each request wants or gets."""
        if not depth:
            return []
        drafting = [feed for feed in feeds if feed.next_drafts]
        size = max(size, self._config.padded_size(len(drafting)))
        self._drafting_table.upload(stage_drafting(drafting, size, self._slots.padding_slot))
        passes = [self._draft_pass(size, level) for level in range(depth)]
        if graphs and size in self._config.graph_sizes:
            return [partial(graphs.replay, key) for key, _ in passes]
        return [work for _, work in passes]

    def _following_tiling(self, feeds: Sequence[Feed], num_rows: int) -> Tiling:
        return tiling_for(self._attention, self._standing, num_rows, self._config.depth + 1, feeds)

    def _draft_pass(self, size: int, level: int) -> tuple[Hashable, Callable[[], None]]:
        if level == 0:
            return ("first draft", size), partial(self._first_draft, size)
        stage = level % self._spec.num_stages
        return ("next draft", size, stage), partial(self._next_draft, size, stage)

    def _stage_inputs(
        self, stage: int, states: Tensor, slots: Tensor, tiles: Sequence[Tensor], tiling: Tiling
    ) -> tuple[Tensor, Tensor, HeadPass]:
        tokens, positions, cells = (field[: len(states)] for field in self._located)
        starts, lengths = tiles
        table, block_size = self._slots.block_table, self._bounds.block_size
        batch = PagedBatch(slots, positions, cells, starts, lengths, table, block_size, tiling, stage + 1)
        return tokens, states, HeadPass(stage, self.cache, batch)

    def _follow(self, target: TargetRows, num_tiles: int, tiling: Tiling, only_fills: bool) -> None:
        size = len(target.states)
        next_tokens, *tiles = self._follow_table.fields(size)
        rows = FollowedRows(target.slots, target.positions, target.cells, next_tokens, self._newest_of[:size])
        out = LocatedRows(*(field[:size] for field in self._located))
        follow_rows(self._slots.block_table, self._bounds, rows, self._slots.progress, out)
        states = self._head.read_target(target.states)
        for stage, standing in enumerate(self._standing):
            inputs = self._stage_inputs(stage, states, target.slots, [each[:num_tiles] for each in tiles], tiling)
            if only_fills:
                return self._head.fill_cache(*inputs)
            output = run_head(self._head, *inputs)
            if stage == 0:
                self._standing_for_logits.index_copy_(0, rows.newest_of, output.for_logits)
            if stage + 1 < len(self._standing):
                is_first = (target.offsets == 0)[:, None]
                states = torch.where(is_first, standing.index_select(0, target.slots), output.fed_back.roll(1, 0))
            standing.index_copy_(0, rows.newest_of, output.fed_back)

    def _first_draft(self, size: int) -> None:
        rows = self._drafting_rows(size)
        self._advance(rows, None)
        self._fed_back[:, :size] = self._standing.index_select(1, rows.slots)
        self._draw(rows, self._standing_for_logits.index_select(0, rows.slots))

    def _next_draft(self, size: int, drafting_stage: int) -> None:
        rows, num_stages = self._drafting_rows(size), self._spec.num_stages
        tiles = (self._tile_starts[:size], rows.is_live)
        tiling = tiling_for(self._attention, self._standing, size, 1, [])
        # Unless the stages come round again, those that have drafted are needed no more.
        stages = range(drafting_stage if self._config.depth == num_stages else 0, num_stages)
        outputs = {
            stage: run_head(
                self._head, *self._stage_inputs(stage, self._fed_back[stage - 1, :size], rows.slots, tiles, tiling)
            )
            for stage in stages
        }
        self._draw(rows, outputs[drafting_stage].for_logits)
        for stage, output in outputs.items():
            self._fed_back[stage, :size] = output.fed_back

    def _drafting_rows(self, size: int) -> DraftingRows:
        return DraftingRows._make((*self._drafting_table.fields(size), self._is_live[:size]))

    def _advance(self, rows: DraftingRows, drawn: Tensor | None) -> None:
        out = LocatedRows(*(field[: len(rows.slots)] for field in self._located))
        advance_drafts(self._slots.block_table, self._bounds, drawn, rows, self._slots.progress, out)

    def _draw(self, rows: DraftingRows, states: Tensor) -> None:
        size = len(states)
        logits = self._head.logits(states).to(self._dtype).contiguous()
        if self._head.target_ids is not None:
            logits = self._spread[:size].index_copy_(1, self._head.target_ids, logits)
        if logits.shape != (wanted := (size, self._spread.shape[1])):
            raise TypeError(f"{type(self._head).__name__}.logits must return {wanted}, not {tuple(logits.shape)}")
        is_greedy = self._config.speculation.drafts_greedily
        self._sampler.draft(logits, rows.slots, self._located, is_greedy, self._drawn[:size])
        if self.draft_logits:
            slots = torch.where(self._located.cells[:size] != NO_CELL, rows.slots, self._slots.padding_slot)
            places = (slots * self._config.depth + self._located.positions[:size] % self._config.depth).long()
            self.draft_logits.logits.flatten(0, 1).index_copy_(0, places, logits)
            self.draft_logits.forced.flatten().index_copy_(0, places, self._sampler.state.rows.forced[:size])
        self._advance(rows, self._drawn[:size])
