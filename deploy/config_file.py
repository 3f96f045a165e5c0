"""The YAML file that `outrider serve --config` names."""

from pathlib import Path
from typing import Any

import yaml

from ..engine.config.schema import FieldError, OptionSchema
from ..models.errors import StartupError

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
    # YAML keeps only the last of equal keys.
    if content and [key.value for key, _ in yaml.compose(text, yaml.SafeLoader).value if key.value in _KEY_NAMES][1:]:
        raise StartupError(f"{called}: api_key is given twice. Write several keys as one list.")
    try:
        named = OptionSchema.respell(content or {})
        given = {name: value for name, value in named.items() if value is not None or name == "api_key"}
    except FieldError as error:
        raise StartupError(f"{called}: {error.field} is {error}") from None
    if "applications" in given:
        raise StartupError(f"{called}: this is a file for Ray Serve. Start it with `serve run`.")
    if "port" in given:
        if not str(given["port"]).isdecimal():
            raise StartupError(f"{called}: port must be a number.")
        given["port"] = int(given["port"])
    if not isinstance(given.get("host", ""), str):
        raise StartupError(f"{called}: host must be text. Put it in quotes.")
    return given
