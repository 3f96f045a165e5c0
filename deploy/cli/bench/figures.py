"""From a server's timed replies and counters to its figures at one load, and its speed-up over the baseline."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .contenders import Contender
from .rounds import Turn

_SPECULATION = "vllm:spec_decode_num_"
_AT_POSITION = f"{_SPECULATION}accepted_tokens_per_pos_total"
# Student's t at 95%, two-sided, by the fewest degrees of freedom that it holds for.
_T_VALUES = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 5: 2.57, 6: 2.45, 8: 2.31, 10: 2.23, 15: 2.13, 30: 2.04}
# Batches shift a little with the pace of their requests.
_CEILING_SLACK = 1.05


@dataclass
class Latency:
    median_ms: float
    p99_ms: float


@dataclass
class SpeedUp:
    ratio: float
    low: float | None  # of the 95% confidence interval, which takes two rounds
    high: float | None
    noise: str | None  # why the ratio should not be trusted


@dataclass
class Run:
    """Of all rounds together."""

    server: str
    speculation: bool
    concurrency: int
    requests: int
    tokens: int
    tokens_per_second: float
    round_tokens_per_second: list[float]
    first_token: Latency
    per_token: Latency | None  # without an answer of two tokens
    inter_token: Latency | None
    drafted_share: float  # of the requests' steps after their first
    acceptance_length: float | None  # of those steps
    acceptance_by_position: list[float]
    # Beside the baseline.
    equal_answers: int | None = None
    speed_up: SpeedUp | None = None

    @property
    def tokens_per_step(self) -> float:
        return 1 + self.drafted_share * ((self.acceptance_length or 1) - 1)


def _latency(times_s: list[float]) -> Latency | None:
    return Latency(*(1000 * np.percentile(times_s, [50, 99])).tolist()) if times_s else None


def summarise(contender: Contender, concurrency: int, turns: Sequence[Turn]) -> Run:
    replies, risen = [reply for turn in turns for reply in turn.replies], Counter[str]()
    for turn in turns:
        risen.update(turn.risen)
    tokens = [sum(len(reply.token_ids) for reply in turn.replies) for turn in turns]
    times_s = [max(each.last_s for each in turn.replies) - min(each.sent_s for each in turn.replies) for turn in turns]
    drafts, accepted = (risen[f"{_SPECULATION}{name}_total"] for name in ("drafts", "accepted_tokens"))
    depth = sum(name.startswith(_AT_POSITION) for name in risen) if contender.depth is None else contender.depth
    first_token = _latency([reply.first_s - reply.sent_s for reply in replies])
    assert first_token is not None
    longer = [reply for reply in replies if len(reply.token_ids) > 1]
    return Run(
        server=contender.name,
        speculation=depth > 0,
        concurrency=concurrency,
        requests=len(replies),
        tokens=sum(tokens),
        tokens_per_second=sum(tokens) / sum(times_s),
        round_tokens_per_second=[count / took_s for count, took_s in zip(tokens, times_s, strict=True)],
        first_token=first_token,
        per_token=_latency([(each.last_s - each.first_s) / (len(each.token_ids) - 1) for each in longer]),
        inter_token=_latency([gap_s for reply in replies for gap_s in reply.gaps_s]),
        drafted_share=drafts / max(1, sum(tokens) - len(replies) - accepted),
        acceptance_length=1 + accepted / drafts if drafts else None,
        acceptance_by_position=[risen[f"{_AT_POSITION}{place}"] / max(1, drafts) for place in range(depth)],
    )


def speed_up(run: Run, baseline: Run, is_same_engine: bool) -> SpeedUp:
    """Each round gives one ratio. On the same engine, drafts cannot gain more than the steps that they save."""
    pairs = zip(run.round_tokens_per_second, baseline.round_tokens_per_second, strict=True)
    logs = [math.log(ours / theirs) for ours, theirs in pairs]
    ratio = math.exp(statistics.fmean(logs))
    low = high = None
    noise: str | None = "one round cannot show the spread"
    if len(logs) > 1:
        t_value = _T_VALUES[max(degrees for degrees in _T_VALUES if degrees < len(logs))]
        factor = math.exp(t_value * statistics.stdev(logs) / math.sqrt(len(logs)))
        low, high = ratio / factor, ratio * factor
        noise = "the rounds differ by more than the servers do" if low <= 1 <= high else None
    if is_same_engine and ratio > _CEILING_SLACK * run.tokens_per_step:
        noise = f"its acceptance allows at most {run.tokens_per_step:.2f}x"
    return SpeedUp(ratio, low, high, noise)


def count_equal(turns: Sequence[Turn], baseline: Sequence[Turn]) -> int:
    pairs = (zip(ours.replies, theirs.replies, strict=True) for ours, theirs in zip(turns, baseline, strict=True))
    return sum(ours.token_ids == theirs.token_ids for each in pairs for ours, theirs in each)
