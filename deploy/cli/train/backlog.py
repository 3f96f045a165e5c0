"""Holds prompts back while the trainer is behind, or its buffer would overwrite answers that it has not learnt."""

from ....engine.requests.types import Output, Request
from ....models.heads.trainable.settings import WINDOW

# In full batches of requests. Further ahead, a run with a time limit would answer prompts that it never gets to.
_MAX_BATCHES_AHEAD = 2


class Backlog:
    def __init__(self, max_open: int, buffer_rows: int) -> None:
        self._max_open, self._buffer_rows = max_open, buffer_rows
        self._open: dict[str, tuple[int, int]] = {}  # the rows of its prompt, and the most of its answer
        self._num_answered = self._answered_rows = 0
        self.share_due = 0.0  # of the training on all answers so far

    @property
    def has_room(self) -> bool:
        num_requests = len(self._open) + self.share_due * self._num_answered
        num_rows = sum(map(sum, self._open.values())) + self.share_due * self._answered_rows
        return (
            len(self._open) < self._max_open
            and num_requests < _MAX_BATCHES_AHEAD * self._max_open
            and num_rows < self._buffer_rows
        )

    def note_request(self, request: Request) -> None:
        num_tokens = len(request.prompt_ids)
        self._open[request.request_id] = min(num_tokens, WINDOW), request.max_len - num_tokens

    def note_end(self, last: Output) -> None:
        prompt_rows, _ = self._open.pop(last.request_id)
        self._num_answered += 1
        self._answered_rows += prompt_rows + last.offset + len(last.token_ids)
