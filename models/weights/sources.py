"""Loads FP8 weights from a checkpoint, or quantizes them at start-up. Without FP8 GEMMs they are dequantized."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

import torch
from torch import Tensor

from ...kernels.linear import fp8_gemm
from ...kernels.linear.fp8_matrix import FP8, GROUP, LARGEST, Fp8Matrix
from ...kernels.linear.matrix import Matrix, as_dtype
from ..errors import StartupError
from ..parallel.state import ParallelState
from .checkpoint import ADVICE, FLOAT_TYPES, Checkpoint, RandomWeights, WeightRead, Weights
from .quantization import PER_CHANNEL, PER_TENSOR, QuantizationSpec
from .stored import ALL, Part, Span

_FP8 = "F8_E4M3"
# Both multiply the weight, in spite of the second's name.
_SCALES = ("_scale", "_scale_inv")
# Activation scales are dynamic, the KV cache is not quantized, and a symmetric scheme's zero points are 0.
_UNUSED = (
    *(f".{kind}_scale" for kind in ("input", "activation", "output", "q", "k", "v", "kv", "prob")),
    "_zero_point",
)


class Fp8Checkpoint(Checkpoint):
    """A tensor's own type says whether it is quantised, so the config's lists of ignored layers are not needed."""

    def __init__(
        self, spec: QuantizationSpec, folder: Path, dtype: torch.dtype, device: torch.device, parallel: ParallelState
    ) -> None:
        super().__init__(folder, dtype, device, parallel)
        self._blocks = [*filter(None, [spec.block]), PER_TENSOR, PER_CHANNEL]

    def check(self, shapes: dict[str, tuple[int, ...]], is_unused: Callable[[str], bool]) -> None:
        def is_known(name: str) -> bool:
            weight = name.removesuffix("_inv").removesuffix("_scale")
            is_scale = weight in shapes and self._is_fp8(weight)
            return is_unused(name) or is_unused(weight) or is_scale or name.endswith(_UNUSED)

        super().check(shapes, is_known)

    def _check_type(self, name: str) -> None:
        if self._is_fp8(name):
            self._scale_of(name)
        else:
            super()._check_type(name)

    def _is_fp8(self, name: str) -> bool:
        return name in self._headers and self._headers[name].dtype == _FP8

    def _scale_of(self, name: str) -> tuple[str, tuple[int, ...]]:
        """The scale's name, and the rows and columns that share one of its values."""
        shape, found = self._headers[name].shape, [name + each for each in _SCALES if name + each in self._headers]
        if len(shape) != 2:
            raise StartupError(f"weight {name} is FP8 but no matrix. Use a checkpoint that leaves it unquantised.")
        if len(found) != 1:
            wanted = " or ".join(name + each for each in _SCALES)
            raise StartupError(f"{self._folder} must hold one scale, {wanted}, and has {len(found)}. {ADVICE}")
        scale_shape, scale_type = self._headers[found[0]].shape, self._headers[found[0]].dtype
        if scale_type not in FLOAT_TYPES:
            raise StartupError(f"scale {found[0]} is of type {scale_type}. Use scales of 16 or 32 bits.")
        for block in self._blocks:
            sizes = _block_sizes(block, shape)
            # A tensor's or a channel's scale may lack its axes of length 1.
            if (*scale_shape, 1, 1)[: max(2, len(scale_shape))] == tuple(map(_count_blocks, shape, sizes)):
                return found[0], sizes
        raise StartupError(
            f"scale {found[0]} has shape {scale_shape}, which fits its weight's {shape} neither by tensor, by channel "
            f"nor by the config's block size. {ADVICE}"
        )

    def _spans_of(self, read: WeightRead) -> Iterator[Span]:
        if self._is_fp8(read.name):
            yield self._headers[self._scale_of(read.name)[0]].span
        yield from super()._spans_of(read)

    def take(self, name: str, *shape: int, dtype: torch.dtype | None = None, part: Part = ()) -> Tensor:
        if not self._is_fp8(name):
            return super().take(name, *shape, dtype=dtype, part=part)
        return as_dtype(self._read(name, part, dtype or self.dtype), dtype or self.dtype)

    def take_matrix(self, name: str, *shape: int, part: Part = ()) -> Matrix:
        if self._is_fp8(name) and fp8_gemm.has_fp8_gemm(self.device, self.dtype):
            return self._read(name, part, self.dtype)
        return self.take(name, *shape, part=part)

    def _read(self, name: str, part: Part, dtype: torch.dtype) -> Matrix:
        whole, (scale_name, sizes) = self._headers[name].shape, self._scale_of(name)
        scales = super().take(scale_name, dtype=torch.float32).view(*map(_count_blocks, whole, sizes))
        return _with_scales(super().take(name, dtype=FP8, part=part), scales, sizes, whole, part, dtype)


