"""Gives an elastic server another number of DP groups in each round, and its own back at the end."""

import math
import random
import time

from .audits import engines_of
from .server import Server, ServerFailure

_ROUTE = "/scale_elastic_ep"


class Resizer:
    def __init__(self, server: Server, draw: random.Random, timeout_s: float) -> None:
        self._server, self._draw, self._timeout_s = server, draw, timeout_s
        self._sizes = range(0)
        self._key = ""
        self._first_size = self._size = 0
        self.times_s: list[float] = []

    async def prepare(self, engine: dict[str, str]) -> str:
        """Returns why it cannot resize an elastic server, or nothing."""
        self._first_size = self._size = int(engine["data_parallel_size"])
        sizes = range(int(engine["min_data_parallel_size"]), int(engine["max_data_parallel_size"]) + 1)
        if len(sizes) == 1:
            return ""
        for key in self._server.keys or [""]:
            # The present size changes nothing.
            if (await self._ask(self._size, key))[0] != 403:
                self._sizes, self._key = sizes, key
                return ""
        return "no key is in admin_api_key"

    async def resize(self) -> None:
        if others := [each for each in self._sizes if each != self._size]:
            began_s = time.monotonic()
            await self._scale(self._draw.choice(others))
            self.times_s.append(time.monotonic() - began_s)

    async def restore(self) -> None:
        if self._size != self._first_size:
            await self._scale(self._first_size)

    async def _ask(self, size: int, key: str) -> tuple[int, str]:
        body = {"new_data_parallel_size": size, "drain_timeout": math.ceil(self._timeout_s / 2)}
        return await self._server.call("POST", _ROUTE, key, json=body)

    async def _scale(self, size: int) -> None:
        # The server goes on with a change whose caller has left.
        self._size = size
        await self._server.read("/health")
        status, text = await self._ask(size, self._key)
        if status != 200:
            raise ServerFailure(f"scaling to {size} DP groups gave {status}: {text[:300]!r}")
        found = [each["data_parallel_size"] for each in engines_of(await self._server.scrape()).values()]
        if set(found) != {str(size)}:
            raise ServerFailure(f"after scaling to {size} DP groups, the replicas have {', '.join(found)}")
