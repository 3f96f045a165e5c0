"""How each checkpoint format lays out a quantised matrix and its scales. A layout checks them, and decodes a shard."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from ...kernels.linear.fp8_matrix import GROUP, Fp8Matrix
from ...kernels.linear.weight_only.matrix import Codes, Encoding, exponents_to_scales
from ..errors import StartupError
from .checkpoint import ADVICE, FLOAT_TYPES
from .quantization import PER_CHANNEL, PER_TENSOR, QuantizationSpec, Scheme
from .quantization_config import act_order_error
from .stored import ALL, Part, Stored

# A matrix whose shard no kernel could multiply is in float32.
Decoded = Tensor | Fp8Matrix | Codes
Tensors = Mapping[str, Tensor]
_FP8, _WORDS, _BYTES = "F8_E4M3", "I32", "U8"
_CODES_IN_WORD = 8


def count_blocks(length: int, block_size: int) -> int:
    return -(-length // block_size)


def block_sizes(block: tuple[int, int], shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size or whole for size, whole in zip(block, shape, strict=True))


def fp8_shard(values: Tensor, scales: Tensor, sizes: tuple[int, ...], rows: range, columns: range) -> Decoded:
    """`values` is a shard of the matrix that `scales` is for. It is dequantized if GEMM groups straddle blocks."""
    scales = scales[torch.arange(rows.start, rows.stop, device=scales.device) // sizes[0]]
    if scales.shape[1] == 1:
        return Fp8Matrix(values, scales.T.contiguous())
    if sizes[1] % GROUP == columns.start % GROUP == 0:
        return Fp8Matrix(values, scales[:, [column // sizes[1] for column in columns[::GROUP]]].T.contiguous())
    return values.float().mul_(scales[:, [column // sizes[1] for column in columns]])


def _covering(own: range, per_item: int = 1) -> slice:
    """The items that hold these codes."""
    return slice(own.start // per_item, count_blocks(own.stop, per_item))


def _unpacked(items: Tensor, own: range, is_interleaved: bool = False) -> Tensor:
    """The codes `own` of each row, from the items that cover them. Interleaved words hold their even codes first."""
    in_bytes = items.contiguous().view(-1).view(torch.uint8)
    codes = torch.stack([in_bytes & 0xF, in_bytes >> 4], -1)
    codes = (codes.view(-1, 2, 4).mT if is_interleaved else codes).reshape(len(items), -1)
    return codes.narrow(1, own.start % (2 * items.itemsize), len(own))


class Layout(ABC):
    """Tensors go by their names within the layer. The quantised one is always `weight`."""

    shape: tuple[int, ...]  # of the matrix
    # The layer's other tensors that this format may hold, and that are not needed.
    spare: Collection[str] = ()

    def __init__(self, name: str, headers: Mapping[str, Stored], spec: QuantizationSpec) -> None:
        self._name, self._headers, self._spec = name, headers, spec
        self.prefix = name.removesuffix("weight")
        if len(headers[name].shape) != 2:
            raise StartupError(
                f"weight {name} is quantised but no matrix. Use a checkpoint that leaves it unquantised."
            )

    @abstractmethod
    def parts(self, rows: range, columns: range) -> dict[str, Part]:
        """What a shard needs of each tensor."""

    @abstractmethod
    def decode(self, tensors: Tensors, rows: range, columns: range) -> Decoded: ...

    def _has(self, kind: str) -> bool:
        return self.prefix + kind in self._headers

    def _header(self, kind: str, dtypes: Collection[str]) -> Stored:
        name = self.prefix + kind
        if name not in self._headers:
            raise StartupError(f"the checkpoint lacks {name}, which its quantised weight needs. {ADVICE}")
        if (stored := self._headers[name]).dtype not in dtypes:
            raise StartupError(f"{stored.key} is of type {stored.dtype}, not {' or '.join(dtypes)}. {ADVICE}")
        return stored

    def _require(self, kind: str, dtypes: Collection[str], *shapes: tuple[int, ...]) -> None:
        if (stored := self._header(kind, dtypes)).shape not in shapes:
            raise StartupError(f"{stored.key} has shape {stored.shape}, not {shapes[0]}. {ADVICE}")

    def _not_symmetric(self) -> StartupError:
        return StartupError(f"weight {self._name} has zero points, but its config says that it is symmetric. {ADVICE}")

    def _scheme(self, encoding: Encoding) -> Scheme:
        """The layer's own by the config, or else the config's first of this encoding."""
        if not (schemes := [each for each in self._spec.schemes if each.encoding == encoding]):
            raise StartupError(
                f"weight {self._name} is in {encoding.upper()}, which its config does not declare. {ADVICE}"
            )
        # Matching names is slow for tens of thousands of experts.
        own = self._spec.scheme_of(self._name) if len(schemes) > 1 else None
        return own if own and own in schemes else schemes[0]


class Fp8Layout(Layout):
    def __init__(self, name: str, headers: Mapping[str, Stored], spec: QuantizationSpec) -> None:
        super().__init__(name, headers, spec)
        # Both multiply the weight, in spite of the second's name.
        self.shape, kinds = headers[name].shape, ("weight_scale", "weight_scale_inv")
        if len(found := [*filter(self._has, kinds)]) != 1:
            wanted = " or ".join(self.prefix + each for each in kinds)
            raise StartupError(f"the checkpoint must hold one scale, {wanted}, and has {len(found)}. {ADVICE}")
        self._scale, scale_shape = found[0], self._header(found[0], FLOAT_TYPES).shape
        for block in (*filter(None, [spec.block]), PER_TENSOR, PER_CHANNEL):
            self._sizes = block_sizes(block, self.shape)
            # A tensor's or a channel's scale may lack its axes of length 1.
            if (*scale_shape, 1, 1)[: max(2, len(scale_shape))] == tuple(map(count_blocks, self.shape, self._sizes)):
                return
        raise StartupError(
            f"scale {self.prefix}{self._scale} has shape {scale_shape}, which fits its weight's {self.shape} neither "
            f"by tensor, by channel nor by the config's block size. {ADVICE}"
        )

    def parts(self, rows: range, columns: range) -> dict[str, Part]:
        return {self._scale: (), "weight": (_covering(rows), _covering(columns))}

    def decode(self, tensors: Tensors, rows: range, columns: range) -> Decoded:
        scales = tensors[self._scale].float().view(*map(count_blocks, self.shape, self._sizes))
        return fp8_shard(tensors["weight"], scales, self._sizes, rows, columns)


class Fp4Layout(Layout):
    """NVFP4 and MXFP4, which differ in their scales' type."""

    def __init__(self, name: str, headers: Mapping[str, Stored], spec: QuantizationSpec) -> None:
        super().__init__(name, headers, spec)
        rows, columns = self.shape = headers[name].shape[0], 2 * headers[name].shape[1]
        scale_type = self._header("weight_scale", (_FP8, _BYTES)).dtype
        scheme = self._scheme("nvfp4" if scale_type == _FP8 else "mxfp4")
        self._group_size, self._second_scale = scheme.group_size(columns), None
        self._require("weight_scale", [scale_type], (rows, count_blocks(columns, self._group_size)))
        if scheme.encoding == "nvfp4":
            self._second_scale = "weight_scale_2" if spec.method == "modelopt" else "weight_global_scale"
            self._require(self._second_scale, FLOAT_TYPES, (1,), ())

    def parts(self, rows: range, columns: range) -> dict[str, Part]:
        parts: dict[str, Part] = {
            "weight": (_covering(rows), _covering(columns, 2)),
            "weight_scale": (_covering(rows),),
        }
        return parts | ({self._second_scale: ()} if self._second_scale else {})

    def decode(self, tensors: Tensors, rows: range, columns: range) -> Decoded:
        codes, scales = _unpacked(tensors["weight"], columns), tensors["weight_scale"]
        if not self._second_scale:
            return Codes("mxfp4", codes, self._group_size, exponents_to_scales(scales))
        second = tensors[self._second_scale].float().view(1)
        # ModelOpt multiplies by it, and compressed-tensors divides.
        factor = second if self._spec.method == "modelopt" else second.reciprocal()
        return Codes("nvfp4", codes, self._group_size, scales.float(), output_scales=factor.repeat(len(rows)))


