"""Injects one fault at a time and checks the recovery. For a rank, the hang report must name the right one."""

import asyncio
import json
import random
import time
from typing import NamedTuple

from ....engine.config.parallel import ParallelLayout
from ....engine.verification.clients import CLIENT_TIMEOUT_S
from .audits import engines_of, trained_replicas
from .server import Json, Server, ServerFailure

_POLL_S = 0.5
# Long enough for the engines to time the ingress out, so that it must resume its requests.
_INGRESS_STALL_S = CLIENT_TIMEOUT_S + 2
_TRAINING_DRILLS = ("swap with a death", "die", "nan", "swap in a recovery", "full_disk", "out_of_memory", "stall")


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
        self._num_training = 0

    @property
    def _num_serving(self) -> int:
        return len(self.done) - self._num_training

    async def is_allowed(self) -> bool:
        """The route takes no GET, so that 405 shows it to be there, and changes nothing."""
        return (await self._server.call("GET", "/debug/faults"))[0] == 405

    async def _unseen(self) -> list[Json]:
        return [each for each in await self._server.hang_reports() if _identity(each) not in self._seen]

    async def take_new_reports(self) -> list[Json]:
        reports = await self._unseen()
        self._seen.update(map(_identity, reports))
        return reports

    def _draw_rank(self, engine: dict[str, str], must_sample: bool) -> tuple[int, bool]:
        """Also says whether it is on the last stage. The others have only a forward pass."""
        tp_size, dp_size, pp_size = (int(engine[f"{kind}_parallel_size"]) for kind in ("tensor", "data", "pipeline"))
        layout = ParallelLayout(tp_size, dp_size, pp_size=pp_size)
        ranks = [(rank, not layout.actor_id_of(rank).later_stages) for rank in range(layout.num_ranks)]
        return self._draw.choice([(rank, samples) for rank, samples in ranks if samples or not must_sample])

    def _choose(self, engine: dict[str, str]) -> Json:
        # A prefill engine ends each request before its head would draft.
        num_passes = int(engine["draft_passes"]) if engine["deployment"] != "prefill" else 0
        kinds = ["raise", "die", "stall", "skip_draft_pass"] if num_passes else ["raise", "die", "stall"]
        turn = self._num_serving - (self._num_serving + 1) // 3
        kind = kinds[turn % len(kinds)]
        rank, samples = self._draw_rank(engine, must_sample=kind == "skip_draft_pass")
        fault: Json = {"kind": kind, "rank": rank}
        phase = self._draw.choice(["forward", *["verify"] * samples, *["draft"] * (samples and num_passes > 0)])
        if kind == "skip_draft_pass" or phase == "draft":
            return fault | {"draft_pass": self._draw.randint(1, num_passes)}
        return fault | {"phase": phase}

    async def fire(self) -> None:
        """Every third fault is the ingress's, from the second on. Where a head is in training, it gets every other."""
        if len(self.done) % 2 and await self._fire_in_training():
            return None
        if self._num_serving % 3 != 1:
            return await self._fire_in_rank()
        try:
            async with asyncio.timeout(self._timeout_s):
                self.done.append(await (self._stall_ingress() if self._num_serving % 2 == 0 else self._kill_ingress()))
        except TimeoutError:
            raise ServerFailure(f"the ingress was not back {self._timeout_s:g} s after its fault") from None

    async def _inject(self, fault: Json, **place: str) -> str:
        status, text = await self._server.call("POST", "/debug/faults", params=place, json=fault)
        if status not in (200, 204):
            raise ServerFailure(f"the fault {fault} was refused with {status}: {text[:300]!r}")
        return text

    async def _kill_ingress(self) -> Drill:
        began_s = time.monotonic()
        victim = json.loads(await self._inject({"kind": "die"}, deployment="ingress"))["replica"]
        with self._server.losing_ingress():
            await asyncio.sleep(_POLL_S)
            while any(each.labels.get("replica") == victim for each in await self._server.scrape()):
                await asyncio.sleep(_POLL_S)
        return Drill("ingress die", time.monotonic() - began_s)

    async def _stall_ingress(self) -> Drill:
        """No request may fail."""
        began_s = time.monotonic()
        await self._inject({"kind": "stall", "seconds": _INGRESS_STALL_S}, deployment="ingress")
        await asyncio.sleep(_INGRESS_STALL_S)
        await self._server.read("/health")
        return Drill("ingress stall", time.monotonic() - began_s)

    async def _fire_in_rank(self) -> None:
        """Needs traffic, since a fault waits for a step."""
        scrape = await self._server.scrape()
        replica, engine = self._draw.choice(sorted(engines_of(scrape).items()))
        ceilings = (each for each in scrape if each.name == "outrider:draft_ceiling")
        ceiling = min((each.value for each in ceilings if each.labels["replica"] == replica), default=0)
        # A head in training may not draft for a long time.
        ceiling *= replica not in trained_replicas(scrape)
        fault = self._choose(engine | {"draft_passes": str(min(int(ceiling), int(engine["draft_passes"])))})
        await self._strike_rank(fault, {"deployment": engine["deployment"], "replica": replica}, fault["kind"])

    async def _strike_rank(self, fault: Json, place: dict[str, str], name: str, swaps: bool = False) -> None:
        await self._inject(fault, **place)
        try:
            if swaps:
                await self._inject({"kind": "swap"}, actor="trainer", **place)
            async with asyncio.timeout(self._timeout_s):
                self.done.append(Drill(name, await self._follow(fault, place["replica"])))
        except TimeoutError:
            raise ServerFailure(f"the fault {fault} was not reported and repaired in {self._timeout_s:g} s") from None
        finally:
            # A fault that has not struck would otherwise wait for the server's next user.
            await self._server.call("DELETE", "/debug/faults", params=place)
        await self.take_new_reports()

    async def _fire_in_training(self) -> bool:
        """False if no replica has promoted a head yet."""
        scrape = await self._server.scrape()
        if not (replicas := [name for name, version in trained_replicas(scrape).items() if version]):
            return False
        replica, kind = self._draw.choice(replicas), _TRAINING_DRILLS[self._num_training % len(_TRAINING_DRILLS)]
        engine = engines_of(scrape)[replica]
        place = {"deployment": engine["deployment"], "replica": replica}
        if kind.startswith("swap"):
            rank, _ = self._draw_rank(engine, must_sample=True)
            fault = {"kind": "die", "rank": rank, "phase": "swap" if kind == "swap with a death" else "forward"}
            await self._strike_rank(fault, place, kind, swaps=True)
        else:
            self.done.append(await self._strike_trainer(kind, place))
        self._num_training += 1
        return True

    async def _strike_trainer(self, kind: str, place: dict[str, str]) -> Drill:
        """It must be counted, and training must go on. Any hang report counts against it afterwards."""

        async def count(name: str) -> float:
            own = (each for each in await self._server.scrape() if each.labels.get("replica") == place["replica"])
            return sum(each.value for each in own if each.name == f"outrider:trainer_{name}_total")

        began_s, counter = time.monotonic(), "failed_saves" if kind == "full_disk" else "restarts"
        before = await count(counter)
        await self._inject({"kind": kind}, actor="trainer", **place)
        try:
            async with asyncio.timeout(self._timeout_s):
                while await count(counter) == before:
                    await asyncio.sleep(_POLL_S)
                num_steps = await count("steps")
                while await count("steps") == num_steps:
                    await asyncio.sleep(_POLL_S)
        except TimeoutError:
            raise ServerFailure(f"training had not gone on {self._timeout_s:g} s after its fault {kind!r}") from None
        return Drill(f"trainer {kind}", time.monotonic() - began_s)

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
