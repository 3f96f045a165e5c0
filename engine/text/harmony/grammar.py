"""Grammars for what follows the thinking in a Harmony reply: a header, and then an answer or a call's arguments."""

import json
import re
from collections.abc import Mapping
from typing import Any

from ..tools.grammar import arguments_schema

# Tells a grammar of calls from one for the answer alone, also after another server has handed it on.
_HAS_HEADERS = "// with Harmony headers"
# The thinking ends at <|end|>. A reply without any has the next two in its prompt.
_HEADER_RULES = (
    'opening: (<|start|> "assistant")? <|channel|>',
    'closing: (" " <|constrain|> "json" | " json")? <|message|>',
)
_HEADER_TOKEN = re.compile(r"<\|(start|channel|constrain|message)\|>")
_AROUND_ANSWER = {"lark_grammar": "\n".join(['start: opening "final" closing @answer', *_HEADER_RULES])}


def has_headers(source: str) -> bool:
    return source.startswith(_HAS_HEADERS)


def harmony_calls_grammar(tools: Mapping[str, dict[str, Any]], answer: dict[str, Any] | None) -> str:
    """In Lark. One call, as the model was trained to write it, or with `answer` a reply that fits this schema."""
    choices, rules = [], []
    for index, (name, parameters) in enumerate(tools.items()):
        recipient = json.dumps(f"commentary to=functions.{name}", ensure_ascii=False)
        choices.append(f"{recipient} closing arguments_{index}")
        rules.append(f"arguments_{index}: %json {arguments_schema(parameters)}")
    if answer is not None:
        choices.append('"final" closing answer')
        rules.append(f"answer: %json {json.dumps(answer)}")
    return "\n".join([_HAS_HEADERS, f"start: opening ({' | '.join(choices)})", *_HEADER_RULES, *rules])


def in_final_channel(source: str) -> str:
    """Both are in llguidance's format, which is Lark or a JSON list of grammars."""
    [answer] = json.loads(source)["grammars"] if source.startswith("{") else [{"lark_grammar": source}]
    return json.dumps({"grammars": [_AROUND_ANSWER, answer | {"name": "answer"}]})


def without_header_tokens(source: str) -> str:
    """For a trial with the byte tokenizer. The model's own would take seconds to load."""
    is_ours = has_headers(source) or source.startswith(json.dumps({"grammars": [_AROUND_ANSWER]}).removesuffix("]}"))
    return _HEADER_TOKEN.sub("/#/", source, count=4) if is_ours else source
