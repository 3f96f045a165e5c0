"""The interface of a drafter that works from token ids."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..config.resolved import EngineConfig
from ..messages import Plan
from ..role import Footprint


class Ask(NamedTuple):
    slot: int
    token_ids: "array[int]"  # the prompt and all that the target has accepted
    max_drafts: int  # may be 0, so that a drafter with state can keep up


class Drafter(ABC):
    """For each step: `begin_step`, `propose`, and once the target has run it, `end_step`.

    Whatever a drafter proposes, the output stays the same; only speed depends on it.
    """

    footprint: Footprint | None = None

    def __init__(self, config: EngineConfig) -> None:
        self.config = config

    def show_progress(self, pulse: Callable[[], None]) -> None:  # noqa: B027
        """A drafter whose calls can take long should call `pulse` as it goes."""

    def allocate(self, num_blocks: int) -> None:  # noqa: B027
        """Called for each epoch."""

    def pools(self) -> dict[str, tuple[Any, int]]:
        """As `ModelRunner.pools`, if it keeps a cache in the scheduler's blocks."""
        return {}

    def begin_step(self, plan: Plan) -> None:  # noqa: B027
        pass

    @abstractmethod
    def propose(self, asks: Sequence[Ask]) -> list[list[int]]:
        """Up to `max_drafts` tokens for each ask."""

    def end_step(self, plan: Plan) -> None:  # noqa: B027
        pass
