"""Makes a transformers config from a config.json, including spellings that other programs save."""

import math
from pathlib import Path
from typing import Any

import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig

from ..errors import StartupError
from .mla import yarn_amplitude


def config_class(family: str, model_type: str | None) -> Any:
    """Kimi-K2 has a `model_type` of its own, and LongCat has none.

    A checkpoint's own config class is never used, since its attributes differ from those that our families read.
    """
    if model_type and model_type in CONFIG_MAPPING:
        return CONFIG_MAPPING[model_type]
    return getattr(transformers, family).config_class


def make_config(kind: Any, settings: dict[str, Any]) -> Any:
    return kind.from_dict(_normalized(settings))


def config_for_tokenizer(settings: dict[str, Any], folder: Path) -> Any:
    """Only what `AutoTokenizer` chooses a class by. It would fail on the spellings below, or run a config's code."""
    names = {key: settings[key] for key in ("tokenizer_class", "model_name") if key in settings}
    is_known = settings.get("model_type") in CONFIG_MAPPING
    kind: Any = CONFIG_MAPPING[settings["model_type"]] if is_known else PreTrainedConfig
    return kind(name_or_path=str(folder), **names)


def _normalized(settings: dict[str, Any]) -> dict[str, Any]:
    result = dict(settings)
    for key, value in settings.items():
        if key in ("rope_scaling", "rope_parameters") and isinstance(value, dict):
            result[key] = _rope(value, is_latent="kv_lora_rank" in settings)
        elif key in ("time_step_limit", "mamba_dt_limit"):
            result[key] = _limits(key, value)
        elif key == "text_config" and isinstance(value, dict):
            result[key] = _normalized(value)
    return result


def _rope(rope: dict[str, Any], is_latent: bool) -> dict[str, Any]:
    """vLLM calls DeepSeek's YaRN `deepseek_yarn`, and configs that it has read are saved with that name."""
    if rope.get("rope_type", rope.get("type")) != "deepseek_yarn":
        return rope
    rope = {key: value for key, value in rope.items() if key != "type"} | {"rope_type": "yarn"}
    # MLA uses this amplitude under either name.
    return rope if is_latent else rope | {"attention_factor": yarn_amplitude(rope)}


def _limits(key: str, saved: Any) -> list[float]:
    """JSON has no infinity, so it is saved as null, as text, or as transformers' {"__float__": "Infinity"}."""
    try:
        low, high = (each["__float__"] if isinstance(each, dict) else each for each in saved or (None, None))
        return [float(low or 0), math.inf if high is None else float(high)]
    except (KeyError, TypeError, ValueError):
        raise StartupError(f"{key} must be two numbers, not {saved!r}. Correct it.") from None
