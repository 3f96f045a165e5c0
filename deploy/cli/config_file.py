"""The YAML file that `--config` names."""

from pathlib import Path
from typing import Any

import yaml

from ...engine.config.options import FROM_RAY_LLM, RAY_LLM_KEYS, SWITCHES
from ...engine.config.validation.schema import FieldError, OptionSchema
from ...engine.config.vllm_options import with_negations_applied
from ...models.errors import StartupError

_KEY_NAMES = ("api_key", "api-key")


def read_config_file(path: str) -> dict[str, Any]:
    """Its options by their names in snake case. A null means the default, except for `api_key`."""
    called = f"--config {path!r}"
    try:
        text = Path(path).expanduser().read_bytes()
        content = yaml.safe_load(text)
    except OSError as error:
        raise StartupError(f"{called}: cannot read it ({error.strerror}). Check the path.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        # YAML's own message quotes the line, which may hold a key.
        mark = getattr(error, "problem_mark", None)
        raise StartupError(
            f"{called}: not valid YAML{f' at line {mark.line + 1}' if mark else ''}. Correct it."
        ) from None
    if not isinstance(content, dict | None):
        raise StartupError(f"{called}: it must be a mapping of options.")
    if not content:
        return {}
    if _is_for_ray_llm(content):
        raise StartupError(f"{called}: {FROM_RAY_LLM}")
    if "applications" in content:
        raise StartupError(f"{called}: this is a file for Ray Serve. Start it with `serve run`.")
    # YAML keeps only the last of equal keys.
    if [key.value for key, _ in yaml.compose(text, yaml.SafeLoader).value if key.value in _KEY_NAMES][1:]:
        raise StartupError(f"{called}: api_key is given twice. Write several keys as one list.")
    try:
        # Here already, so that a flag overrides either form.
        named = with_negations_applied(OptionSchema.normalize(content), SWITCHES)
    except FieldError as error:
        raise StartupError(f"{called}: {error.field}: {error}") from None
    return {name: value for name, value in named.items() if value is not None or name == "api_key"}


def _is_for_ray_llm(content: dict[str, Any]) -> bool:
    applications = content.get("applications")
    listed = applications if isinstance(applications, list) else []
    places = [content, *(each.get("args") for each in listed if isinstance(each, dict))]
    return any(key in place for place in places if isinstance(place, dict) for key in RAY_LLM_KEYS)
