"""Loads quantised weights from a checkpoint, or quantizes them at start-up, in the form that the device multiplies."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

import torch
from torch import Tensor

from ...kernels.linear import fp8_gemm
from ...kernels.linear.fp8_matrix import Fp8Matrix
from ...kernels.linear.matrix import Matrix, concat_outputs
from ...kernels.linear.weight_only import layer as weight_only
from ...kernels.linear.weight_only.matrix import Codes
from ..parallel.state import ParallelState
from .checkpoint import Checkpoint, RandomWeights, WeightRead, Weights, can_pack
from .layouts import Decoded, Layout, find_layout
from .quantization import QuantizationSpec, Scheme
from .rounding import round_shard
from .stored import ALL, DTYPES, Part, Span, ranges_of

# Activations are not quantized or have dynamic scales, and a symmetric scheme's zero points are 0.
_UNUSED = (*(f".{kind}_scale" for kind in ("input", "input_global", "activation", "output")), "_zero_point")
_ROUNDED_ROWS = 8192


def _dequantized(matrix: Decoded, dtype: torch.dtype) -> Tensor:
    return matrix.to(dtype) if isinstance(matrix, Tensor) else matrix.dequantized(dtype)


def _with_own_scales(matrix: Decoded, columns: range, width: int) -> Decoded:
    return matrix.with_scales_of(columns, width) if isinstance(matrix, Codes) else matrix


def _for_gemms(matrix: Decoded, weights: Weights) -> Matrix:
    """The smallest form that the device has a GEMM for."""
    if isinstance(matrix, Fp8Matrix) and fp8_gemm.has_fp8_gemm(weights.device, weights.dtype):
        return matrix
    if weight_only.has_weight_only_gemm(weights.device, weights.dtype):
        if isinstance(matrix, Fp8Matrix):
            return Codes.of_fp8(matrix).packed(weights.dtype)
        if isinstance(matrix, Codes) and can_pack(matrix.encoding, matrix.group_size, matrix.codes.shape[1]):
            return matrix.packed(weights.dtype)
    return _dequantized(matrix, weights.dtype)


class QuantizedCheckpoint(Checkpoint):
    """A tensor's own name and type say whether it is quantised."""

    def __init__(
        self, spec: QuantizationSpec, folder: Path, dtype: torch.dtype, device: torch.device, parallel: ParallelState
    ) -> None:
        super().__init__(folder, dtype, device, parallel)
        self._spec = spec
        self._layouts: dict[str, Layout | None] = {}

    def _layout(self, name: str) -> Layout | None:
        if name not in self._layouts:
            self._layouts[name] = find_layout(name, self._headers, self._spec)
        return self._layouts[name]

    def check(self, shapes: dict[str, tuple[int, ...]], is_unused: Callable[[str], bool]) -> None:
        def is_known(name: str) -> bool:
            layer, dot, kind = name.rpartition(".")
            weight = f"{layer}{dot}weight"
            layout = self._layout(weight) if weight in shapes else None
            is_in_layout = layout is not None and kind in (*layout.spare, *layout.parts(range(0), range(0)))
            return is_in_layout or is_unused(name) or is_unused(weight) or name.endswith(_UNUSED)

        super().check(shapes, is_known)

    def _checked_shape(self, name: str) -> tuple[int, ...]:
        return layout.shape if (layout := self._layout(name)) else super()._checked_shape(name)

    def _spans_of(self, read: WeightRead) -> Iterator[Span]:
        if layout := self._layout(read.name):
            for kind, part in layout.parts(*ranges_of(layout.shape, read.part)).items():
                yield self._headers[layout.prefix + kind].rows(part).span
        else:
            yield from super()._spans_of(read)

    def take(self, name: str, *shape: int, dtype: torch.dtype | None = None, part: Part = ()) -> Tensor:
        if layout := self._layout(name):
            return _dequantized(self._read(layout, part), dtype or self.dtype)
        return super().take(name, *shape, dtype=dtype, part=part)

    def take_matrix(self, name: str, *shape: int, part: Part = ()) -> Matrix:
        if layout := self._layout(name):
            return _for_gemms(self._read(layout, part), self)
        return super().take(name, *shape, part=part)

    def _read(self, layout: Layout, part: Part) -> Decoded:
        (rows, columns), tensors = ranges_of(layout.shape, part), {}
        for kind, own in layout.parts(rows, columns).items():
            stored = self._headers[name := layout.prefix + kind]
            # A slice that is not ALL costs a copy on the host.
            own = tuple(ALL if each == slice(0, size) else each for each, size in zip(own, stored.shape, strict=False))
            tensors[kind] = super().take(name, dtype=DTYPES[stored.dtype], part=own)
        return _with_own_scales(layout.decode(tensors, rows, columns), columns, layout.shape[1])


class QuantizedAtLoad(Weights):
    def __init__(self, source: Weights, spec: QuantizationSpec) -> None:
        self.device, self.dtype, self.parallel = source.device, source.dtype, source.parallel
        self.source, self._spec = source, spec

    def reading_ahead(self, reads: Iterable[WeightRead]) -> AbstractContextManager[None]:
        return self.source.reading_ahead(read._replace(part=()) if read.is_matrix else read for read in reads)

    def take(self, name: str, *shape: int, dtype: torch.dtype | None = None, part: Part = ()) -> Tensor:
        return self.source.take(name, *shape, dtype=dtype, part=part)

    def take_matrix(self, name: str, *shape: int, part: Part = ()) -> Matrix:
        if not (scheme := self._spec.scheme_of(name)):
            return self.take(name, *shape, part=part)
        rows, columns = ranges_of(shape, part)
        shard = round_shard(self.take(name, *shape, dtype=torch.float32), scheme, rows, columns)
        return _for_gemms(_with_own_scales(shard, columns, shape[1]), self)


def quantized_copy(matrix: Tensor, scheme: Scheme, weights: Weights) -> Matrix:
    """A slice at a time, since rounding takes several copies in float32."""
    slices = (each.to(torch.float32, copy=True) for each in matrix.split(_ROUNDED_ROWS))
    rounded = (round_shard(each, scheme, *map(range, each.shape)) for each in slices)
    return concat_outputs([_for_gemms(each, weights) for each in rounded], weights.dtype)


def holds(weights: Weights, name: str) -> bool:
    """Whether they come from a checkpoint with that tensor."""
    source = weights.source if isinstance(weights, QuantizedAtLoad) else weights
    return isinstance(source, Checkpoint) and name in source.names


def open_checkpoint(
    spec: QuantizationSpec | None, folder: Path, dtype: torch.dtype, device: torch.device, parallel: ParallelState
) -> Checkpoint:
    if spec and spec.is_stored:
        return QuantizedCheckpoint(spec, folder, dtype, device, parallel)
    return Checkpoint(folder, dtype, device, parallel)


def open_source(
    spec: QuantizationSpec | None,
    folder: Path | None,
    dtype: torch.dtype,
    device: torch.device,
    parallel: ParallelState,
    check: Callable[[Checkpoint], None],
) -> Weights:
    """The checkpoint in `folder`, once `check` has passed it, or random weights without one."""
    source: Weights = RandomWeights(dtype, device, parallel)
    if folder:
        check(source := open_checkpoint(spec, folder, dtype, device, parallel))
    return QuantizedAtLoad(source, spec) if spec and not (folder and spec.is_stored) else source
