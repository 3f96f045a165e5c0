"""Turns vLLM's ways of writing a launch into our options."""

import logging
import os
import re
from collections.abc import Collection
from typing import Any

from .validation.schema import FieldError, decoded
from .vllm_names import TUNING, TUNING_KEYS

logger = logging.getLogger(__name__)

# Flags that stand for a key of a JSON option.
_KEY_FLAGS = {
    "spec_method": ("speculative_config", "method"),
    "spec_model": ("speculative_config", "model"),
    "spec_tokens": ("speculative_config", "num_speculative_tokens"),
    "rope_scaling": ("hf_overrides", "rope_scaling"),
    "rope_theta": ("hf_overrides", "rope_theta"),
    "guided_decoding_disable_any_whitespace": ("structured_outputs_config", "disable_any_whitespace"),
}
# Other readers of the same files.
_SAFETENSORS_LOADERS = ("fastsafetensors", "hf", "instanttensor", "runai_streamer")
# vLLM's other ways to exchange the same rows.
_ALL2ALL_BACKENDS = re.compile(r"naive|pplx|(deepep|flashinfer|mori|nixl|mooncake)\w*")
# Plug-ins that come with a model, by file and parser name, and the parser that has since been built in for each.
_REASONING_PLUGINS = {("nano_v3_reasoning_parser.py", "nano_v3"): "nemotron_v3"}
_COUNTS = ("max_model_len", "max_num_batched_tokens", "max_num_queued_tokens", "kv_cache_memory_bytes")
_SHORT_NUMBER = re.compile(r"(\d{1,9}(?:\.\d{1,9})?)([kKmMgG])")
_FACTORS = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20, "g": 10**9, "G": 2**30}


def with_negations_applied(given: dict[str, Any], switches: Collection[str]) -> dict[str, Any]:
    """`no_x: true` turns x off. `no_x: false` leaves x alone, as in vLLM."""
    kept = dict(given)
    for name, value in given.items():
        if not name.startswith("no_") or (switch := name.removeprefix("no_")) not in switches:
            continue
        text = str(kept.pop(name)).lower()
        if text not in ("true", "false", "none"):
            raise FieldError(name, f"must be true, which turns {switch} off, and is {str(value)[:40]!r}.")
        if text == "true":
            if kept.get(switch) not in (None, False):
                raise FieldError(name, f"contradicts {switch}. Keep one.")
            kept[switch] = False
    return kept


def normalize_vllm_options(given: dict[str, Any]) -> dict[str, Any]:
    kept = dict(given)
    move_key_flags(kept)
    if "device_memory_utilization" in kept:
        _rename(kept, "gpu_memory_utilization", kept.pop("device_memory_utilization"), "device_memory_utilization")
    for name in _COUNTS:
        if short := _SHORT_NUMBER.fullmatch(str(kept.get(name)).strip()):
            kept[name] = int(float(short[1]) * _FACTORS[short[2]])
    if str(kept.get("max_model_len")).strip().lower() == "auto":
        kept["max_model_len"] = -1
    # With all DP groups on this host, it has no effect.
    if str(kept.get("data_parallel_size_local")) == str(kept.get("data_parallel_size", 1)):
        kept.pop("data_parallel_size_local", None)
    plugin = (os.path.basename(str(kept.get("reasoning_parser_plugin"))), str(kept.get("reasoning_parser")))
    if built_in := _REASONING_PLUGINS.get(plugin):
        logger.warning("%s is not run: the built-in reasoning parser %s takes its place.", plugin[0], built_in)
        kept["reasoning_parser"] = built_in
        del kept["reasoning_parser_plugin"]
    if ignored := _drop_tuning(kept):
        logger.warning("These options only tune vLLM's insides, and have no effect here: %s.", ", ".join(ignored))
    return kept


def _object(given: dict[str, Any], name: str) -> dict[str, Any] | None:
    """A copy of a JSON option, or None for one that the schema will refuse."""
    value = decoded({} if given.get(name) is None else given[name])
    return dict(value) if isinstance(value, dict) else None


def _rename(given: dict[str, Any], name: str, value: Any, source: str) -> None:
    if given.get(name) not in (None, value):
        raise FieldError(source, f"contradicts {name}. Keep one.")
    given[name] = value


def move_key_flags(given: dict[str, Any]) -> None:
    has_drafter = given.get("speculative_config") is not None
    for flag, (name, key) in _KEY_FLAGS.items():
        if (value := given.pop(flag, None)) is None or (keys := _object(given, name)) is None:
            continue
        if has_drafter and name == "speculative_config":
            raise FieldError(flag, "cannot be combined with speculative_config. Keep one.")
        _rename(keys, key, decoded(value) if name == "hf_overrides" else value, flag)
        given[name] = keys
    if (keys := _object(given, "structured_outputs_config")) and "reasoning_parser" in keys:
        if parser := keys.pop("reasoning_parser"):
            _rename(given, "reasoning_parser", parser, "structured_outputs_config.reasoning_parser")
        given["structured_outputs_config"] = keys


def _drop_tuning(given: dict[str, Any]) -> list[str]:
    ignored = sorted(TUNING.intersection(given))
    for name in ignored:
        del given[name]
    for name, tuning in TUNING_KEYS.items():
        keys = _object(given, name) or {}
        if found := [key for key in keys if str(key).replace("-", "_") in tuning]:
            given[name] = {key: value for key, value in keys.items() if key not in found}
            ignored += [f"{name}.{key}" for key in found]
    if given.get("load_format") in _SAFETENSORS_LOADERS:
        ignored.append(f"load_format {given.pop('load_format')!r}")
    if _ALL2ALL_BACKENDS.fullmatch(str(given.get("all2all_backend"))):
        ignored.append(f"all2all_backend {given.pop('all2all_backend')!r}")
    return ignored
