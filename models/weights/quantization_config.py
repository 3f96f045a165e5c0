"""How a checkpoint's `quantization_config` becomes a `QuantizationSpec`. Every other format is refused here."""

import re
from collections.abc import Iterable
from fnmatch import translate
from typing import Any

from pydantic import AliasChoices, BaseModel, Field, PositiveInt

from ..errors import StartupError
from .quantization import MIN_GROUP_SIZE, PATTERN, PER_CHANNEL, Layers, QuantizationSpec, Scheme

_ADVICE = "Use a checkpoint in FP8, INT4, NVFP4 or MXFP4, or an unquantised one."
_FP8 = Scheme("fp8", PER_CHANNEL)
_NVFP4 = Scheme("nvfp4", (1, MIN_GROUP_SIZE["nvfp4"]))
_MXFP4 = Scheme("mxfp4", (1, MIN_GROUP_SIZE["mxfp4"]))
_Block = tuple[PositiveInt, PositiveInt] | None


def _layers(names: Iterable[str]) -> Layers:
    layers = Layers(tuple(sorted(set(names))))
    for name in layers.names:
        try:
            re.compile(name.removeprefix(PATTERN) if name.startswith(PATTERN) else "")
        except re.error as error:
            raise StartupError(f"its quantization_config has a bad pattern, {name!r} ({error}). Correct it.") from None
    return layers


def _containing(parts: Iterable[str] | None) -> list[str]:
    return [f"{PATTERN}.*{re.escape(part)}" for part in parts or ()]


def _int4(bits: int, group_size: int, has_zero_points: bool) -> Scheme:
    if bits != 4:
        raise StartupError(f"its weights are quantised to int{bits}. {_ADVICE}")
    if group_size != -1 and (group_size < 1 or group_size % MIN_GROUP_SIZE["int4"]):
        raise StartupError(
            f"INT4 with a group_size of {group_size} is not supported. Use a multiple of {MIN_GROUP_SIZE['int4']}, or "
            "scales by channel."
        )
    return Scheme("int4", (1, max(0, group_size)), has_zero_points)


def act_order_error(sign: str) -> StartupError:
    return StartupError(
        f"its groups are in activation order ({sign}), which is not supported. Use a checkpoint without act-order, or "
        "with static groups."
    )


class _Fp8(BaseModel):
    fmt: str = "e4m3"
    expert_dtype: str = "fp8"
    weight_block_size: _Block = None

    def spec(self) -> QuantizationSpec:
        if others := sorted({self.fmt, self.expert_dtype} - {"e4m3", "fp8"}):
            raise StartupError(
                f"its weights are quantised to {others[0]}, and quant_method 'fp8' is only e4m3. {_ADVICE}"
            )
        return QuantizationSpec("fp8", Scheme("fp8", self.weight_block_size or PER_CHANNEL))


class _Arguments(BaseModel):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: _Block = None
    actorder: bool | str | None = None

    def scheme(self) -> Scheme:
        kind = f"{self.type}{self.num_bits}"
        strategy = self.strategy or {None: "tensor", -1: "channel"}.get(self.group_size, "group")
        if kind not in ("float8", "float4", "int4"):
            raise StartupError(f"its weights are quantised to {kind}. {_ADVICE}")
        if self.actorder in (True, "group", "dynamic"):
            raise act_order_error(f"actorder is {self.actorder!r}")
        if kind == "int4":
            if strategy not in ("group", "channel"):
                raise StartupError(f"INT4 scales by {strategy!r} are not supported. Use scales by group or channel.")
            return _int4(4, -1 if strategy == "channel" else self.group_size or 0, not self.symmetric)
        if not self.symmetric:
            raise StartupError(f"{kind} with zero points is not supported. Use a checkpoint with symmetric scales.")
        if kind == "float4":
            if scheme := {("tensor_group", 16): _NVFP4, ("group", 32): _MXFP4}.get((strategy, self.group_size or 0)):
                return scheme
            raise StartupError(
                f"its weights are quantised to float4 by {strategy!r} with group_size {self.group_size}, which is "
                f"neither NVFP4 nor MXFP4. {_ADVICE}"
            )
        if block := {"tensor": PER_CHANNEL, "channel": PER_CHANNEL, "block": self.block_structure}.get(strategy):
            return Scheme("fp8", block)
        raise StartupError(
            f"FP8 scales by {strategy!r} are not supported. Use scales by tensor, channel or block_structure."
        )


class _Group(BaseModel):
    targets: list[str] = ["Linear"]
    weights: _Arguments | None = None
    format: str | None = None


class _CompressedTensors(BaseModel):
    config_groups: dict[str, _Group] = {}
    format: str | None = None
    ignore: list[str] | None = None
    transform_config: dict[str, Any] | None = None

    def spec(self) -> QuantizationSpec | None:
        if self.transform_config:
            raise StartupError(
                "a quantization_config with a transform_config is not supported. Use a checkpoint without."
            )
        groups = [(group.weights.scheme(), group) for _, group in sorted(self.config_groups.items()) if group.weights]
        for scheme, group in groups:
            form = group.format or self.format
            if scheme.encoding == "int4" and form not in (None, "pack-quantized", "mixed-precision"):
                raise StartupError(f"INT4 in the format {form!r} is not supported. Use 'pack-quantized'.")
        if len(blocks := {scheme.block for scheme, _ in groups if scheme.encoding == "fp8"} - {PER_CHANNEL}) > 1:
            raise StartupError(f"its FP8 scales have several block sizes, {sorted(blocks)}. Use a checkpoint with one.")
        default = next((scheme for scheme, group in groups if "Linear" in group.targets), None)
        targets = tuple((scheme, _layers(group.targets)) for scheme, group in groups)
        return QuantizationSpec("compressed-tensors", default, targets, _layers(self.ignore or ())) if groups else None


