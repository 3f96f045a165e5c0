"""The actors of one replica of the model: makes those that are missing, and takes them from epoch to epoch."""

import asyncio
import json
import logging
import os
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from typing import Any

import psutil
import ray
from msgspec.structs import replace
from ray.experimental import internal_kv
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ..engine.assembly import gib, size_pool
from ..engine.config.options import AUTO_LEN, Options
from ..engine.config.resolved import EngineConfig
from ..engine.config.revisions import Commits
from ..engine.config.timeouts import ready_timeout_s
from ..engine.layout import COORDINATOR, DRAFT, SCHEDULER, TARGET, TRANSFER, Seat
from ..engine.messages import Source
from ..engine.role import Epoch, Footprint
from ..engine.supervision.faults import Fault
from .folders import SocketFolder
from .placement import PROCESS_CPUS, SHARE_GPU_VARIABLE, assign_devices, gpus_per_rank
from .probe import Probe, Process
from .shell import RoleShell
from .watchdog import Member, answer_within, within

logger = logging.getLogger("ray.serve")

# A healthy rank first ends the step that it is in.
_HALT_TIMEOUT_S = 10.0
_KILL_TIMEOUT_S = 5.0


def place(actor_class: type, group: int, *args: Any, cpus: float = PROCESS_CPUS, gpus: float = 0) -> Any:
    """In that group's bundle. The actor belongs to this process, and Ray ends it when this one ends."""
    bundles = ray.util.get_current_placement_group()
    assert bundles is not None
    strategy = PlacementGroupSchedulingStrategy(bundles, group)
    remote_class: Any = ray.remote(actor_class)
    return remote_class.options(num_cpus=cpus, num_gpus=gpus, scheduling_strategy=strategy).remote(*args)


def _node_cores() -> dict[str, int]:
    physical = psutil.cpu_count(logical=False)
    booked = {node["NodeID"]: int(node["Resources"].get("CPU", 1)) for node in ray.nodes()}
    return {node: min(count, physical or count) for node, count in booked.items()}


