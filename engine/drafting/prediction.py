"""Drafts from a request's predicted output, and finds its place in that text again after an edit."""

from array import array
from collections.abc import Sequence

# A match this long is taken to be unique, so the search stops while the output agrees.
_SURE_MATCH = 16
# After a match this long, searches start behind it.
_PASSED_MATCH = 6


class Prediction:
    def __init__(self, token_ids: Sequence[int], num_prompt_tokens: int) -> None:
        self._token_ids = array("i", token_ids)
        self._packed = self._token_ids.tobytes()
        self._output_start = self._num_seen = num_prompt_tokens
        self._position: int | None = 0
        self._num_passed = self.match_len = 0

    def follow(self, history: "array[int]") -> None:
        """Takes the prompt and all output so far."""
        for token in history[self._num_seen :]:
            if (
                self._position is not None
                and self._position < len(self._token_ids)
                and self._token_ids[self._position] == token
            ):
                self._move(self._position + 1, self.match_len + 1)
            else:
                self._position, self.match_len = None, 0
        self._num_seen = len(history)
        for size in range(self.match_len + 1, min(_SURE_MATCH, len(history) - self._output_start) + 1):
            if (position := self._find(history[-size:])) is None:
                break
            self._move(position, size, is_guess=True)

    def next_tokens(self, count: int) -> list[int]:
        return [] if self._position is None else self._token_ids[self._position : self._position + count].tolist()

    def _move(self, position: int, match_len: int, is_guess: bool = False) -> None:
        self._position, self.match_len = position, match_len
        if match_len >= _PASSED_MATCH and not is_guess:
            self._num_passed = position

    def _find(self, suffix: "array[int]") -> int | None:
        """The position after the first match in the remaining text, or else in the whole text."""
        width, wanted = suffix.itemsize, suffix.tobytes()
        for start in (max(0, self._num_passed - len(suffix) + 1) * width, 0):
            found = self._packed.find(wanted, start)
            while found > 0 and found % width:
                found = self._packed.find(wanted, found + 1)
            if found >= 0:
                return found // width + len(suffix)
        return None
