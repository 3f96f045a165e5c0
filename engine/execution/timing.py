"""Times a model's passes at start-up for the cost model, on a small KV cache and without other ranks."""

import time
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from ..config.engine_config import EngineConfig, ModelSource
from ..messages import NewRequest, PassTimes, PlanEntry
from ..requests.types import Sampling
from .batch.inputs import RequestInput
from .model_runner import ModelRunner

_EAGER_ROWS = {"cpu": (1, 2, 4, 6, 8, 12, 16, 32), "cuda": (1, 8, 32, 128, 256, 512)}
_CONTEXT_TOKENS = {"cpu": 1024, "cuda": 4096}
_REPEATS = 3
# The context's cost is a small difference of two times.
_CONTEXT_REPEATS = {"cpu": 3, "cuda": 12}


class MeasuredTimes(NamedTuple):
    model: PassTimes
    head: PassTimes | None


def mark_time(on_gpu: bool) -> Any:
    """A CUDA event on a GPU, so that launch time which overlaps the device's work is not counted."""
    return torch.cuda.current_stream().record_event(torch.cuda.Event(True)) if on_gpu else time.perf_counter()


def _run_step(runner: ModelRunner, config: EngineConfig, inputs: list[RequestInput]) -> tuple[Any, Any, Any]:
    """Returns marks of its start, the end of the model's pass, and the end of the head's passes."""
    began = mark_time(on_gpu := config.device == "cuda")
    forward_pass = runner.forward(runner.stage(inputs))
    runner.sample(forward_pass, {})
    # Every step has this pass, with or without drafts.
    runner.extend(forward_pass)
    verified = mark_time(on_gpu)
    for run_pass in runner.draft_passes(inputs, config.num_draft_passes(inputs[0].next_drafts)):
        run_pass()
    return began, verified, mark_time(on_gpu)


def _time_steps(runner: ModelRunner, config: EngineConfig, steps: list[list[RequestInput]], repeats: int) -> np.ndarray:
    """[steps, 2]: the fastest times of the model's pass, and of the head's passes.

    The steps take turns, so that a spell of other work on the device spoils one repeat of each, and not all of one.
    """
    marks = [_run_step(runner, config, inputs) for _ in range(repeats) for inputs in steps]
    if on_gpu := config.device == "cuda":
        torch.cuda.synchronize()
    spans_s = [[a.elapsed_time(b) / 1000 if on_gpu else b - a for a, b in pairwise(each)] for each in marks]
    return np.reshape(spans_s, (repeats, len(steps), 2)).min(0)


def measure_times(
    runner: ModelRunner, config: EngineConfig, source: ModelSource, query_len: int, head_share: float
) -> MeasuredTimes:
    """`head_share` is the KV that the head reads, relative to the model."""
    context = min(_CONTEXT_TOKENS[config.device], source.max_len - 1)
    num_tables = runner.layout.num_tables
    tables = np.arange(num_tables * config.cache.blocks_for(context + 1)).reshape(num_tables, -1)
    runner.allocate(tables.size, config.decode_graph_sizes)
    for pool, _ in runner.pools().values():
        pool.zero_()
    depth, padding = min(2, config.num_speculative_tokens), runner.request_state.padding_index
    sizes = config.decode_graph_sizes or sorted(
        {min(rows, config.max_logit_rows) for rows in _EAGER_ROWS[config.device]}
    )
    steps = []
    for size in sizes:
        # Different tokens, since equal ones would all go to the same experts.
        tokens = [(7919 * row) % source.spec.vocab_size for row in range(size)]
        runs = [tokens[first : first + query_len] for first in range(0, size, query_len)][: config.max_requests]
        runs[-1] += tokens[sum(map(len, runs)) :]
        steps.append([RequestInput(padding, 0, run, len(run), next_drafts=depth) for run in runs])
    model_s, drafts_s = _time_steps(runner, config, steps, _REPEATS).T

    # A fully cached request reads its context and writes no KV.
    new_request = NewRequest(
        request_index=0,
        request_id="",
        token_ids=[0] * (context + 1),
        num_cached=context + 1,
        max_len=context + 2,
        sampling=Sampling(seed=0),
        max_drafts=0,
        num_prompt_tokens=context,
    )
    entry = PlanEntry(
        request_index=0, start=context, num_tokens=1, max_drafts=0, samples=False, new_blocks=tables.tolist()
    )
    runner.apply([new_request], [entry])
    pair = [steps[0], [RequestInput(0, context, [0], 1, next_drafts=depth)]]
    near_s, far_s = _time_steps(runner, config, pair, _CONTEXT_REPEATS[config.device])[:, 0].tolist()
    context_s = max(0.0, far_s - near_s) / context
    model = PassTimes(list(sizes), model_s.tolist(), context_s)
    if not config.head:
        return MeasuredTimes(model, None)
    passes_s = drafts_s / config.num_draft_passes(depth)
    return MeasuredTimes(model, PassTimes(list(map(len, steps)), passes_s.tolist(), context_s * head_share))