class Fleet:
    def __init__(self, options: Options, use_gpu: bool, launch_id: str) -> None:
        self.members: dict[Seat, Member] = {}
        self.remote_probes: dict[str, Any] = {}
        self.side_channels: dict[Seat, Source] = {}
        self.num_blocks = 0
        self._options, self._layout, self._use_gpu = options, options.layout, use_gpu
        self._launch_id = launch_id
        self._commits: Commits | None = None
        self._folder = SocketFolder()
        self._node_id = ray.get_runtime_context().get_node_id()
        self._actors: dict[Seat, Any] = {}  # those that have not yet introduced themselves too
        self._configs: dict[str, EngineConfig] = {}  # by node, since paths can differ
        self._footprints: dict[Seat, Footprint | None] = {}  # of those that are loaded

    @property
    def config(self) -> EngineConfig:
        return next(iter(self._configs.values()))

    def _node(self, seat: Seat) -> str:
        return self.members[seat].identity.address.node_id

    def unloaded(self) -> list[Seat]:
        """Those that have not answered at all, or else those that have not loaded."""
        silent = [seat for seat in self._actors if seat not in self.members]
        return silent or [seat for seat in self._actors if seat not in self._footprints]

    async def resolve(self) -> None:
        """Fetches the model's files to each host that lacks them."""
        ranks = {self._node(seat): each.actor for seat, each in reversed(self.members.items()) if seat.role == TARGET}
        unread = {node: actor for node, actor in ranks.items() if node not in self._configs}
        if self._commits is None:
            self._commits = await self._agree_on_commits()
        calls = (actor.resolve.remote(self._options, self._commits) for actor in unread.values())
        configs = await asyncio.gather(*calls)
        if configs and self._options.max_model_len == AUTO_LEN:
            max_len = await self._agree_on("max_model_len", min(config.max_model_len for config in configs))
            configs = [config.with_max_len(max_len) for config in configs]
        if configs and configs[0].target.spec.recurrent:
            count = await self._agree_on("max_num_seqs", min(config.default_num_seqs for config in configs))
            configs = [config.with_default_num_seqs(count) for config in configs]
        self._configs |= zip(unread, configs, strict=True)

    async def _agree_on(self, limit: str, own: int) -> int:
        """It comes from a GPU's size, and hosts may differ. The first replica of a launch sets it for the others."""
        key = f"outrider/{limit}/{self._launch_id}"
        await asyncio.to_thread(internal_kv._internal_kv_put, key, str(own), overwrite=False)
        return int(await asyncio.to_thread(internal_kv._internal_kv_get, key))

    async def _agree_on_commits(self) -> Commits:
        """The first replica of a launch asks the Hub, and Ray's GCS keeps the answer for the others."""
        key = f"outrider/commits/{self._launch_id}"
        if not await asyncio.to_thread(internal_kv._internal_kv_exists, key):
            found = await self._actors[Seat(TARGET)].find_commits.remote(self._options)
            await asyncio.to_thread(internal_kv._internal_kv_put, key, json.dumps(found), overwrite=False)
        commits = Commits(*json.loads(await asyncio.to_thread(internal_kv._internal_kv_get, key)))
        if any(commits):
            logger.info("From the Hub: %s.", commits.describe())
        return commits

    async def recruit(self) -> None:
        """Gives every empty seat an actor. Whether a draft actor needs a device is known only after `resolve`."""
        seats = [seat for seat in self._options.seats if self._configs or seat.role != DRAFT]
        new = [seat for seat in seats if seat not in self._actors]
        for seat in new:
            number = self._layout.rank(seat) if seat.role == TARGET else "" if seat.role == COORDINATOR else seat.group
            # A class for each seat, so that `ps` and Ray's dashboard tell them apart.
            shell = type(f"Outrider{'Rank' if seat.role == TARGET else seat.role.title()}{number}", (RoleShell,), {})
            gpus = gpus_per_rank(self._layout, self._use_gpu and seat.role == TARGET)
            self._actors[seat] = place(shell, seat.group, seat, self._folder.path, gpus=gpus)
        async with asyncio.timeout(ready_timeout_s()):
            await asyncio.gather(*map(self._meet, new))
            self.members = {seat: self.members[seat] for seat in seats}
            await self._equip(new)

    async def _meet(self, seat: Seat) -> None:
        actor = self._actors[seat]
        identity = await actor.introduce.remote()
        # It may have been dismissed meanwhile, after another failed.
        if self._actors.get(seat) is actor:
            self.members[seat] = Member(actor, identity)
            if (node := self._node(seat)) != self._node_id and node not in self.remote_probes:
                self.remote_probes[node] = place(type("OutriderProbe", (Probe,), {}), seat.group, cpus=0)

    async def _equip(self, seats: list[Seat]) -> None:
        devices = assign_devices(
            {seat: (self._node(seat), each.identity.gpu_ids) for seat, each in self.members.items()}
        )
        cores, ranks = _node_cores(), Counter(self._node(seat) for seat in self.members if seat.role == TARGET)
        calls = []
        for seat in seats:
            threads = 1 if self._use_gpu else max(1, cores[self._node(seat)] // ranks[self._node(seat)])
            environment = {"OMP_NUM_THREADS": str(threads)}
            if self._use_gpu and os.environ.get(SHARE_GPU_VARIABLE):
                # NCCL refuses two ranks on one GPU, unless it takes them for ranks on two hosts.
                environment |= {"NCCL_HOSTID": self._layout.name(seat), "NCCL_IB_DISABLE": "1"}
            has_model = seat.role == TARGET or (seat.role == DRAFT and self.config.draft is not None)
            calls.append(self._actors[seat].equip.remote(devices.get(seat) if has_model else None, environment))
        await asyncio.gather(*calls)

    async def load(self) -> None:
        async def load_one(seat: Seat) -> None:
            if seat.role == TRANSFER and self.config.transfer.produces:
                source = await self._actors[seat].open_side_channel.remote()
                self.side_channels[seat] = replace(source, tensor_size=self._layout.tensor_size)
            self._footprints[seat] = await self._actors[seat].load.remote(self._configs[self._node(seat)])

        await asyncio.gather(*(load_one(seat) for seat in self.members if seat not in self._footprints))
        if not self.num_blocks:
            by_device = defaultdict(list)
            for seat, footprint in self._footprints.items():
                if footprint:
                    by_device[self._node(seat), footprint.device].append(footprint)
            self.num_blocks = min(size_pool(self.config, footprints) for footprints in by_device.values())
            block_bytes = max(sum(each.block_bytes for each in footprints) for footprints in by_device.values())
            logger.info(
                "Allocating the KV cache (%d blocks, %s on each device).",
                self.num_blocks,
                gib(self.num_blocks * block_bytes),
            )

    async def start(self) -> int:
        """Returns the new epoch's number."""
        epoch, first = Epoch(time.time_ns(), self.num_blocks, str(self._folder.path)), self.members[Seat(TARGET)]
        if self._layout.is_coordinated and len(set(map(self._node, self.members))) > 1:
            port = await first.actor.host_meetings.remote(first.identity.host)
            epoch = epoch._replace(meeting_address=(first.identity.host, port))
        await asyncio.gather(
            *(each.actor.start.remote(epoch, self._addresses(seat)) for seat, each in self.members.items())
        )
        return epoch.number

    def _addresses(self, sender: Seat) -> dict[Seat, str]:
        return {
            seat: member.identity.address.seen_from(self._node(sender))
            for seat, member in self.members.items()
            if seat.group == sender.group or {seat.role, sender.role} == {SCHEDULER, COORDINATOR}
        }

    async def arm(self, faults: list[Fault], is_only: bool) -> None:
        calls = []
        for rank in range(self._layout.num_ranks):
            own = [fault for fault in faults if fault.rank == rank]
            calls.append(self._actors[self._layout.seat_of(rank)].arm.remote(own, is_only))
        await asyncio.gather(*calls)

    async def halt(self) -> None:
        """Ends the epoch. An actor that comes to rest by itself keeps its weights, and any other is dismissed."""
        seats = list(self._actors)
        answers = await asyncio.gather(
            *(answer_within(_HALT_TIMEOUT_S, self._actors[seat].halt.remote()) for seat in seats)
        )
        await self.dismiss(
            [seat for seat, is_fit in zip(seats, answers, strict=True) if not is_fit or seat not in self._footprints]
        )

    async def dismiss(self, seats: Collection[Seat]) -> None:
        members = [self.members.pop(seat) for seat in seats if seat in self.members]
        for seat in seats:
            self._footprints.pop(seat, None)
            if actor := self._actors.pop(seat, None):
                ray.kill(actor)
        for node, processes in _processes_by_node(members).items():
            if node == self._node_id:
                Probe().kill(processes)
            elif probe := self.remote_probes.get(node):
                try:
                    await within(_KILL_TIMEOUT_S, probe.kill.remote(processes))
                except (ray.exceptions.RayError, TimeoutError):
                    ray.kill(self.remote_probes.pop(node))

    def stop(self) -> None:
        """Asks nothing of an actor, since any of them may be stuck."""
        for actor in self._actors.values():
            ray.kill(actor)
        processes = _processes_by_node(self.members.values())
        Probe().kill(processes.get(self._node_id, []))
        self._folder.remove()
        calls = []
        for node, probe in self.remote_probes.items():
            calls += [probe.kill.remote(processes.get(node, [])), probe.remove.remote(self._folder.path)]
        if calls:
            ray.wait(calls, num_returns=len(calls), timeout=_KILL_TIMEOUT_S)
        for probe in self.remote_probes.values():
            ray.kill(probe)
        self._actors, self.members, self.remote_probes = {}, {}, {}


def _processes_by_node(members: Iterable[Member]) -> dict[str, list[Process]]:
    processes = defaultdict(list)
    for member in members:
        processes[member.identity.address.node_id].append(member.identity.process)
    return processes
