"""A scheduler's books on transfers: which blocks are leased out, being filled, or unsafe to reuse."""

from ..layout import TRANSFER
from ..messages import Message
from ..role import Role
from ..transfer.orders import Abandon, Lease, Pull, Want
from ..transfer.protocol import prompt_digest
from .blocks import BlockPool
from .sequence import Sequence


class TransferBooks:
    """All of a prompt moves but its last token, which the reader computes for its logits."""

    def __init__(self, scheduler: Role, pool: BlockPool) -> None:
        self._scheduler, self._pool, self._epoch = scheduler, pool, scheduler.epoch
        self.wanted: set[str] = set()  # requests that have a source, until their transfer ends
        self.filling: dict[str, Sequence] = {}  # of those, the ones that have their slot and blocks
        self.leased: dict[str, list[int]] = {}
        self.quarantined: dict[str, list[int]] = {}  # a read that was given up may still write to them

    def _send(self, message: Message) -> None:
        self._scheduler.send(self._scheduler.colleague(TRANSFER), message)

    def lease(self, sequence: Sequence, after_steps: int) -> None:
        request, config = sequence.request, self._scheduler.config
        blocks = self.leased[request.request_id] = sequence.blocks[: config.blocks_for(len(request.prompt_ids) - 1)]
        self._pool.hold(blocks)
        terms = (prompt_digest(request.prompt_ids, request.cache_salt), blocks)
        has_drafter_cache = config.head is not None or request.max_drafts > 0
        self._send(Lease(self._epoch, request.request_id, sequence.reply_to, *terms, has_drafter_cache, after_steps))

    def end_lease(self, request_id: str) -> None:
        self._pool.release(self.leased.pop(request_id))

    def want(self, sequence: Sequence) -> None:
        if source := (request := sequence.request).source:
            self.wanted.add(request.request_id)
            digest = prompt_digest(request.prompt_ids, request.cache_salt)
            self._send(Want(self._epoch, request.request_id, source, digest))

    def pull(self, sequence: Sequence, after_steps: int) -> bool:
        """Whether the request, which has just got its blocks, must wait for them to be filled."""
        request_id, end = sequence.request.request_id, len(sequence.request.prompt_ids) - 1
        if request_id not in self.wanted:
            return False
        if sequence.scores_prompt or sequence.num_cached >= end:
            self.give_up(request_id)
            return False
        self.filling[request_id] = sequence
        self._send(Pull(self._epoch, request_id, sequence.blocks.copy(), sequence.num_cached, end, after_steps))
        return True

    def complete(self, request_id: str) -> Sequence:
        self.wanted.remove(request_id)
        sequence = self.filling.pop(request_id)
        sequence.num_cached, sequence.is_received = len(sequence.request.prompt_ids) - 1, True
        return sequence

    def give_up(self, request_id: str) -> Sequence | None:
        """Returns the request if it was being filled. It then keeps only the blocks that it had found cached."""
        if request_id in self.wanted:
            self.wanted.remove(request_id)
            self._send(Abandon(self._epoch, request_id))
        if sequence := self.filling.pop(request_id, None):
            kept = sequence.num_published_blocks
            sequence.blocks, self.quarantined[request_id] = sequence.blocks[:kept], sequence.blocks[kept:]
        return sequence

    def settle(self, request_id: str) -> None:
        self._pool.release(self.quarantined.pop(request_id, []))
