"""KV events: tells a router, such as llm-d's, which prefixes this DP group has cached."""

from collections.abc import Callable

from ..sequence import Sequence
from .cache_resets import CacheResets
from .publisher import AllBlocksCleared, BlockRemoved, BlockStored, KVEvent


def _as_int(digest: bytes) -> int:
    return int.from_bytes(digest[-8:], "big")


class KVEvents:
    """The blocks that were announced and not removed are exactly those that a new request can hit."""

    def __init__(self, publish: Callable[[list[KVEvent]], None], resets: CacheResets, block_size: int) -> None:
        self._publish, self._resets, self._block_size = publish, resets, block_size
        self._num_resets = resets.count
        self._announced: dict[bytes, tuple[str, str]] = {}  # by hash: the request's salt, and the salt in force then
        self._pending: list[KVEvent] = [AllBlocksCleared()]

    def note_cached(self, sequence: Sequence, indices: list[int], hashes: list[bytes]) -> None:
        """`indices` are those of the request's blocks that have just entered the prefix cache."""
        salts, size = (sequence.request.cache_salt, sequence.salt), self._block_size
        if self._resets.salt_for(salts[0]) != salts[1]:
            return
        event, previous = None, -1
        for index in indices:
            if event is None or index != previous + 1:
                event = BlockStored([], _as_int(hashes[index - 1]) if index else None, [], size)
                self._pending.append(event)
            event.block_hashes.append(_as_int(hashes[index]))
            event.token_ids += sequence.token_ids[index * size : (index + 1) * size]
            self._announced[hashes[index]], previous = salts, index

    def note_evicted(self, digest: bytes) -> None:
        if self._announced.pop(digest, None):
            if not (self._pending and isinstance(event := self._pending[-1], BlockRemoved)):
                self._pending.append(event := BlockRemoved([]))
            event.block_hashes.append(_as_int(digest))

    def flush(self) -> None:
        if (num_resets := self._resets.count) != self._num_resets:
            self._num_resets = num_resets
            outdated = {salts for salts in set(self._announced.values()) if self._resets.salt_for(salts[0]) != salts[1]}
            for digest in [digest for digest, salts in self._announced.items() if salts in outdated]:
                self.note_evicted(digest)
        if self._pending:
            self._publish(self._pending)
            self._pending = []
