"""Where layers get their tensors: a checkpoint, or random values."""

import re
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ...kernels.linear.fp8_matrix import GROUP
from ...kernels.linear.matrix import Matrix
from ...kernels.linear.weight_only import layer as weight_only
from ...kernels.linear.weight_only.matrix import CHUNK, Encoding, Format, shard_group_size
from ..errors import StartupError
from ..parallel.sharding import Shard
from ..parallel.state import ParallelState
from ..spec import ModelSpec
from .files import INDEX_FILE, PICKLE_FILE, SINGLE_FILE, safetensors_files
from .quantization import MIN_GROUP_SIZE, Scheme
from .reader import SafetensorsReader
from .stored import ALL, DTYPES, Part, Span, Stored, by_usual_names, ranges_of

_TYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
FLOAT_TYPES = ("BF16", "F16", "F32", "F64")
TOKEN_ORDERING = "masked_embedding.token_ordering"
_INDEX_WEIGHTS = ("d2t", TOKEN_ORDERING)
# Those of attention and the KV cache belong to no weight.
_CACHE_SCALES = re.compile(r"\.(q|k|v|kv|prob)_(scale|zero_point)$")
_EXPERT = re.compile(r"(?<=\.experts\.)\d+")
ADVICE = "Download the model again, or correct its config.json."


class WeightRead(NamedTuple):
    """One call of `take` or `take_matrix`."""

    name: str
    part: Part
    is_matrix: bool


class Weights(Protocol):
    """One rank's view. A layer asks for its own part of each tensor, and `shape` is that of the whole."""

    device: torch.device
    dtype: torch.dtype
    parallel: ParallelState

    def take(self, name: str, *shape: int, dtype: torch.dtype | None = None, part: Part = ()) -> Tensor: ...

    def take_matrix(self, name: str, *shape: int, part: Part = ()) -> Matrix:
        """A linear layer's weight, which may be quantized."""
        return self.take(name, *shape, part=part)

    def reading_ahead(self, reads: Iterable[WeightRead]) -> AbstractContextManager[None]:
        """A context for a load that makes these reads, in this order."""
        return nullcontext()


