"""Finds a model's files, by folder or Hugging Face name."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from ...models.errors import StartupError

DESCRIPTION_FILES = ["*.json", "*.jinja", "*.model", "*.txt", "*.tiktoken", "*.py"]


class _LateProgressBar(tqdm):
    """Stays silent for files that are already cached."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "delay": 2})


def fetch(name: str, revision: str | None, download_dir: str | None, patterns: list[str]) -> Path:
    """A local folder that holds the model's files that match `patterns`."""
    if Path(name).is_dir():
        return Path(name)
    if name.startswith(("/", ".")):
        raise StartupError(f"{name} is not a folder. Name the folder that holds config.json, or a Hugging Face model.")
    try:
        return Path(
            snapshot_download(
                name, revision=revision, cache_dir=download_dir, allow_patterns=patterns, tqdm_class=_LateProgressBar
            )
        )
    except Exception as error:  # the hub's errors share no base class
        raise StartupError(
            f"{name} is no folder here, and its download failed ({first_line(error)}). "
            "Check the name and revision; a gated model needs HF_TOKEN."
        ) from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise StartupError(f"cannot read {path} ({error}). Supply a whole Hugging Face checkpoint.") from None


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
