"""Structured output as a checked llguidance grammar."""

import json

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

from .errors import RequestError
from .params import StructuredOutputs

# Terse errors, which leave out the grammar and the parser's state.
LIMITS = LLParserLimits(verbose_errors=False)


def _translate(asked: StructuredOutputs) -> str:
    if asked.regex is not None:
        return grammar_from("regex", asked.regex)
    if asked.choice is not None:
        return grammar_from(
            "lark", "start: " + " | ".join(json.dumps(each, ensure_ascii=False) for each in asked.choice)
        )
    if asked.grammar is not None:
        return grammar_from("grammar", asked.grammar)
    return grammar_from("json_schema", json.dumps({"type": "object"} if asked.json_object else asked.json_schema))


def check_grammar(asked: StructuredOutputs, tokenizer: LLTokenizer | str, param: str) -> str:
    """The grammar's source. This compiles it, which can take a second."""
    if isinstance(tokenizer, str):
        raise RequestError(f"{param}: this model's tokenizer does not support it ({tokenizer}). Remove it.", param)
    try:
        source = _translate(asked)
        is_error, messages = LLMatcher.validate_grammar_with_warnings(source, tokenizer, limits=LIMITS)
    except (ValueError, RecursionError) as error:
        is_error, messages = True, [str(error)]
    if is_error:
        raise RequestError(f"{param} is invalid: {messages[0][:500]}", param)
    return source
