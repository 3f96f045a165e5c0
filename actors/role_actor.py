"""The Ray actor that hosts a role. Ray only starts and stops it. Steps arrive over ZeroMQ."""

import asyncio
import os
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import ray
from prometheus_client import Metric

from ..engine.balancing.expert_map import ExpertMap, LayerLoad
from ..engine.config.commits import Commits
from ..engine.config.engine_config import EngineConfig
from ..engine.config.options import Options
from ..engine.config.parallel import SCHEDULER, TARGET, TRANSFER, VERIFIER, ActorId
from ..engine.logs import configure_logs
from ..engine.messages import Message
from ..engine.requests.types import KVSource
from ..engine.role import DEVICE_POLL_S, Epoch, MemoryFootprint, RoleContext
from ..engine.scheduling.backlog import Backlog
from ..engine.startup.assembly import create_role
from ..engine.startup.hub import find_commits
from ..engine.supervision.board import DEVICE_BYTES, Activity
from ..engine.supervision.faults import Fault
from ..engine.training.versions import PromotedHead
from ..engine.transfer.messages import PeerMessage
from ..models.errors import PeerLost
from .channel import Address, Inbox, Outbox
from .collector import collect_less_often, freeze_heap
from .folders import SocketFolder
from .placement import Device
from .side_channel import SideChannel
from .supervision.probe import Process, share_board

T = TypeVar("T")

_MEMORY_PERIOD_S = 10.0
# A socket to an ingress that is gone would keep its messages, and reconnect for ever.
_UNUSED_SOCKET_S = 60.0


class Identity(NamedTuple):
    address: Address
    host: str
    process: Process
    gpu_ids: list[str]


