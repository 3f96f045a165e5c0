"""The scheduler's part of KV transfer: which blocks are leased, being received, or unsafe to reuse."""

from ..config.parallel import TRANSFER
from ..messages import Message
from ..role import Role
from ..transfer.messages import AbandonFetch, KeepLease, Lease, PullBlocks
from ..transfer.protocol import prompt_digest
from .kv_cache.manager import KVCacheManager
from .sequence import Sequence


class TransferTracker:
    """The whole prompt is transferred except its last token, which the decode engine computes for its logits."""

    def __init__(self, scheduler: Role, cache: KVCacheManager) -> None:
        self._scheduler, self._cache, self._epoch = scheduler, cache, scheduler.epoch
        self.wanted: set[str] = set()  # requests with a KV source, until their transfer ends
        self.receiving: dict[str, Sequence] = {}  # those of them that have their blocks
        self.leased: dict[str, list[int]] = {}
        self.quarantined: dict[str, list[int]] = {}  # an abandoned read may still write to them

    def _send(self, message: Message) -> None:
        self._scheduler.send(self._scheduler.group_peer(TRANSFER), message)

    def lease(self, sequence: Sequence, after_steps: int) -> None:
        request, config = sequence.request, self._scheduler.config
        extents, self.leased[request.request_id] = self._cache.lend(sequence)
        terms = (prompt_digest(request.prompt_ids, request.cache_salt), extents)
        has_drafter_cache = config.head is not None or request.max_drafts > 0
        self._send(Lease(self._epoch, request.request_id, sequence.reply_to, *terms, has_drafter_cache, after_steps))

    def end_lease(self, request_id: str) -> None:
        self._cache.pool.release(self.leased.pop(request_id))

    def want(self, sequence: Sequence) -> None:
        if source := (request := sequence.request).source:
            self.wanted.add(request.request_id)
            digest = prompt_digest(request.prompt_ids, request.cache_salt)
            self._send(KeepLease(self._epoch, request.request_id, source, digest))

    def pull(self, sequence: Sequence, after_steps: int) -> bool:
        """Starts the read into the request's new blocks. False if it needs none."""
        request_id = sequence.request.request_id
        if request_id not in self.wanted:
            return False
        if not sequence.is_received:
            self.give_up(request_id)
            return False
        self.receiving[request_id] = sequence
        self._send(PullBlocks(self._epoch, request_id, self._cache.to_fill(sequence), after_steps))
        return True

    def complete(self, request_id: str) -> Sequence:
        self.wanted.remove(request_id)
        sequence = self.receiving.pop(request_id)
        sequence.num_cached = len(sequence.request.prompt_ids) - 1
        return sequence

    def give_up(self, request_id: str) -> Sequence | None:
        """Abandons the transfer. If the read had begun, returns the request, whose blocks are then to be freed."""
        if request_id in self.wanted:
            self.wanted.remove(request_id)
            self._send(AbandonFetch(self._epoch, request_id))
        if sequence := self.receiving.pop(request_id, None):
            self.quarantined[request_id] = self._cache.quarantine(sequence)
        return sequence

    def settle(self, request_id: str) -> None:
        self._cache.pool.release(self.quarantined.pop(request_id, []))
