"""The producer's side: blocks that wait for another engine to read them."""

from collections import deque
from dataclasses import dataclass, field

from ..layout import SCHEDULER, Seat
from ..metrics import TransferMetrics
from ..role import Role
from .orders import Fence, Fenced, Lease, Leased, LeaseEnded, Letter, ReadFrom
from .protocol import VERSION, Answer, Ask, Card, Grant

_MOST_EARLY_READERS = 16


@dataclass
class _Lease:
    order: Lease
    expires_s: float
    cards: dict[Seat, Card] = field(default_factory=dict)  # of the holders that have written their part
    early_readers: deque[tuple[str, Ask]] = field(default_factory=lambda: deque(maxlen=_MOST_EARLY_READERS))
    is_read: bool = False


class Leases:
    """Only this class frees a lease's blocks, and it forgets the lease first. So no answer depends on a clock."""

    def __init__(self, role: Role, holders: list[Seat], metrics: TransferMetrics) -> None:
        self._role, self._holders, self._metrics = role, holders, metrics
        self._duration_s = role.config.transfer.lease_s
        self._leases: dict[str, _Lease] = {}
        self._is_read_from = False

    def add(self, order: Lease) -> None:
        role = self._role
        # A request that is resumed after a rebuild has other blocks.
        lease_id = f"{order.request_id}-{role.epoch:x}"
        self._leases[lease_id] = _Lease(order, role.clock() + self._duration_s)
        self._metrics.leases.inc()
        for seat in self._holders:
            role.send(seat, Fence(role.epoch, lease_id, order.after_steps))
        role.send(order.reply_to, Leased(role.epoch, order.request_id, lease_id, order.blocks))

    def note_fence(self, fenced: Fenced) -> None:
        if lease := self._leases.get(fenced.lease_id):
            lease.cards[fenced.seat] = fenced.card

    def answer(self, sender: str, ask: Ask) -> None:
        lease = self._leases.get(ask.lease_id)
        if ask.version != VERSION:
            self._reply(sender, ask, refusal="the protocol version differs")
        elif lease is None:
            self._reply(sender, ask, refusal="the lease has expired, or was used already")
        elif lease.order.digest != ask.digest:
            self._reply(sender, ask, refusal="the lease is for another prompt or cache_salt")
        elif ask.verb == "release":
            self._end(ask.lease_id)
            self._reply(sender, ask)
        else:
            lease.expires_s = self._role.clock() + self._duration_s
            if ask.verb == "read":
                lease.early_readers.append((sender, ask))
            else:
                self._reply(sender, ask)

    def tick(self) -> None:
        role = self._role
        for lease_id, lease in list(self._leases.items()):
            if role.clock() > lease.expires_s:
                self._metrics.expired.inc()
                self._end(lease_id)
            while lease.early_readers and all(seat in lease.cards for seat in self._holders):
                lease.is_read = True
                self._reply(*lease.early_readers.popleft(), grant=self._grant(lease))
        if self._is_read_from != any(lease.is_read for lease in self._leases.values()):
            self._is_read_from = not self._is_read_from
            for seat in self._holders:
                role.send(seat, ReadFrom(role.epoch, self._is_read_from))

    def _grant(self, lease: _Lease) -> Grant:
        config, cards = self._role.config, [lease.cards[seat] for seat in self._holders]
        assert config.profile is not None
        has_drafter_cache = lease.order.has_drafter_cache and any(card.has_drafter_cache for card in cards)
        return Grant(config.profile, cards, lease.order.blocks, config.options.block_size, has_drafter_cache)

    def _end(self, lease_id: str) -> None:
        role, lease = self._role, self._leases.pop(lease_id)
        while lease.early_readers:
            self.answer(*lease.early_readers.popleft())
        role.send(role.colleague(SCHEDULER), LeaseEnded(role.epoch, lease.order.request_id))

    def _reply(self, to: str, ask: Ask, refusal: str = "", grant: Grant | None = None) -> None:
        answer = Answer(VERSION, ask.ticket, ask.verb, refusal, self._duration_s, grant)
        self._role.send(to, Letter(self._role.epoch, answer))
