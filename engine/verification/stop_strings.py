"""Finds a request's stop strings in its text, and holds back what may become one."""

from ...kernels.sampling.thinking import NOT_THINKING
from ..requests.types import Request
from ..text.detokenizer import start_of_partial
from ..text.reasoning import ReasoningSplitter, spellings


class StopStrings:
    """In a chat, stop strings fire only in the answer. One that contains the end marker fires in the thinking too."""

    def __init__(self, request: Request, markers: tuple[str, str] | None = None) -> None:
        """Without the thinking's `markers`, the caller tells what is the answer."""
        self._strings, self._keeps_stop = request.stops.strings, request.stops.include_in_text
        self._splitter, self._for_thinking = None, set[str]()
        if self._strings and markers:
            self._splitter = ReasoningSplitter(*markers, request.processing.prompt_thinking_tokens != NOT_THINKING)
            self._for_thinking = {stop for stop in self._strings for end in spellings(markers[1]) if end in stop}
        self._held = ""
        # Offsets in the whole text. The splitter may hold some text back for a few tokens.
        self._num_added = self._held_start = self._answer_start = 0
        self._first_end = self._last_end = 0  # the range in which a stop string may end

    def add(self, text: str, is_last: bool, may_stop: bool, is_answer: bool = True) -> tuple[str, str | None]:
        """The text that can be sent, and the stop string that ends it, if one does."""
        if may_stop:
            self._first_end, self._last_end = self._first_end or self._num_added + 1, self._num_added + len(text)
        self._num_added += len(text)
        if not is_answer:
            self._answer_start = self._num_added
        searched = self._held_start + len(self._held)
        if self._splitter:
            parts = self._splitter.split(text, is_last)
            text = "".join(parts)
            if len(text) > len(parts.answer):
                self._answer_start = searched + len(text) - len(parts.answer)
        text = self._held + text
        if self._last_end and (matches := self._find(text, max(searched + 1, self._first_end))):
            end, _, stop = min(matches)
            return text[: end if self._keeps_stop else end - len(stop)], stop
        cut = len(text) if is_last else min((start_of_partial(text, stop) for stop in self._strings), default=len(text))
        self._held, self._held_start = text[cut:], self._held_start + cut
        return text[:cut], None

    def _find(self, text: str, first_end: int) -> list[tuple[int, int, str]]:
        """The matches, each with its end in `text`. Of two that end together, the longer sorts first."""
        matches, offset = [], self._held_start
        for stop in self._strings:
            first = max(offset, first_end - len(stop), 0 if stop in self._for_thinking else self._answer_start)
            if (start := text.find(stop, first - offset, max(0, self._last_end - offset))) >= 0:
                matches.append((start + len(stop), -len(stop), stop))
        return matches
