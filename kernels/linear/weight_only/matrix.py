"""Quantized weights in the layout that the weight-only kernels read.

A row is padded to chunks of 128 inputs. Each half of an int32 word holds several codes, one of each plane, and a plane
is a run of the chunk's inputs. So a shift and a mask turn a word into two neighbouring 16-bit values.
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
# A half word holds its planes' FP4 magnitudes in bits 0 to 11, and their signs here. Two planes then reach their
# places in a bfloat16 with one mask.
FP4_SIGN_BITS = (14, 12, 15, 13)
# An FP4 scale is relative to its output's, and is kept as the upper byte of an unsigned float16 of this many times it.
# The factor makes up for a code's bits being read with float16's exponent bias.
_FP4_SCALE_GAIN = 2.0**14
SYMMETRIC_ZERO_POINT = 8
# Bounds the float32 copy of a matrix as large as an LM head.
_DEQUANTIZED_ROWS = 8192


class Format(NamedTuple):
    """A scale is an unsigned e5m3 in FP4, and float32 in FP8.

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
        return rows * (-(-columns // CHUNK) * chunk_bits // 8 + 4 * (self.encoding in _FP4_GROUP_SIZES))


class KernelLayout(NamedTuple):
    """What the kernels are compiled for."""

    columns: int
    width: int
    encoding: Encoding
    group_size: int
    scale_bits: int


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
        own, width = self._with_relative_scales() if self.encoding in _FP4_GROUP_SIZES else self, self.codes.shape[1]
        codes = pad(own.codes, (0, -width % CHUNK))
        planes = codes.reshape(len(codes), -1, 16 // form.code_bits, 8 * form.code_bits).unbind(2)
        scales = _encode_scales(own, form, dtype)
        scales = pad(scales, (0, codes.shape[1] // self.group_size - scales.shape[1]))
        words = _as_words(_join_planes(planes, self.encoding))
        return WeightOnlyMatrix(form, width, dtype, words, _as_words(scales).T.contiguous(), own.output_scales)

    def _with_relative_scales(self) -> "Codes":
        """The same weights, with scales below 2. A group under 2^-28 of its output's largest becomes 0."""
        largest = exponents_to_scales(self.scales.amax(1).view(torch.int32) >> 23).clamp_(min=torch.finfo().tiny)
        scales = self.scales / largest[:, None]
        is_kept = scales * _FP4_SCALE_GAIN >= torch.finfo(torch.float16).tiny
        output_scales = largest if self.output_scales is None else largest * self.output_scales
        codes = self.codes * self._by_input(is_kept)
        return self._replace(codes=codes, scales=scales * is_kept, output_scales=output_scales)


def _join_planes(planes: Sequence[Tensor], encoding: Encoding) -> Tensor:
    """From a byte for each code, to half words."""
    halves = torch.zeros_like(planes[0], dtype=torch.int16)
    for number, plane in enumerate(map(Tensor.short, planes)):
        if encoding in _FP4_GROUP_SIZES:
            halves |= (plane & 7) << 3 * number | plane >> 3 << FP4_SIGN_BITS[number]
        else:
            halves |= plane << 16 // len(planes) * number
    return halves


def _split_planes(halves: Tensor, form: Format) -> list[Tensor]:
    if form.encoding in _FP4_GROUP_SIZES:
        return [halves >> 3 * number & 7 | (halves >> sign & 1) << 3 for number, sign in enumerate(FP4_SIGN_BITS)]
    return [halves >> shift & (1 << form.code_bits) - 1 for shift in range(0, 16, form.code_bits)]


def _as_words(rows: Tensor) -> Tensor:
    return rows.contiguous().view(-1).view(torch.int32).view(len(rows), -1)


def exponents_to_scales(exponents: Tensor) -> Tensor:
    """MXFP4's scales, 2^(byte - 127). A byte of 0 gives 0, as it would in a 16-bit product."""
    return (exponents.int() << 23).view(torch.float32)


def _encode_scales(codes: Codes, form: Format, dtype: torch.dtype) -> Tensor:
    """As integers of `form.scale_bits`."""
    if form.encoding in _FP4_GROUP_SIZES:
        return ((codes.scales * _FP4_SCALE_GAIN).half().view(torch.int16) >> 7).to(torch.uint8)
    if form.encoding == "fp8":
        return codes.scales.contiguous().view(torch.int32)
    scales = codes.scales.to(dtype).view(torch.int16)
    if form.scale_bits == 16:
        return scales
    zero_points = SYMMETRIC_ZERO_POINT if codes.zero_points is None else codes.zero_points.int()
    return scales.int() & 0xFFFF | zero_points << 16


def _decode_scales(words: Tensor, form: Format, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """The scales in float32, and the zero points."""
    if form.encoding in _FP4_GROUP_SIZES:
        return (words.view(torch.uint8).short() << 7).view(torch.float16).float() / _FP4_SCALE_GAIN, None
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
    def layout(self) -> KernelLayout:
        return KernelLayout(self.shape[-2], self.width, *self.format)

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
        form = self.format
        planes = _split_planes(self.words.view(torch.int16).unflatten(1, (-1, 8 * form.code_bits)), form)
        codes = torch.stack([*map(Tensor.byte, planes)], 2).flatten(1)[:, : self.width]
        scales, zero_points = _decode_scales(_as_words(self.scales.T), form, self.dtype)
        return Codes(form.encoding, codes, form.group_size, scales, zero_points, self.output_scales).dequantized(dtype)
