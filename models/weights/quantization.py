"""How a model's weights are quantised, as plain data."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ...kernels.linear.weight_only.matrix import Encoding

# The rows and columns that share a scale. 0 means all.
PER_TENSOR, PER_CHANNEL = (0, 0), (1, 0)
# The fewest inputs that can share a scale in the weight-only kernels.
MIN_GROUP_SIZE = {"int4": 32, "nvfp4": 16, "mxfp4": 32}
# Marks a regular expression among layers' names, as in compressed-tensors.
PATTERN = "re:"
# What checkpoints call the backbone. The first is our name.
BACKBONES = ("model.", "model.language_model.", "language_model.model.", "backbone.")


@dataclass(frozen=True)
class Scheme:
    encoding: "Encoding"
    block: tuple[int, int]  # a matrix in FP8 may also have one scale, or one for each row
    has_zero_points: bool = False

    def group_size(self, width: int) -> int:
        return self.block[1] or width


@dataclass(frozen=True)
class Layers:
    names: tuple[str, ...] = ()  # each is a layer, a module that holds layers, or a PATTERN

    @cached_property
    def _lookups(self) -> tuple[frozenset[str], list[re.Pattern[str]]]:
        patterns = [re.compile(name.removeprefix(PATTERN)) for name in self.names if name.startswith(PATTERN)]
        return frozenset(self.names), patterns

    def __contains__(self, layer: str) -> bool:
        (names, patterns), inner = self._lookups, layer.removeprefix(BACKBONES[0])
        for spelling in [layer] if inner == layer else [backbone + inner for backbone in BACKBONES]:
            modules = (spelling.rsplit(".", depth)[0] for depth in range(spelling.count(".") + 1))
            if not names.isdisjoint(modules) or any(pattern.match(spelling) for pattern in patterns):
                return True
        return False


@dataclass(frozen=True)
class QuantizationSpec:
    """A checkpoint's own tensors say which of them are quantised. The layers here plan memory and random weights."""

    method: str  # the config's quant_method
    default: Scheme | None  # of the layers that are neither among `targets` nor `ignored`
    targets: tuple[tuple[Scheme, Layers], ...] = ()
    ignored: Layers = Layers()
    is_stored: bool = True  # otherwise it is quantized at start-up
    zero_points_are_one_less: bool = False  # GPTQ's first checkpoint format

    @cached_property
    def schemes(self) -> list[Scheme]:
        return list(dict.fromkeys(filter(None, [*(scheme for scheme, _ in self.targets), self.default])))

    @property
    def encodings(self) -> list[str]:
        return sorted({scheme.encoding for scheme in self.schemes})

    @property
    def block(self) -> tuple[int, int] | None:
        """Of its FP8 weights, if they have scales by block."""
        return next((each.block for each in self.schemes if each.encoding == "fp8" and each.block != PER_CHANNEL), None)

    def scheme_of(self, weight: str) -> Scheme | None:
        if (layer := weight.removesuffix(".weight")) in self.ignored:
            return None
        return next((scheme for scheme, layers in self.targets if layer in layers), self.default)


SCHEMES_AT_START_UP = {"fp8": Scheme("fp8", PER_CHANNEL), "nvfp4": Scheme("nvfp4", (1, MIN_GROUP_SIZE["nvfp4"]))}
FP8_AT_START_UP = QuantizationSpec("fp8", SCHEMES_AT_START_UP["fp8"], is_stored=False)
