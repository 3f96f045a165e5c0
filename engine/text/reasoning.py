"""The markers that enclose a model's thinking, as text and as tokens."""

import json
from collections.abc import Collection, Sequence

from tokenizers import Tokenizer

from ...kernels.thinking import MAX_MARKER_TOKENS, NOT_THINKING, Markers, count_thought
from ...models.errors import StartupError
from ..config.options import Options, ReasoningOptions
from ..messages import Request
from .detokenizer import start_of_partial

_THINK_TAGS = ("<think>", "</think>")
PARSERS = {
    **dict.fromkeys(("deepseek_r1", "deepseek_v3", "glm45", "nemotron_v3", "qwen3"), _THINK_TAGS),
    "seed_oss": ("<seed:think>", "</seed:think>"),
}


def marker_texts(options: Options) -> tuple[str, str, str] | None:
    """The start marker, the model's own end marker, and the end that a budget forces."""
    name, given = options.reasoning_parser, options.reasoning_config or ReasoningOptions()
    if name is not None and name not in PARSERS:
        raise StartupError(f"option reasoning_parser: {name!r} is unknown. Use one of {', '.join(PARSERS)}.")
    start, forced = given.reasoning_start_str, given.reasoning_end_str
    if name is not None:
        own_start, own_end = PARSERS[name]
        if forced and own_end not in forced:
            raise StartupError(f"option reasoning_config: reasoning_end_str must hold {name}'s end marker, {own_end}.")
        return start or own_start, own_end, forced or own_end
    if not start and not forced:
        return None
    if not start or not forced:
        raise StartupError("option reasoning_config: give both markers, or name a reasoning_parser.")
    return start, next((end for _, end in PARSERS.values() if end in forced), forced), forced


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
    """A marker that is a special token would be skipped, and thinking or a call could not be told from the answer."""
    if markers is None and not tool_markers:
        return tokenizer_json
    description, kept_ids = json.loads(tokenizer_json), markers.start + markers.end if markers else []
    for token in description["added_tokens"]:
        token["special"] &= token["id"] not in kept_ids and not any(token["content"] in each for each in tool_markers)
    return json.dumps(description)


def read_prompt(markers: Markers, prompt_ids: list[int], eos_token_ids: Collection[int]) -> tuple[int, bool]:
    """The count of thinking tokens that the prompt leaves open, and whether it has not thought at all.

    Only the last turn counts, so that a marker which a user typed opens nothing.
    """
    for end in range(len(prompt_ids), 0, -1):
        if prompt_ids[end - 1] in eos_token_ids:
            break
        if _ends_at(prompt_ids, end, markers.end):
            return NOT_THINKING, False
        if _ends_at(prompt_ids, end, markers.start):
            return len(prompt_ids) - end, False
    return NOT_THINKING, True


def _ends_at(tokens: Sequence[int], end: int, marker: list[int]) -> bool:
    return tokens[end - 1] == marker[-1] and tokens[max(0, end - len(marker)) : end] == marker


class ThoughtCounter:
    """Counts the output tokens that stand between the markers."""

    def __init__(self, markers: Markers, request: Request) -> None:
        self._markers, self._budget = markers, request.processing.thinking_budget
        self._thought, self._recent = request.processing.prompt_thought, request.prompt_ids[-MAX_MARKER_TOKENS:]
        self._num_counted = 0  # of the open thinking

    def add(self, token_ids: Sequence[int]) -> int:
        """By how many the count changes. An end marker's first tokens are taken back once it is whole."""
        change = 0
        for token in token_ids:
            self._recent = [*self._recent[1 - MAX_MARKER_TOKENS :], token]
            was_thinking = self._thought != NOT_THINKING
            self._thought = count_thought(self._markers, self._thought, self._budget, self._recent)
            if was_thinking:
                step = 1 if self._thought != NOT_THINKING else -min(self._num_counted, len(self._markers.end) - 1)
                change, self._num_counted = change + step, self._num_counted + 1 if step > 0 else 0
        return change


class ReasoningSplitter:
    """Parts a reply into its thinking and its answer, alike wherever the text is cut."""

    def __init__(self, start: str, end: str, is_open: bool) -> None:
        self._start, self._end = start, end
        self._is_thinking: bool | None = True if is_open else None  # None until the reply's beginning tells
        self._held = ""

    def add(self, text: str, is_last: bool) -> tuple[str, str]:
        text, self._held = self._held + text, ""
        if self._is_thinking is None:
            beginning = text.lstrip()
            self._is_thinking = beginning.startswith(self._start.lstrip())
            if self._is_thinking:
                text = beginning.removeprefix(self._start.lstrip())
            elif self._start.lstrip().startswith(beginning) and not is_last:
                self._is_thinking, self._held = None, text
                return "", ""
        if not self._is_thinking:
            return "", text
        thinking, end, answer = text.partition(self._end)
        if end or is_last:
            self._is_thinking = False
            return thinking, answer
        cut = start_of_partial(text, self._end)
        self._held = text[cut:]
        return text[:cut], ""
