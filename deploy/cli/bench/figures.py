"""From timed replies and counters to the figures of one run, and a table of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from .clients import Reply

_SPECULATION = "vllm:spec_decode_num_"


@dataclass
class Latency:
    median_ms: float
    p99_ms: float


@dataclass
class Run:
    speculation: bool
    concurrency: int
    requests: int
    tokens: int
    tokens_per_second: float
    first_token: Latency
    per_token: Latency | None  # without an answer of two tokens
    drafted_share: float  # of the requests' steps after their first
    acceptance_length: float | None  # of those steps
    acceptance_by_position: list[float]
    equal_answers: int | None = None  # to those without speculation


def _latency(times_s: list[float]) -> Latency:
    return Latency(*(1000 * np.percentile(times_s, [50, 99])).tolist())


def summarise(replies: Sequence[Reply], concurrency: int, risen: Mapping[str, float], depth: int) -> Run:
    """`risen` is each metric's increase during the run."""
    tokens = sum(len(reply.token_ids) for reply in replies)
    took_s = max(reply.last_s for reply in replies) - min(reply.sent_s for reply in replies)
    gaps_s = [(each.last_s - each.first_s) / (len(each.token_ids) - 1) for each in replies if len(each.token_ids) > 1]
    drafts, accepted = (risen[f"{_SPECULATION}{name}_total"] for name in ("drafts", "accepted_tokens"))
    by_position = [risen[f"{_SPECULATION}accepted_tokens_per_pos_total{place}"] for place in range(depth)]
    return Run(
        speculation=depth > 0,
        concurrency=concurrency,
        requests=len(replies),
        tokens=tokens,
        tokens_per_second=tokens / took_s,
        first_token=_latency([reply.first_s - reply.sent_s for reply in replies]),
        per_token=_latency(gaps_s) if gaps_s else None,
        drafted_share=drafts / max(1, tokens - len(replies) - accepted),
        acceptance_length=1 + accepted / drafts if drafts else None,
        acceptance_by_position=[count / max(1, drafts) for count in by_position],
    )


def _shown(latency: Latency | None) -> str:
    return f"{latency.median_ms:.1f} / {latency.p99_ms:.1f}" if latency else "-"


def table(plain: Sequence[Run], drafted: Sequence[Run]) -> str:
    names = "clients|speculation|tokens/s|speed-up|first token, ms|per token, ms|steps drafted|acceptance length|equal"
    lines = [names.split("|")]
    for off, on in zip(plain, drafted, strict=True):
        gain = f"{on.tokens_per_second / off.tokens_per_second:.2f}x"
        length = f"{on.acceptance_length:.2f}" if on.acceptance_length else "-"
        drafting = [f"{on.drafted_share:.0%}", length, f"{on.equal_answers}/{on.requests}"]
        for run, name, speed_up, rest in ((off, "off", "", [""] * 3), (on, "on", gain, drafting)):
            times = (_shown(run.first_token), _shown(run.per_token))
            lines.append([str(run.concurrency), name, f"{run.tokens_per_second:.1f}", speed_up, *times, *rest])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    text = ["  ".join(map(str.rjust, line, widths)).rstrip() for line in lines]
    text.append("\nLatencies are median / 99th percentile. Acceptance by position:")
    for run in drafted:
        text.append(
            f"{run.concurrency:>{widths[0]}}  " + " ".join(f"{each:.2f}" for each in run.acceptance_by_position)
        )
    return "\n".join(text)
