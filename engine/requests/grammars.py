"""Structured output as a checked llguidance grammar."""

import hashlib
import json
import subprocess
import sys
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

from ..config.resolved import EngineConfig
from .errors import RequestError
from .params import StructuredOutputs

# Terse errors, which leave out the grammar and the parser's state.
LIMITS = LLParserLimits(verbose_errors=False)
_MAX_CHARACTERS = 2**20
# A grammar this short can neither chain enough rules nor repeat enough patterns to do harm.
_HARMLESS_CHARACTERS = 2**11
_TRIAL_TIMEOUT_S = 20
_MOST_REMEMBERED = 4096


def _translate(asked: StructuredOutputs) -> str:
    if asked.regex is not None:
        return grammar_from("regex", asked.regex)
    if asked.choice is not None:
        # Lark's strings are JSON's, but for one control character.
        literals = (json.dumps(each, ensure_ascii=False).replace("\x7f", "\\u007f") for each in asked.choice)
        # As one terminal: the parser would have to follow each alternative of a rule apart.
        return grammar_from("lark", f"start: CHOICE\nCHOICE: {' | '.join(literals)}")
    if asked.grammar is not None:
        return grammar_from("grammar", asked.grammar)
    return grammar_from("json_schema", json.dumps({"type": "object"} if asked.json_object else asked.json_schema))


def _try_apart(*arguments: object) -> bool:
    """Whether the grammar compiles. Raises if trying would have endangered this process."""
    command = [sys.executable, "-P", str(Path(__file__).with_name("grammar_trial.py"))]
    try:
        given = json.dumps(arguments).encode()
        trial = subprocess.run(command, input=given, capture_output=True, timeout=_TRIAL_TIMEOUT_S, check=True)
    except subprocess.SubprocessError:
        raise ValueError("it is too deep or too large to compile. Simplify it.") from None
    return not trial.stdout


class GrammarChecker:
    def __init__(self, config: EngineConfig, tokenizer: LLTokenizer | str) -> None:
        self._tokenizer = tokenizer
        self._description = (config.tokenizer_json, config.target.spec.vocab_size, sorted(config.eos_token_ids))
        self._passed: set[bytes] = set()

    def check(self, asked: StructuredOutputs, param: str) -> str:
        """The grammar's source. A new one is compiled, which can take seconds."""
        if isinstance(self._tokenizer, str):
            raise RequestError(f"{param}: this model's tokenizer does not support it ({self._tokenizer}).", param)
        try:
            source = _translate(asked)
            digest = hashlib.sha256(source.encode()).digest()
            if digest not in self._passed:
                self._compile(source, self._tokenizer)
        except ValueError as error:
            raise RequestError(f"{param} is invalid: {str(error)[:500]}", param) from None
        if len(self._passed) >= _MOST_REMEMBERED:
            self._passed.clear()
        self._passed.add(digest)
        return source

    def _compile(self, source: str, tokenizer: LLTokenizer) -> None:
        if len(source) > _MAX_CHARACTERS:
            raise ValueError(f"it has more than {_MAX_CHARACTERS} characters. Shorten it.")
        # The byte tokenizer loads at once, but a grammar that names the model's tokens needs the real one.
        if len(source) > _HARMLESS_CHARACTERS and not _try_apart(source, "byte", None, None):
            _try_apart(source, *self._description)
        matcher = LLMatcher(tokenizer, source, log_level=0, limits=LIMITS)
        matcher.compute_bitmask()
        if matcher.is_error():
            cause = matcher.get_error().removesuffix("<non-verbose/>").strip()
            if cause.startswith("recursion limit exceeded"):
                raise ValueError("it is nested beyond about 125 levels. Flatten it, or use $ref.")
            raise ValueError("no text matches it." if cause.startswith("NoExtension") else cause)
