"""Reads the prompts on which trained heads are measured."""

import json
from collections import defaultdict
from pathlib import Path
from typing import TypeVar

LONGEST_PROMPT_CHARS = 1000
T = TypeVar("T")


def read_chats(path: Path, count: int) -> list[list[dict[str, str]]]:
    """Evenly spaced, from lines with a `prompt` or with Spec-Bench's `turns`."""
    records = map(json.loads, path.read_text().splitlines())
    texts = [text for each in records if len(text := each.get("prompt") or each["turns"][0]) <= LONGEST_PROMPT_CHARS]
    return [[{"role": "user", "content": text}] for text in spaced(texts, count)]


def read_tasks(path: Path) -> dict[str, list[list[dict[str, str]]]]:
    """Spec-Bench's first turns, by task. A long one loses its middle."""
    tasks = defaultdict(list)
    for each in map(json.loads, path.read_text().splitlines()):
        if len(text := each["turns"][0]) > 2 * LONGEST_PROMPT_CHARS:
            text = text[:LONGEST_PROMPT_CHARS] + text[-LONGEST_PROMPT_CHARS:]
        # MT-Bench's eight categories are one task, and only its questions have two turns.
        tasks["mt_bench" if each["turns"][1:] else each["category"]].append([{"role": "user", "content": text}])
    return tasks


def spaced(items: list[T], count: int) -> list[T]:
    return [items[place] for place in sorted({index * len(items) // count for index in range(count)})]
