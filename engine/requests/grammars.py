"""Structured output as a checked llguidance grammar."""

import json
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from
from msgspec.structs import replace

from ..config.engine_config import EngineConfig
from ..text.harmony.grammar import has_headers, in_final_channel, without_header_tokens
from .errors import RequestError
from .params import MAX_GRAMMAR_CHARACTERS, StructuredOutputs
from .schemas.rewrite import rewrite_schema
from .types import Grammar

# Terse errors, which leave out the grammar and the parser's state.
LIMITS = LLParserLimits(verbose_errors=False)
_LONGEST_ERROR = 500
# A trial has its own limit on CPU time. This deadline is for one that gets no CPU.
_TRIAL_TIMEOUT_S = 300
_COSTLY_S = 0.2
# Room for any usual layout. Without a bound, a model that the grammar overrules can write blanks until max_tokens.
_WHITE_SPACE = r"[ \t]{1,4}|[ \t]?(\r?\n){1,2}[ \t]{0,40}"
_JSON_RULE = re.compile(r"^\w+ *: *%json *(?=\{)", re.MULTILINE)


def _schema_text(schema: dict[str, Any], is_compact: bool) -> str:
    own = schema["x-guidance"] if isinstance(schema.get("x-guidance"), dict) else {}
    spacing = {"whitespace_flexible": False} if is_compact else {"whitespace_pattern": _WHITE_SPACE}
    settings = own if "whitespace_flexible" in own else spacing | own
    return json.dumps(rewrite_schema(schema, MAX_GRAMMAR_CHARACTERS) | {"x-guidance": settings})


def _with_rewritten_schemas(lark: str, is_compact: bool) -> str:
    """For the rules that are one schema, as a tool's arguments are."""
    parts, end, length = [], 0, 0
    while length <= MAX_GRAMMAR_CHARACTERS and (rule := _JSON_RULE.search(lark, end)):
        parts.append(lark[end : rule.end()])
        schema, end = json.JSONDecoder().raw_decode(lark, rule.end())
        parts.append(_schema_text(schema, is_compact))
        length += len(parts[-1])
    return "".join(parts) + lark[end:]


def _translate(requested: StructuredOutputs, is_compact: bool) -> str:
    if requested.regex is not None:
        return grammar_from("regex", requested.regex)
    if requested.choice is not None:
        # Lark's strings are JSON's, but for one control character.
        literals = (json.dumps(each, ensure_ascii=False).replace("\x7f", "\\u007f") for each in requested.choice)
        # As one terminal: the parser would have to follow each alternative of a rule apart.
        return grammar_from("lark", f"start: CHOICE\nCHOICE: {' | '.join(literals)}")
    if requested.grammar is not None:
        return grammar_from("grammar", _with_rewritten_schemas(requested.grammar, is_compact))
    schema = {"type": "object"} if requested.json_schema is None else requested.json_schema
    return grammar_from("json_schema", _schema_text(schema, is_compact))


def grammar_source(
    requested: StructuredOutputs,
    tokenizer: LLTokenizer | str,
    param: str,
    is_compact: bool = False,
    needs_header: bool = False,
) -> str:
    """Not yet compiled. With `needs_header`, a Harmony header comes before the text."""
    if isinstance(tokenizer, str):
        raise RequestError(f"{param}: this model's tokenizer does not support it ({tokenizer}).", param)
    try:
        if (
            len(source := _translate(requested, is_compact or requested.disable_any_whitespace))
            > MAX_GRAMMAR_CHARACTERS
        ):
            raise ValueError(f"it has more than {MAX_GRAMMAR_CHARACTERS} characters. Shorten it.")
        if needs_header and not has_headers(source):
            source = in_final_channel(source)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{param} is invalid: {str(error)[:_LONGEST_ERROR]}", param) from None
    return source


def is_harmless(source: str) -> bool:
    """A grammar this short can neither chain enough rules nor repeat enough patterns to do harm."""
    return len(source) <= 2**11


class Verdict(NamedTuple):
    error: str = ""
    is_costly: bool = False

    def mark(self, grammar: Grammar) -> Grammar:
        return replace(grammar, is_costly=self.is_costly)

    def raise_error(self, param: str) -> None:
        if self.error:
            raise RequestError(f"{param} is invalid: {self.error}", param)


def _try_apart(*arguments: object) -> bool:
    """Compiles the grammar in a child process. Raises a `CalledProcessError` if that crashed or hit a limit."""
    command = [sys.executable, "-P", str(Path(__file__).with_name("grammar_trial.py"))]
    try:
        given = json.dumps(arguments).encode()
        trial = subprocess.run(command, input=given, capture_output=True, timeout=_TRIAL_TIMEOUT_S, check=True)
    except subprocess.TimeoutExpired:
        raise TimeoutError("this machine is too busy") from None
    return not trial.stdout


class GrammarChecker:
    def __init__(self, config: EngineConfig, tokenizer: LLTokenizer | str) -> None:
        self._tokenizer = tokenizer
        self._description = (config.tokenizer_json, config.target.spec.vocab_size, sorted(config.eos_token_ids))

    def compile(self, source: str) -> Verdict:
        """It can take seconds. An `OSError` says nothing about the grammar."""
        assert not isinstance(self._tokenizer, str)
        try:
            # The byte tokenizer loads at once, but a grammar that names the model's tokens needs the real one.
            if not is_harmless(source) and not _try_apart(without_header_tokens(source), "byte", None, None):
                _try_apart(source, *self._description)
        except subprocess.CalledProcessError:
            return Verdict("it is too deep or too large to compile. Simplify it.")
        began_s = time.thread_time()
        matcher = LLMatcher(self._tokenizer, source, log_level=0, limits=LIMITS)
        matcher.compute_bitmask()
        if not matcher.is_error():
            return Verdict(is_costly=time.thread_time() - began_s > _COSTLY_S)
        cause = matcher.get_error().removesuffix("<non-verbose/>").strip()
        if cause.startswith("recursion limit exceeded"):
            return Verdict("it is nested beyond about 125 levels. Flatten it, or use $ref.")
        if cause.startswith("oneOf constraints"):
            return Verdict("a value could fit two branches of a oneOf. Use anyOf, or give each branch a constant tag.")
        return Verdict("no text matches it." if cause.startswith("NoExtension") else cause[:_LONGEST_ERROR])
