"""Resets the prefix cache by changing the salt of later requests, so that they match no older block."""


class CacheResets:
    """No block is touched, so running requests go on. What they cache keeps the old salt, and is evicted in time."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}  # by tenant id, which is the prefix of that tenant's salts

    def reset(self, tenant_id: str) -> None:
        # A new dict, since the scheduler's thread may be reading this one.
        self._counts = self._counts | {tenant_id: self._counts.get(tenant_id, 0) + 1}

    @property
    def count(self) -> int:
        return sum(self._counts.values())

    def salt_for(self, cache_salt: str) -> str:
        count = sum(each for tenant_id, each in self._counts.items() if cache_salt.startswith(tenant_id))
        return f"{count} {cache_salt}"
