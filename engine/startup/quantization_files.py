"""Finds a checkpoint's quantization settings where they are not in `config.json`'s `quantization_config`."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ...models.errors import StartupError
from ...models.weights.quantization_config import describe_quantization
from ..config.options import Options
from ..config.validation.schema import explain
from ..config.vllm_names import QUANT_METHODS
from .hub import MODELOPT_FILE, fetch, read_json

_KEY, _EARLY_KEY = "quantization_config", "compression_config"
# Of AutoGPTQ and AutoAWQ. Most do not name their method.
_OWN_FILES = ["quantize_config.json", "quant_config.json"]


def with_quantization(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Early llm-compressor has another key. ModelOpt may declare all or a part only in a file of its own."""
    declared = _as_object(settings.get(_KEY), _KEY)
    if not declared and "config_groups" in (early := _as_object(settings.get(_EARLY_KEY), _EARLY_KEY)):
        declared = early
    if (path := folder / MODELOPT_FILE).is_file() and declared.get("quant_method", "modelopt") == "modelopt":
        own = read_json(path)
        both = _as_object(own.get("quantization", own), f"{MODELOPT_FILE}'s quantization") | declared
        if "quant_algo" in both:
            declared = _checked(both, f"config.json or {MODELOPT_FILE}" if declared else MODELOPT_FILE)
    return settings | {_KEY: declared} if declared else settings


def with_requested_quantization(settings: dict[str, Any], options: Options) -> dict[str, Any]:
    """As in vLLM, only the `quantization` option has these files read. An unquantised model may have a stale one."""
    methods = [each for each in QUANT_METHODS.get(options.quantization or "", ()) if each in ("awq", "gptq")]
    if settings.get(_KEY) or not methods:
        return settings
    folder = fetch(options.model, options.revision, options.download_dir, _OWN_FILES)
    for path in filter(Path.is_file, map(folder.joinpath, _OWN_FILES)):
        # moe_wna16 stands for both methods.
        named = {} if methods[1:] else {"quant_method": methods[0]}
        return settings | {_KEY: _checked(named | read_json(path), path.name)}
    return settings


def _checked(declared: dict[str, Any], source: str) -> dict[str, Any]:
    """Later, a fault would be laid to config.json."""
    try:
        describe_quantization(declared)
    except ValidationError as error:
        raise StartupError(f"its quantization is invalid ({explain(error)[1]}). Correct {source}.") from None
    return declared


def _as_object(given: Any, name: str) -> dict[str, Any]:
    if not isinstance(given, dict | None):
        raise StartupError(f"its {name} is {given!r:.40}, and not a JSON object. Correct it.")
    return given or {}
