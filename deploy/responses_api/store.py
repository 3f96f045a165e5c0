"""The responses that an ingress remembers. Those that were used longest ago make room."""

from collections import OrderedDict
from typing import NamedTuple

from ..errors import NotFound

MOST_RESPONSES, MOST_BYTES = 10_000, 256 * 2**20


class Stored(NamedTuple):
    """As JSON, whose size is known, and which the garbage collector need not walk."""

    response: bytes
    items: bytes  # the whole conversation before it, so that it outlives the responses that it follows

    @property
    def size_bytes(self) -> int:
        return len(self.response) + len(self.items)


class ResponseStore:
    def __init__(self, most_responses: int = MOST_RESPONSES, most_bytes: int = MOST_BYTES) -> None:
        self._most_responses, self._room_bytes = most_responses, most_bytes
        self._kept: OrderedDict[str, Stored] = OrderedDict()

    def put(self, response_id: str, stored: Stored) -> None:
        self.remove(response_id)
        self._kept[response_id] = stored
        self._room_bytes -= stored.size_bytes
        while self._room_bytes < 0 or len(self._kept) > self._most_responses:
            self.remove(next(iter(self._kept)))

    def remove(self, response_id: str) -> None:
        if stored := self._kept.pop(response_id, None):
            self._room_bytes += stored.size_bytes

    def get(self, response_id: str, param: str) -> Stored:
        if response_id not in self._kept:
            raise NotFound(
                f"no response has the id {response_id[:100]!r}. It was not stored, has made room for newer ones, "
                "or is at another ingress. Send the whole conversation as input.",
                param,
            )
        self._kept.move_to_end(response_id)
        return self._kept[response_id]
