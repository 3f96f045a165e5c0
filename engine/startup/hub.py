"""Finds a model's files, by folder or Hugging Face name."""

import json
from functools import cache
from pathlib import Path
from typing import Any

from huggingface_hub import constants, snapshot_download
from huggingface_hub.errors import HfHubHTTPError, HFValidationError

from ...models.errors import StartupError, TransientStartupError, first_line
from ...models.weights.files import (
    ANY_SHARD,
    INDEX_FILE,
    NO_SHARDS,
    PICKLE_FILE,
    SINGLE_FILE,
    safetensors_files,
    shard_names,
)
from ..config.commits import Commits
from ..config.options import Options
from .download_progress import progress_bar_for

MODELOPT_FILE = "hf_quant_config.json"
# In offline mode, the cache must hold every requested file. So these lists name only what is read.
_CONFIG_FILES = ["config.json", "generation_config.json", MODELOPT_FILE]
_DESCRIPTION_FILES = [
    *(*_CONFIG_FILES, INDEX_FILE),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "additional_chat_templates/*.jinja"),
]
_VOCABULARY_FILES = ["vocab.*", "merges.txt", "*.model", "*.tiktoken", "tekken.json"]
_REMOTE_CODE_FILES = ["*.py", "*.json", "*.txt"]
_IN_SUBFOLDERS = "*/*"


def fetch(
    name: str, revision: str | None, download_dir: str | None, patterns: list[str], ignored: list[str] | None = None
) -> Path:
    """A local folder that holds the model's files that match `patterns`."""
    if Path(name).is_dir():
        return Path(name)
    if name.startswith(("/", ".")):
        raise StartupError(f"{name} is not a folder. Name the folder that holds config.json, or a Hugging Face model.")
    try:
        chosen: dict[str, Any] = {"allow_patterns": patterns, "ignore_patterns": ignored}
        # Offline, some versions of the client would still ask the Hub for a commit's files.
        chosen["local_files_only"] = constants.HF_HUB_OFFLINE
        bar = progress_bar_for(name)
        return Path(snapshot_download(name, revision=revision, cache_dir=download_dir, tqdm_class=bar, **chosen))
    except Exception as error:  # the hub's errors share no base class
        failed = f"{name} is no folder here, and its download failed ({first_line(error)})."
        if _is_final(error):
            raise StartupError(f"{failed} Check the name and revision; a gated model needs HF_TOKEN.") from None
        raise TransientStartupError(f"{failed} Check that the Hub can be reached.") from None


def _is_final(error: BaseException | None) -> bool:
    """Whether a retry is pointless. The Hub's client wraps some refusals in an error about its cache."""
    if isinstance(error, HfHubHTTPError):
        return error.response.status_code in (400, 401, 403, 404)
    if isinstance(error, HFValidationError) or constants.HF_HUB_OFFLINE:
        return True
    return error is not None and _is_final(error.__cause__)


def fetch_description(name: str, revision: str | None, download_dir: str | None, has_code: bool = False) -> Path:
    """A local folder with the model's config and tokenizer. `has_code` adds what `trust_remote_code` may read."""
    folder = fetch(name, revision, download_dir, _DESCRIPTION_FILES)
    if has_code or not (folder / "tokenizer.json").exists():
        patterns = _VOCABULARY_FILES + _REMOTE_CODE_FILES if has_code else _VOCABULARY_FILES
        return fetch(name, revision, download_dir, patterns, [_IN_SUBFOLDERS])
    return folder


def tokenizer_paths(folder: Path, has_code: bool) -> list[Path]:
    """The files there that a tokenizer may read."""
    patterns = [*_DESCRIPTION_FILES, "tokenizer.*.json", *_VOCABULARY_FILES, *(_REMOTE_CODE_FILES if has_code else ())]
    paths = {path for pattern in patterns for path in folder.glob(pattern)}
    return sorted(path for path in paths if path.is_file() and path.name not in (INDEX_FILE, MODELOPT_FILE))


def fetch_config(name: str, revision: str | None, download_dir: str | None) -> Path:
    """A local folder with the model's config files, which is all that a dry run reads."""
    return fetch(name, revision, download_dir, _CONFIG_FILES)


def fetch_checkpoint(
    name: str, revision: str | None, download_dir: str | None, description: Path, may_be_pickled: bool = False
) -> Path:
    """A local folder with the model's weights, in one form only: a repository may hold several."""
    if (description / INDEX_FILE).exists():
        return fetch(name, revision, download_dir, shard_names(description / INDEX_FILE))
    folder = fetch(name, revision, download_dir, [SINGLE_FILE])
    if not (folder / SINGLE_FILE).exists():
        fetch(name, revision, download_dir, [ANY_SHARD], [*NO_SHARDS, _IN_SUBFOLDERS])
    if may_be_pickled and not safetensors_files(folder):
        fetch(name, revision, download_dir, [PICKLE_FILE])
    return folder


def find_commit(name: str, revision: str | None, download_dir: str | None) -> str | None:
    """The commit that `revision` points to now. A local folder has none."""
    return None if Path(name).is_dir() else fetch(name, revision, download_dir, _DESCRIPTION_FILES).name


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise StartupError(f"cannot read {path} ({error}). Supply a whole Hugging Face checkpoint.") from None


def find_commits(options: Options) -> Commits:
    @cache
    def find(name: str, revision: str | None) -> str | None:
        return find_commit(name, revision, options.download_dir)

    model, drafter = find(options.model, options.revision), None
    if (speculation := options.speculative_config) and speculation.model:
        is_targets_head = speculation.method == "mtp" and speculation.model == options.model
        drafter = find(speculation.model, speculation.revision or (options.revision if is_targets_head else None))
    return Commits(model, find(*options.tokenizer_source), drafter)