class Checkpoint(Weights):
    def __init__(
        self, folder: Path, dtype: torch.dtype, device: torch.device, parallel: ParallelState | None = None
    ) -> None:
        self.device = device
        self.parallel = parallel or ParallelState()
        self._folder = folder
        self.dtype = dtype
        self._headers: dict[str, Stored] = {}
        self._unpickled: dict[str, Tensor] = {}
        self._reader = SafetensorsReader(pins_memory=device.type == "cuda")
        files = safetensors_files(folder)
        if not files and (folder / PICKLE_FILE).exists():
            self._unpickle(folder / PICKLE_FILE)
        else:
            self._read_headers(folder, files or [SINGLE_FILE])

    @property
    def names(self) -> Collection[str]:
        return self._headers.keys()

    def _unpickle(self, path: Path) -> None:
        try:
            # `weights_only` runs no code from the file.
            self._unpickled = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
            for key, tensor in self._unpickled.items():
                type_name = _TYPE_NAMES.get(tensor.dtype, str(tensor.dtype))
                self._headers[key] = Stored(key, tuple(tensor.shape), type_name, Span(path, 0, 0))
        except Exception as error:  # a damaged pickle raises many kinds
            raise StartupError(
                f"cannot read {path} as plain tensors ({type(error).__name__}). Download it again, or convert it to "
                "safetensors."
            ) from None

    def _read_headers(self, folder: Path, files: list[str]) -> None:
        has_index = (folder / INDEX_FILE).exists()
        holders: dict[str, str] = {}
        found: dict[str, Stored] = {}
        for name in files:
            self.parallel.heartbeat()
            for stored in self._reader.header(folder / name):
                if not has_index and holders.setdefault(stored.key, name) != name:
                    raise StartupError(
                        f"{folder} holds the weight {stored.key} twice, in {holders[stored.key]} and {name}. Remove "
                        "the file that does not belong to the model."
                    )
                found[stored.key] = stored
        for stored in found.values():
            self._headers.update(by_usual_names(stored, found))

    def check(self, shapes: dict[str, tuple[int, ...]], is_unused: Callable[[str], bool]) -> None:
        """Checks the file headers against the model's shapes, before any weight is read."""
        if missing := [name for name in shapes if name not in self._headers]:
            raise StartupError(f"{self._folder} lacks the weight {_some(missing)}. {ADVICE}")
        found = {name: self._checked_shape(name) for name in shapes}
        others = (name for name in self._headers if name not in shapes and not _CACHE_SCALES.search(name))
        if extra := [name for name in others if not is_unused(name)]:
            raise StartupError(f"{self._folder} holds {_some(extra)}, for which the model has no place. {ADVICE}")
        for name, shape in shapes.items():
            if found[name] != shape:
                raise StartupError(f"weight {name} in {self._folder} has shape {found[name]}, not {shape}. {ADVICE}")

    def _checked_shape(self, name: str) -> tuple[int, ...]:
        """It refuses a weight that could not be read."""
        if (dtype := self._headers[name].dtype) not in (DTYPES if name in _INDEX_WEIGHTS else FLOAT_TYPES):
            raise StartupError(
                f"weight {name} is quantised to {dtype}. Use the unquantised model, or a checkpoint whose config.json "
                "has a quantization_config that describes it. If a quantize_config.json or quant_config.json does, set "
                "quantization to 'gptq' or 'awq'."
            )
        return self._headers[name].shape

    def reading_ahead(self, reads: Iterable[WeightRead]) -> AbstractContextManager[None]:
        if self._unpickled:
            return nullcontext()
        return self._reader.reading_ahead(span for read in reads for span in self._spans_of(read))

    def _spans_of(self, read: WeightRead) -> Iterator[Span]:
        yield self._headers[read.name].rows(read.part).span

    def take(self, name: str, *shape: int, dtype: torch.dtype | None = None, part: Part = ()) -> Tensor:
        if self._unpickled:
            own, is_view = self._unpickled[name].detach()[part], True
        else:
            rows = self._headers[name].rows(part)
            own = self._reader.read(rows.span).view(DTYPES[rows.dtype]).view(rows.shape)
            if rows.is_transposed:
                own, is_view = own.view(rows.shape[::-1]).T[part], True
            elif is_view := any(each != ALL for each in part[1:]):
                own = own[ALL, *part[1:]]
        self.parallel.heartbeat()
        # A view would keep a file's mapping, or the other ranks' columns.
        return own.to(
            self.device, dtype or self.dtype, non_blocking=True, copy=is_view, memory_format=torch.contiguous_format
        )


def _some(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")


class RandomWeights(Weights):
    """The same values on every run and in every layout, scaled so that activations stay finite."""

    def __init__(self, dtype: torch.dtype, device: torch.device, parallel: ParallelState) -> None:
        self.device, self.dtype, self.parallel = device, dtype, parallel

    def take(self, name: str, *shape: int, dtype: torch.dtype | None = None, part: Part = ()) -> Tensor:
        self.parallel.heartbeat()
        whole = self._whole(name, shape, dtype)
        own = whole[part]
        return whole if own.shape == shape else own.clone(memory_format=torch.contiguous_format)

    def _whole(self, name: str, shape: tuple[int, ...], dtype: torch.dtype | None) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype or self.dtype, device=self.device)
        if re.search(r"norm(\.\w|_[f12])?\.weight$|\.layer_scalar$|\.router\.(per_expert_)?scale$", name):
            return tensor.fill_(1)
        if name == TOKEN_ORDERING:
            return torch.arange(len(tensor), out=tensor)
        # A random bias would send every token to the same experts.
        if name.endswith("correction_bias") or name in _INDEX_WEIGHTS:
            return tensor.zero_()
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
        # Rounded as a checkpoint of the model's dtype would be.
        return tensor.normal_(std=shape[-1] ** -0.5, generator=generator).to(self.dtype).to(tensor.dtype)


