"""The Ray actor around a role. Ray starts and watches it; steps arrive over its inbox."""

import asyncio
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from ..engine.assembly import create_role
from ..engine.config.options import Options
from ..engine.config.resolved import EngineConfig
from ..engine.messages import Message
from ..engine.metrics import render
from ..engine.role import DEVICE_POLL_S, Footprint
from .channel import Inbox, Outbox

T = TypeVar("T")

# An idle role still ticks, to notice its deadlines.
_IDLE_TICK_S = 1.0


class RoleShell:
    def __init__(self, name: str, folder: Path, num_threads: int) -> None:
        # Ray sets one thread for an actor with a fraction of a CPU; torch reads this when it is first imported.
        if os.environ.get("OMP_NUM_THREADS", "1") == "1":
            os.environ["OMP_NUM_THREADS"] = str(num_threads)
        self._name = name
        self._inbox = Inbox(folder / name)
        self._outbox = Outbox()
        self._peers: dict[str, str] = {}
        # The role has one thread to itself, so the actor answers while a step runs.
        self._role_thread = ThreadPoolExecutor(1, thread_name_prefix=name)

    async def _on_role_thread(self, work: Callable[..., T], *args: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._role_thread, work, *args)

    async def resolve(self, options: Options) -> EngineConfig:
        """Asked of the target rank, which sees the device and needs the files anyway."""

        def work() -> EngineConfig:
            from ..engine.config.resolve import resolve

            return resolve(options)

        return await self._on_role_thread(work)

    async def load(self, config: EngineConfig, epoch: int) -> Footprint | None:
        self._role = await self._on_role_thread(create_role, self._name, config, epoch, self._send)
        return await self._on_role_thread(self._role.load)

    async def allocate(self, num_blocks: int) -> str:
        await self._on_role_thread(self._role.allocate, num_blocks)
        return self._inbox.local_address

    async def open_to_network(self, host: str) -> str:
        return await self._on_role_thread(self._inbox.open_to_network, host)

    async def run(self, peers: dict[str, str]) -> None:
        """Returns only by raising."""
        self._peers = peers
        await self._on_role_thread(self._loop)

    async def metrics(self) -> str:
        return render(self._role.registry)

    async def ping(self) -> None:
        pass

    def _send(self, to: str, message: Message) -> None:
        self._outbox.send(self._peers.get(to, to), message)

    def _loop(self) -> None:
        while True:
            if self._role.tick():
                time.sleep(DEVICE_POLL_S)
                messages = self._inbox.receive()
            else:
                messages = self._inbox.receive(_IDLE_TICK_S)
            for message in messages:
                self._role.deliver(message)