class RoleActor:
    def __init__(self, actor_id: ActorId, folder: Path, listens_on_network: bool) -> None:
        self._actor_id, self._listens_on_network = actor_id, listens_on_network
        self._board, self._process = share_board()
        self._folder = SocketFolder(folder)
        self._inbox = Inbox(folder / f"{actor_id.role}-{os.getpid()}")
        self._outbox, self._replies = Outbox(), Outbox()  # to the other roles, and to ingresses
        self._side = SideChannel(self._inbox.socket) if actor_id.role == TRANSFER else None
        self._addresses: dict[ActorId | str, str] = {}
        self._enqueued: deque[Message] = deque()
        self._device: Device | None = None
        self._role: Any = None
        self._is_halted = True
        # The role has one thread to itself, so the actor answers while a step runs or hangs.
        self._role_thread = ThreadPoolExecutor(1, thread_name_prefix=actor_id.role)
        self._role_thread_id = self._role_thread.submit(threading.get_ident).result()

    def _shown(self, work: Callable[..., T], *args: Any) -> T:
        try:
            return work(*args)
        except Exception as error:
            self._board.show_failure(error, traceback.format_exc())
            raise

    async def _on_role_thread(self, work: Callable[..., T], *args: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._role_thread, self._shown, work, *args)

    async def identify(self) -> Identity:
        context, host = ray.get_runtime_context(), ray.util.get_node_ip_address()
        network = self._inbox.open_to_network(host) if self._listens_on_network else ""
        address = Address(context.get_node_id(), self._inbox.local_address, network)
        return Identity(address, host, self._process, [str(each) for each in ray.get_gpu_ids()])

    async def set_environment(self, device: Device | None, environment: dict[str, str]) -> None:
        """Before torch is imported, which reads these."""
        # Ray sets one thread for an actor with a fraction of a CPU. More than that is the user's choice.
        if os.environ.get("OMP_NUM_THREADS", "1") != "1":
            del environment["OMP_NUM_THREADS"]
        os.environ.update(environment, CUDA_VISIBLE_DEVICES=device.visible if device else "")
        self._device = device

    async def find_commits(self, options: Options) -> Commits:
        def work() -> Commits:
            self._board.show(Activity.DOWNLOADING)
            return find_commits(options)

        return await self._on_role_thread(work)

    async def resolve(self, options: Options, commits: Commits) -> EngineConfig:
        """Asked of one rank on each host, which sees the device and needs the files anyway."""

        def work() -> EngineConfig:
            self._board.show(Activity.DOWNLOADING)
            configure_logs(options)
            from ..engine.startup.resolve import resolve

            config = resolve(options, commits)
            self._board.show(Activity.STARTING)
            return config

        return await self._on_role_thread(work)

    async def load(self, config: EngineConfig) -> MemoryFootprint | None:
        return await self._on_role_thread(self._load, config)

    def _load(self, config: EngineConfig) -> MemoryFootprint | None:
        self._board.show(Activity.LOADING)
        configure_logs(config.options)
        if self._device:
            import torch

            from ..engine.execution.compiling import show_compiles

            torch.cuda.set_device(self._device.position)
            show_compiles(self._board)
        role = create_role(config, RoleContext(self._actor_id, self._send, self._board))
        footprint, self._role = role.load(), role
        freeze_heap()
        if self._actor_id.role in (SCHEDULER, VERIFIER):
            collect_less_often()
        self._board.show(Activity.CONNECTING)
        return footprint

    async def open_side_channel(self) -> KVSource:
        assert self._side is not None
        return await self._on_role_thread(self._side.listen, ray.util.get_node_ip_address(), self._actor_id.dp_rank)

    async def create_rendezvous_store(self, host: str) -> int:
        return await self._on_role_thread(self._role.create_rendezvous_store, host)

    async def connect(self, epoch: Epoch) -> int:
        return await self._on_role_thread(self._role.connect, epoch)

    async def start(self, epoch: Epoch, addresses: dict[ActorId | str, str]) -> None:
        """Returns once the role runs. A later error shows only on the board."""
        self._addresses, self._is_halted = addresses, False
        await self._on_role_thread(self._role.start, epoch)
        if not self._is_halted:
            self._board.show(Activity.RUNNING)
            self._role_thread.submit(self._shown, self._loop)

    async def halt(self) -> bool:
        """Ends the epoch. Returns whether the role can run another."""
        self._is_halted = True
        if self._role is not None:
            self._role.interrupt()
        return await self._on_role_thread(self._stop)

    def _stop(self) -> bool:
        if self._role is None or self._board.read().activity == Activity.FAILED:
            return False
        self._role.stop()
        self._outbox.close()
        self._replies.close()
        self._board.clear()
        self._board.show(Activity.CONNECTING)
        return True

    async def enqueue(self, message: Message) -> None:
        self._enqueued.append(message)

    async def arm(self, faults: list[Fault], is_only: bool) -> None:
        self._role.faults.armed = faults if is_only else self._role.faults.armed + faults

    async def stack(self) -> str:
        return "".join(traceback.format_stack(sys._current_frames()[self._role_thread_id]))

    async def metrics(self) -> list[Metric]:
        return list(self._role.registry.collect()) if self._role else []

    async def flush_records(self, timeout_s: float) -> None:
        if self._role and self._role.recorder:
            await asyncio.to_thread(self._role.recorder.flush, timeout_s)

    async def capture_failure(self) -> str | None:
        return self._role.recorder.writer.failure if self._role and self._role.recorder else None

    async def ring_path(self) -> str | None:
        return self._role.tap.ring.path if self._role else None

    async def stage_head(self, head: PromotedHead) -> None:
        await asyncio.to_thread(self._role.heads.stage, head)

    async def head_version(self) -> int:
        return self._role.heads.version

    async def expert_progress(self) -> tuple[int, int]:
        """The steps that it has launched, and the version of its expert map."""
        return self._role.num_launched, self._role.experts.version

    async def expert_loads(self) -> dict[str, LayerLoad]:
        return await asyncio.to_thread(self._role.experts.read_loads)

    async def stage_experts(self, change: ExpertMap) -> None:
        await asyncio.to_thread(self._role.experts.stage, change)

    async def backlog(self) -> Backlog:
        return self._role.backlog()

    async def reset_prefix_cache(self, tenant_id: str) -> bool:
        """A Ray call and not a message, which a later request could overtake."""
        if self._role:
            self._role.reset_prefix_cache(tenant_id)
        return True

    def _show_device_memory(self) -> None:
        import torch

        from ..engine.execution.memory import free_and_total_bytes

        free_bytes, total_bytes = free_and_total_bytes(torch.device("cuda", torch.cuda.current_device()))
        self._board.words[DEVICE_BYTES] = total_bytes - free_bytes

    def _send(self, to: ActorId | str, message: Message) -> None:
        # An interrupted collective leaves garbage, which must reach nobody.
        if self._is_halted:
            return
        if self._side and isinstance(message, PeerMessage):
            self._side.send(str(to), message.body)
        elif isinstance(to, str):
            # An ingress finds out what it has missed, and resumes those requests.
            self._replies.send(to, message)
        elif not self._outbox.send(self._addresses[to], message):
            raise PeerLost(f"the channel to the {to.role} of group {to.dp_rank} is full")

    def _loop(self) -> None:
        memory_due_s = 0.0
        while not self._is_halted:
            self._board.count_tick()
            self._replies.forget_unused(_UNUSED_SOCKET_S)
            if self._device and self._actor_id.role == TARGET and time.monotonic() >= memory_due_s:
                self._show_device_memory()
                memory_due_s = time.monotonic() + _MEMORY_PERIOD_S
            if self._role.tick():
                time.sleep(DEVICE_POLL_S)
                messages = self._inbox.receive()
            elif self._side:
                messages = self._side.receive(self._role.epoch, self._role.idle_tick_s) + self._inbox.receive()
            else:
                messages = self._inbox.receive(self._role.idle_tick_s)
            while self._enqueued:
                messages.append(self._enqueued.popleft())
            for message in messages:
                self._role.deliver(message)
