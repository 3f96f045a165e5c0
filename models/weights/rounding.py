"""Quantizes a matrix to the nearest codes. Scales come from the whole, so every parallel layout has the same weights.

Only random weights, and a draft head's copy of the LM head, are rounded to 4 bits.
"""

import torch
from torch import Tensor

from ...kernels.linear.fp8_matrix import FP8, LARGEST, MIN_AMAX
from ...kernels.linear.weight_only.matrix import FP4_MAGNITUDES, SYMMETRIC_ZERO_POINT, Codes
from .layouts import Decoded, block_sizes, fp8_shard
from .quantization import Scheme


def round_shard(whole: Tensor, scheme: Scheme, rows: range, columns: range) -> Decoded:
    """`whole` is in float32."""
    sizes, own = (
        block_sizes(scheme.block, whole.shape),
        (slice(rows.start, rows.stop), slice(columns.start, columns.stop)),
    )
    padded = torch.nn.functional.pad(whole, (0, -whole.shape[1] % sizes[1], 0, -whole.shape[0] % sizes[0]))
    blocks = padded.view(len(padded) // sizes[0], sizes[0], -1, sizes[1])
    amax = blocks.abs().amax((1, 3)).clamp_(min=MIN_AMAX)

    def divided_by(scales: Tensor) -> Tensor:
        return blocks.div_(scales[:, None, :, None]).view_as(padded)[own]

    if scheme.encoding == "fp8":
        return fp8_shard(divided_by(scales := amax / LARGEST).to(FP8).contiguous(), scales, sizes, rows, columns)
    if scheme.encoding == "int4":
        scales = amax / (SYMMETRIC_ZERO_POINT - 1)
        codes, scales = divided_by(scales).round_().add_(SYMMETRIC_ZERO_POINT).byte(), scales[own[0]]
        zero_points = torch.full_like(scales, SYMMETRIC_ZERO_POINT, dtype=torch.uint8)
        return Codes("int4", codes, sizes[1], scales, zero_points if scheme.has_zero_points else None)
    scales = amax / FP4_MAGNITUDES[-1]
    if scheme.encoding == "mxfp4":
        scales = scales.log2_().ceil_().exp2_()
        return Codes("mxfp4", _nearest_fp4(divided_by(scales)), sizes[1], scales[own[0]])
    second = scales.max() / LARGEST
    scales = (scales / second).clamp_(1, LARGEST).to(FP8).float()
    codes = _nearest_fp4(divided_by(scales * second))
    return Codes("nvfp4", codes, sizes[1], scales[own[0]], output_scales=second.repeat(len(rows)))


def _nearest_fp4(values: Tensor) -> Tensor:
    magnitudes = torch.tensor(FP4_MAGNITUDES, device=values.device)
    midpoints = (magnitudes[1:] + magnitudes[:-1]) / 2
    return torch.bucketize(values.abs().contiguous(), midpoints, out_int32=True).byte() | (values < 0).byte() << 3
