"""A checkpoint of FP8 matrices and their scales, which are multiplied out as they are read."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from .errors import StartupError
from .peers import Peers
from .spec import PER_CHANNEL, PER_TENSOR, Fp8Spec
from .weights import ALL, FLOAT_TYPES, MEND, Checkpoint, Part

_FP8 = "F8_E4M3"
# Both multiply the weight, in spite of the second's name.
_SCALES = ("_scale", "_scale_inv")
# Activations and the KV cache keep the model's dtype, and a symmetric scheme's zero points are 0.
_UNUSED = (
    *(f".{kind}_scale" for kind in ("input", "activation", "output", "q", "k", "v", "kv", "prob")),
    "_zero_point",
)


class Fp8Checkpoint(Checkpoint):
    """A tensor's own type says whether it is quantised, so the config's lists of ignored layers are not needed."""

    def __init__(self, spec: Fp8Spec, folder: Path, dtype: torch.dtype, device: torch.device, peers: Peers) -> None:
        super().__init__(folder, dtype, device, peers)
        self._blocks = [*filter(None, [spec.block]), PER_TENSOR, PER_CHANNEL]

    def check(self, shapes: dict[str, tuple[int, ...]], is_spare: Callable[[str], bool]) -> None:
        def is_known(name: str) -> bool:
            weight = name.removesuffix("_inv").removesuffix("_scale")
            is_scale = weight in shapes and self._is_fp8(weight)
            return is_spare(name) or is_spare(weight) or is_scale or name.endswith(_UNUSED)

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
            raise StartupError(f"{self._folder} must hold one scale, {wanted}, and has {len(found)}. {MEND}")
        _, scale_shape, scale_type = self._headers[found[0]]
        if scale_type not in FLOAT_TYPES:
            raise StartupError(f"scale {found[0]} is of type {scale_type}. Use scales of 16 or 32 bits.")
        for block in self._blocks:
            sizes = tuple(size or whole for size, whole in zip(block, shape, strict=True))
            # A tensor's or a channel's scale may lack its axes of length 1.
            if (*scale_shape, 1, 1)[: max(2, len(scale_shape))] == tuple(map(_count_blocks, shape, sizes)):
                return found[0], sizes
        raise StartupError(
            f"scale {found[0]} has shape {scale_shape}, which fits its weight's {shape} neither by tensor, by channel "
            f"nor by the config's block size. {MEND}"
        )

    def take(self, name: str, *shape: int, dtype: torch.dtype | None = None, part: Part = ()) -> Tensor:
        if not self._is_fp8(name):
            return super().take(name, *shape, dtype=dtype, part=part)
        whole, (scale_name, sizes) = self._headers[name].shape, self._scale_of(name)
        scales = super().take(scale_name, dtype=torch.float32).view(*map(_count_blocks, whole, sizes))
        for axis, own in enumerate((*part, ALL, ALL)[:2]):
            if scales.shape[axis] > 1:
                scales = scales.index_select(axis, torch.arange(whole[axis], device=self.device)[own] // sizes[axis])
        return super().take(name, dtype=torch.float32, part=part).mul_(scales).to(dtype or self.dtype)


def _count_blocks(length: int, block_size: int) -> int:
    return -(-length // block_size)


def open_checkpoint(
    spec: Fp8Spec | None, folder: Path, dtype: torch.dtype, device: torch.device, peers: Peers
) -> Checkpoint:
    return Fp8Checkpoint(spec, folder, dtype, device, peers) if spec else Checkpoint(folder, dtype, device, peers)
