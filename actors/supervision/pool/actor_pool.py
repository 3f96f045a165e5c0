"""The actors of one model replica: creates the missing ones, and takes them from epoch to epoch."""

import asyncio
import logging
import os
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterable
from functools import cached_property
from typing import Any

import psutil
import ray
from msgspec.structs import replace

from ....engine.balancing.expert_map import ExpertMap
from ....engine.config.engine_config import EngineConfig
from ....engine.config.options import Options
from ....engine.config.parallel import COORDINATOR, DRAFT, SCHEDULER, TARGET, TRANSFER, ActorId, ParallelLayout
from ....engine.config.timeouts import ready_timeout_s
from ....engine.logs import gib
from ....engine.requests.types import KVSource
from ....engine.role import Epoch, MemoryFootprint
from ....engine.startup.kv_cache_size import size_kv_cache
from ....engine.supervision.faults import Fault
from ....models.errors import StartupError
from ...folders import SocketFolder
from ...placement import (
    SHARE_GPU_VARIABLE,
    TP_SPANS_HOSTS,
    Device,
    assign_devices,
    gpus_per_rank,
    hears_other_hosts,
)
from ...role_actor import RoleActor
from ...trainer_actor import OutriderTrainer
from ..probe import Probe, Process
from ..watchdog import Member, answer_within
from .bundles import Bundles, create_actor
from .hosts import Hosts
from .model_configs import ModelConfigs

logger = logging.getLogger("ray.serve")

# A healthy rank first finishes its current step.
_MIN_HALT_TIMEOUT_S = 10.0


def _node_cores() -> dict[str, int]:
    physical = psutil.cpu_count(logical=False)
    booked = {node["NodeID"]: int(node["Resources"].get("CPU", 1)) for node in ray.nodes()}
    return {node: min(count, physical or count) for node, count in booked.items()}


def _class_name(layout: ParallelLayout, actor_id: ActorId) -> str:
    """Each actor has its own, so that `ps` and Ray's dashboard tell them apart."""
    if actor_id.role == TARGET:
        return f"OutriderRank{layout.rank(actor_id)}"
    return f"Outrider{actor_id.role.title()}{'' if actor_id.role == COORDINATOR else actor_id.dp_rank}"


