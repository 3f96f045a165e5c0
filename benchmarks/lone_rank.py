"""One rank of a larger layout, by itself on a device. Its peers echo its rows, and its routing can be imposed."""

import statistics
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Any

import torch

from outrider.engine.config.engine_config import EngineConfig
from outrider.engine.config.parallel import ActorId
from outrider.engine.execution.loader import LoadedModel, load_model
from outrider.engine.execution.timing import mark_time
from outrider.engine.supervision.board import Activity, StatusBoard
from outrider.kernels.device_trace import DeviceTrace
from outrider.kernels.moe.routing import Routing, route
from outrider.models.parallel.state import ParallelState

_WARM_UPS, NUM_RUNS = 5, 30


@cache
def _even_logits(device: torch.device) -> torch.Tensor:
    """Of 256 experts, a row picks two in each of four groups. Any 32 rows in turn pick every expert once."""
    rows, picks = torch.arange(8192)[:, None], torch.arange(8)
    experts = (rows % 2 + picks // 2 * 2) * 32 + rows // 2 % 16 * 2 + picks % 2
    return torch.zeros(8192, 256).scatter_(1, experts, 4.0).to(device)


def route_evenly(logits: torch.Tensor, *rest: Any) -> Routing:
    return route(_even_logits(logits.device)[: len(logits)], *rest)


def load_rank(config: EngineConfig, actor_id: ActorId) -> tuple[LoadedModel, StatusBoard]:
    board, parallel = StatusBoard(), ParallelState(config.layout.shard(actor_id))
    board.show(Activity.RUNNING)
    parallel.trace = DeviceTrace(board.trace, torch.device(config.device))
    return load_model(config, config.target, parallel, config.num_speculative_tokens + 1, is_target=True), board


def elapsed_ms(first: Any, second: Any) -> float:
    """Between two results of `mark_time`."""
    if isinstance(first, float):
        return 1000 * (second - first)
    second.synchronize()
    return first.elapsed_time(second)


def median_ms(work: Callable[[], object], device: str) -> float:
    """On a GPU it is the device's time, as long as the host launches faster than that."""
    marks = []
    for _ in range(NUM_RUNS):
        work()
        marks.append(mark_time(device == "cuda"))
    return statistics.median(elapsed_ms(*pair) for pair in pairwise(marks[_WARM_UPS - 1 :]))


def device_name(device: str) -> str:
    return torch.cuda.get_device_name() if device == "cuda" else "CPU"
