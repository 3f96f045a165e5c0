"""What the engine group has in place of Ray: actors that are plain objects, and a fleet that starts no process."""

import asyncio
from types import SimpleNamespace

from ray.exceptions import RayActorError

from outrider.actors.channel import Address
from outrider.actors.shell import Identity
from outrider.actors.watchdog import Member
from outrider.engine.layout import TRANSFER
from outrider.engine.messages import Source
from outrider.engine.supervision.board import Activity

NODE = "node"


class FakeActor:
    def __init__(self, body):
        self.body, self.is_dead = body, False

    def __getattr__(self, method):
        async def call(*args):
            result = None if self.is_dead else await getattr(self.body, method)(*args)
            if self.is_dead:
                raise RayActorError
            return result

        return SimpleNamespace(remote=lambda *args: asyncio.create_task(call(*args)))


class FakeShell:
    def __init__(self, world, seat):
        self.world, self.seat = world, seat

    async def hand(self, message):
        self.world.turn(self.seat, message)

    async def stack(self):
        return ""


class FakeProbe:
    """A process is known by its seat."""

    def __init__(self, world):
        self.world = world

    def read(self, processes):
        states = ((self.world.boards[each.seat], self.world.halted.get(each.seat)) for each in processes)
        return [board.read(state != "kill", state == "suspend") for board, state in states]

    def kill(self, processes):
        pass


class FakeFleet:
    def __init__(self, world):
        self.world, self.config, self.num_blocks = world, world.config, world.num_blocks
        self.members, self.remote_probes, self.loading = {}, {}, set()
        self.side_channels = {seat: Source(str(seat.group), "", 0) for seat in world.boards if seat.role == TRANSFER}

    async def recruit(self):
        for seat, board in self.world.boards.items():
            if seat not in self.members:
                board.clear()
                self.world.halted[seat] = "new"
                identity = Identity(Address(NODE, seat, ""), "", SimpleNamespace(seat=seat, pid=0), [])
                self.members[seat] = Member(FakeActor(FakeShell(self.world, seat)), identity)
                self.loading.add(seat)

    async def resolve(self):
        pass

    async def load(self):
        """Now and then it outlasts the ready timeout, while the ranks that were kept show their old traces."""
        world = self.world
        boards, self.loading = [world.boards[seat] for seat in self.loading], set()
        if world.epoch and world.rng.random() < 0.1:
            world.seen["slow load"] += 1
            for _ in range(3):
                for board in boards:
                    board.show(Activity.LOADING)
                    board.count_layer()
                await asyncio.sleep(world.ready_timeout_s / 2)
        for board in boards:
            board.show(Activity.CONNECTING)
        await asyncio.sleep(world.rng.choice([0, 0.05, 0.5]) if world.epoch else 0)

    async def arm(self, faults, is_only):
        pass

    async def start(self):
        return self.world.begin_epoch()

    async def halt(self):
        world = self.world
        await self.dismiss([seat for seat in self.members if seat in world.halted or seat in world.struck])
        world.struck = {}
        for seat in self.members:
            world.halted[seat] = "halted"
            world.boards[seat].clear()
            world.boards[seat].show(Activity.CONNECTING)

    async def dismiss(self, seats):
        for seat in seats:
            del self.members[seat]
            self.world.halted[seat] = "kill"

    def stop(self):
        pass
