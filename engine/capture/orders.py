"""What a scheduler and its leading rank say to each other about records."""

from ..messages import Capture, Message

SAVED, UNFINISHED, GAP, STOPPED = OUTCOMES = ("saved", "unfinished", "gap", "stopped")


class RecordEnd(Message, frozen=True):
    """To the rank, once no step in flight names the request. `token_ids` is empty if it was aborted or failed."""

    request_id: str
    token_ids: list[int]  # the committed ones that have a state
    capture: Capture


class CaptureNews(Message, frozen=True):
    """To the scheduler."""

    outcomes: list[str]
    used_bytes: int
    is_on: bool


CaptureOrder = RecordEnd | CaptureNews
