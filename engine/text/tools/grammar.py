"""The grammar that makes a model call tools. It asks every family for the same JSON list."""

import json
from collections.abc import Mapping
from typing import Any

_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


def arguments_schema(parameters: dict[str, Any]) -> str:
    """Each is a document of its own, so its references hold."""
    return json.dumps({"type": "object", **(parameters or _NO_ARGUMENTS)})


def calls_grammar(tools: Mapping[str, dict[str, Any]], allows_several: bool, answer: dict[str, Any] | None) -> str:
    """In Lark. With `answer`, a reply that fits this schema may take the place of the calls."""
    start = '"[" call (", " call)* "]"' if allows_several else '"[" call "]"'
    rules = [
        f"start: {start}" if answer is None else f"start: {start} | answer",
        "call: " + " | ".join(f"call_{index}" for index in range(len(tools))),
    ]
    for index, (name, parameters) in enumerate(tools.items()):
        head = json.dumps(f'{{"name": "{name}", "arguments": ', ensure_ascii=False)
        schema = arguments_schema(parameters)
        rules += [f'call_{index}: {head} arguments_{index} "}}"', f"arguments_{index}: %json {schema}"]
    if answer is not None:
        rules.append(f"answer: %json {json.dumps(answer)}")
    return "\n".join(rules)
