"""What the draft role knows of a request, and the interface of a drafter that works from token ids."""

from abc import ABC, abstractmethod
from array import array
from dataclasses import dataclass
from typing import NamedTuple

from ..config.resolved import EngineConfig
from ..messages import Join
from .prediction import Prediction


@dataclass
class Followed:
    """A request that may have drafts."""

    join: Join
    token_ids: "array[int]"  # the prompt and all that the target has accepted
    prediction: Prediction | None = None
    head_drafts: int = 0  # made in the last step

    @property
    def room(self) -> int:
        """For drafts. The target adds one token of its own to any run."""
        return max(0, self.join.max_len - len(self.token_ids) - 1)


class Proposal(NamedTuple):
    token_ids: list[int]
    match_len: int = 0  # how many of the newest tokens were found before them
    is_predicted: bool = False  # they come from the request's `prediction`


class Lookup(ABC):
    """Whatever it proposes, the output stays the same; only speed depends on it."""

    def __init__(self, config: EngineConfig) -> None:
        self.config = config

    @abstractmethod
    def propose(self, request: Followed, max_drafts: int) -> Proposal: ...

    def learn(self, request: Followed, num_new: int) -> None:  # noqa: B027
        """Called for each run that the target has added."""