class ShapeRecorder(Weights):
    """Returns meta tensors, to record which weights a model needs."""

    def __init__(self, shard: Shard) -> None:
        self.parallel = ParallelState(shard)
        self.device = torch.device("meta")
        self.dtype = torch.float32
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.reads: list[WeightRead] = []
        self._num_values = self._typed_bytes = 0  # values in the model's dtype, and bytes in other dtypes
        # By name, rows, columns and whole width. A layer's experts go by the name of its first.
        self._matrices: Counter[tuple[str, int, range, int]] = Counter()
        self._tensors: dict[tuple[tuple[int, ...], torch.dtype | None], Tensor] = {}

    def _own(self, name: str, shape: tuple[int, ...], dtype: torch.dtype | None, part: Part) -> Tensor:
        self.shapes[name] = shape
        own = (*(len(range(size)[each]) for size, each in zip(shape, part, strict=False)), *shape[len(part) :])
        # Experts have tens of thousands of matrices of a few shapes.
        if (own, dtype) not in self._tensors:
            self._tensors[own, dtype] = torch.empty(own, dtype=dtype, device=self.device)
        return self._tensors[own, dtype]

    def take(self, name: str, *shape: int, dtype: torch.dtype | None = None, part: Part = ()) -> Tensor:
        own = self._own(name, shape, dtype, part)
        self.reads.append(WeightRead(name, part, is_matrix=False))
        if dtype:
            self._typed_bytes += own.numel() * dtype.itemsize
        else:
            self._num_values += own.numel()
        return own

    def take_matrix(self, name: str, *shape: int, part: Part = ()) -> Tensor:
        own = self._own(name, shape, None, part)
        self.reads.append(WeightRead(name, part, is_matrix=True))
        self._matrices[_EXPERT.sub("0", name), len(own), ranges_of(shape, part)[1], shape[1]] += 1
        return own

    def size_bytes(self, spec: ModelSpec, dtype: torch.dtype, keeps_fp8: bool, device: torch.device) -> int:
        """`keeps_fp8` says that the device has FP8 GEMMs. Any other GPU keeps weights packed for 16-bit GEMMs."""
        stays_packed = keeps_fp8 or weight_only.has_weight_only_gemm(device, dtype)
        size = self._typed_bytes + self._num_values * dtype.itemsize
        for (name, rows, columns, width), count in self._matrices.items():
            scheme = spec.quantization.scheme_of(name) if spec.quantization and stays_packed else None
            packed_bytes = _packed_bytes(scheme, rows, columns, width, keeps_fp8) if scheme else None
            size += count * (packed_bytes or rows * len(columns) * dtype.itemsize)
        return size


def can_pack(encoding: Encoding, group_size: int, num_columns: int) -> bool:
    """Whether the weight-only kernels take a shard in 4 bits."""
    return group_size >= MIN_GROUP_SIZE[encoding] and num_columns % 2 == 0


def _packed_bytes(scheme: Scheme, rows: int, own: range, width: int, has_fp8_gemm: bool) -> int | None:
    """None for a shard that is dequantized at load."""
    columns, block = len(own), scheme.block
    if scheme.encoding != "fp8":
        group_size = shard_group_size(scheme.encoding, scheme.group_size(width), width, own)
        form = Format.of(scheme.encoding, group_size, scheme.has_zero_points)
        return form.size_bytes(rows, columns) if can_pack(scheme.encoding, group_size, columns) else None
    if block[1] % GROUP and block[1] < columns:
        return None
    if not has_fp8_gemm:
        return Format.of("fp8", CHUNK, False).size_bytes(rows, columns)
    scaled_rows = rows // GROUP if rows % GROUP == block[0] % GROUP == 0 else rows
    return rows * columns + 4 * scaled_rows * (-(-columns // GROUP) if 0 < block[1] < columns else 1)
