"""What the draft role knows of a request, and the interface of a drafter that works from token ids."""

from abc import ABC, abstractmethod
from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

from ..config.engine_config import EngineConfig
from ..messages import NewRequest
from .prediction import Prediction


@dataclass
class DraftRequest:
    """A request that may have drafts."""

    new_request: NewRequest
    token_ids: "array[int]"  # the prompt and the accepted output
    prediction: Prediction | None = None
    forced: list[int] = field(default_factory=list)  # the next tokens, if its grammar leaves no choice

    @property
    def room(self) -> int:
        """The most drafts that still fit, since the target adds one token of its own."""
        return max(0, self.new_request.max_len - len(self.token_ids) - 1)


class Proposal(NamedTuple):
    token_ids: list[int]
    match_len: int = 0  # how many of the last tokens matched
    is_predicted: bool = False  # they come from the request's `prediction`
    num_forced: int = 0  # the first of them are certain, and `match_len` is of the rest


class Lookup(ABC):
    """A drafter that works from token ids. Its proposals change only the speed, and never the output."""

    def __init__(self, config: EngineConfig) -> None:
        self.config = config

    @abstractmethod
    def propose(self, request: DraftRequest, max_drafts: int) -> Proposal: ...

    def learn(self, request: DraftRequest, num_new: int) -> None:  # noqa: B027
        """Called after each step that added tokens to the request."""
