"""Hosts every role in the caller's thread."""

import time
from collections import deque

from .assembly import create_role, role_names, size_pool
from .config.resolved import EngineConfig
from .messages import Abort, Message, Output, Outputs, Request, Submit
from .metrics import render
from .role import DEVICE_POLL_S, SCHEDULER

_CALLER = "caller"
_EPOCH = 0


class LocalEngine:
    def __init__(self, config: EngineConfig) -> None:
        mail: dict[str, deque[Message]] = {name: deque() for name in (*role_names(config.has_draft_role), _CALLER)}
        self._mail = mail
        # The roles hold the queues and not this object, so dropping it frees the device at once.
        self.roles = {
            name: create_role(name, config, _EPOCH, lambda to, message: mail[to].append(message))
            for name in role_names(config.has_draft_role)
        }
        footprints = [footprint for role in self.roles.values() if (footprint := role.load())]
        self.num_blocks = size_pool(config, footprints)
        for role in self.roles.values():
            role.allocate(self.num_blocks)
        self._device_is_busy = False

    def submit(self, request: Request) -> None:
        self._mail[SCHEDULER].append(Submit(_EPOCH, request, _CALLER))

    def abort(self, request_id: str) -> None:
        self._mail[SCHEDULER].append(Abort(_EPOCH, request_id))

    @property
    def is_busy(self) -> bool:
        return self._device_is_busy or any(self._mail.values())

    def advance(self) -> list[Output]:
        """Gives each role a turn, and returns early when there are outputs."""
        if not any(self._mail.values()):
            time.sleep(DEVICE_POLL_S)
        inbox = self._mail[_CALLER]
        wants_tick = []
        for name, role in self.roles.items():
            while self._mail[name]:
                role.deliver(self._mail[name].popleft())
            wants_tick.append(role.tick())
            if inbox:
                break
        self._device_is_busy = any(wants_tick) or len(wants_tick) < len(self.roles)
        outputs = [output for message in inbox if isinstance(message, Outputs) for output in message.outputs]
        inbox.clear()
        return outputs

    def metrics(self) -> str:
        return "".join(render(role.registry) for role in self.roles.values())
