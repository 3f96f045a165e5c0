"""The decode side: renews a lease, has the ranks read it, and then confirms that it held throughout."""

import logging
from dataclasses import dataclass, field

from ..config.parallel import SCHEDULER, ActorId
from ..metrics import TransferMetrics
from ..role import Role
from .messages import AbandonFetch, BlocksSettled, FetchEnded, KeepLease, PeerMessage, PullBlocks, ReadBlocks, ReadEnded
from .protocol import VERSION, Grant, LeaseReply, LeaseRequest, Verb

logger = logging.getLogger(__name__)

# Two engines that each wait for the other's blocks would otherwise renew for ever.
_MAX_LEASES_IN_QUEUE = 10
_RENEWALS_IN_A_LEASE = 4
_QUIET_AFTER_A_WARNING_S = 10.0


@dataclass
class _Fetch:
    want: KeepLease
    heard_s: float
    deadline_s: float
    renewal_period_s: float
    asked_s: float = 0.0
    pull: PullBlocks | None = None
    pulled_s: float = 0.0
    readers: set[ActorId] = field(default_factory=set)  # the actors that may still write
    size_bytes: int = 0
    is_released: bool = False
    is_over: bool = False


class Fetches:
    def __init__(self, role: Role, workers: list[ActorId], metrics: TransferMetrics) -> None:
        self._role, self._workers, self._metrics = role, workers, metrics
        self._options = role.config.transfer
        self._fetches: dict[str, _Fetch] = {}
        self._last_warning = ("", 0.0)

    def want(self, want: KeepLease) -> None:
        now_s, lease_s = self._role.clock(), self._options.lease_s
        fetch = _Fetch(want, now_s, now_s + _MAX_LEASES_IN_QUEUE * lease_s, lease_s / _RENEWALS_IN_A_LEASE)
        self._fetches[want.request_id] = fetch
        self._send_request(fetch, "renew")

    def pull(self, pull: PullBlocks) -> None:
        if fetch := self._fetches.get(pull.request_id):
            fetch.pull, fetch.pulled_s = pull, self._role.clock()
            fetch.deadline_s = fetch.pulled_s + self._options.lease_s
            self._send_request(fetch, "read")
        else:
            self._tell_scheduler(BlocksSettled(self._role.epoch, pull.request_id))

    def abandon(self, request_id: str) -> None:
        if fetch := self._fetches.get(request_id):
            self._end(fetch)

    def note_reply(self, reply: LeaseReply) -> None:
        fetch = self._fetches.get(reply.ticket)
        if fetch is None or fetch.is_over:
            return
        fetch.heard_s = self._role.clock()
        if reply.version != VERSION:
            self._fail(fetch, f"the protocol version is {VERSION} here and {reply.version} there")
        elif reply.refusal:
            self._fail(fetch, reply.refusal[:200])
        elif reply.verb == "renew":
            fetch.renewal_period_s = min(reply.duration_s, self._options.lease_s) / _RENEWALS_IN_A_LEASE
        elif fetch.pull and reply.grant:
            self._read(fetch, fetch.pull, reply.grant)
        elif fetch.pull and fetch.is_released:
            self._metrics.time.observe(fetch.heard_s - fetch.pulled_s)
            self._metrics.size.observe(fetch.size_bytes)
            self._metrics.tokens.inc(fetch.pull.extents.end - fetch.pull.extents.tables[0].start)
            self._tell_scheduler(FetchEnded(self._role.epoch, reply.ticket, ""))
            self._end(fetch)

    def _read(self, fetch: _Fetch, pull: PullBlocks, grant: Grant) -> None:
        own = self._role.config.profile
        assert own is not None
        is_strict = self._options.kv_connector_extra_config.enforce_handshake_compat
        if differences := own.differences(grant.profile, is_strict):
            return self._fail(fetch, f"the two engines differ: {'; '.join(differences)}")
        moves_drafter = grant.has_drafter_cache and grant.profile.drafter == own.drafter
        fetch.readers = set(self._workers)
        command = ReadBlocks(
            pull.epoch, pull, grant.agents, grant.extents, grant.block_size, moves_drafter, grant.pp_partition
        )
        for actor_id in self._workers:
            self._role.send(actor_id, command)

    def note_read(self, ended: ReadEnded) -> None:
        fetch = self._fetches.get(ended.request_id)
        if fetch is None or ended.actor_id not in fetch.readers:
            return
        fetch.readers.remove(ended.actor_id)
        fetch.size_bytes += ended.size_bytes
        if fetch.is_over:
            self._settle(fetch)
        elif ended.failure:
            self._fail(fetch, ended.failure)
        elif not fetch.readers:
            # A read also succeeds if the blocks were reused meanwhile. Only the reply to `release` rules that out.
            self._send_request(fetch, "release")

    def note_gone(self, peer: str) -> None:
        for fetch in [each for each in self._fetches.values() if each.want.source.peer == peer and not each.is_over]:
            fetch.is_released = True
            self._fail(fetch, "the other engine cannot be reached, or has been replaced")

    def note_loss(self, actor_id: ActorId) -> None:
        for request_id in list(self._fetches):
            self.note_read(ReadEnded(self._role.epoch, request_id, actor_id, 0, ""))

    def tick(self) -> None:
        now_s, lease_s = self._role.clock(), self._options.lease_s
        for fetch in [each for each in self._fetches.values() if not each.is_over]:
            if now_s - fetch.heard_s > lease_s:
                self._fail(fetch, f"the other engine did not answer within {lease_s:g} s")
            elif now_s > fetch.deadline_s:
                waited = f"the request found no room within {_MAX_LEASES_IN_QUEUE * lease_s:g} s"
                self._fail(fetch, f"the read did not end within {lease_s:g} s" if fetch.pull else waited)
            elif not fetch.is_released and now_s - fetch.asked_s > fetch.renewal_period_s:
                self._send_request(fetch, "renew")

    def _send_request(self, fetch: _Fetch, verb: Verb) -> None:
        want = fetch.want
        fetch.asked_s, fetch.is_released = self._role.clock(), verb == "release"
        request = LeaseRequest(VERSION, want.request_id, verb, want.source.lease_id, want.digest)
        self._role.send(want.source.peer, PeerMessage(want.epoch, request))

    def _fail(self, fetch: _Fetch, failure: str) -> None:
        self._metrics.failed.inc()
        now_s, source = self._role.clock(), fetch.want.source
        if failure != self._last_warning[0] or now_s - self._last_warning[1] > _QUIET_AFTER_A_WARNING_S:
            self._last_warning = (failure, now_s)
            logger.warning("A KV transfer from %r failed: %r.", source.peer.partition(" ")[0], failure)
        self._tell_scheduler(FetchEnded(self._role.epoch, fetch.want.request_id, failure))
        self._end(fetch)

    def _end(self, fetch: _Fetch) -> None:
        fetch.is_over = True
        if not fetch.is_released:
            self._send_request(fetch, "release")
        for actor_id in sorted(fetch.readers):
            self._role.send(actor_id, AbandonFetch(self._role.epoch, fetch.want.request_id))
        self._settle(fetch)

    def _settle(self, fetch: _Fetch) -> None:
        if not fetch.readers:
            del self._fetches[fetch.want.request_id]
            if fetch.pull:
                self._tell_scheduler(BlocksSettled(self._role.epoch, fetch.want.request_id))

    def _tell_scheduler(self, message: FetchEnded | BlocksSettled) -> None:
        self._role.send(self._role.group_peer(SCHEDULER), message)
