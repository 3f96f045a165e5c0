"""Runs passes of one model over its paged cache, without waiting for the device. Target and draft model share it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from ...kernels import dispatch
from ...kernels.attention import choose_tiling
from ...kernels.draw import draw
from ...kernels.paged import PagedBatch, Tiling
from ...kernels.progress import REJECTED, LocatedRows, PlannedRows, Runs, accept, locate_rows
from ...models.decoder import Decoder, open_weights, weight_bytes
from ...models.errors import StartupError
from ..assembly import gib
from ..config.resolved import MAX_GRAPH_RUN_ROWS, EngineConfig, ModelSource
from ..role import Footprint
from .graphs import GraphSet
from .memory import free_and_total_bytes
from .slots import SlotState
from .staging import ROW_FIELDS, RUN_FIELDS, DeviceTable, Feed, stage_rows, stage_runs

_CPU_TILE_ROWS = 512


class PendingPass:
    """The tokens of a launched pass, on their way to the host."""

    def __init__(self, feeds: Sequence[Feed], drawn: Tensor) -> None:
        self._counts = [feed.num_draws for feed in feeds]
        self._drawn = torch.empty(len(drawn), dtype=drawn.dtype, pin_memory=drawn.is_cuda)
        self._drawn.copy_(drawn, non_blocking=True)
        self._copied = torch.cuda.current_stream().record_event() if drawn.is_cuda else None

    def is_ready(self) -> bool:
        return self._copied is None or self._copied.query()

    def runs(self) -> list[list[int]]:
        """Each feed's new tokens. Waits for the device."""
        if self._copied is not None:
            self._copied.synchronize()
        drawn, runs, end = self._drawn.tolist(), [], 0
        for count in self._counts:
            end += count
            runs.append([token for token in drawn[end - count : end] if token != REJECTED])
        return runs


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
    """`run_rows` is how many rows a decoding request usually has in a pass."""

    def __init__(self, config: EngineConfig, source: ModelSource, run_rows: int) -> None:
        self._config = config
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
        self.launch([Feed(slot, 0, [0] * rows, most_draws)], use_graph=False)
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
                    self._run_table.upload(stage_runs([], size))
                    self._graphs.capture(("forward", size), partial(self._forward, size, size, tiling))
                    self._graphs.capture(("verify", size), partial(self._verify, size))

    def launch(self, feeds: Sequence[Feed], use_graph: bool) -> PendingPass:
        """One pass in two parts: the forward pass, then logits, draws and acceptance."""
        graphs = self._graphs if use_graph else None
        num_rows = sum(len(feed.token_ids) for feed in feeds)
        num_draws = sum(feed.num_draws for feed in feeds)
        if graphs:
            num_rows, num_draws = self._config.graph_size(num_rows), num_draws and self._config.graph_size(num_draws)
        tiling = self._tiling(num_rows, all(len(feed.token_ids) <= MAX_GRAPH_RUN_ROWS for feed in feeds))

        row_table, num_tiles = stage_rows(feeds, num_rows, tiling.tile_rows, self.slots.padding_slot)
        self._row_table.upload(row_table)
        if graphs:
            graphs.replay(("forward", num_rows))
        else:
            self._forward(num_rows, num_tiles, tiling)
        if num_draws:
            self._run_table.upload(stage_runs(feeds, num_draws))
            if graphs:
                graphs.replay(("verify", num_draws))
            else:
                self._verify(num_draws)
        return PendingPass(feeds, self._drawn[:num_draws])

    def _tiling(self, num_rows: int, is_decode: bool) -> Tiling:
        if not dispatch.runs_triton(self._hidden):
            return Tiling(_CPU_TILE_ROWS, 1)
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
        runs = Runs(*self._run_table.fields(num_draws))
        # Slots are the row table's first field, so they lie at the same address whatever the forward pass's size.
        slots = self._row_table.fields(self._config.max_batch_rows)[0]
        logits = self._model.logits(self._hidden.index_select(0, runs.rows))
        positions = self._located.positions.index_select(0, runs.rows)
        drawn = self._drawn[:num_draws]
        drawn.copy_(draw(logits, slots.index_select(0, runs.rows), positions, self.slots.sampler))
        accept(drawn, runs, slots, self._located, self.slots.progress)
