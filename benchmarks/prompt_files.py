"""Reads the benchmarks' prompts."""

import json
from collections import defaultdict
from pathlib import Path
from typing import TypeVar

LONGEST_PROMPT_CHARS = 1000
# Spec-Bench has six tasks of equal size; its other categories together are the sixth, MT-Bench.
TASKS = ("translation", "summarization", "qa", "math_reasoning", "rag")
T = TypeVar("T")


def read_chats(path: Path, count: int) -> list[list[dict[str, str]]]:
    """Evenly spaced, from lines with a `prompt` or with Spec-Bench's `turns`."""
    records = map(json.loads, path.read_text().splitlines())
    texts = [text for each in records if len(text := each.get("prompt") or each["turns"][0]) <= LONGEST_PROMPT_CHARS]
    return [[{"role": "user", "content": text}] for text in spaced(texts, count)]


def read_first_turns(path: Path) -> dict[str, list[str]]:
    """Of Spec-Bench's questions, by task."""
    by_task = defaultdict(list)
    for line in filter(str.strip, path.read_text(encoding="utf-8-sig").split("\n")):
        question = json.loads(line)
        by_task[question["category"] if question["category"] in TASKS else "mt_bench"].append(question["turns"][0])
    return by_task


def read_tasks(path: Path) -> dict[str, list[list[dict[str, str]]]]:
    return {
        task: [[{"role": "user", "content": _without_middle(text)}] for text in texts]
        for task, texts in read_first_turns(path).items()
    }


def _without_middle(text: str) -> str:
    return text if len(text) <= 2 * LONGEST_PROMPT_CHARS else text[:LONGEST_PROMPT_CHARS] + text[-LONGEST_PROMPT_CHARS:]


def spaced(items: list[T], count: int) -> list[T]:
    return [items[place] for place in sorted({index * len(items) // count for index in range(count)})]
