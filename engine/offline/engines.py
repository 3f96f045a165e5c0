"""An engine for a caller that has no event loop: one rank in its own thread, or several in Ray's actors."""

from typing import Protocol

from ..config.engine_config import EngineConfig
from ..local import LocalEngine
from ..requests.types import Output, Request
from .remote import RemoteEngine


class Engine(Protocol):
    @property
    def is_busy(self) -> bool: ...

    @property
    def capture_failure(self) -> str | None:
        """Why hidden states are no longer saved."""

    def submit(self, request: Request) -> None: ...

    def abort(self, request_id: str) -> None: ...

    def advance(self) -> list[Output]:
        """Returns within moments, with outputs or none."""

    def flush(self) -> None:
        """Once every request has ended or is aborted: publishes their records."""

    def metrics(self) -> str: ...

    def close(self) -> None:
        """Ends any processes of its own. Dropping it does so too."""


def start_engine(config: EngineConfig) -> Engine:
    return LocalEngine(config) if config.layout.num_ranks == 1 else RemoteEngine(config)
