"""Quantized weights in the layout that the weight-only kernels read.

A row is padded to chunks of 128 inputs. Each half of an int32 word holds several codes, one of each plane, and a plane
is a run of the chunk's inputs. So one shift and one mask turn a word into two neighbouring 16-bit values.
"""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..fp8_matrix import FP8, GROUP, Fp8Matrix
from ..matrix import QuantizedMatrix

CHUNK = GROUP
Encoding = Literal["int4", "nvfp4", "mxfp4", "fp8"]
_FP4_GROUP_SIZES = {"nvfp4": 16, "mxfp4": 32}
FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
SYMMETRIC_ZERO_POINT = 8
# Bounds the float32 copy of a matrix as large as an LM head.
_DEQUANTIZED_ROWS = 8192


class Format(NamedTuple):
    """A scale is e4m3 in NVFP4, an exponent in MXFP4, and float32 in FP8.

    In INT4 it has the activations' dtype. In 32 bits, its zero point is the upper half.
    """

    encoding: Encoding
    group_size: int
    scale_bits: int

    @classmethod
    def of(cls, encoding: Encoding, group_size: int, has_zero_points: bool) -> "Format":
        # A chunk's scales fill whole words, since Triton does not prefetch narrower loads.
        is_wide = has_zero_points or group_size == CHUNK
        return cls(encoding, group_size, 32 if is_wide else 16 if encoding == "int4" else 8)

    @property
    def code_bits(self) -> int:
        return 8 if self.encoding == "fp8" else 4

    def size_bytes(self, rows: int, columns: int) -> int:
        chunk_bits = CHUNK * self.code_bits + CHUNK // self.group_size * self.scale_bits
        return rows * (-(-columns // CHUNK) * chunk_bits // 8 + 4 * (self.encoding == "nvfp4"))


def shard_group_size(encoding: Encoding, group_size: int, width: int, own: range) -> int:
    """The most inputs, up to a chunk, that share a scale in the columns `own` of a matrix with `width` of them."""
    largest = _FP4_GROUP_SIZES.get(encoding, CHUNK)
    if group_size >= width:
        return largest
    # The length counts too, so that all ranks need the same memory.
    return math.gcd(largest, group_size, own.start, len(own) % width)


class Codes(NamedTuple):
    """A quantized matrix with a byte for each weight. Every checkpoint format is read into this."""

    encoding: Encoding
    codes: Tensor  # uint8 [outputs, inputs]
    group_size: int
    scales: Tensor  # float32 [outputs, groups]
    zero_points: Tensor | None = None  # uint8 [outputs, groups]; for INT4 that is not symmetric
    output_scales: Tensor | None = None  # float32 [outputs]; NVFP4's second scale

    @classmethod
    def of_fp8(cls, matrix: Fp8Matrix) -> "Codes":
        scales = matrix.scales.T.expand(-1, -(-matrix.shape[1] // CHUNK))
        return cls("fp8", matrix.values.view(torch.uint8), CHUNK, scales)

    def with_scales_of(self, own: range, width: int) -> "Codes":
        """`codes` are the columns `own` of a matrix with `width` of them, and the scales are still of all."""
        size = shard_group_size(self.encoding, self.group_size, width, own)
        groups = torch.arange(own.start, own.stop, size, device=self.codes.device) // self.group_size
        zero_points = None if self.zero_points is None else self.zero_points[:, groups]
        return self._replace(group_size=size, scales=self.scales[:, groups], zero_points=zero_points)

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        out = self.codes.new_empty(self.codes.shape, dtype=dtype)
        for first in range(0, len(out), _DEQUANTIZED_ROWS):
            rows = slice(first, first + _DEQUANTIZED_ROWS)
            values = self._values(rows).mul_(self._by_input(self.scales[rows]))
            out[rows] = values if self.output_scales is None else values.mul_(self.output_scales[rows, None])
        return out

    def _by_input(self, by_group: Tensor) -> Tensor:
        return by_group.repeat_interleave(self.group_size, 1)[:, : self.codes.shape[1]]

    def _values(self, rows: slice) -> Tensor:
        codes = self.codes[rows]
        if self.encoding == "fp8":
            return codes.view(FP8).float()
        if self.encoding == "int4":
            zero_points = SYMMETRIC_ZERO_POINT if self.zero_points is None else self._by_input(self.zero_points[rows])
            return codes.float().sub_(zero_points)
        magnitudes = torch.tensor(FP4_MAGNITUDES, device=codes.device)
        return torch.cat([magnitudes, -magnitudes])[codes.int()]

    def packed(self, dtype: torch.dtype) -> "WeightOnlyMatrix":
        """For activations in `dtype`, which has 16 bits."""
        form = Format.of(self.encoding, self.group_size, self.zero_points is not None)
        rows, width = self.codes.shape
        codes = pad(self.codes, (0, -width % CHUNK))
        planes = codes.reshape(rows, -1, 16 // form.code_bits, 8 * form.code_bits).mT
        in_bytes = planes if form.code_bits == 8 else planes[..., 0::2] | planes[..., 1::2] << 4
        scales = _encode_scales(self, form, dtype)
        scales = pad(scales, (0, codes.shape[1] // self.group_size - scales.shape[1]))
        return WeightOnlyMatrix(
            form, width, dtype, _as_words(in_bytes), _as_words(scales).T.contiguous(), self.output_scales
        )


def _as_words(rows: Tensor) -> Tensor:
    return rows.contiguous().view(-1).view(torch.int32).view(len(rows), -1)


def exponents_to_scales(exponents: Tensor) -> Tensor:
    """MXFP4's scales, 2^(byte - 127). A byte of 0 gives 0, as it would in a 16-bit product."""
    return (exponents.int() << 23).view(torch.float32)


def _encode_scales(codes: Codes, form: Format, dtype: torch.dtype) -> Tensor:
    """As integers of `form.scale_bits`."""
    if form.encoding == "nvfp4":
        return codes.scales.to(FP8).view(torch.uint8)
    if form.encoding == "mxfp4":
        return (codes.scales.view(torch.int32) >> 23).to(torch.uint8)
    if form.encoding == "fp8":
        return codes.scales.contiguous().view(torch.int32)
    scales = codes.scales.to(dtype).view(torch.int16)
    if form.scale_bits == 16:
        return scales
    zero_points = SYMMETRIC_ZERO_POINT if codes.zero_points is None else codes.zero_points.int()
    return scales.int() & 0xFFFF | zero_points << 16


def _decode_scales(words: Tensor, form: Format, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """The scales in float32, and the zero points."""
    if form.encoding == "nvfp4":
        return words.view(FP8).float(), None
    if form.encoding == "mxfp4":
        return exponents_to_scales(words.view(torch.uint8)), None
    if form.encoding == "fp8":
        return words.view(torch.float32), None
    if form.scale_bits == 16:
        return words.view(dtype).float(), None
    return words.view(dtype)[:, 0::2].float(), (words >> 16).to(torch.uint8)


@dataclass(frozen=True)
class WeightOnlyMatrix(QuantizedMatrix):
    format: Format
    width: int
    dtype: torch.dtype  # of the activations
    words: Tensor  # int32 [..., outputs, words of all chunks]
    scales: Tensor  # int32 [..., scale words of all chunks, outputs]
    output_scales: Tensor | None = None  # float32 [..., outputs]

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.words.shape[:-1], self.width

    @property
    def kind(self) -> Hashable:
        return self.format

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.words, self.scales, *([] if self.output_scales is None else [self.output_scales])

    @property
    def layout(self) -> dict[str, int | str]:
        """The kernels' arguments that describe it."""
        encoding, group_size, scale_bits = self.format
        sizes = {"COLUMNS": self.shape[-2], "WIDTH": self.width}
        return {**sizes, "ENCODING": encoding, "GROUP_SIZE": group_size, "SCALE_BITS": scale_bits}

    def with_tensors(self, tensors: Iterable[Tensor]) -> "WeightOnlyMatrix":
        return WeightOnlyMatrix(self.format, self.width, self.dtype, *tensors)

    def __getitem__(self, outputs: slice | list[int]) -> "WeightOnlyMatrix":
        output_scales = None if self.output_scales is None else self.output_scales[outputs]
        scales = self.scales[:, outputs].contiguous()
        return replace(self, words=self.words[outputs], scales=scales, output_scales=output_scales)

    def followed_by(self, others: Sequence["WeightOnlyMatrix"]) -> "WeightOnlyMatrix":
        by_tensor = zip(*(part.tensors for part in (self, *others)), strict=True)
        return self.with_tensors(map(torch.cat, by_tensor, (0, 1, 0)))

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        if self.words.dim() == 3:
            return torch.stack([each.dequantized(dtype) for each in self.experts()])
        form, planes = self.format, self.words.view(torch.uint8)
        if form.code_bits == 4:
            planes = torch.stack([planes & 0xF, planes >> 4], -1)
        codes = planes.view(len(planes), -1, 8 * form.code_bits, 16 // form.code_bits).mT.flatten(1)[:, : self.width]
        scales, zero_points = _decode_scales(_as_words(self.scales.T), form, self.dtype)
        return Codes(form.encoding, codes, form.group_size, scales, zero_points, self.output_scales).dequantized(dtype)
