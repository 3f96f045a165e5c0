"""Reads that land when they please: whatever the source holds by then, and also after they were given up."""

from outrider.engine.config.parallel import TARGET, TRANSFER, ActorId
from outrider.engine.transfer.messages import AbandonFetch, Fence, Fenced, PeerMessage, ReadBlocks, ReadEnded
from outrider.engine.transfer.protocol import DRAFTER_POOLS, VERSION, AgentMetadata, LeaseRequest
from tests.support.fake_device import BLOCK, slot_of


class FakeHolder:
    def __init__(self, rank):
        self.rank, self.world, self.broker = rank, rank.world, ActorId(TRANSFER, rank.actor_id.dp_rank)
        self.early, self.abandoned = [], set()

    def receive(self, message):
        if isinstance(message, Fence | ReadBlocks):
            self.early.append(((message.pull if isinstance(message, ReadBlocks) else message).after_steps, message))
        elif isinstance(message, AbandonFetch):
            self.abandoned.add(message.request_id)

    def tick(self, num_steps):
        world, actor_id = self.world, self.rank.actor_id
        for after_steps, order in [each for each in self.early if each[0] <= num_steps]:
            self.early.remove((after_steps, order))
            if isinstance(order, Fence):
                agent = AgentMetadata(bytes([actor_id.dp_rank]), dict.fromkeys(DRAFTER_POOLS))
                world.send(actor_id, self.broker, Fenced(order.epoch, order.lease_id, actor_id, agent))
            else:
                world.after(world.rng.choice([0.001, 0.02, 0.1, 0.4, 1.2]), lambda order=order: self._land(order))
                if world.rng.random() < 0.15:
                    self._use_up_lease(order)

    def _use_up_lease(self, order):
        """As another reader would, to which a proxy had sent the same request."""
        group = order.agents[0].contact[0]
        for lease_id, lease in self.world.roles[ActorId(TRANSFER, group)]._leases._leases.items():
            if lease.order.extents == order.source:
                ask = LeaseRequest(VERSION, "another", "release", lease_id, lease.order.digest)
                self.world.send(self.broker, str(group), PeerMessage(order.epoch, ask))

    def _land(self, order):
        world, pull, own = self.world, order.pull, self.rank.device
        if order.epoch != world.epochs[self.rank.actor_id.dp_rank] or self.rank.actor_id in world.halted:
            return
        theirs = world.roles[ActorId(TARGET, order.agents[0].contact[0])].device
        has_failed = world.rng.random() < 0.1
        pairs = [
            [slot_of(each.blocks, position - each.start // BLOCK * BLOCK) for each in extents]
            for extents in zip(order.source.tables, pull.extents.tables, strict=True)
            for position in range(extents[1].start, pull.extents.end)
        ]
        for slot in own.state_slots if pull.extents.state else ():
            pairs.append([slot_of(each.state, slot) for each in (order.source, pull.extents)])
        for source, target in pairs[: world.rng.randint(0, len(pairs))] if has_failed else pairs:
            own.slots[target], own.head_slots[target] = theirs.slots.get(source), theirs.head_slots.get(source)
        world.seen["late write"] += pull.request_id in self.abandoned
        ended = ReadEnded(order.epoch, pull.request_id, self.rank.actor_id, 1, ("the link broke" if has_failed else ""))
        world.send(self.rank.actor_id, self.broker, ended)