class OnlineFp8(Weights):
    """Quantizes weights at load. Scales come from the whole matrix, so every parallel layout has the same weights."""

    def __init__(self, source: Weights, block: tuple[int, int]) -> None:
        self.device, self.dtype, self.parallel = source.device, source.dtype, source.parallel
        self.source, self._block = source, block

    def reading_ahead(self, reads: Iterable[WeightRead]) -> AbstractContextManager[None]:
        return self.source.reading_ahead(read._replace(part=()) if read.is_matrix else read for read in reads)

    def take(self, name: str, *shape: int, dtype: torch.dtype | None = None, part: Part = ()) -> Tensor:
        return self.source.take(name, *shape, dtype=dtype, part=part)

    def take_matrix(self, name: str, *shape: int, part: Part = ()) -> Matrix:
        whole, (rows, columns) = self.take(name, *shape, dtype=torch.float32), _block_sizes(self._block, shape)
        padded = torch.nn.functional.pad(whole, (0, -shape[1] % columns, 0, -shape[0] % rows))
        blocks = padded.view(len(padded) // rows, rows, -1, columns)
        scales = blocks.abs().amax((1, 3), keepdim=True).clamp_(min=1e-20) / LARGEST
        values = blocks.div_(scales).view_as(padded)[: shape[0], : shape[1]][part].to(FP8).contiguous()
        matrix = _with_scales(values, scales[:, 0, :, 0], (rows, columns), shape, part, self.dtype)
        return matrix if fp8_gemm.has_fp8_gemm(self.device, self.dtype) else as_dtype(matrix, self.dtype)


def holds(weights: Weights, name: str) -> bool:
    """Whether they come from a checkpoint with that tensor."""
    source = weights.source if isinstance(weights, OnlineFp8) else weights
    return isinstance(source, Checkpoint) and name in source.names


def _block_sizes(block: tuple[int, int], shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size or whole for size, whole in zip(block, shape, strict=True))


def _count_blocks(length: int, block_size: int) -> int:
    return -(-length // block_size)


def _with_scales(
    values: Tensor, scales: Tensor, sizes: tuple[int, ...], whole: tuple[int, ...], part: Part, dtype: torch.dtype
) -> Matrix:
    """`values` is a shard of the matrix that `scales` is for.

    It is dequantized if GEMM groups would straddle blocks.
    """
    rows, columns = (range(length)[own] for length, own in zip(whole, (*part, ALL, ALL), strict=False))
    scales = scales[torch.arange(rows.start, rows.stop, device=scales.device) // sizes[0]]
    if scales.shape[1] == 1:
        return Fp8Matrix(values, scales.T.contiguous())
    if sizes[1] % GROUP == columns.start % GROUP == 0:
        return Fp8Matrix(values, scales[:, [column // sizes[1] for column in columns[::GROUP]]].T.contiguous())
    return values.float().mul_(scales[:, [column // sizes[1] for column in columns]]).to(dtype)


def open_checkpoint(
    spec: QuantizationSpec | None, folder: Path, dtype: torch.dtype, device: torch.device, parallel: ParallelState
) -> Checkpoint:
    if spec and spec.is_stored:
        return Fp8Checkpoint(spec, folder, dtype, device, parallel)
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
    return OnlineFp8(source, spec.block or PER_CHANNEL) if spec and not (folder and spec.is_stored) else source
