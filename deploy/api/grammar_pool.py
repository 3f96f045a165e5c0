"""Checks each new grammar once, on threads of its own. Requests that wait for one hold no thread."""

import asyncio
import hashlib
import os
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from msgspec.structs import replace

from ...actors.client.endpoint import EngineDown
from ...engine.requests.grammars import GrammarChecker, Verdict, is_harmless
from ...engine.requests.types import Grammar, Request
from .server.tenants import Tenant

# A compile can take a core and 1 GiB.
_MAX_COMPILES = min(4, len(os.sched_getaffinity(0)))
_MAX_REMEMBERED = 4096


@dataclass
class _Check:
    job: Future[Verdict]
    verdict: "asyncio.Future[Verdict]"  # the job's, on the event loop
    num_waiting: int = 0


class GrammarPool:
    def __init__(self, checker: GrammarChecker) -> None:
        self._checker = checker
        # The short ones have their own, so that they never queue behind a slow one.
        self._short, self._long = (ThreadPoolExecutor(_MAX_COMPILES, thread_name_prefix="grammar") for _ in range(2))
        # Keyed by tenant too, or a fast reply would reveal another's schema. Least recently used first.
        self._checks: dict[tuple[Tenant, bytes], _Check] = {}

    async def check(self, tenant: Tenant, requests: list[Request], param: str) -> list[Request]:
        """The requests of one body, which share their grammar's source."""
        assert requests[0].grammar is not None
        verdict = await self._verdict(tenant, requests[0].grammar)
        verdict.raise_error(param)
        return [replace(each, grammar=each.grammar and verdict.mark(each.grammar)) for each in requests]

    async def _verdict(self, tenant: Tenant, grammar: Grammar) -> Verdict:
        key = tenant, hashlib.sha256(grammar.source.encode()).digest()
        check = self._checks.pop(key, None)
        if check is None:
            pool = self._short if is_harmless(grammar.source) else self._long
            job = pool.submit(self._checker.compile, grammar.source)
            check = _Check(job, asyncio.wrap_future(job))
        self._checks[key] = check
        if len(self._checks) > _MAX_REMEMBERED:
            del self._checks[next(iter(self._checks))]
        check.num_waiting += 1
        try:
            return await asyncio.shield(check.verdict)
        except OSError as error:
            self._checks.pop(key, None)
            raise EngineDown(f"the grammar could not be compiled now ({error}). Try again shortly.") from None
        finally:
            check.num_waiting -= 1
            # One that nobody waits for leaves the queue.
            if not check.num_waiting and check.job.cancel():
                self._checks.pop(key, None)
