"""The prefill side: keeps blocks leased until a decode engine has read them."""

from collections import deque
from dataclasses import dataclass, field

from ..config.parallel import SCHEDULER, ActorId
from ..metrics import TransferMetrics
from ..role import Role
from .messages import Fence, Fenced, Lease, Leased, LeaseEnded, PeerMessage, ReadersActive
from .protocol import VERSION, AgentMetadata, Grant, LeaseReply, LeaseRequest

_MAX_EARLY_READERS = 16


@dataclass
class _Lease:
    order: Lease
    expires_s: float
    agents: dict[ActorId, AgentMetadata] = field(default_factory=dict)  # of the workers that have written their part
    early_readers: deque[tuple[str, LeaseRequest]] = field(default_factory=lambda: deque(maxlen=_MAX_EARLY_READERS))
    is_read: bool = False


class Leases:
    """Only this class frees a lease's blocks, and it forgets the lease first. So no reply depends on a clock."""

    def __init__(self, role: Role, workers: list[ActorId], metrics: TransferMetrics) -> None:
        self._role, self._workers, self._metrics = role, workers, metrics
        self._duration_s = role.config.transfer.lease_s
        self._leases: dict[str, _Lease] = {}
        self._is_read_from = False

    def add(self, order: Lease) -> None:
        role = self._role
        # A request that is resumed after a rebuild has other blocks.
        lease_id = f"{order.request_id}-{role.epoch:x}"
        self._leases[lease_id] = _Lease(order, role.clock() + self._duration_s)
        self._metrics.leases.inc()
        for actor_id in self._workers:
            role.send(actor_id, Fence(role.epoch, lease_id, order.after_steps))
        role.send(order.reply_to, Leased(role.epoch, order.request_id, lease_id, order.extents.tables[0].blocks))

    def note_fence(self, fenced: Fenced) -> None:
        if lease := self._leases.get(fenced.lease_id):
            lease.agents[fenced.actor_id] = fenced.agent

    def handle(self, sender: str, request: LeaseRequest) -> None:
        lease = self._leases.get(request.lease_id)
        if request.version != VERSION:
            self._reply(sender, request, refusal="the protocol version differs")
        elif lease is None:
            self._reply(sender, request, refusal="the lease has expired, or was used already")
        elif lease.order.digest != request.digest:
            self._reply(sender, request, refusal="the lease is for another prompt or cache_salt")
        elif request.verb == "release":
            self._end(request.lease_id)
            self._reply(sender, request)
        else:
            lease.expires_s = self._role.clock() + self._duration_s
            if request.verb == "read":
                lease.early_readers.append((sender, request))
            else:
                self._reply(sender, request)

    def tick(self) -> None:
        role = self._role
        for lease_id, lease in list(self._leases.items()):
            if role.clock() > lease.expires_s:
                self._metrics.expired.inc()
                self._end(lease_id)
            while lease.early_readers and all(actor_id in lease.agents for actor_id in self._workers):
                lease.is_read = True
                self._reply(*lease.early_readers.popleft(), grant=self._grant(lease))
        if self._is_read_from != any(lease.is_read for lease in self._leases.values()):
            self._is_read_from = not self._is_read_from
            for actor_id in self._workers:
                role.send(actor_id, ReadersActive(role.epoch, self._is_read_from))

    def _grant(self, lease: _Lease) -> Grant:
        config, agents = self._role.config, [lease.agents[actor_id] for actor_id in self._workers]
        assert config.profile is not None
        has_drafter_cache = lease.order.has_drafter_cache and any(agent.has_drafter_cache for agent in agents)
        block_size = config.options.block_size
        return Grant(config.profile, agents, lease.order.extents, block_size, has_drafter_cache, config.pp_partition)

    def _end(self, lease_id: str) -> None:
        role, lease = self._role, self._leases.pop(lease_id)
        while lease.early_readers:
            self.handle(*lease.early_readers.popleft())
        role.send(role.group_peer(SCHEDULER), LeaseEnded(role.epoch, lease.order.request_id))

    def _reply(self, to: str, request: LeaseRequest, refusal: str = "", grant: Grant | None = None) -> None:
        reply = LeaseReply(VERSION, request.ticket, request.verb, refusal, self._duration_s, grant)
        self._role.send(to, PeerMessage(self._role.epoch, reply))
