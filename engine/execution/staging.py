"""Lays a pass's ragged rows out as the integer tables that the kernels read."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...kernels.limits import NO_MASK, ON_DEVICE
from ...kernels.progress import BY_MATCH, PADDING

ROW_FIELDS = 6  # the four of `PlannedRows`, then tile starts and lengths
RUN_FIELDS = 5  # the four of `Runs`, then mask lines
FOLLOW_FIELDS = 3  # next tokens, then the head's own tile starts and lengths


class Feed(NamedTuple):
    """One request's rows in a pass."""

    slot: int
    start: int  # or ON_DEVICE
    token_ids: list[int]  # the first may be ON_DEVICE
    num_draws: int  # how many of the last rows draw a token
    forced_accepts: int = BY_MATCH
    is_committed: bool = True  # false if the first drawing row's token is itself a draft
    scored_ids: Sequence[int] = ()  # the prompt tokens that follow the first rows, if their logprobs are wanted
    next_token: int = ON_DEVICE  # the prompt token after the last row
    next_drafts: int = 0  # that a head makes after this pass


def aligned(count: int) -> int:
    """Triton compiles again for a pointer that is not a multiple of 16 bytes."""
    return -(-count // 4) * 4


def _table(columns: Sequence[list[int]], size: int) -> np.ndarray:
    table = np.zeros((len(columns), aligned(size)), dtype=np.int32)
    for line, values in zip(table, columns, strict=True):
        line[: len(values)] = values
    return table


def _tiles(feeds: Sequence[Feed], tile_rows: int) -> tuple[list[int], list[int]]:
    starts, lengths, end = [], [], 0
    for feed in feeds:
        first, end = end, end + len(feed.token_ids)
        for start in range(first, end, tile_rows):
            starts.append(start)
            lengths.append(min(tile_rows, end - start))
    return starts, lengths


def stage_rows(feeds: Sequence[Feed], num_rows: int, tile_rows: int, padding_slot: int) -> tuple[np.ndarray, int]:
    """The row table, padded to `num_rows`, and the number of tiles in it."""
    columns: tuple[list[int], ...] = ([], [], [], [], *_tiles(feeds, tile_rows))
    slots, starts, offsets, tokens, tile_starts, _ = columns
    for feed in feeds:
        count = len(feed.token_ids)
        slots += [feed.slot] * count
        starts += [feed.start] * count
        offsets += range(count)
        tokens += feed.token_ids
    slots += [padding_slot] * (num_rows - len(slots))
    return _table(columns, num_rows), len(tile_starts)


def stage_requests(feeds: Sequence[Feed], size: int) -> np.ndarray:
    """Each feed's first row, and its number of rows."""
    counts = [len(feed.token_ids) for feed in feeds]
    return _table(([*accumulate(counts, initial=0)][:-1], counts), size)


def stage_runs(feeds: Sequence[Feed], num_draws: int, lines_by_slot: Mapping[int, list[int]]) -> np.ndarray:
    """The run table, padded to `num_draws`."""
    columns: tuple[list[int], ...] = tuple([] for _ in range(RUN_FIELDS))
    rows, lengths, forced_accepts, is_committed, mask_lines = columns
    end = 0
    for feed in feeds:
        end += len(feed.token_ids)
        if feed.num_draws:
            rows += range(end - feed.num_draws, end)
            lengths += [feed.num_draws] + [0] * (feed.num_draws - 1)
            forced_accepts += [feed.forced_accepts] * feed.num_draws
            is_committed += [feed.is_committed] * feed.num_draws
            mask_lines += lines_by_slot.get(feed.slot, ())
            mask_lines += [NO_MASK] * (len(rows) - len(mask_lines))
    lengths += [PADDING] * (num_draws - len(lengths))
    return _table(columns, num_draws)


def stage_following(feeds: Sequence[Feed], num_rows: int, tile_rows: int) -> tuple[np.ndarray, int]:
    """What a head needs beside the row table to follow a pass, and the number of tiles in it."""
    next_tokens: list[int] = []
    for feed in feeds:
        # What follows a decoding row is the target's token, whatever was drafted.
        is_decoding = feed.start == ON_DEVICE
        next_tokens += [ON_DEVICE] * len(feed.token_ids) if is_decoding else [*feed.token_ids[1:], feed.next_token]
    next_tokens += [ON_DEVICE] * (num_rows - len(next_tokens))
    starts, lengths = _tiles(feeds, tile_rows)
    return _table((next_tokens, starts, lengths), num_rows), len(starts)


def stage_drafting(feeds: Sequence[Feed], num_rows: int, padding_slot: int) -> np.ndarray:
    """The slots and depths of `DraftingRows`."""
    slots = [feed.slot for feed in feeds] + [padding_slot] * (num_rows - len(feeds))
    return _table((slots, [feed.next_drafts for feed in feeds]), num_rows)


def pinned_for(device: torch.device, values: Tensor) -> Tensor:
    """A copy from pinned memory does not make the host wait for the device."""
    return values.pin_memory() if device.type == "cuda" else values


def upload(target: Tensor, values: np.ndarray) -> None:
    target.copy_(pinned_for(target.device, torch.from_numpy(values)), non_blocking=True)


def to_device(values: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    return pinned_for(device, torch.tensor(values, dtype=dtype)).to(device, non_blocking=True)


def to_host(values: Tensor) -> Tensor:
    """A copy that is whole once the device has come this far."""
    return torch.empty(values.shape, dtype=values.dtype, pin_memory=values.is_cuda).copy_(values, non_blocking=True)


class SlotColumns:
    """Values of one type for each slot, in one tensor, so that a step's joins cost one upload."""

    def __init__(self, defaults: Sequence[float], num_slots: int, dtype: torch.dtype, device: torch.device) -> None:
        self._table = torch.tensor(defaults, dtype=dtype, device=device)[:, None].repeat(1, aligned(num_slots))
        self.columns = self._table.unbind()

    def set(self, slots: Tensor, values: Sequence[Sequence[float]]) -> None:
        self._table.index_copy_(1, slots, to_device(values, self._table.dtype, slots.device).T)


class DeviceTable:
    """A table at a fixed address, where graphs find it."""

    def __init__(self, num_fields: int, capacity: int, device: torch.device) -> None:
        self._num_fields = num_fields
        self._buffer = torch.zeros(num_fields * aligned(capacity), dtype=torch.int32, device=device)

    def upload(self, table: np.ndarray) -> None:
        upload(self._buffer[: table.size], table.reshape(-1))

    def fields(self, size: int) -> tuple[Tensor, ...]:
        return self._buffer[: self._num_fields * aligned(size)].view(self._num_fields, -1)[:, :size].unbind()
