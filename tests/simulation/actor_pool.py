"""Stands in for Ray under the supervisor: actors that are plain objects, and a pool that starts no process."""

import asyncio
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from ray.exceptions import RayActorError

from outrider.actors.channel import Address
from outrider.actors.role_actor import Identity
from outrider.actors.supervision.pool.bundles import Bundles
from outrider.actors.supervision.watchdog import Member
from outrider.engine.config.parallel import TARGET, TRANSFER, ActorId
from outrider.engine.execution.expert_mover import ExpertMover
from outrider.engine.requests.types import KVSource
from outrider.engine.supervision.board import Activity
from outrider.engine.training.versions import HeadVersions
from tests.simulation.trainer import FakeTrainer

NODE, NUM_EXPERTS = "node", 8


class FakeProcess(NamedTuple):
    actor_id: tuple
    pid: int = 0


class FakeActor:
    def __init__(self, body):
        self.body, self.is_dead = body, False

    def __getattr__(self, method):
        async def call(*args):
            # Ray resolves a reference among the arguments.
            args = [each.result() if isinstance(each, asyncio.Task) else each for each in args]
            result = None if self.is_dead else await getattr(self.body, method)(*args)
            if self.is_dead:
                raise RayActorError
            return result

        return SimpleNamespace(remote=lambda *args: asyncio.create_task(call(*args)))


class FakeLayer:
    """In place of `BalancedExperts`."""

    def __init__(self, world):
        self.world = world
        self.move_now(())
        self.table = SimpleNamespace(loads=np.zeros(NUM_EXPERTS, int))

    def stage(self, placement):
        return placement

    def install(self, staged):
        assert set(staged) == set(range(NUM_EXPERTS))
        self.placement = staged

    def move_now(self, wanted):
        shard = self.world.layout.shard(ActorId(TARGET))
        self.install(shard.placement(NUM_EXPERTS, wanted) if self.world.layout.uses_eplb else range(NUM_EXPERTS))


class FakeShell:
    def __init__(self, world, actor_id):
        self.world, self.actor_id = world, actor_id
        self.heads = HeadVersions(lambda head: head.version, lambda _: None)
        self.layer = FakeLayer(world)
        self.experts = ExpertMover({"0/0": self.layer}, "cpu")

    async def expert_progress(self):
        return self.world.roles[self.actor_id].num_launched, self.experts.version

    async def expert_loads(self):
        self.layer.table.loads += [self.world.rng.choice([0, 1, 50]) for _ in range(NUM_EXPERTS)]
        return self.experts.read_loads()

    async def stage_experts(self, change):
        await self._take_time_to_stage()
        self.experts.stage(change)

    async def ring_path(self):
        return "ring"

    async def stage_head(self, head):
        await self._take_time_to_stage()
        self.heads.stage(head)

    async def _take_time_to_stage(self):
        world = self.world
        world.seen["staging in a rebuild"] += bool(world.epochs) and world.halted.get(self.actor_id) in (
            "new",
            "halted",
        )
        await asyncio.sleep(world.rng.uniform(0, 0.1))
        if self.actor_id not in world.halted and world.strikes(self.actor_id, "death in staging"):
            world.halted[self.actor_id] = "kill"
        if world.halted.get(self.actor_id) == "kill":
            raise RayActorError

    async def head_version(self):
        return self.heads.version

    async def enqueue(self, message):
        self.world.turn(self.actor_id, message)

    async def metrics(self):
        return []

    async def stack(self):
        return ""


class FakeProbe:
    """A process is known by its actor id."""

    def __init__(self, world):
        self.world = world

    def read(self, processes):
        states = ((self.world.boards[each.actor_id], self.world.halted.get(each.actor_id)) for each in processes)
        return [board.read(state != "kill", state == "suspend") for board, state in states]

    def kill(self, processes):
        pass


class FakeBundles:
    """Each booking is a host of its own, and is known by the time from which that is there."""

    def __init__(self, world):
        self.world, self.there_s = world, [0.0] * world.layout.dp_size

    def book(self, dp_size):
        delays_s = self.world.rng.choices([0, 0.1, 5], [4, 2, 1], k=max(0, dp_size - len(self.there_s)))
        self.there_s += [self.world.now_s + each for each in delays_s]

    async def placed(self):
        return [each <= self.world.now_s for each in self.there_s]

    def fill_gaps(self, placed, dp_ranks):
        Bundles.fill_gaps(SimpleNamespace(_bookings=self.there_s), placed, dp_ranks)