class _Awq(BaseModel):
    bits: int = Field(4, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: int = Field(128, validation_alias=AliasChoices("group_size", "q_group_size"))
    zero_point: bool = True
    version: str = Field("gemm", validation_alias=AliasChoices("version", "format"))
    modules_to_not_convert: list[str] | None = None

    def spec(self) -> QuantizationSpec:
        if self.version.lower() != "gemm":
            raise StartupError(f"AWQ's version {self.version!r} is not supported. Use a checkpoint of version 'gemm'.")
        ignored = _layers(_containing(self.modules_to_not_convert))
        return QuantizationSpec("awq", _int4(self.bits, self.group_size, self.zero_point), ignored=ignored)


class _Gptq(BaseModel):
    bits: int = 4
    group_size: int = 128
    sym: bool = True
    desc_act: bool = False
    static_groups: bool = False
    is_marlin_format: bool = False
    checkpoint_format: str = Field("gptq", validation_alias=AliasChoices("checkpoint_format", "format"))
    pack_dtype: str = "int32"
    # A pattern after "-:" is left unquantised. Any other has settings of its own.
    dynamic: dict[str, dict[str, Any]] | None = None
    modules_to_not_convert: list[str] | None = None
    modules_in_block_to_quantize: list[list[str] | str] | None = None

    def _scheme(self) -> Scheme:
        if self.desc_act and self.group_size != -1 and not self.static_groups:
            raise act_order_error("desc_act is true")
        return _int4(self.bits, self.group_size, not self.sym)

    def spec(self) -> QuantizationSpec:
        form = "marlin" if self.is_marlin_format else self.checkpoint_format
        if form not in ("gptq", "gptq_v2") or self.pack_dtype != "int32":
            raise StartupError(
                f"GPTQ's checkpoint_format {form!r} in {self.pack_dtype} is not supported. Use 'gptq' or 'gptq_v2', in "
                "int32."
            )
        default: Scheme | None = self._scheme()
        targets, ignored = [], _containing(self.modules_to_not_convert)
        for pattern, changes in (self.dynamic or {}).items():
            if pattern.startswith("-:"):
                ignored.append(PATTERN + pattern.removeprefix("-:"))
            else:
                scheme = _Gptq.model_validate(self.model_dump() | changes)._scheme()
                targets.append((scheme, _layers([PATTERN + pattern.removeprefix("+:")])))
        if listed := self.modules_in_block_to_quantize:
            names = [name for each in listed for name in ([each] if isinstance(each, str) else each)]
            default, targets = None, [*targets, (self._scheme(), _layers(_containing(names)))]
        return QuantizationSpec(
            "gptq", default, tuple(targets), _layers(ignored), zero_points_are_one_less=form == "gptq"
        )


class _ModelOptLayer(BaseModel):
    quant_algo: str | None
    group_size: int | None = None

    def scheme(self) -> Scheme:
        if self.quant_algo in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"):
            return _FP8
        if self.quant_algo not in ("NVFP4", "W4A16_NVFP4"):
            raise StartupError(f"ModelOpt's quant_algo {self.quant_algo!r} is not supported. {_ADVICE}")
        if self.group_size not in (None, _NVFP4.block[1]):
            raise StartupError(f"NVFP4 with a group_size of {self.group_size} is not supported. Use groups of 16.")
        return _NVFP4


class _ModelOpt(_ModelOptLayer):
    ignore: list[str] | None = Field(None, validation_alias=AliasChoices("ignore", "exclude_modules"))
    quantized_layers: dict[str, _ModelOptLayer] = {}

    def spec(self) -> QuantizationSpec | None:
        if self.quant_algo is None:
            return None
        ignored = _layers(PATTERN + translate(name) if "*" in name else name for name in self.ignore or ())
        if self.quant_algo != "MIXED_PRECISION":
            return QuantizationSpec("modelopt", self.scheme(), ignored=ignored)
        if not self.quantized_layers:
            raise StartupError("ModelOpt's MIXED_PRECISION lists no quantized_layers. Download the model again.")
        names: dict[Scheme, list[str]] = {}
        for name, layer in sorted(self.quantized_layers.items()):
            names.setdefault(layer.scheme(), []).append(name)
        return QuantizationSpec("modelopt", None, tuple((each, _layers(names[each])) for each in names), ignored)


class _Mxfp4(BaseModel):
    """gpt-oss's, which is only for the experts."""

    def spec(self) -> QuantizationSpec:
        return QuantizationSpec("mxfp4", None, ((_MXFP4, _layers(_containing([".experts."]))),))


_METHODS: dict[str, type[_Mxfp4 | _Fp8 | _CompressedTensors | _Awq | _Gptq | _ModelOpt]] = {
    "fp8": _Fp8,
    "compressed-tensors": _CompressedTensors,
    "awq": _Awq,
    "gptq": _Gptq,
    "modelopt": _ModelOpt,
    "mxfp4": _Mxfp4,
}


def describe_quantization(given: dict[str, Any] | None) -> QuantizationSpec | None:
    """None also if only the KV cache is quantised."""
    if not given:
        return None
    # Older releases of ModelOpt name no method.
    if not (method := given.get("quant_method") or ("modelopt" if "quant_algo" in given else None)):
        raise StartupError(
            f"its quantization_config has no quant_method. Add it, if it is one of {', '.join(_METHODS)}."
        )
    if (settings := _METHODS.get(str(method).lower())) is None:
        raise StartupError(
            f"it is quantised by the quant_method {method!r}, which is not supported. Use an unquantised checkpoint, "
            f"or one of {', '.join(_METHODS)}."
        )
    return settings.model_validate(given).spec()