class ActorPool:
    def __init__(self, options: Options, use_gpu: bool, launch_id: str) -> None:
        self.members: dict[ActorId, Member] = {}
        self.side_channels: dict[ActorId, KVSource] = {}
        self.num_blocks = 0
        self._options, self.layout, self._use_gpu = options, options.layout, use_gpu
        self._actor_ids = options.at_largest.actor_ids
        self._folder = SocketFolder()
        self._node_id = ray.get_runtime_context().get_node_id()
        self._actors: dict[ActorId, Any] = {}  # including those that have not answered yet
        self._configs, self._hosts = ModelConfigs(options, launch_id), Hosts(self._node_id)
        self._footprints: dict[ActorId, MemoryFootprint | None] = {}  # of those that are loaded
        self._load_times_s: dict[ActorId, float] = {}
        self._connected: dict[range, Epoch] = {}  # first epochs that are yet to start
        self._devices: dict[ActorId, Device] = {}
        self._gpus_by_node: dict[str, list[str]] = {}
        self._trainer: Any = None
        self._trainer_processes: list[Process] = []
        # Loads what else takes memory beside the first rank, before the KV cache is sized.
        self.load_trainer: Callable[[], Awaitable[MemoryFootprint]] | None = None

    @cached_property
    def bundles(self) -> Bundles:
        return Bundles(self._options.layout)

    @property
    def config(self) -> EngineConfig:
        """With this node's paths."""
        configs = self._configs.by_node
        return (configs.get(self._node_id) or next(iter(configs.values()))).with_dp_size(self.layout.dp_size)

    @property
    def remote_probes(self) -> dict[str, Any]:
        return self._hosts.probes

    def _node(self, actor_id: ActorId) -> str:
        return self.members[actor_id].identity.address.node_id

    def members_of(self, dp_ranks: range) -> dict[ActorId, Member]:
        actor_ids = (each for each in self._actor_ids if each.dp_rank in dp_ranks and each in self.members)
        return {actor_id: self.members[actor_id] for actor_id in actor_ids}

    def unloaded(self, dp_ranks: range) -> list[ActorId]:
        """The actors that have not answered at all, or else those that have not loaded."""
        actor_ids = [actor_id for actor_id in self._actors if actor_id.dp_rank in dp_ranks]
        silent = [actor_id for actor_id in actor_ids if actor_id not in self.members]
        return silent or [actor_id for actor_id in actor_ids if actor_id not in self._footprints]

    def lacking(self, dp_ranks: range) -> list[ActorId]:
        return [each for each in self._actor_ids if each.dp_rank in dp_ranks and each not in self._footprints]

    async def find_draining_nodes(self) -> None:
        await self._hosts.find_draining()

    def on_draining_nodes(self, dp_ranks: range) -> list[ActorId]:
        return [actor_id for actor_id in self.members_of(dp_ranks) if self._node(actor_id) in self._hosts.draining]

    async def resolve(self, dp_ranks: range) -> None:
        ranks = {
            self._node(actor_id): each.actor
            for actor_id, each in reversed(self.members_of(dp_ranks).items())
            if actor_id.role == TARGET
        }
        await self._configs.resolve(ranks, self._node_id, self._actors.get(ActorId(TARGET)))

    async def create_missing(self, dp_ranks: range) -> None:
        """Creates every missing actor. Whether a draft actor needs a device is known only after `resolve`."""
        actor_ids = [actor_id for actor_id in self._actor_ids if self._configs.by_node or actor_id.role != DRAFT]
        new = [actor_id for actor_id in actor_ids if actor_id.dp_rank in dp_ranks and actor_id not in self._actors]
        for actor_id in new:
            actor_class = type(_class_name(self.layout, actor_id), (RoleActor,), {})
            gpus = gpus_per_rank(self._options, self._use_gpu and actor_id.role == TARGET)
            arguments = (actor_id, self._folder.path, hears_other_hosts(self.layout, actor_id))
            group, bundle = self.bundles.find(actor_id)
            self._actors[actor_id] = create_actor(actor_class, bundle, *arguments, gpus=gpus, group=group)
        async with asyncio.timeout(ready_timeout_s()):
            await asyncio.gather(*map(self._register, new))
            await self._set_environment(new)

    async def _register(self, actor_id: ActorId) -> None:
        actor = self._actors[actor_id]
        identity = await actor.identify.remote()
        # It may have been killed meanwhile, after another actor failed.
        if self._actors.get(actor_id) is actor:
            self.members[actor_id] = Member(actor, identity)
            self._hosts.add(self._node(actor_id), *self.bundles.find(actor_id))

    async def _set_environment(self, actor_ids: list[ActorId]) -> None:
        booked = {actor_id: (self._node(actor_id), each.identity.gpu_ids) for actor_id, each in self.members.items()}
        devices = assign_devices(booked, self._gpus_by_node)
        self._devices |= devices
        calls, threads = [], self._threads_by_node()
        for actor_id in actor_ids:
            environment = {"OMP_NUM_THREADS": str(threads.get(self._node(actor_id), 1))}
            if self._use_gpu and os.environ.get(SHARE_GPU_VARIABLE):
                # NCCL refuses two ranks on one GPU, unless it takes them for ranks on two hosts.
                environment |= {"NCCL_HOSTID": self.layout.name(actor_id), "NCCL_IB_DISABLE": "1"}
            has_model = actor_id.role == TARGET or (actor_id.role == DRAFT and self.config.draft is not None)
            calls.append(
                self._actors[actor_id].set_environment.remote(devices.get(actor_id) if has_model else None, environment)
            )
        await asyncio.gather(*calls)

    def _threads_by_node(self) -> dict[str, int]:
        """For each process that runs a model on a CPU."""
        ranks = Counter(self._node(actor_id) for actor_id in self.members if actor_id.role == TARGET)
        return (
            {}
            if self._use_gpu
            else {node: max(1, cores // ranks[node]) for node, cores in _node_cores().items() if ranks[node]}
        )

    async def start_trainer(self, head: Any, saved_version: int) -> tuple[Any, MemoryFootprint]:
        """It runs on the first DP group's host, and is no member of an epoch."""
        assert self._options.training is not None
        is_alone = self._options.training.dedicated_gpu
        self._trainer = actor = create_actor(OutriderTrainer, 0, gpus=int(is_alone))
        self._trainer_processes = [await actor.identify.remote()]
        device, threads = (
            None if is_alone else self._devices.get(ActorId(TARGET)),
            self._threads_by_node().get(self._node_id, 1),
        )
        return actor, await actor.load.remote(self.config, device, threads, head, saved_version)

    async def kill_trainer(self) -> None:
        await asyncio.to_thread(self._kill_trainer)

    def _kill_trainer(self) -> None:
        actor, processes, self._trainer, self._trainer_processes = self._trainer, self._trainer_processes, None, []
        if actor:
            ray.kill(actor)
            Probe().kill(processes)

    async def load(self, dp_ranks: range) -> None:
        async def load_one(actor_id: ActorId) -> None:
            began_s = time.monotonic()
            if actor_id.role == TRANSFER and self.config.transfer.produces:
                source = await self._actors[actor_id].open_side_channel.remote()
                self.side_channels[actor_id] = replace(source, tp_size=self.layout.tp_size)
            config = self._configs.by_node[self._node(actor_id)].with_dp_size(max(self.layout.dp_size, dp_ranks.stop))
            self._footprints[actor_id] = await self._actors[actor_id].load.remote(config)
            self._load_times_s[actor_id] = time.monotonic() - began_s

        beside: list[MemoryFootprint] = []

        async def load_beside() -> None:
            if self.load_trainer and not self.num_blocks:
                beside.append(await self.load_trainer())

        unloaded = (each for each in self.members_of(dp_ranks) if each not in self._footprints)
        await asyncio.gather(*map(load_one, unloaded), load_beside())
        if not self.num_blocks:
            if any(self._node(each) != self._node(each._replace(tp_rank=0)) for each in self.members):
                logger.warning(TP_SPANS_HOSTS)
            await asyncio.gather(*map(self._connect, self.layout.lockstep_groups()))
            self._size_kv_cache(beside)

    async def _connect(self, dp_ranks: range) -> None:
        """Before the first epoch, since NCCL's buffers take memory that the KV cache cannot have."""
        epoch = self._connected[dp_ranks] = await self._new_epoch(dp_ranks)
        ranks = [actor_id for dp_rank in dp_ranks for actor_id in self.layout.ranks_of(dp_rank)]
        sizes_bytes = await asyncio.gather(*(self._actors[actor_id].connect.remote(epoch) for actor_id in ranks))
        for actor_id, size_bytes in zip(ranks, sizes_bytes, strict=True):
            if footprint := self._footprints[actor_id]:
                self._footprints[actor_id] = footprint.with_more(size_bytes)

    def _by_device(self, dp_ranks: range) -> dict[tuple[str, str], list[MemoryFootprint]]:
        by_device = defaultdict(list)
        for actor_id, footprint in self._footprints.items():
            if footprint and actor_id.dp_rank in dp_ranks:
                by_device[self._node(actor_id), footprint.device].append(footprint)
        return by_device

    def _most_blocks(self, devices: Iterable[list[MemoryFootprint]]) -> int:
        return min(size_kv_cache(self.config, footprints) for footprints in devices)

    def has_room_for_cache(self, dp_ranks: range) -> bool:
        """Of groups that join later. On a CPU they share memory with the others, and only their start can tell."""
        if not self._use_gpu:
            return True
        try:
            return self._most_blocks(self._by_device(dp_ranks).values()) >= self.num_blocks
        except StartupError:
            return False

    def _size_kv_cache(self, beside: list[MemoryFootprint]) -> None:
        by_device = self._by_device(range(self.layout.dp_size))
        for footprint in beside:
            # A trainer with a GPU of its own is beside no cache.
            by_device.get((self._node_id, footprint.device), []).append(footprint)
        self.num_blocks = self._most_blocks(by_device.values())
        block_bytes = max(sum(each.block_bytes for each in footprints) for footprints in by_device.values())
        size = gib(self.num_blocks * block_bytes)
        logger.info("Allocating the KV cache (%d blocks, %s on each device).", self.num_blocks, size)

    async def _new_epoch(self, dp_ranks: range) -> Epoch:
        epoch = Epoch(time.time_ns(), 0, str(self._folder.path), dp_size=self.layout.dp_size)
        members = self.members_of(dp_ranks)
        if len(set(map(self._node, members))) > 1:
            first = members[ActorId(TARGET, dp_ranks[0])]
            port = await first.actor.create_rendezvous_store.remote(first.identity.host)
            epoch = epoch._replace(rendezvous_address=(first.identity.host, port))
        return epoch

    async def start(self, dp_ranks: range, head_version: int, expert_map: ExpertMap) -> int:
        """Returns the new epoch's number."""
        epoch = self._connected.pop(dp_ranks, None) or await self._new_epoch(dp_ranks)
        epoch, members = (
            epoch._replace(num_blocks=self.num_blocks, head_version=head_version, expert_map=expert_map),
            self.members_of(dp_ranks),
        )
        await asyncio.gather(
            *(each.actor.start.remote(epoch, self._addresses(actor_id)) for actor_id, each in members.items())
        )
        return epoch.number

    def _addresses(self, sender: ActorId) -> dict[ActorId, str]:
        return {
            actor_id: member.identity.address.seen_from(self._node(sender))
            for actor_id, member in self.members.items()
            if actor_id.dp_rank == sender.dp_rank or {actor_id.role, sender.role} == {SCHEDULER, COORDINATOR}
        }

    async def arm(self, dp_ranks: range, faults: list[Fault], is_only: bool) -> None:
        calls = []
        for actor_id in (each for dp_rank in dp_ranks for each in self.layout.ranks_of(dp_rank)):
            own = [fault for fault in faults if fault.rank == self.layout.rank(actor_id)]
            calls.append(self._actors[actor_id].arm.remote(own, is_only))
        await asyncio.gather(*calls)

    async def halt(self, dp_ranks: range) -> None:
        """Ends the epoch. An actor that stops cleanly keeps its weights, and any other is killed."""
        actor_ids = [actor_id for actor_id in self._actors if actor_id.dp_rank in dp_ranks]
        loaded = [actor_id for actor_id in actor_ids if actor_id in self._footprints]
        await self.kill([actor_id for actor_id in actor_ids if actor_id not in loaded])
        answers = await asyncio.gather(*map(self._halt_one, loaded))
        await self.kill([actor_id for actor_id, is_fit in zip(loaded, answers, strict=True) if not is_fit])

    async def _halt_one(self, actor_id: ActorId) -> bool:
        """An abort of NCCL shows no progress. So an actor is waited for as long as its replacement would load."""
        halting = asyncio.ensure_future(self._actors[actor_id].halt.remote())
        timeout_s = self._load_times_s[actor_id] - _MIN_HALT_TIMEOUT_S
        if not (await asyncio.wait([halting], timeout=_MIN_HALT_TIMEOUT_S))[0] and timeout_s > 0:
            name = self.layout.name(actor_id)
            logger.warning("Waiting up to %.0f s more for %s to stop, so that it keeps its weights.", timeout_s, name)
        return bool(await answer_within(max(0.0, timeout_s), halting))

    async def kill(self, actor_ids: Collection[ActorId]) -> None:
        members = [self.members.pop(actor_id) for actor_id in actor_ids if actor_id in self.members]
        for actor_id in actor_ids:
            self._footprints.pop(actor_id, None)
            if actor := self._actors.pop(actor_id, None):
                ray.kill(actor)
        await self._hosts.end_processes(members)

    async def remove(self, dp_ranks: range) -> None:
        await self.kill([actor_id for actor_id in self._actors if actor_id.dp_rank in dp_ranks])

    def release(self, dp_size: int) -> None:
        """Gives the bundles past that size back to Ray. Their actors must be gone."""
        self._hosts.forget(self.bundles.release(dp_size))
        for actor_id in self.members:
            self._hosts.add(self._node(actor_id), *self.bundles.find(actor_id))

    def stop(self) -> None:
        """Calls no actor, since any of them may be stuck."""
        for actor in self._actors.values():
            ray.kill(actor)
        self._kill_trainer()
        self._hosts.stop(self.members.values(), self._folder.path)
        self._folder.remove()
        self._actors, self.members = {}, {}
        self.release(0)
