"""Which files of a folder hold the weights."""

import json
import re
from fnmatch import fnmatch
from pathlib import Path

from ..errors import StartupError

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
# The first EAGLE heads were published in this form only.
PICKLE_FILE = "pytorch_model.bin"
ANY_SHARD = "*.safetensors"
# Mistral's second copy under other names, a LoRA adapter, and the notes that macOS leaves beside a file.
NO_SHARDS = ["consolidated*", "adapter_model*", ".*"]
_NUMBERED = re.compile(r"(.*?)(\d+)(-of-(\d+)\.safetensors)")


def shard_names(index: Path) -> list[str]:
    try:
        return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise StartupError(f"{index} is not a weight index ({error!r}). Download the model again.") from None


def safetensors_files(folder: Path) -> list[str]:
    """Those that the index names, or else the single file, or else every shard."""
    if (folder / INDEX_FILE).exists():
        return shard_names(folder / INDEX_FILE)
    if (folder / SINGLE_FILE).exists():
        return [SINGLE_FILE]
    found = sorted(path.name for path in folder.glob(ANY_SHARD))
    shards = [name for name in found if not any(fnmatch(name, pattern) for pattern in NO_SHARDS)]
    _check_whole(folder, shards)
    return shards


def _check_whole(folder: Path, shards: list[str]) -> None:
    series: dict[tuple[str, str, int], dict[int, str]] = {}
    for start, number, end, count in (match.groups() for match in map(_NUMBERED.fullmatch, shards) if match):
        series.setdefault((start, end, int(count)), {})[int(number)] = number
    for (start, end, count), numbers in series.items():
        first = min(1, *numbers)
        if missing := next((each for each in range(first, first + count) if each not in numbers), None):
            name = f"{start}{missing:0{len(numbers[min(numbers)])}}{end}"
            raise StartupError(f"{folder} lacks the shard {name}. Download the model again.")
