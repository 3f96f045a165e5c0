"""Describes an engine for the handshake."""

import hashlib
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path

import torch

from ...models.decoder import weight_shapes
from ...models.heads.loading import head_shapes
from ...models.parallel.state import ParallelState
from ...models.spec import ModelSpec, RopeSpec
from ...models.weights.sources import open_checkpoint
from ..config.engine_config import EngineConfig
from ..config.transfer import CompatibilityProfile

_SAMPLED_TENSORS = 128
_LONGEST_SHOWN = 40


def _short(text: str) -> str:
    return text if len(text) <= _LONGEST_SHOWN else hashlib.sha256(text.encode()).hexdigest()[:12]


def _rounded(rope: RopeSpec) -> str:
    """The last digits depend on the host's arithmetic."""
    return repr(([f"{number:.4g}" for number in (rope.amplitude, *rope.inverse_frequencies)], rope.is_interleaved))


def _shape_of(spec: ModelSpec) -> dict[str, str]:
    """Its keys and values are part of the protocol, so a change to `ModelSpec` may need a new VERSION."""
    described = {each.name: repr(getattr(spec, each.name)) for each in fields(spec)}
    described |= {"rope": _rounded(spec.rope), "sliding_rope": _rounded(spec.sliding_rope or spec.rope)}
    described["num_layers"] = str(len(spec.layers))
    return {name: _short(text) for name, text in described.items() if name not in ("max_positions", "mtp_layers")}


def _sample_weights(spec: ModelSpec, folder: Path | None, shapes: Mapping[str, tuple[int, ...]]) -> str:
    """A hash of one row from each of some tensors. That tells fine-tunes apart, wherever their files are."""
    if folder is None:
        return "random"
    checkpoint, names = (
        open_checkpoint(spec.quantization, folder, torch.float32, torch.device("cpu"), ParallelState()),
        sorted(shapes),
    )
    digest, count = hashlib.sha256(), min(_SAMPLED_TENSORS, len(names))
    for name in (names[index * len(names) // count] for index in range(count)):
        row = checkpoint.take(name, part=tuple(slice(size // 2, size // 2 + 1) for size in shapes[name][:-1]))
        digest.update(row.numpy().tobytes())
    return digest.hexdigest()[:12]


def _drafter_of(config: EngineConfig) -> str:
    if config.head and config.head.spec.has_cache:
        spec, folder = config.head
        parts = [
            _shape_of(spec.blocks),
            spec.aux_layers,
            spec.eagle,
            _sample_weights(spec.blocks, folder, head_shapes(spec)),
        ]
    elif config.draft:
        model = config.draft.spec.for_length(config.draft.max_len)
        parts = [_shape_of(model), _sample_weights(model, config.draft.folder, weight_shapes(model))]
    else:
        return "one without a cache, or none"
    if config.has_fp8_head_cache:
        parts.append("fp8")
    return f"{config.draft_method} {_short(repr([*parts, config.speculation.max_model_len]))}"


def make_profile(config: EngineConfig) -> CompatibilityProfile:
    target = config.target
    essential = {
        "kv_connector": config.transfer.kv_connector,
        "dtype": config.dtype,
        "kv_cache_dtype": config.dtype,
        "weights": _sample_weights(target.spec, target.folder, weight_shapes(target.spec)),
        **_shape_of(target.spec.for_length(target.max_len)),
    }
    if config.has_fp8_cache:
        essential["kv_cache_dtype"] = f"fp8 with the scales {_short(repr(target.cache_scales))}"
    if target.spec.recurrent:
        # A saved state is one rank's, and is not cut up by head or by layer.
        essential["pipeline_parallel_size of a recurrent model"] = str(config.layout.pp_size)
        essential["pp_layer_partition of a recurrent model"] = str(list(config.pp_partition))
        essential["tensor_parallel_size of a recurrent model"] = str(config.layout.tp_size)
    if target.spec.recurrent or len(config.cache.layout.groups) > 1:
        essential["the number of tokens that decode may recompute"] = str(config.cache.tail_tokens)
    return CompatibilityProfile(essential, config.model_name, _drafter_of(config))
