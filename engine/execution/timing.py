"""Times a model's passes at start-up, on a small cache of their own and without other ranks."""

import time
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ..config.resolved import EngineConfig, ModelSource
from ..messages import Entry, Join, PassTimes, Sampling
from .staging import Feed

if TYPE_CHECKING:
    from .runner import ModelRunner

_EAGER_ROWS = {"cpu": (1, 2, 4, 6, 8, 12, 16, 32), "cuda": (1, 8, 32, 128, 256, 512)}
_CONTEXT_TOKENS = {"cpu": 1024, "cuda": 4096}
_REPEATS = 3


class MeasuredTimes(NamedTuple):
    model: PassTimes
    head: PassTimes | None


def _mark(on_gpu: bool) -> Any:
    """An event, so that a launch which the device does not wait for costs nothing."""
    return torch.cuda.current_stream().record_event(torch.cuda.Event(True)) if on_gpu else time.perf_counter()


def _time_step(runner: "ModelRunner", config: EngineConfig, feeds: list[Feed]) -> tuple[float, float]:
    """The model's pass, and one of its head's: the fastest of a few."""
    rows, on_gpu = [len(feed.token_ids) for feed in feeds], config.device == "cuda"
    depth, marks = feeds[0].next_drafts, []
    for _ in range(_REPEATS):
        began = _mark(on_gpu)
        forward = runner.begin(feeds, config.fits_graph(rows), sum(rows))
        runner.finish(forward, {})
        verified = _mark(on_gpu)
        runner.follow(forward, True)
        for run_pass in runner.draft_passes(feeds, depth):
            run_pass()
        marks.append((began, verified, _mark(on_gpu)))
    if on_gpu:
        torch.cuda.synchronize()

    def fastest_s(start: int) -> float:
        pairs = [each[start : start + 2] for each in marks]
        return min(first.elapsed_time(last) / 1000 if on_gpu else last - first for first, last in pairs)

    return fastest_s(0), fastest_s(1) / depth


def measure_times(
    runner: "ModelRunner", config: EngineConfig, source: ModelSource, run_rows: int, head_share: float
) -> MeasuredTimes:
    """`head_share` is the size of the head's cache beside the model's."""
    context = min(_CONTEXT_TOKENS[config.device], source.max_len - 1)
    runner.allocate(num_blocks := config.blocks_for(context + 1))
    for pool, _ in runner.pools().values():
        pool.zero_()
    depth, padding = min(2, config.depth), runner.slots.padding_slot
    sizes = config.graph_sizes or sorted({min(rows, config.max_draws) for rows in _EAGER_ROWS[config.device]})
    steps = []
    for size in sizes:
        # Different tokens, since equal ones would all go to the same experts.
        tokens = [(7919 * row) % source.spec.vocab_size for row in range(size)]
        runs = [tokens[first : first + run_rows] for first in range(0, size, run_rows)][: config.max_requests]
        runs[-1] += tokens[sum(map(len, runs)) :]
        steps.append(_time_step(runner, config, [Feed(padding, 0, run, len(run), next_drafts=depth) for run in runs]))

    # A request that is cached whole reads its context and writes nothing.
    join = Join(0, "", [0] * (context + 1), context + 1, context + 2, Sampling(0), 0, context)
    runner.apply([join], [Entry(0, context, 1, 0, False, list(range(num_blocks)))])
    far_s, _ = _time_step(runner, config, [Feed(0, context, [0], 1, next_drafts=depth)])
    context_s = max(0.0, far_s - steps[0][0]) / context
    model_s, head_s = map(list, zip(*steps, strict=True))
    head = PassTimes([-(-size // run_rows) for size in sizes], head_s, context_s * head_share)
    return MeasuredTimes(PassTimes(list(sizes), model_s, context_s), head if config.head else None)
