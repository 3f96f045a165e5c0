"""Where a tensor is in a checkpoint. Weights that are published in two forms are mapped to one."""

import math
import re
from collections.abc import Container, Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from ..errors import StartupError
from .quantization import BACKBONES

# A slice for each leading axis of a tensor.
Part = tuple[slice, ...]
ALL = slice(None)
# By their names in safetensors.
DTYPES = {
    **{"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "U8": torch.uint8},
    "F8_E4M3": torch.float8_e4m3fn,
}

_BODY = re.compile(f"^({'|'.join(map(re.escape, BACKBONES[1:]))})")
_PACKED = re.compile(r"\b(weight_packed|qweight)$")
_GPT_OSS = re.compile(r"(.+\.experts)\.(gate_up_proj|down_proj)(_blocks|_scales)?")
_STACK = re.compile(r"(.+)\.(?:(experts\.gate_up_proj|input_linear\.weight)|experts\.down_proj|output_linear\.weight)")


def ranges_of(shape: tuple[int, ...], part: Part) -> tuple[range, range]:
    """A matrix's rows and columns in `part`."""
    rows, columns, *_ = *part, ALL, ALL
    return range(shape[0])[rows], range(shape[1])[columns]


class Span(NamedTuple):
    path: Path
    offset: int
    size_bytes: int

    def cut(self, first: int, count: int, total: int) -> "Span":
        """`count` of its `total` equal parts, from `first` on."""
        part_bytes = self.size_bytes // total
        return Span(self.path, self.offset + first * part_bytes, count * part_bytes)


class Stored(NamedTuple):
    key: str
    shape: tuple[int, ...]
    dtype: str
    span: Span
    is_transposed: bool = False  # the file holds this matrix column by column

    def rows(self, part: Part) -> "Stored":
        """The rows that hold `part`. They are contiguous in the file."""
        if not part or part[0] == ALL or self.is_transposed:
            return self
        rows = range(self.shape[0])[part[0]]
        span = self.span.cut(rows.start, len(rows), self.shape[0])
        return Stored(self.key, (len(rows), *self.shape[1:]), self.dtype, span)


def _gpt_oss_experts(match: re.Match[str], stored: Stored) -> Iterator[tuple[str, Stored]]:
    """In MXFP4 a row is cut into blocks. Otherwise an expert's matrix is [inputs, outputs]."""
    (prefix, matrix, suffix), (count, first, *rest) = match.groups(), stored.shape
    shape = (first, math.prod(rest)) if suffix else (math.prod(rest), first)
    for expert in range(count):
        own = Stored(stored.key, shape, stored.dtype, stored.span.cut(expert, 1, count), is_transposed=not suffix)
        yield f"{prefix}.{expert}.{matrix}.{'weight_scale' if suffix == '_scales' else 'weight'}", own


def by_usual_names(stored: Stored, keys: Container[str]) -> Iterator[tuple[str, Stored]]:
    """Our names: the backbone is `model`, a packed weight is `weight` too, and each expert has its own matrices.

    `keys` are all that the checkpoint holds.
    """
    name = _PACKED.sub("weight", _BODY.sub(BACKBONES[0], stored.key)).removeprefix("language_model.")
    name = name.replace(".attention_sink_bias", ".sinks")
    # Other families' stacks have the same names as gpt-oss's, but no biases.
    if (
        len(shape := stored.shape) >= 3
        and (match := _GPT_OSS.fullmatch(name))
        and f"{match[1]}.{match[2]}_bias" in keys
    ):
        yield from _gpt_oss_experts(match, stored)
        return
    if len(shape) != 3 or not (match := _STACK.fullmatch(name)):
        yield name, stored
        return
    if stored.dtype.startswith(("F8", "U8")):
        kind = "4 bits" if stored.dtype == "U8" else "FP8"
        raise StartupError(f"weight {stored.key} stacks experts in {kind}. Use a checkpoint with a matrix for each.")
    matrices = ("gate_proj", "up_proj") if match[2] else ("down_proj",)
    rows, odd = divmod(shape[1], len(matrices))
    for expert in range(shape[0]):
        for place, matrix in enumerate(matrices):
            num_rows = rows + odd * place
            span = stored.span.cut(expert * shape[1] + place * rows, num_rows, shape[0] * shape[1])
            own = Stored(stored.key, (num_rows, shape[2]), stored.dtype, span)
            yield f"{match[1]}.experts.{expert}.{matrix}.weight", own
