"""A soak is a series of rounds: steady traffic with one fault, a burst, and an idle gap with an audit."""

import asyncio
import json
import random
import sys
import time
import uuid
from collections.abc import Callable
from functools import partial

from .audits import CounterWatch, MemoryWatch, engines_of, idle_violations
from .cases import SOURCE_TEXT, Case, make_cases
from .drills import Driller
from .isolation import leaks_between
from .judge import Judge
from .resizes import Resizer
from .server import Series, Server, ServerFailure
from .settings import SoakSettings
from .summary import Summary

_ABORTED_SHARE, _STREAMED_SHARE, _COLD_SHARE = 0.1, 0.7, 0.5
_BURST_FACTOR = 3
_IDLE_GAP_S = 1.0
_SCRAPE_PERIOD_S = 2.0
# Twice a lease's default, which an aborted request may leave to run out.
_SETTLE_TIMEOUT_S = 60.0
# The run has then shown what it can.
_MAX_PROBLEMS = 100


class Soak:
    def __init__(self, server: Server, settings: SoakSettings) -> None:
        self._server, self._settings = server, settings
        self._draw = random.Random(settings.seed)
        self._driller = Driller(server, random.Random(settings.seed), settings.timeout)
        self._resizer = Resizer(server, random.Random(settings.seed), settings.timeout)
        self._counters, self._memory = CounterWatch(), MemoryWatch()
        self._scraping = asyncio.Lock()
        self._num_sent = 0
        self.summary = Summary(drills=self._driller.done, resizes_s=self._resizer.times_s, risen=self._counters.risen)

    async def prepare(self) -> None:
        """Raises if this server cannot be judged."""
        settings, summary = self._settings, self.summary
        await self._server.read("/health")
        if not (engines := engines_of(await self._scrape())):
            raise ServerFailure("its /metrics are not Outrider's")
        engine = next(iter(engines.values()))
        if engine["acceptance_rule"] == "synthetic":
            raise ServerFailure("it accepts drafts whether or not they are right (rejection_sample_method: synthetic)")
        if not engine["logprobs_mode"].startswith("raw_"):
            raise ServerFailure("ties are told by raw logprobs, and its logprobs_mode gives processed ones")
        context = json.loads(await self._server.read("/v1/models"))["data"][0]["max_model_len"]
        # The logprobs show at once whether the server allows as many as a tie needs.
        first = await self._server.complete({"prompt": SOURCE_TEXT[: context - 2], "max_tokens": 1, "logprobs": 13})
        # Under the ratio rule, a seed's text depends on the drafts.
        samples = engine["acceptance_rule"] != "ratio"
        self._cases = make_cases(self._draw, first.prompt_ids, context, settings.max_tokens, samples)
        self._find_leaks = partial(leaks_between, self._server, self._server.keys, first.prompt_ids, context)
        summary.num_keys = len(self._server.keys)
        summary.margin = settings.margin or (0.001 if engine["dtype"] == "float32" else 0.5)
        self._judge = Judge(self._server, summary.margin)
        self._has_drills = settings.faults and await self._driller.is_allowed()
        if not self._has_drills:
            summary.why_no_drills = "the server does not allow them" if settings.faults else "--no-faults"
        else:
            summary.why_no_resizes = await self._resizer.prepare(engine)
        await self._driller.take_new_reports()
        summary.subject = (
            "{model_name!r} on {device} in {dtype}, DP {data_parallel_size} x TP {tensor_parallel_size}"
            + (" x PP {pipeline_parallel_size}" if engine["pipeline_parallel_size"] != "1" else "")
            + (" + EP" if engine["expert_parallel"] == "true" else "")
            + ", drafter {drafter}, replicas: {count}"
        ).format(**engine, count=len(engines))

    async def run(self) -> None:
        """Fills in the summary, also when it is cancelled."""
        summary, began_s = self.summary, time.monotonic()
        end_s = began_s + self._settings.duration
        try:
            while self._may_send():
                await self._round(min(end_s, time.monotonic() + self._settings.round_seconds))
                print(
                    f"{time.monotonic() - began_s:.0f} s: {summary.kinds.total()} requests, "
                    f"{len(summary.drills)} faults, {len(summary.problems)} problems",
                    file=sys.stderr,
                )
                if time.monotonic() >= end_s:
                    break
            await self._resizer.restore()
        except* ServerFailure as failures:
            summary.problems += map(str, failures.exceptions)
        finally:
            summary.elapsed_s, summary.growths = time.monotonic() - began_s, self._memory.growths()
            summary.num_ties, summary.num_refusals = self._judge.num_ties, self._server.num_refusals
            grown = (each for each in summary.growths if each.exceeds(self._settings.memory_growth))
            summary.problems += [f"memory: {each}" for each in grown]

    def _may_send(self) -> bool:
        return self._num_sent < self._settings.max_requests and len(self.summary.problems) < _MAX_PROBLEMS

    async def _round(self, until_s: float) -> None:
        concurrency = self._settings.concurrency
        async with asyncio.TaskGroup() as tasks:
            watching = tasks.create_task(self._watch())
            drilling = tasks.create_task(self._drill((until_s - time.monotonic()) * self._draw.uniform(0.1, 0.5)))
            goes_on = lambda: time.monotonic() < until_s or not drilling.done()  # noqa: E731
            await asyncio.wait([tasks.create_task(self._send_while(goes_on)) for _ in range(concurrency)])
            # If the requests ran out first, the fault has no step to strike in.
            if was_cut_short := drilling.cancel():
                await asyncio.wait([drilling])
            await asyncio.wait([tasks.create_task(self._send_one()) for _ in range(_BURST_FACTOR * concurrency)])
            watching.cancel()
        await asyncio.sleep(_IDLE_GAP_S)
        await self._audit(expects_reports=was_cut_short)

    async def _drill(self, delay_s: float) -> None:
        if self._has_drills:
            await asyncio.sleep(delay_s)
            await self._resizer.resize()
            await self._check_reports()
            await self._driller.fire()

    async def _check_reports(self) -> None:
        reports = await self._driller.take_new_reports()
        self.summary.problems += [f"a hang report that no drill caused: {each['summary']!r}" for each in reports]

    async def _scrape(self) -> list[Series]:
        # One at a time, or a late reply would look like a counter that fell.
        async with self._scraping:
            scrape = await self._server.scrape()
            self.summary.problems += self._counters.falls_in(scrape)
        return scrape

    async def _watch(self) -> None:
        while True:
            await self._scrape()
            await asyncio.sleep(_SCRAPE_PERIOD_S)

    async def _audit(self, expects_reports: bool) -> None:
        await self._server.read("/health")
        deadline_s = time.monotonic() + min(_SETTLE_TIMEOUT_S, self._settings.timeout)
        while (unrest := idle_violations(scrape := await self._scrape())) and time.monotonic() < deadline_s:
            await asyncio.sleep(0.25)
        self.summary.problems += [f"with no traffic, {each}" for each in unrest]
        if self._server.keys[1:]:
            self.summary.problems += await self._find_leaks()
        self.summary.num_audits += 1
        self._memory.note(scrape)
        if not expects_reports:
            await self._check_reports()

    async def _send_while(self, goes_on: Callable[[], bool]) -> None:
        while goes_on() and self._may_send():
            await self._send_one()

    async def _send_one(self) -> None:
        if self._may_send():
            self._num_sent += 1
            case = self._draw.choice(self._cases)
            try:
                problem = await self._try_case(case)
            except ServerFailure as failure:
                problem = str(failure)
            if problem:
                self.summary.problems.append(f"case {case.number} ({case.kind}): {problem}")

    async def _try_case(self, case: Case) -> str | None:
        draw, summary = self._draw, self.summary
        leave_after = draw.randint(1, case.max_tokens) if draw.random() < _ABORTED_SHARE else None
        fields = {
            "stream": leave_after is not None or draw.random() < _STREAMED_SHARE,
            "cache_salt": uuid.uuid4().hex if draw.random() < _COLD_SHARE else "",
        }
        key = draw.choice(self._server.keys) if self._server.keys[1:] else None
        answer = await self._server.complete(case.body() | fields, leave_after, key)
        fault = await self._judge.fault_in(case, answer)
        summary.kinds[case.kind] += 1
        summary.num_aborted += answer.finish_reason is None and not answer.is_broken
        summary.num_broken += answer.is_broken
        summary.num_tokens += len(answer.token_ids)
        return fault and f"{answer.request_id!r} is wrong: {fault}"
