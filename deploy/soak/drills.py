"""Injects one fault at a time, and demands a report that blames the right rank, and a recovery."""

import asyncio
import random
from typing import NamedTuple

from .audits import engines_of
from .server import Json, Server, ServerFailure

_POLL_S = 0.5


class Drill(NamedTuple):
    kind: str
    recovery_s: float | None  # None if Serve replaced the whole replica


def _identity(report: Json) -> tuple[str, str]:
    return report["replica"], report["time"]


class Driller:
    def __init__(self, server: Server, draw: random.Random, timeout_s: float) -> None:
        self._server, self._draw, self._timeout_s = server, draw, timeout_s
        self._seen: set[tuple[str, str]] = set()
        self.done: list[Drill] = []

    async def is_allowed(self) -> bool:
        """The route takes no GET, so that 405 shows it to be there, and changes nothing."""
        return (await self._server.call("GET", "/debug/faults"))[0] == 405

    async def _unseen(self) -> list[Json]:
        return [each for each in await self._server.hang_reports() if _identity(each) not in self._seen]

    async def take_new_reports(self) -> list[Json]:
        reports = await self._unseen()
        self._seen.update(map(_identity, reports))
        return reports

    def _choose(self, engine: dict[str, str]) -> Json:
        num_ranks = int(engine["tensor_parallel_size"]) * int(engine["data_parallel_size"])
        # A prefill engine ends each request before its head would draft.
        num_passes = int(engine["draft_passes"]) if engine["deployment"] != "prefill" else 0
        kinds = ["raise", "die", "stall", *["skip_draft_pass"] * bool(num_passes)]
        fault: Json = {"kind": kinds[len(self.done) % len(kinds)], "rank": self._draw.randrange(num_ranks)}
        phase = self._draw.choice(["forward", "verify", *["draft"] * bool(num_passes)])
        if fault["kind"] == "skip_draft_pass" or phase == "draft":
            return fault | {"draft_pass": self._draw.randint(1, num_passes)}
        return fault | {"phase": phase}

    async def strike(self) -> None:
        """Needs traffic, since a fault waits for a step."""
        scrape = await self._server.scrape()
        replica, engine = self._draw.choice(sorted(engines_of(scrape).items()))
        ceilings = (each for each in scrape if each.name == "outrider:draft_ceiling")
        ceiling = min((each.value for each in ceilings if each.labels["replica"] == replica), default=0)
        fault = self._choose(engine | {"draft_passes": str(min(int(ceiling), int(engine["draft_passes"])))})
        place = {"deployment": engine["deployment"], "replica": replica}
        status, text = await self._server.call("POST", "/debug/faults", params=place, json=fault)
        if status != 204:
            raise ServerFailure(f"the fault {fault} was refused with {status}: {text[:300]!r}")
        try:
            async with asyncio.timeout(self._timeout_s):
                self.done.append(Drill(fault["kind"], await self._follow(fault, replica)))
        except TimeoutError:
            raise ServerFailure(f"the fault {fault} was not reported and repaired in {self._timeout_s:g} s") from None
        finally:
            # A fault that has not struck would otherwise wait for the server's next user.
            await self._server.call("DELETE", "/debug/faults", params=place)
        await self.take_new_reports()

    async def _follow(self, fault: Json, replica: str) -> float | None:
        while replica in engines_of(await self._server.scrape()):
            if reports := [each for each in await self._unseen() if each["replica"] == replica]:
                if f"rank {fault['rank']}" not in reports[0]["culprits"]:
                    await self.take_new_reports()
                    raise ServerFailure(f"the fault {fault} was reported as {reports[0]['summary']!r}")
                if reports[0]["recovery"]:
                    return reports[0]["recovery"]["seconds"]
            await asyncio.sleep(_POLL_S)
        return None
