"""The log of refused requests. It holds no key and nothing of a prompt, and a flood does not fill it."""

import logging
import re
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import Scope

from ....actors.client.endpoint import EngineDown
from ....engine.logs import log_event
from ..tracing import ID_HEADER, LONGEST_LOGGED_ID

logger = logging.getLogger("ray.serve")

# For each status, so that a flood of one kind hides no other.
BURST_LINES, LINES_PER_S = 20, 1.0
_LONGEST_TEXT = 200
_SCOPE_KEY = "outrider.refusal"
# Where an error's message starts to quote the request, or a library's words about it. An apostrophe is no quote.
_QUOTATION = re.compile(r"""(?<!\w)[rb]?'|["(\[{:]""")


def note_error(scope: Scope, error: Exception) -> None:
    """Keeps only text, since the error's frames hold the body."""
    param = getattr(error, "param", None)
    if isinstance(error, HTTPException | EngineDown):
        reason = error.detail if isinstance(error, HTTPException) else str(error)
    else:
        reason = str(error).removeprefix(f"{param}: ")[:_LONGEST_TEXT]
        if found := _QUOTATION.search(reason):
            reason = f"{reason[: found.start()].rstrip()} ..."
    scope[_SCOPE_KEY] = {"param": param and param[:_LONGEST_TEXT], "reason": reason[:_LONGEST_TEXT]}


@dataclass
class _Allowance:
    lines: float = BURST_LINES
    updated_s: float | None = None
    num_skipped: int = 0

    def take(self, now_s: float) -> bool:
        if self.updated_s is not None:
            self.lines = min(BURST_LINES, self.lines + (now_s - self.updated_s) * LINES_PER_S)
        self.updated_s, has_line = now_s, self.lines >= 1
        self.lines -= has_line
        self.num_skipped += not has_line
        return has_line


class RefusalLog:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._allowances = clock, defaultdict[int, _Allowance](_Allowance)

    def add(self, scope: Scope, status: int) -> None:
        allowance = self._allowances[status]
        if not allowance.take(self._clock()):
            return
        headers = Headers(scope=scope)
        fields = {
            "request_id": headers.get(ID_HEADER, "")[:LONGEST_LOGGED_ID],
            "client": scope["client"][0] if scope.get("client") else None,
            "method": scope["method"][:_LONGEST_TEXT],
            # Without the query, where some clients put their key.
            "path": scope["path"][:_LONGEST_TEXT],
            "status": status,
            **scope.get(_SCOPE_KEY, {}),
        }
        if origin := headers.get("origin"):
            fields["origin"] = origin[:_LONGEST_TEXT]
        if allowance.num_skipped:
            fields["not_logged"], allowance.num_skipped = allowance.num_skipped, 0
        log_event(logger, "Request refused", fields, logging.WARNING)
