"""An engine of one rank, with every role in the caller's thread."""

import time
from collections import deque
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from .config.engine_config import EngineConfig
from .config.parallel import SCHEDULER, TARGET, ActorId
from .messages import Abort, Message, Outputs, Submit, UseHead
from .metrics import render
from .requests.types import Output, Request
from .role import DEVICE_POLL_S, Epoch, RoleContext
from .startup.assembly import create_role
from .startup.kv_cache_size import size_kv_cache
from .supervision.board import StatusBoard

if TYPE_CHECKING:
    from .capture.recorder import Recorder

_CALLER = "caller"
_EPOCH = 0


class LocalEngine:
    def __init__(self, config: EngineConfig) -> None:
        actor_ids = config.options.actor_ids
        if config.capture:
            config = replace(config, capture=config.capture._replace(waits_for_disk=True))
        inboxes: dict[ActorId | str, deque[Message]] = {actor_id: deque() for actor_id in actor_ids}
        inboxes[_CALLER] = deque()
        self._inboxes = inboxes
        # The roles hold the queues and not this object, so dropping it frees the device at once.
        self.roles = {
            actor_id: create_role(
                config, RoleContext(actor_id, lambda to, message: inboxes[to].append(message), StatusBoard())
            )
            for actor_id in actor_ids
        }
        footprints = [footprint for role in self.roles.values() if (footprint := role.load())]
        target: Any = self.roles[ActorId(TARGET)]
        self._training = None
        if config.training:
            from .training.local import LocalTraining

            scheduler = inboxes[ActorId(SCHEDULER)]
            self._training = LocalTraining(config, target, lambda version: scheduler.append(UseHead(_EPOCH, version)))
            footprints += [] if config.training.options.dedicated_gpu else [self._training.footprint]
        self.num_blocks = size_kv_cache(config, footprints)
        for role in self.roles.values():
            role.start(Epoch(_EPOCH, self.num_blocks, head_version=self._training.version if self._training else 0))
        self._device_is_busy = False
        self.recorder: Recorder | None = target.recorder

    def submit(self, request: Request) -> None:
        self._inboxes[ActorId(SCHEDULER)].append(Submit(_EPOCH, request, _CALLER))

    def abort(self, request_id: str) -> None:
        self._inboxes[ActorId(SCHEDULER)].append(Abort(_EPOCH, request_id))

    @property
    def is_busy(self) -> bool:
        return self._device_is_busy or any(self._inboxes.values())

    @property
    def capture_failure(self) -> str | None:
        return self.recorder.writer.failure if self.recorder else None

    def advance(self) -> list[Output]:
        """Gives each role a turn, and returns early when there are outputs."""
        if not any(self._inboxes.values()):
            time.sleep(DEVICE_POLL_S)
        if self._training:
            self._training.tick()
        inbox = self._inboxes[_CALLER]
        wants_tick = []
        for actor_id, role in self.roles.items():
            while self._inboxes[actor_id]:
                role.deliver(self._inboxes[actor_id].popleft())
            wants_tick.append(role.tick())
            if inbox:
                break
        self._device_is_busy = any(wants_tick) or len(wants_tick) < len(self.roles)
        outputs = [output for message in inbox if isinstance(message, Outputs) for output in message.outputs]
        inbox.clear()
        return outputs

    def flush(self) -> None:
        """Once every request has ended: publishes their captured states, and brings the metrics up to date."""
        if self.recorder:
            self._settle()
            self.recorder.flush(None)
            self._settle()

    def _settle(self) -> None:
        self.advance()
        while self.is_busy:
            self.advance()

    def metrics(self) -> str:
        families = [family for role in self.roles.values() for family in role.registry.collect()]
        return render(families + (self._training.series() if self._training else []))

    def close(self) -> None:
        """It has no processes of its own."""
