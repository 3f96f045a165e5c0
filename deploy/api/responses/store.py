"""The responses that an ingress stores. Eviction takes from the tenant that holds the most."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple

from ..errors import NotFound
from ..server.tenants import Tenant

MAX_RESPONSES, MAX_BYTES = 10_000, 256 * 2**20
_LARGE_BYTES = 2**20


class Stored(NamedTuple):
    """As JSON, whose size is known, and which the garbage collector need not walk."""

    response: bytes
    items: bytes  # the whole conversation before it, so that it outlives the responses that it follows

    @property
    def size_bytes(self) -> int:
        return len(self.response) + len(self.items)


class _Shelf(OrderedDict[str, Stored]):
    """Least recently used first."""

    size_bytes = 0


class ResponseStore:
    """A tenant within an equal share loses nothing to the others. A few large responses cannot evict its small ones."""

    def __init__(self, max_responses: int = MAX_RESPONSES, max_bytes: int = MAX_BYTES) -> None:
        self._spare_responses, self._spare_bytes = max_responses, max_bytes
        # For each tenant: the usual ones, and the large ones.
        self._shelves: defaultdict[Tenant, tuple[_Shelf, _Shelf]] = defaultdict(lambda: (_Shelf(), _Shelf()))

    def put(self, tenant: Tenant, response_id: str, stored: Stored) -> None:
        self.remove(tenant, response_id)
        shelf = self._shelves[tenant][stored.size_bytes > _LARGE_BYTES]
        shelf[response_id] = stored
        self._count(shelf, 1, stored.size_bytes)
        while self._spare_bytes < 0:
            self._evict(attrgetter("size_bytes"))
        while self._spare_responses < 0:
            self._evict(len)

    def _count(self, shelf: _Shelf, num_responses: int, size_bytes: int) -> None:
        shelf.size_bytes += size_bytes
        self._spare_responses -= num_responses
        self._spare_bytes -= size_bytes

    def _evict(self, measure: Callable[[_Shelf], int]) -> None:
        fullest = max(self._shelves.values(), key=lambda shelves: sum(map(measure, shelves)))
        shelf = max(fullest, key=measure)
        self._count(shelf, -1, -shelf.popitem(last=False)[1].size_bytes)

    def remove(self, tenant: Tenant, response_id: str) -> None:
        for shelf in self._shelves[tenant]:
            if stored := shelf.pop(response_id, None):
                self._count(shelf, -1, -stored.size_bytes)

    def get(self, tenant: Tenant, response_id: str, param: str) -> Stored:
        for shelf in self._shelves[tenant]:
            if response_id in shelf:
                shelf.move_to_end(response_id)
                return shelf[response_id]
        raise NotFound(
            f"no response has the id {response_id[:100]!r}. It was not stored under this API key, has made room for "
            "newer ones, or is at another ingress. Send the whole conversation as input.",
            param,
        )
