"""How a checkpoint's `quantization_config` becomes an `QuantizationSpec`. Every other format is refused here."""

from typing import Any

from pydantic import BaseModel, PositiveInt

from ..errors import StartupError
from .quantization import PER_CHANNEL, PER_TENSOR, QuantizationSpec

_ADVICE = "Use an FP8 or an unquantised checkpoint."
_Block = tuple[PositiveInt, PositiveInt] | None


class _Scheme(BaseModel):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: _Block = None


class _Group(BaseModel):
    weights: _Scheme | None = None


class _Settings(BaseModel):
    quant_method: str
    # Under "fp8".
    fmt: str = "e4m3"
    expert_dtype: str = "fp8"
    weight_block_size: _Block = None
    # Under "compressed-tensors".
    config_groups: dict[str, _Group] = {}
    transform_config: dict[str, Any] | None = None


def _block_of(scheme: _Scheme) -> tuple[int, int]:
    if (scheme.type, scheme.num_bits) != ("float", 8):
        raise StartupError(f"its weights are quantised to {scheme.type}{scheme.num_bits}. {_ADVICE}")
    if not scheme.symmetric:
        raise StartupError("FP8 with zero points is not supported. Use a checkpoint with symmetric scales.")
    strategy = scheme.strategy or {None: "tensor", -1: "channel"}.get(scheme.group_size, "group")
    if block := {"tensor": PER_TENSOR, "channel": PER_CHANNEL, "block": scheme.block_structure}.get(strategy):
        return block
    raise StartupError(
        f"FP8 scales by {strategy!r} are not supported. Use scales by tensor, channel or block_structure."
    )


def describe_quantization(given: dict[str, Any] | None) -> QuantizationSpec | None:
    if not given:
        return None
    if (method := given.get("quant_method")) not in ("fp8", "compressed-tensors"):
        raise StartupError(f"it is quantised by the quant_method {method!r}, which is not supported. {_ADVICE}")
    settings = _Settings.model_validate(given)
    if method == "fp8":
        if others := sorted({settings.fmt, settings.expert_dtype} - {"e4m3", "fp8"}):
            raise StartupError(
                f"its weights are quantised to {others[0]}, and only FP8 as e4m3 is supported. {_ADVICE}"
            )
        return QuantizationSpec(settings.weight_block_size)
    if settings.transform_config:
        raise StartupError("a quantization_config with a transform_config is not supported. Use a checkpoint without.")
    blocks = {_block_of(group.weights) for group in settings.config_groups.values() if group.weights}
    if len(blocks := blocks - {PER_TENSOR, PER_CHANNEL}) > 1:
        raise StartupError(f"its FP8 scales have several block sizes, {sorted(blocks)}. Use a checkpoint with one.")
    return QuantizationSpec(blocks.pop() if blocks else None)
