"""Sampling defaults, from a `generation_config.json` and the operator's overrides."""

from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from ...models.errors import StartupError
from ..config.options import GenerationOptions, Options
from ..config.validation.schema import explain
from .hub import read_json

_FILE_NAME = "generation_config.json"


class GenerationDefaults(NamedTuple):
    sampling: dict[str, Any]
    max_tokens: int | None
    is_limit: bool  # the operator's `max_new_tokens` is a limit, and the model's is only a default


def read_generation_defaults(options: Options, model_folder: Path) -> GenerationDefaults:
    is_operators = options.generation_config not in ("auto", "vllm")
    path = (Path(options.generation_config) if is_operators else model_folder) / _FILE_NAME
    if is_operators and not path.is_file():
        raise StartupError(f"option generation_config: {path} does not exist. Name its folder, 'auto' or 'vllm'.")
    stored = read_json(path) if options.generation_config != "vllm" and path.is_file() else {}
    overrides = (options.override_generation_config or GenerationOptions()).model_dump(exclude_none=True)
    known = {key: value for key, value in stored.items() if key in GenerationOptions.model_fields}
    try:
        sampling = GenerationOptions.model_validate(known | overrides).model_dump(exclude_none=True)
    except ValidationError as error:
        raise StartupError(f"{path}: {explain(error)[1]}. Correct it, or set generation_config to 'vllm'.") from None
    max_tokens = sampling.pop("max_new_tokens", None)
    return GenerationDefaults(sampling, max_tokens, is_operators or "max_new_tokens" in overrides)
