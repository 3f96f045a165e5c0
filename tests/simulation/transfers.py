"""Reads that land when they please: whatever the source holds by then, and also after they were given up."""

from outrider.engine.layout import TARGET, TRANSFER, Seat
from outrider.engine.transfer.orders import Abandon, Fence, Fenced, Letter, Read, ReadEnded
from outrider.engine.transfer.protocol import DRAFTER_POOLS, VERSION, Ask, Card
from tests.support.fake_device import BLOCK


class FakeHolder:
    def __init__(self, rank):
        self.rank, self.world, self.broker = rank, rank.world, Seat(TRANSFER, rank.seat.group)
        self.early, self.abandoned = [], set()

    def receive(self, message):
        if isinstance(message, Fence | Read):
            self.early.append(((message.pull if isinstance(message, Read) else message).after_steps, message))
        elif isinstance(message, Abandon):
            self.abandoned.add(message.request_id)

    def tick(self, num_steps):
        world, seat = self.world, self.rank.seat
        for after_steps, order in [each for each in self.early if each[0] <= num_steps]:
            self.early.remove((after_steps, order))
            if isinstance(order, Fence):
                card = Card(bytes([seat.group]), dict.fromkeys(DRAFTER_POOLS))
                world.send(seat, self.broker, Fenced(order.epoch, order.lease_id, seat, card))
            else:
                world.after(world.rng.choice([0.001, 0.02, 0.1, 0.4, 1.2]), lambda order=order: self._land(order))
                if world.rng.random() < 0.15:
                    self._use_up_lease(order)

    def _use_up_lease(self, order):
        """As another reader would, to which a proxy had sent the same request."""
        group = order.cards[0].contact[0]
        for lease_id, lease in self.world.roles[Seat(TRANSFER, group)]._leases._leases.items():
            if lease.order.blocks == order.source_blocks:
                ask = Ask(VERSION, "another", "release", lease_id, lease.order.digest)
                self.world.send(self.broker, str(group), Letter(order.epoch, ask))

    def _land(self, order):
        world, pull, own = self.world, order.pull, self.rank.device
        if order.epoch != world.epoch or self.rank.seat in world.halted:
            return
        theirs = world.roles[Seat(TARGET, order.cards[0].contact[0])].device
        has_failed = world.rng.random() < 0.1
        for position in range(pull.start, world.rng.randint(pull.start, pull.end) if has_failed else pull.end):
            source, target = (
                (each[position // BLOCK], position % BLOCK) for each in (order.source_blocks, pull.blocks)
            )
            own.cells[target], own.head_cells[target] = theirs.cells.get(source), theirs.head_cells.get(source)
        world.seen["late write"] += pull.request_id in self.abandoned
        ended = ReadEnded(order.epoch, pull.request_id, self.rank.seat, 1, "the link broke" * has_failed)
        world.send(self.rank.seat, self.broker, ended)
