"""A checkpoint's tensors in their stored form, with random values that keep the activations near 1."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

Sizes = tuple[int, ...]

# Attention adds nearly the same vector to every token. Small updates keep that from deciding the experts.
_UPDATE_SCALE = 0.25
# Of a code that is drawn evenly.
_INT4_STD, _FP4_STD = 4.32, 2.93
_INT4_GROUP, _MXFP4_GROUP = 128, 32


class RandomTensor(NamedTuple):
    shape: Sizes
    dtype: torch.dtype
    fill: Callable[[Tensor, torch.Generator], object]

    @property
    def size_bytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)

    def draw(self, generator: torch.Generator) -> Tensor:
        self.fill(tensor := torch.empty(self.shape, dtype=self.dtype, device=generator.device), generator)
        return tensor


def _constant(shape: Sizes, value: float, dtype: torch.dtype = torch.bfloat16) -> RandomTensor:
    return RandomTensor(shape, dtype, lambda tensor, _: tensor.fill_(value))


def _log_uniform(shape: Sizes, low: float, high: float) -> RandomTensor:
    return RandomTensor(shape, torch.bfloat16, lambda t, g: t.uniform_(math.log(low), math.log(high), generator=g))


def _std(name: str, shape: Sizes) -> float:
    is_update = name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight"))
    return 1 if name.endswith("embed_tokens.weight") else shape[-1] ** -0.5 * (_UPDATE_SCALE if is_update else 1)


def _unquantized(name: str, shape: Sizes, unit_norm: float) -> RandomTensor:
    """`unit_norm` is the stored weight of a norm that scales by 1."""
    if name == "d2t":  # the head drafts the even tokens
        return RandomTensor(shape, torch.int64, lambda tensor, _: torch.arange(shape[0], out=tensor))
    if name.endswith("norm.weight"):
        return _constant(shape, 1 if name.endswith("linear_attn.norm.weight") else unit_norm)
    if name.endswith("A_log"):
        return _log_uniform(shape, 1, 16)
    if name.endswith("dt_bias"):
        return _log_uniform(shape, 0.001, 0.1)
    if name.endswith("bias"):
        return _constant(shape, 0)
    return RandomTensor(shape, torch.bfloat16, lambda t, g: t.normal_(std=_std(name, shape), generator=g))


def _fill_int4(words: Tensor, generator: torch.Generator) -> None:
    """From 1 to 15, so that the weights' mean is 0."""
    low = words.view(torch.uint8).random_(1, 16, generator=generator)
    low |= torch.empty_like(low).random_(1, 16, generator=generator) << 4


def _int4(name: str, shape: Sizes) -> dict[str, RandomTensor]:
    rows, columns = shape
    return {
        f"{name}_packed": RandomTensor((rows, columns // 8), torch.int32, _fill_int4),
        f"{name}_scale": _constant((rows, math.ceil(columns / _INT4_GROUP)), _std(name, shape) / _INT4_STD),
        f"{name}_shape": RandomTensor((2,), torch.int64, lambda tensor, _: tensor.copy_(torch.tensor(shape))),
    }


def _mxfp4_experts(name: str, shape: Sizes, count: int) -> dict[str, RandomTensor]:
    """gpt-oss stacks a layer's experts. `name` is the first one's."""
    stack, groups = (
        name.replace(".experts.0.", ".experts.").removesuffix(".weight"),
        (count, shape[0], shape[1] // _MXFP4_GROUP),
    )
    return {
        f"{stack}_blocks": RandomTensor((*groups, _MXFP4_GROUP // 2), torch.uint8, lambda t, g: t.random_(generator=g)),
        f"{stack}_scales": _constant(groups, 127 + round(math.log2(_std(name, shape) / _FP4_STD)), torch.uint8),
    }


def stored_tensors(shapes: Mapping[str, Sizes], settings: dict[str, Any]) -> dict[str, RandomTensor]:
    """`shapes` are those of the weights before any quantization."""
    method, tensors = settings.get("quantization_config", {}).get("quant_method"), {}
    for name, shape in shapes.items():
        is_projection = name.endswith("_proj.weight")
        if method == "compressed-tensors" and is_projection:
            tensors |= _int4(name, shape)
        elif method == "mxfp4" and is_projection and ".experts." in name:
            tensors |= _mxfp4_experts(name, shape, settings["num_local_experts"]) if ".experts.0." in name else {}
        else:
            tensors[name] = _unquantized(name, shape, 0 if settings["model_type"] == "qwen3_next" else 1)
    return tensors
