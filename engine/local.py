"""Hosts every role in the caller's thread."""

import time
from collections import deque
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from .assembly import create_role, size_pool
from .config.resolved import EngineConfig
from .layout import SCHEDULER, TARGET, Seat
from .messages import Abort, Message, Output, Outputs, Request, Submit
from .metrics import render
from .role import DEVICE_POLL_S, Epoch, Post
from .supervision.board import Board

if TYPE_CHECKING:
    from .capture.recorder import Recorder

_CALLER = "caller"
_EPOCH = 0


class LocalEngine:
    def __init__(self, config: EngineConfig) -> None:
        seats = config.options.seats
        if config.capture:
            config = replace(config, capture=config.capture._replace(waits_for_disk=True))
        mail: dict[Seat | str, deque[Message]] = {seat: deque() for seat in seats}
        mail[_CALLER] = deque()
        self._mail = mail
        # The roles hold the queues and not this object, so dropping it frees the device at once.
        self.roles = {
            seat: create_role(config, Post(seat, lambda to, message: mail[to].append(message), Board()))
            for seat in seats
        }
        footprints = [footprint for role in self.roles.values() if (footprint := role.load())]
        self.num_blocks = size_pool(config, footprints)
        for role in self.roles.values():
            role.start(Epoch(_EPOCH, self.num_blocks))
        self._device_is_busy = False
        target: Any = self.roles[Seat(TARGET)]
        self.recorder: Recorder | None = target.recorder

    def submit(self, request: Request) -> None:
        self._mail[Seat(SCHEDULER)].append(Submit(_EPOCH, request, _CALLER))

    def abort(self, request_id: str) -> None:
        self._mail[Seat(SCHEDULER)].append(Abort(_EPOCH, request_id))

    @property
    def is_busy(self) -> bool:
        return self._device_is_busy or any(self._mail.values())

    @property
    def capture_failure(self) -> str | None:
        return self.recorder.writer.failure if self.recorder else None

    def advance(self) -> list[Output]:
        """Gives each role a turn, and returns early when there are outputs."""
        if not any(self._mail.values()):
            time.sleep(DEVICE_POLL_S)
        inbox = self._mail[_CALLER]
        wants_tick = []
        for seat, role in self.roles.items():
            while self._mail[seat]:
                role.deliver(self._mail[seat].popleft())
            wants_tick.append(role.tick())
            if inbox:
                break
        self._device_is_busy = any(wants_tick) or len(wants_tick) < len(self.roles)
        outputs = [output for message in inbox if isinstance(message, Outputs) for output in message.outputs]
        inbox.clear()
        return outputs

    def flush(self) -> None:
        """Once every request has ended or is aborted: publishes their records, and brings the metrics up to date."""
        if self.recorder:
            self._settle()
            self.recorder.flush(None)
            self._settle()

    def _settle(self) -> None:
        self.advance()
        while self.is_busy:
            self.advance()

    def metrics(self) -> str:
        return render(family for role in self.roles.values() for family in role.registry.collect())

    def close(self) -> None:
        """It has no processes of its own."""
