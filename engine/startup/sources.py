"""Reads a model's config, and fetches and checks its weights."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from transformers import PreTrainedConfig

from ...models.decoder import open_weights
from ...models.errors import StartupError, first_line
from ...models.families.config_keys import ReadKeys
from ...models.families.config_spellings import config_class, make_config
from ...models.families.registry import describe, find_family
from ...models.parallel.state import ParallelState
from ...models.spec import ModelSpec
from ..config.options import Options
from ..config.validation.schema import explain
from .hub import fetch_checkpoint, read_json
from .quantization_files import with_quantization, with_requested_quantization

_OUTER_KEYS = ("architectures", "quantization_config", "tie_word_embeddings", "head_dtype", "eos_token_id")
_ROPE_KEYS = ("rope_theta", "partial_rotary_factor")
_FULL = "full_attention"
# A config may have a list as well as the keys that it derives from. The list would hide an override of those keys.
_DERIVED = {
    "indexer_types": {"index_topk_freq", "index_topk_pattern", "index_skip_topk_offset"},
    "layer_types": {"sliding_window_pattern"},
    "mlp_layer_types": {"first_k_dense_replace"},
    "layers_block_type": {"hybrid_override_pattern"},
    "mtp_layers_block_type": {"mtp_hybrid_override_pattern"},
}


@contextmanager
def reading_config_of(name: str) -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        raise StartupError(f"{name}: {error}") from None
    except Exception as error:  # transformers' validators raise many kinds
        cause = explain(error)[1] if isinstance(error, ValidationError) else first_line(error)
        raise StartupError(f"{name} has an invalid config ({cause}). Correct config.json.") from None


def read_model(options: Options, name: str, folder: Path, overrides: dict[str, Any]) -> tuple[Any, ModelSpec]:
    settings = read_json(folder / "config.json")
    with reading_config_of(name):
        family = find_family((settings | overrides).get("architectures"))
        # transformers has a spelling of its own for infinity.
        settings = with_quantization(PreTrainedConfig.get_config_dict(folder)[0], folder)
        if name == options.model:
            settings = with_requested_quantization(settings, options)
        stored = make_config(config_class(family, settings.get("model_type")), settings).get_text_config()
        overrides = _of_text_model(overrides, overrides.keys())
        outdated = {key for key, sources in _DERIVED.items() if sources & overrides.keys()}
        kept = {key: value for key, value in _of_text_model(settings, _OUTER_KEYS).items() if key not in outdated}
        model_config = make_config(type(stored), _with_rope_overrides(kept | overrides, overrides, stored))
        spec = describe(read := ReadKeys(model_config))
        if spec.layers[0][0].shares_kv:
            raise StartupError("num_kv_shared_layers leaves no layer with KV of its own. Correct it.")
        for key in overrides:
            # A key that varies by layer raises when it is read.
            if key not in (*vars(stored), *read.requested, *_ROPE_KEYS) and not hasattr(stored, key):
                raise StartupError(f"hf_overrides sets {key!r}, which its config does not have. Remove or respell it.")
        return model_config, spec


def _of_text_model(settings: dict[str, Any], outer_keys: Collection[str]) -> dict[str, Any]:
    """A multimodal model has its text model's settings under `text_config`."""
    if "text_config" not in settings:
        return settings
    return settings["text_config"] | {
        key: settings[key] for key in outer_keys if key in settings.keys() - {"text_config"}
    }


def _with_rope_overrides(settings: dict[str, Any], overrides: dict[str, Any], stored: Any) -> dict[str, Any]:
    """RoPE has an old and a new spelling, and an override in either must win over a file in either."""
    if not getattr(stored, "rope_parameters", None):
        return settings
    # A null turns the file's scaling off.
    given = [overrides[key] for key in ("rope_parameters", "rope_scaling") if key in overrides]
    rope = dict(next(filter(None, given), {}) if given else stored.rope_parameters)
    if _FULL in stored.rope_parameters:
        # There is a RoPE for each kind of layer. The old spelling is that of the layers without a window.
        rope = stored.rope_parameters | (rope if rope.keys() & stored.rope_parameters.keys() else {_FULL: rope})
        for kind, own in stored.rope_parameters.items():
            if isinstance(own, dict):
                rope[kind] = _with_rope_keys(rope[kind], overrides if kind == _FULL else {}, own)
    else:
        rope = _with_rope_keys(rope, overrides, stored.rope_parameters)
    others = {key: value for key, value in settings.items() if key not in ("rope_scaling", "rope_theta")}
    return {**others, "rope_parameters": rope}


def _with_rope_keys(rope: dict[str, Any], overrides: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    values = {key: overrides.get(key) or rope.get(key) or stored.get(key) for key in _ROPE_KEYS}
    return rope | {key: value for key, value in values.items() if value}


def fetch_weights(options: Options, name: str, revision: str | None, folder: Path, spec: ModelSpec) -> Path | None:
    if options.load_format == "dummy":
        return None
    folder = fetch_checkpoint(name, revision, options.download_dir, folder)
    open_weights(spec, folder, torch.float32, torch.device("meta"), ParallelState())
    return folder