class FakeActorPool:
    def __init__(self, world):
        self.world, self.config, self.layout, self.num_blocks = world, world.config, world.layout, world.num_blocks
        world.pool, self.bundles = self, FakeBundles(world)
        self.members, self.remote_probes, self.loading = {}, {}, set()
        self.load_trainer = None
        self.side_channels = {
            actor_id: KVSource(str(actor_id.dp_rank), "", 0) for actor_id in world.boards if actor_id.role == TRANSFER
        }

    def members_of(self, dp_ranks):
        return {each: self.members[each] for each in self.world.actor_ids(dp_ranks) if each in self.members}

    async def create_missing(self, dp_ranks):
        for actor_id in self.world.actor_ids(dp_ranks):
            if actor_id not in self.members:
                while not (await self.bundles.placed())[actor_id.dp_rank]:
                    await asyncio.sleep(0.1)
                self.world.boards[actor_id].clear()
                self.world.halted[actor_id] = "new"
                identity = Identity(Address(NODE, actor_id, ""), "", FakeProcess(actor_id), [])
                self.members[actor_id] = Member(FakeActor(FakeShell(self.world, actor_id)), identity)
                self.loading.add(actor_id)

    async def resolve(self, dp_ranks):
        pass

    async def find_draining_nodes(self):
        pass

    def on_draining_nodes(self, dp_ranks):
        return []

    async def load(self, dp_ranks):
        """Now and then it outlasts the ready timeout, while the ranks that were kept show their old traces."""
        world, actor_ids = self.world, self.world.actor_ids(dp_ranks)
        boards = [world.boards[actor_id] for actor_id in actor_ids if actor_id in self.loading]
        self.loading.difference_update(actor_ids)
        if self.load_trainer and not world.epochs:
            await self.load_trainer()
        if world.epochs and world.rng.random() < 0.1 and boards:
            world.seen["slow load"] += 1
            for _ in range(3):
                for board in boards:
                    board.show(Activity.LOADING)
                    board.count_layer()
                await asyncio.sleep(world.ready_timeout_s / 2)
        for board in boards:
            board.show(Activity.CONNECTING)
        await asyncio.sleep(world.rng.choice([0, 0.05, 0.5]) if world.epochs else 0)

    async def start_trainer(self, head, saved_version):
        await asyncio.sleep(0.3 if self.world.epochs else 0)
        self.world.trainer = FakeActor(FakeTrainer(self.world, head and head.result()))
        return self.world.trainer, None

    async def kill_trainer(self):
        self.world.trainer.is_dead = True

    async def arm(self, dp_ranks, faults, is_only):
        pass

    async def start(self, dp_ranks, head_version, expert_map):
        world = self.world
        if world.is_resizing and world.rng.random() < 0.1 and not world.seen["death in a resize"]:
            world.seen["death in a resize"] += 1
            victim = ActorId(TARGET, dp_ranks[-1])
            world.halted[victim], world.struck[victim] = "kill", ("kill", world.now_s)
            raise RayActorError
        return world.begin_epoch(dp_ranks, head_version, expert_map)

    def lacking(self, dp_ranks):
        return [each for each in self.world.actor_ids(dp_ranks) if each not in self.members]

    unloaded = lacking

    def has_room_for_cache(self, dp_ranks):
        return True

    async def remove(self, dp_ranks):
        for actor_id in self.world.actor_ids(dp_ranks):
            for each in (self.members, self.world.halted, self.world.struck):
                each.pop(actor_id, None)

    def release(self, dp_size):
        assert all(actor_id.dp_rank < dp_size for actor_id in self.members), "an actor has lost its bundle"
        del self.bundles.there_s[dp_size:]

    async def halt(self, dp_ranks):
        world, members = self.world, self.members_of(dp_ranks)
        has_cause = world.is_resizing or any(each.dp_rank in dp_ranks for each in world.halted)
        assert has_cause, f"the healthy groups {dp_ranks} were halted"
        await self.kill(
            [
                actor_id
                for actor_id in members
                if world.halted.get(actor_id, "halted") != "halted" or actor_id in world.struck
            ]
        )
        world.struck = {actor_id: each for actor_id, each in world.struck.items() if actor_id.dp_rank not in dp_ranks}
        for actor_id in self.members_of(dp_ranks):
            world.halted[actor_id] = "halted"
            world.boards[actor_id].clear()
            world.boards[actor_id].show(Activity.CONNECTING)

    async def kill(self, actor_ids):
        for actor_id in actor_ids:
            del self.members[actor_id]
            self.world.halted[actor_id] = "kill"

    def stop(self):
        pass
