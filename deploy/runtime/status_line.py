"""A line in the log every few seconds, for as long as a replica has work."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from prometheus_client import Metric

from ...engine.logs import log_event

logger = logging.getLogger("ray.serve")

_PERIOD_S = 10.0
Totals = dict[str, list[float]]  # a value for each group


def totals_of(families: Iterable[Metric]) -> Totals:
    totals: Totals = defaultdict(list)
    for sample in (sample for family in families for sample in family.samples):
        totals[sample.name.removeprefix("vllm:").removesuffix("_total")].append(sample.value)
    return totals


def describe(before: Totals, now: Totals, took_s: float) -> dict[str, Any] | None:
    def risen(name: str) -> float:
        return sum(now[name]) - sum(before[name])

    running, waiting = (int(sum(now[f"num_requests_{state}"])) for state in ("running", "waiting"))
    if not (running or waiting or risen("generation_tokens")):
        return None
    drafts, accepted = risen("spec_decode_num_drafts"), risen("spec_decode_num_accepted_tokens")
    return {
        "running": running,
        "waiting": waiting,
        "prompt_tokens_per_s": round(risen("prompt_tokens") / took_s, 1),
        "output_tokens_per_s": round(risen("generation_tokens") / took_s, 1),
        "kv_cache_usage": round(max(now["kv_cache_usage_perc"], default=0), 3),
        "acceptance_length": round(1 + accepted / drafts, 2) if drafts else None,
    }


async def log_status(replica: str, collect: Callable[[], Awaitable[list[Metric]]]) -> None:
    before, before_s = totals_of([]), time.monotonic()
    while True:
        await asyncio.sleep(_PERIOD_S)
        now, now_s = totals_of(await collect()), time.monotonic()
        if fields := describe(before, now, now_s - before_s):
            log_event(logger, "Status", {"replica": replica, **fields})
        before, before_s = now, now_s
