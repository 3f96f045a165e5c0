"""The causal conv1d before a recurrent layer's scan, and the ring buffers of recent inputs to both."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import pdl
from ..activation import sigmoid_torch
from ..attention.metadata import AttentionMetadata, LayerState
from ..dispatch import by_device

_BLOCK = 1024


class ConvWeights(NamedTuple):
    taps: Tensor  # [taps, channels]; the last tap is for the current position
    bias: Tensor | None


def convolve_torch(
    raw: Tensor, gates: Tensor, weights: ConvWeights, state: LayerState, batch: AttentionMetadata
) -> Tensor:
    """SiLU of the convolution over `raw`'s first channels, with `gates` appended unchanged."""
    assert batch.runs is not None
    (num_taps, channels), kept = weights.taps.shape, state.conv_inputs.shape[1]
    request_indices, own = torch.where(batch.runs.distances >= 0, batch.request_indices, 0), raw[:, :channels]
    total = torch.zeros_like(own, dtype=torch.float32)
    for back, tap in zip(range(num_taps - 1, -1, -1), weights.taps.float(), strict=True):
        earlier = state.conv_inputs[request_indices, (batch.positions - back) % kept]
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
    conv_inputs: tl.tensor,
    request_indices: tl.tensor,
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
        pdl.wait()
        return
    request_index, position, offset = (
        tl.load(request_indices + row).to(tl.int64),
        tl.load(positions + row),
        tl.load(offsets + row),
    )
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = channels < CHANNELS
    loaded = ()
    for back in tl.static_range(TAPS):
        earlier = conv_inputs + (request_index * KEPT + (position + KEPT - back) % KEPT) * CHANNELS
        kept = tl.load(earlier + channels, mask=inside & (offset < back) & (position >= back), other=0.0)
        loaded += ((kept, tl.load(taps + (TAPS - 1 - back) * CHANNELS + channels, mask=inside)),)  # type: ignore[assignment]
    pdl.wait_and_launch_next()
    total = tl.zeros([BLOCK], tl.float32)
    for back in tl.static_range(TAPS - 1, -1, -1):
        own = tl.load(raw + (row - back) * RAW_WIDTH + channels, mask=inside & (offset >= back), other=0.0)
        total += (own + loaded[back][0]).to(tl.float32) * loaded[back][1].to(tl.float32)
    if bias is not None:
        total += tl.load(bias + channels, mask=inside).to(tl.float32)
    line = out + row * (CHANNELS + GATES)
    tl.store(line + channels, (total * tl.sigmoid(total)).to(out.dtype.element_ty), mask=inside)
    tl.store(line + CHANNELS + channels, tl.load(gates + row * GATES + channels, channels < GATES), channels < GATES)


def convolve_triton(
    raw: Tensor, gates: Tensor, weights: ConvWeights, state: LayerState, batch: AttentionMetadata
) -> Tensor:
    assert batch.runs is not None
    (rows, raw_width), (_, kept, width) = raw.shape, state.scan_inputs.shape
    out = raw.new_empty(rows, width)
    _convolve[(rows, triton.cdiv(weights.taps.shape[1], _BLOCK))](
        raw,
        gates,
        weights.taps,
        weights.bias,
        state.conv_inputs,
        batch.request_indices,
        batch.positions,
        batch.runs.offsets,
        batch.runs.distances,
        out,
        RAW_WIDTH=raw_width,
        GATES=gates.shape[1],
        TAPS=weights.taps.shape[0],
        CHANNELS=weights.taps.shape[1],
        KEPT=kept,
        BLOCK=_BLOCK,
        launch_pdl=pdl.has_pdl(raw.device),
    )
    return out


def save_inputs_torch(raw: Tensor, mixed: Tensor, state: LayerState, batch: AttentionMetadata) -> None:
    """Saves each request's last rows in the ring buffers. Call it after the scan, which reads the old entries."""
    assert batch.runs is not None
    _, kept, channels = state.conv_inputs.shape
    rows = (batch.runs.distances >= 0) & (batch.runs.distances < kept)
    places = (batch.request_indices[rows], batch.positions[rows] % kept)
    state.conv_inputs[places], state.scan_inputs[places] = raw[rows, :channels], mixed[rows]


@triton.jit
def _save_inputs(
    raw: tl.tensor,
    mixed: tl.tensor,
    state: LayerState,
    request_indices: tl.tensor,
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
    place = tl.load(request_indices + row).to(tl.int64) * KEPT + tl.load(positions + row) % KEPT
    pdl.wait_and_launch_next()
    if (distance >= 0) & (distance < KEPT):
        dims = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        is_channel, inside = dims < CHANNELS, dims < WIDTH
        tl.store(
            state.conv_inputs + place * CHANNELS + dims, tl.load(raw + row * RAW_WIDTH + dims, is_channel), is_channel
        )
        tl.store(state.scan_inputs + place * WIDTH + dims, tl.load(mixed + row * WIDTH + dims, inside), inside)


def save_inputs_triton(raw: Tensor, mixed: Tensor, state: LayerState, batch: AttentionMetadata) -> None:
    assert batch.runs is not None
    _save_inputs[(len(raw), triton.cdiv(mixed.shape[1], _BLOCK))](
        raw,
        mixed,
        state,
        batch.request_indices,
        batch.positions,
        batch.runs.distances,
        RAW_WIDTH=raw.shape[1],
        WIDTH=mixed.shape[1],
        KEPT=state.conv_inputs.shape[1],
        CHANNELS=state.conv_inputs.shape[2],
        BLOCK=_BLOCK,
        launch_pdl=pdl.has_pdl(raw.device),
    )


convolve = by_device(convolve_triton, convolve_torch)
save_inputs = by_device(save_inputs_triton, save_inputs_torch)
