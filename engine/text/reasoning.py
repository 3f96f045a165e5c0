"""The reasoning parsers: the markers around each family's thinking, as text and as tokens."""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

from tokenizers import Tokenizer

from ...kernels.sampling.thinking import MAX_MARKER_TOKENS, NOT_THINKING, Markers, count_thinking
from ...models.errors import StartupError
from ..config.options import Options, ReasoningOptions
from ..requests.types import Request
from .detokenizer import start_of_partial
from .harmony.tokens import HARMONY_REASONING_PARSER

_THINK_TAGS = ("<think>", "</think>")
REASONING_PARSERS = {
    **dict.fromkeys(("deepseek_r1", "deepseek_v3", "deepseek_v4", "ernie45", "glm45", "glm47"), _THINK_TAGS),
    **dict.fromkeys(("holo2", "kimi_k2", "ling3", "mimo", "nemotron_v3", "qwen3", "step3p5"), _THINK_TAGS),
    "gemma4": ("<|channel>thought\n", "<channel|>"),
    "granite": ("Here is my thought process:", "Here is my response:"),
    "mistral": ("[THINK]", "[/THINK]"),
    "seed_oss": ("<seed:think>", "</seed:think>"),
}
# Quantised Granite models contract the verb, and Mistral's first thinking models have no tokens for the markers.
_OTHER_SPELLINGS = {
    "Here is my thought process:": "Here's my thought process:",
    "Here is my response:": "Here's my response:",
    "[THINK]": "<think>",
    "[/THINK]": "</think>",
}
# Tags around the answer.
ANSWER_TAGS = {"ernie45": ("<response>", "</response>")}


def spellings(marker: str) -> tuple[str, ...]:
    return (marker, _OTHER_SPELLINGS[marker]) if marker in _OTHER_SPELLINGS else (marker,)


def marker_texts(options: Options) -> tuple[str, str, str] | None:
    """The start marker, the model's own end marker, and the end that a budget forces. Harmony has its own."""
    name, given = options.reasoning_parser, options.reasoning_config or ReasoningOptions()
    if name == HARMONY_REASONING_PARSER:
        return None
    if name is not None and name not in REASONING_PARSERS:
        known = ", ".join([*REASONING_PARSERS, HARMONY_REASONING_PARSER])
        raise StartupError(f"option reasoning_parser: {name!r} is unknown. Use one of {known}.")
    start, forced = given.reasoning_start_str, given.reasoning_end_str
    if name is not None:
        own_start, own_end = REASONING_PARSERS[name]
        if forced and own_end not in forced:
            raise StartupError(f"option reasoning_config: reasoning_end_str must hold {name}'s end marker, {own_end}.")
        return start or own_start, own_end, forced or own_end
    if not start and not forced:
        return None
    if not start or not forced:
        raise StartupError("option reasoning_config: give both markers, or name a reasoning_parser.")
    return start, next((end for _, end in REASONING_PARSERS.values() if end in forced), forced), forced


def find_markers(options: Options, tokenizer: Tokenizer, vocab_size: int) -> Markers | None:
    if (texts := marker_texts(options)) is None:
        return None
    start, end, forced = texts

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False).ids

    # Piece by piece, so that no token straddles the phrase and the marker.
    markers = Markers(encode(start), encode(end), [token for part in forced.partition(end) for token in encode(part)])
    for text, tokens in zip(texts, markers, strict=True):
        if not 0 < len(tokens) <= MAX_MARKER_TOKENS or max(tokens) >= vocab_size:
            raise StartupError(
                f"option reasoning_config: {text!r} must be 1 to {MAX_MARKER_TOKENS} of the model's tokens. Change it."
            )
    return markers


def keep_markers_in_text(tokenizer_json: str, markers: Markers | None, tool_markers: Sequence[str] = ()) -> str:
    """Makes the markers ordinary tokens.

    Special ones are skipped, so thinking and calls would merge into the answer.
    """
    if markers is None and not tool_markers:
        return tokenizer_json
    description, kept_ids = json.loads(tokenizer_json), markers.start + markers.end if markers else []
    for token in description["added_tokens"]:
        token["special"] &= token["id"] not in kept_ids and not any(token["content"] in each for each in tool_markers)
    return json.dumps(description)


class ThinkingCounter:
    """Counts the output tokens that stand between the markers."""

    def __init__(self, markers: Markers, request: Request) -> None:
        self._markers, self._budget = markers, request.processing.thinking_budget
        self._thought, self._recent = request.processing.prompt_thinking_tokens, request.prompt_ids[-MAX_MARKER_TOKENS:]
        self._num_counted = 0  # of the open thinking

    def add(self, token_ids: Sequence[int]) -> int:
        """By how many the count changes. An end marker's first tokens are taken back once it is whole."""
        change = 0
        for token in token_ids:
            self._recent = [*self._recent[1 - MAX_MARKER_TOKENS :], token]
            was_thinking = self._thought != NOT_THINKING
            self._thought = count_thinking(self._markers, self._thought, self._budget, self._recent)
            if was_thinking:
                step = 1 if self._thought != NOT_THINKING else -min(self._num_counted, len(self._markers.end) - 1)
                change, self._num_counted = change + step, self._num_counted + 1 if step > 0 else 0
        return change


class Split(NamedTuple):
    """In the order of the text, of which nothing is lost."""

    start: str = ""  # the marker, with the white space before it
    thinking: str = ""
    end: str = ""
    answer: str = ""


class ReasoningSplitter:
    """Splits a reply into thinking and answer. The result does not depend on how the stream is chunked."""

    def __init__(self, start: str, end: str, is_open: bool) -> None:
        self._starts, self._ends = spellings(start.lstrip()), spellings(end)
        self._end = re.compile("|".join(map(re.escape, self._ends)))
        self._is_thinking: bool | None = True if is_open else None  # None until the reply's beginning tells
        self._space, self._held = list[str](), ""

    def add(self, text: str, is_last: bool) -> tuple[str, str]:
        parts = self.split(text, is_last)
        return parts.thinking, parts.answer

    def split(self, text: str, is_last: bool) -> Split:
        text, self._held, start = self._held + text, "", ""
        if self._is_thinking is None:
            beginning = text.lstrip()
            self._space.append(text[: len(text) - len(beginning)])
            marker = next((each for each in self._starts if beginning.startswith(each)), None)
            if marker is None and not is_last and any(each.startswith(beginning) for each in self._starts):
                self._held = beginning
                return Split()
            self._is_thinking, space = marker is not None, "".join(self._space)
            start, text = ("", space + beginning) if marker is None else (space + marker, beginning[len(marker) :])
        if not self._is_thinking:
            return Split(answer=text)
        if end := self._end.search(text):
            self._is_thinking = False
            return Split(start, text[: end.start()], end[0], text[end.end() :])
        cut = len(text) if is_last else min(start_of_partial(text, each) for each in self._ends)
        self._held = text[cut:]
        return Split(start, text[:cut])