class Int4Layout(Layout):
    """That of compressed-tensors: a word holds neighbouring inputs."""

    spare = ("weight_shape",)

    def __init__(self, name: str, headers: Mapping[str, Stored], spec: QuantizationSpec) -> None:
        super().__init__(name, headers, spec)
        rows, columns = self.shape = headers[name].shape[0], _CODES_IN_WORD * headers[name].shape[1]
        scheme = self._scheme("int4")
        self._group_size, self._has_zero_points = scheme.group_size(columns), scheme.has_zero_points
        groups = count_blocks(columns, self._group_size)
        self._require("weight_scale", FLOAT_TYPES, (rows, groups))
        if self._has_zero_points:
            self._require("weight_zero_point", [_WORDS], (count_blocks(rows, _CODES_IN_WORD), groups))
        elif self._has("weight_zero_point") and headers[f"{self.prefix}weight_zero_point"].dtype == _WORDS:
            raise self._not_symmetric()
        if self._has("weight_g_idx"):
            raise act_order_error(f"it holds {self.prefix}weight_g_idx")

    def parts(self, rows: range, columns: range) -> dict[str, Part]:
        parts: dict[str, Part] = {"weight": (_covering(rows), _covering(columns, _CODES_IN_WORD))}
        parts["weight_scale"] = (_covering(rows),)
        return parts | ({"weight_zero_point": (_covering(rows, _CODES_IN_WORD),)} if self._has_zero_points else {})

    def decode(self, tensors: Tensors, rows: range, columns: range) -> Decoded:
        codes, scales = _unpacked(tensors["weight"], columns), tensors["weight_scale"].float()
        zero_points = _unpacked(tensors["weight_zero_point"].T, rows).T if self._has_zero_points else None
        return Codes("int4", codes, self._group_size, scales, zero_points)


