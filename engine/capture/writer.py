"""Writes rows to records on its own thread. An error there stops capture, and never serving."""

import errno
import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from ...models.errors import StartupError
from ..config.capture import CaptureSpec
from .messages import GAP, SAVED, STOPPED, UNFINISHED, RecordEnd
from .spool import Spool
from .store import QuotaSpent, Store

logger = logging.getLogger(__name__)


class Rows(NamedTuple):
    request_id: str
    position: int
    token_ids: list[int]
    values: np.ndarray


def _root_cause(error: BaseException) -> BaseException:
    """torch.save hides the system's error behind its own."""
    return error.__context__ if isinstance(error.__context__, OSError) and isinstance(error, RuntimeError) else error


class Writer:
    def __init__(self, spec: CaptureSpec) -> None:
        self.store = Store(spec)
        self.failure: str | None = None
        self.outcomes: deque[str] = deque()
        self._spools: dict[str, Spool] = {}
        self._spooled_bytes = 0
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="capture")
        try:
            self.store.open()
            self.store.check_room(1)
        except (OSError, RuntimeError, QuotaSpent) as error:
            cause = _root_cause(error)
            if not isinstance(cause, QuotaSpent) and getattr(cause, "errno", 0) not in (errno.ENOSPC, errno.EDQUOT):
                raise StartupError(
                    f"option save_hidden_states_config.output_directory: cannot write there ({cause}). "
                    "Correct it, or its permissions."
                ) from None
            self._stop(cause)

    def add(self, batch: list[Rows], release: Callable[[], None]) -> Future[None]:
        """Calls `release` once it needs the rows no more."""

        def work() -> None:
            self._attempt(self._add, batch)
            release()

        return self._thread.submit(work)

    def end(self, end: RecordEnd) -> None:
        self._thread.submit(self._end, end)

    def discard_open(self) -> None:
        self._thread.submit(self._discard_open)

    def flush(self) -> Future[bool | None]:
        return self._thread.submit(self._attempt, self.store.publish, True)

    def _attempt(self, work: Callable[..., bool | None], *args: Any) -> bool | None:
        try:
            return None if self.failure else work(*args)
        except Exception as error:  # whatever it is, serving goes on
            self._stop(_root_cause(error))
            return None

    def _stop(self, cause: BaseException) -> None:
        self._discard_open()
        # That may have made the room for it. If not, the next run publishes them.
        with suppress(Exception):
            self.store.publish(is_flush=True)
        self.failure = str(cause) or repr(cause)
        logger.warning("Hidden states are no longer saved to %r: %r.", str(self.store.directory), self.failure)

    def _add(self, batch: list[Rows]) -> None:
        for request_id, position, token_ids, values in batch:
            if request_id not in self._spools and position == 0:
                self._spools[request_id] = self.store.new_spool()
            if spool := self._spools.get(request_id):
                self.store.check_room(self._spooled_bytes + values.nbytes)
                before_bytes = spool.size_bytes
                if not spool.add(position, token_ids, values):
                    self._discard(request_id)
                self._spooled_bytes += spool.size_bytes - before_bytes

    def _end(self, end: RecordEnd) -> None:
        if end.token_ids and self._attempt(self._stage, end):
            self.outcomes.append(SAVED)
            self._attempt(self.store.publish, False)
        else:
            self.count_loss(end)
        self._discard(end.request_id)

    def count_loss(self, end: RecordEnd) -> None:
        self.outcomes.append(UNFINISHED if not end.token_ids else STOPPED if self.failure else GAP)

    def _stage(self, end: RecordEnd) -> bool:
        spool = self._spools.get(end.request_id)
        if spool and (record := spool.close(end.token_ids, end.capture)):
            self.store.stage(spool, record)
            return True
        return False

    def _discard(self, request_id: str) -> None:
        if spool := self._spools.pop(request_id, None):
            self._spooled_bytes -= spool.size_bytes
            spool.discard()

    def _discard_open(self) -> None:
        for request_id in list(self._spools):
            self._discard(request_id)
