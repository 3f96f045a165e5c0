"""The messages between a scheduler and its TP rank 0 about captured records."""

from ..messages import Message
from ..requests.types import Capture

SAVED, UNFINISHED, GAP, STOPPED = OUTCOMES = ("saved", "unfinished", "gap", "stopped")


class RecordEnd(Message, frozen=True):
    """To the rank, once no step in flight includes the request. `token_ids` is empty if it was aborted or failed."""

    request_id: str
    token_ids: list[int]  # the committed ones that have a state
    capture: Capture


class CaptureStatus(Message, frozen=True):
    """To the scheduler."""

    outcomes: list[str]
    used_bytes: int
    is_on: bool


CaptureMessage = RecordEnd | CaptureStatus
