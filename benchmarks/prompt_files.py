"""Reads the prompts on which trained heads are measured."""

import json
from pathlib import Path

LONGEST_PROMPT_CHARS = 1000


def read_chats(path: Path, count: int) -> list[list[dict[str, str]]]:
    """Evenly spaced, from lines with a `prompt` or with Spec-Bench's `turns`."""
    records = map(json.loads, path.read_text().splitlines())
    texts = [text for each in records if len(text := each.get("prompt") or each["turns"][0]) <= LONGEST_PROMPT_CHARS]
    places = sorted({index * len(texts) // count for index in range(count)})
    return [[{"role": "user", "content": texts[place]}] for place in places]