_SYMMETRIC_ZERO_WORDS = (0x88888888 - 2**32, 0x77777777)


class _TransposedLayout(Layout):
    """What AWQ and GPTQ share: tensors are [inputs, outputs], and a word of zero points holds 8 outputs."""

    def _check_scales(self) -> None:
        (rows, columns), scheme = self.shape, self._scheme("int4")
        self._group_size, self._has_zero_points = scheme.group_size(columns), scheme.has_zero_points
        groups = count_blocks(columns, self._group_size)
        self._require("scales", FLOAT_TYPES, (groups, rows))
        if self._has_zero_points or self._has("qzeros"):
            self._require("qzeros", [_WORDS], (groups, count_blocks(rows, _CODES_IN_WORD)))

    def _scale_parts(self, rows: range) -> dict[str, Part]:
        parts: dict[str, Part] = {"scales": (ALL, _covering(rows))}
        return parts | ({"qzeros": (ALL, _covering(rows, _CODES_IN_WORD))} if self._has("qzeros") else {})

    def _zero_words(self, tensors: Tensors) -> Tensor | None:
        """None for symmetric weights, which may store 8 throughout, with or without GPTQ's offset."""
        words = tensors.get("qzeros")
        if self._has_zero_points or words is None:
            return words
        if not any((words == word).all() for word in _SYMMETRIC_ZERO_WORDS):
            raise self._not_symmetric()
        return None


class AwqLayout(_TransposedLayout):
    def __init__(self, name: str, headers: Mapping[str, Stored], spec: QuantizationSpec) -> None:
        super().__init__(name, headers, spec)
        self.shape = _CODES_IN_WORD * headers[name].shape[1], headers[name].shape[0]
        self._check_scales()

    def parts(self, rows: range, columns: range) -> dict[str, Part]:
        return {"weight": (_covering(columns), _covering(rows, _CODES_IN_WORD)), **self._scale_parts(rows)}

    def decode(self, tensors: Tensors, rows: range, columns: range) -> Decoded:
        codes = _unpacked(tensors["weight"], rows, is_interleaved=True).T
        words = self._zero_words(tensors)
        zero_points = None if words is None else _unpacked(words, rows, is_interleaved=True).T
        return Codes("int4", codes, self._group_size, tensors["scales"].T.float(), zero_points)


class GptqLayout(_TransposedLayout):
    # AutoGPTQ saves zeros as the bias of a layer that has none.
    spare = ("bias",)

    def __init__(self, name: str, headers: Mapping[str, Stored], spec: QuantizationSpec) -> None:
        super().__init__(name, headers, spec)
        self.shape = headers[name].shape[1], _CODES_IN_WORD * headers[name].shape[0]
        self._check_scales()
        if self._has("g_idx"):
            self._require("g_idx", [_WORDS, "I64"], (self.shape[1],))

    def parts(self, rows: range, columns: range) -> dict[str, Part]:
        parts = {"weight": (_covering(columns, _CODES_IN_WORD), _covering(rows)), **self._scale_parts(rows)}
        return parts | ({"g_idx": ()} if self._has("g_idx") else {})

    def decode(self, tensors: Tensors, rows: range, columns: range) -> Decoded:
        groups = tensors.get("g_idx")
        if groups is not None and (groups != torch.arange(len(groups), device=groups.device) // self._group_size).any():
            raise act_order_error(f"as {self.prefix}g_idx shows")
        zero_points = None
        if (words := self._zero_words(tensors)) is not None:
            # GPTQModel subtracts from the whole word, so a zero point of 0 borrows from the next.
            words = words + (0x11111111 if self._spec.zero_points_are_one_less else 0)
            zero_points = _unpacked(words, rows).T
        codes = _unpacked(tensors["weight"].T, columns)
        return Codes("int4", codes, self._group_size, tensors["scales"].T.float(), zero_points)


# By the config's method, and the weight's last name and type in the file.
_LAYOUTS: dict[tuple[str, str, str], type[Layout]] = {
    **{(method, "weight", _FP8): Fp8Layout for method in ("fp8", "compressed-tensors", "modelopt")},
    ("compressed-tensors", "weight_packed", _WORDS): Int4Layout,
    ("compressed-tensors", "weight_packed", _BYTES): Fp4Layout,
    ("modelopt", "weight", _BYTES): Fp4Layout,
    **{("mxfp4", f"{matrix}_proj_blocks", _BYTES): Fp4Layout for matrix in ("gate_up", "down")},
    ("awq", "qweight", _WORDS): AwqLayout,
    ("gptq", "qweight", _WORDS): GptqLayout,
}


def find_layout(name: str, headers: Mapping[str, Stored], spec: QuantizationSpec) -> Layout | None:
    """None for a tensor that is not quantised in one of the method's layouts."""
    layout = _LAYOUTS.get((spec.method, headers[name].key.rpartition(".")[2], headers[name].dtype))
    return layout(name, headers, spec) if layout else None
