"""Drafts from the text that a request expects to get, and finds its place there again after an edit."""

from array import array
from collections.abc import Sequence

# An ending this long is taken to have one place, so there is no more searching while the output agrees.
_SURE_MATCH = 16
# After a match this long, the text before it counts as passed.
_PASSED_MATCH = 6


class Prediction:
    def __init__(self, token_ids: Sequence[int], num_prompt_tokens: int) -> None:
        self._token_ids = array("i", token_ids)
        self._packed = self._token_ids.tobytes()
        self._output_start = self._num_seen = num_prompt_tokens
        self._place: int | None = 0
        self._num_passed = self.match_len = 0

    def follow(self, history: "array[int]") -> None:
        """Takes the prompt and all output so far."""
        for token in history[self._num_seen :]:
            if self._place is not None and self._place < len(self._token_ids) and self._token_ids[self._place] == token:
                self._move(self._place + 1, self.match_len + 1)
            else:
                self._place, self.match_len = None, 0
        self._num_seen = len(history)
        for size in range(self.match_len + 1, min(_SURE_MATCH, len(history) - self._output_start) + 1):
            if (place := self._find(history[-size:])) is None:
                break
            self._move(place, size, is_guess=True)

    def next_tokens(self, count: int) -> list[int]:
        return [] if self._place is None else self._token_ids[self._place : self._place + count].tolist()

    def _move(self, place: int, match_len: int, is_guess: bool = False) -> None:
        self._place, self.match_len = place, match_len
        if match_len >= _PASSED_MATCH and not is_guess:
            self._num_passed = place

    def _find(self, ending: "array[int]") -> int | None:
        """The place behind its first match in the text that is not passed, or else in the text that is."""
        width, wanted = ending.itemsize, ending.tobytes()
        for start in (max(0, self._num_passed - len(ending) + 1) * width, 0):
            found = self._packed.find(wanted, start)
            while found > 0 and found % width:
                found = self._packed.find(wanted, found + 1)
            if found >= 0:
                return found // width + len(ending)
        return None
