"""The scheduler's part of KV transfer: which blocks are leased, being received, or unsafe to reuse."""

from ..config.parallel import TRANSFER
from ..messages import Message
from ..role import Role
from ..transfer.messages import AbandonFetch, KeepLease, Lease, PullBlocks
from ..transfer.protocol import prompt_digest
from .kv_cache.block_pool import BlockPool
from .sequence import Sequence


class TransferTracker:
    """The whole prompt is transferred except its last token, which the decode engine computes for its logits."""

    def __init__(self, scheduler: Role, pool: BlockPool) -> None:
        self._scheduler, self._pool, self._epoch = scheduler, pool, scheduler.epoch
        self.wanted: set[str] = set()  # requests with a KV source, until their transfer ends
        self.receiving: dict[str, Sequence] = {}  # those of them that have their blocks
        self.leased: dict[str, list[int]] = {}
        self.quarantined: dict[str, list[int]] = {}  # an abandoned read may still write to them

    def _send(self, message: Message) -> None:
        self._scheduler.send(self._scheduler.group_peer(TRANSFER), message)

    def lease(self, sequence: Sequence, after_steps: int) -> None:
        request, config = sequence.request, self._scheduler.config
        blocks = self.leased[request.request_id] = sequence.blocks[: config.blocks_for(len(request.prompt_ids) - 1)]
        self._pool.add_refs(blocks)
        terms = (prompt_digest(request.prompt_ids, request.cache_salt), blocks)
        has_drafter_cache = config.head is not None or request.max_drafts > 0
        self._send(Lease(self._epoch, request.request_id, sequence.reply_to, *terms, has_drafter_cache, after_steps))

    def end_lease(self, request_id: str) -> None:
        self._pool.release(self.leased.pop(request_id))

    def want(self, sequence: Sequence) -> None:
        if source := (request := sequence.request).source:
            self.wanted.add(request.request_id)
            digest = prompt_digest(request.prompt_ids, request.cache_salt)
            self._send(KeepLease(self._epoch, request.request_id, source, digest))

    def pull(self, sequence: Sequence, after_steps: int) -> bool:
        """Starts the read into the request's new blocks. False if it needs none."""
        request_id, end = sequence.request.request_id, len(sequence.request.prompt_ids) - 1
        if request_id not in self.wanted:
            return False
        if sequence.wants_prompt_logprobs or sequence.num_cached >= end:
            self.give_up(request_id)
            return False
        self.receiving[request_id] = sequence
        self._send(PullBlocks(self._epoch, request_id, sequence.blocks.copy(), sequence.num_cached, end, after_steps))
        return True

    def complete(self, request_id: str) -> Sequence:
        self.wanted.remove(request_id)
        sequence = self.receiving.pop(request_id)
        sequence.num_cached, sequence.is_received = len(sequence.request.prompt_ids) - 1, True
        return sequence

    def give_up(self, request_id: str) -> Sequence | None:
        """Abandons the transfer. If the read had begun, returns the request, which keeps only its cache hits."""
        if request_id in self.wanted:
            self.wanted.remove(request_id)
            self._send(AbandonFetch(self._epoch, request_id))
        if sequence := self.receiving.pop(request_id, None):
            kept = sequence.num_cached_blocks
            sequence.blocks, self.quarantined[request_id] = sequence.blocks[:kept], sequence.blocks[kept:]
        return sequence

    def settle(self, request_id: str) -> None:
        self._pool.release(self.quarantined.pop(request_id, []))
