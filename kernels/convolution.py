"""The short causal convolution before a recurrent layer's scan, and the recent lines that both read again."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .activation import sigmoid_torch
from .dispatch import by_device
from .paged import LayerState, PagedBatch

_BLOCK = 1024


class Filter(NamedTuple):
    taps: Tensor  # [taps, channels]; the last is the row's own
    bias: Tensor | None


def convolve_torch(raw: Tensor, gates: Tensor, weights: Filter, state: LayerState, batch: PagedBatch) -> Tensor:
    """The SiLU of the convolution of `raw`'s first channels, with `gates` beside it as they are."""
    assert batch.runs is not None
    (num_taps, channels), kept = weights.taps.shape, state.raw_lines.shape[1]
    slots, own = torch.where(batch.runs.distances >= 0, batch.slots, 0), raw[:, :channels]
    total = torch.zeros_like(own, dtype=torch.float32)
    for back, tap in zip(range(num_taps - 1, -1, -1), weights.taps.float(), strict=True):
        earlier = state.raw_lines[slots, (batch.positions - back) % kept]
        lines = torch.where((batch.runs.offsets >= back)[:, None], own.roll(back, 0), earlier)
        total += torch.where((batch.positions >= back)[:, None], lines, 0) * tap
    if weights.bias is not None:
        total += weights.bias
    return torch.cat([(sigmoid_torch(total) * total).to(raw.dtype), gates], 1)


@triton.jit
def _convolve(
    raw: tl.tensor,
    gates: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    raw_lines: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    offsets: tl.tensor,
    distances: tl.tensor,
    out: tl.tensor,
    RAW_WIDTH: tl.constexpr,
    GATES: tl.constexpr,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    KEPT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if tl.load(distances + row) < 0:
        return
    slot, position, offset = tl.load(slots + row).to(tl.int64), tl.load(positions + row), tl.load(offsets + row)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = channels < CHANNELS
    total = tl.zeros([BLOCK], tl.float32)
    for back in tl.static_range(TAPS - 1, -1, -1):
        earlier = raw_lines + (slot * KEPT + (position + KEPT - back) % KEPT) * CHANNELS
        own = tl.load(raw + (row - back) * RAW_WIDTH + channels, mask=inside & (offset >= back), other=0.0)
        own += tl.load(earlier + channels, mask=inside & (offset < back) & (position >= back), other=0.0)
        tap = tl.load(taps + (TAPS - 1 - back) * CHANNELS + channels, mask=inside)
        total += own.to(tl.float32) * tap.to(tl.float32)
    if bias is not None:
        total += tl.load(bias + channels, mask=inside).to(tl.float32)
    line = out + row * (CHANNELS + GATES)
    tl.store(line + channels, (total * tl.sigmoid(total)).to(out.dtype.element_ty), mask=inside)
    tl.store(line + CHANNELS + channels, tl.load(gates + row * GATES + channels, channels < GATES), channels < GATES)


def convolve_triton(raw: Tensor, gates: Tensor, weights: Filter, state: LayerState, batch: PagedBatch) -> Tensor:
    assert batch.runs is not None
    (rows, raw_width), (_, kept, width) = raw.shape, state.mixed_lines.shape
    out = raw.new_empty(rows, width)
    _convolve[(rows, triton.cdiv(weights.taps.shape[1], _BLOCK))](
        *(
            raw,
            gates,
            *weights,
            state.raw_lines,
            batch.slots,
            batch.positions,
            batch.runs.offsets,
            batch.runs.distances,
        ),
        *(out, raw_width, gates.shape[1], *weights.taps.shape, kept, _BLOCK),
    )
    return out


def keep_lines_torch(raw: Tensor, mixed: Tensor, state: LayerState, batch: PagedBatch) -> None:
    """Those of each request's last rows. Only once the scan has read the lines that they replace."""
    assert batch.runs is not None
    _, kept, channels = state.raw_lines.shape
    rows = (batch.runs.distances >= 0) & (batch.runs.distances < kept)
    places = (batch.slots[rows], batch.positions[rows] % kept)
    state.raw_lines[places], state.mixed_lines[places] = raw[rows, :channels], mixed[rows]


@triton.jit
def _keep_lines(
    raw: tl.tensor,
    mixed: tl.tensor,
    state: LayerState,
    slots: tl.tensor,
    positions: tl.tensor,
    distances: tl.tensor,
    RAW_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    KEPT: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    distance = tl.load(distances + row)
    if (distance >= 0) & (distance < KEPT):
        place = tl.load(slots + row).to(tl.int64) * KEPT + tl.load(positions + row) % KEPT
        dims = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        is_channel, inside = dims < CHANNELS, dims < WIDTH
        tl.store(
            state.raw_lines + place * CHANNELS + dims, tl.load(raw + row * RAW_WIDTH + dims, is_channel), is_channel
        )
        tl.store(state.mixed_lines + place * WIDTH + dims, tl.load(mixed + row * WIDTH + dims, inside), inside)


def keep_lines_triton(raw: Tensor, mixed: Tensor, state: LayerState, batch: PagedBatch) -> None:
    assert batch.runs is not None
    _keep_lines[(len(raw), triton.cdiv(mixed.shape[1], _BLOCK))](
        *(raw, mixed, state, batch.slots, batch.positions, batch.runs.distances),
        *(raw.shape[1], mixed.shape[1], *state.raw_lines.shape[1:], _BLOCK),
    )


convolve = by_device(convolve_triton, convolve_torch)
keep_lines = by_device(keep_lines_triton, keep_lines_torch)
