"""Projects how busy each pipeline stage is, from one rank of each that is timed alone on a GPU.

The weights are random, the routing is even, and TP's all-reduces take no time. The shares are a projection, and not a
measurement: no pipeline runs here.
"""

import argparse
import json
import multiprocessing
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from lone_rank import NUM_RUNS, device_name, elapsed_ms, median_ms, route_evenly
from msgspec import structs

from outrider.actors.channel import Inbox, Outbox
from outrider.engine.config.engine_config import EngineConfig
from outrider.engine.config.options import parse_options
from outrider.engine.config.parallel import ActorId
from outrider.engine.execution.target import TargetRank
from outrider.engine.execution.timing import mark_time
from outrider.engine.messages import DECODING, Message, NewRequest, PlanEntry, RequestProgress, StepHeader, StepPlan
from outrider.engine.requests.types import Sampling
from outrider.engine.role import DEVICE_POLL_S, Epoch, RoleContext
from outrider.engine.startup.resolve import resolve
from outrider.engine.supervision.board import StatusBoard

SHAPES = Path(__file__).parent / "shapes"
FIXED_DEPTH = {"num_speculative_tokens": 3, "enable_adaptive_verification": False}
GLM = {
    "model": str(SHAPES / "glm-5-cut"),
    "hf_overrides": {"num_hidden_layers": 78, "first_k_dense_replace": 3, "num_nextn_predict_layers": 1},
    "tensor_parallel_size": 8,
    "speculative_config": {"method": "mtp", **FIXED_DEPTH},
}
LLAMA = {"model": str(SHAPES / "llama-3.1-8b")}
SIZES_70B = {"num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}
EAGLE3 = {"method": "eagle3", "model": str(SHAPES / "llama-3.1-8b-eagle3"), **FIXED_DEPTH}
CASES: dict[str, dict[str, Any]] = {
    "glm-5-pp2": GLM | {"pipeline_parallel_size": 2},
    "glm-5-pp4": GLM | {"pipeline_parallel_size": 4},
    "llama-70b-pp4": LLAMA | {"hf_overrides": SIZES_70B, "pipeline_parallel_size": 4},
    "llama-8b-pp2": LLAMA | {"speculative_config": EAGLE3, "pipeline_parallel_size": 2},
}
COMMON = {"load_format": "dummy", "max_model_len": 2048, "max_num_batched_tokens": 512}
# Assumed, for each link and for the way back: 400 Gb/s carry a step's largest packet here in a third of this.
LINK_MS = 0.1


class LoneStage(TargetRank):
    """It has no links. What it sends comes back to it, through a real channel."""

    def __init__(self, config: EngineConfig, stage: int, folder: Path) -> None:
        self._inbox, self._outbox = Inbox(folder / "inbox"), Outbox()
        actor_id = config.layout.actor_id_of(stage * config.layout.tp_size)
        super().__init__(config, RoleContext(actor_id, self._post, StatusBoard()))

    def _post(self, _: ActorId | str, message: Message) -> None:
        self._outbox.send(self._inbox.local_address, message)

    def connect(self, epoch: Epoch) -> int:
        return 0

    def admit(self, num_requests: int, context: int) -> None:
        """Requests that have `context` tokens, and room for two timings."""
        depth = self.config.num_speculative_tokens
        max_len = context + (2 * NUM_RUNS + 2) * (depth + 1)
        num_blocks, indices = self.config.cache.blocks_for(max_len), list(range(num_requests))
        self.start(Epoch(0, num_requests * num_blocks))
        for pool, _ in self._runner.pools().values():
            pool.zero_()
        requests, entries = [], []
        for index in indices:
            tokens, blocks = [1 + index] * context, [*range(index * num_blocks, (index + 1) * num_blocks)]
            requests.append(NewRequest(index, "", tokens, context - 1, max_len, Sampling(index), depth, context))
            entries.append(PlanEntry(index, context - 1, 1, 0, True, [blocks], next_drafts=depth))
        self._plan(requests, entries, overlap=0)
        rows = [[1 + index, context, max_len - 2, depth, *range(depth)] for index in indices]
        self._progress = RequestProgress(0, 0, indices, rows)
        if not self._samples:
            self.deliver(self._progress)
        self._entries = [PlanEntry(index, DECODING, 1, depth, True, [], next_drafts=depth) for index in indices]

    def _plan(self, requests: list[NewRequest], entries: list[PlanEntry], overlap: int) -> None:
        """The step is launched, unless it lacks progress."""
        # Batches take turns in a pipeline, so a step cannot reuse the tables that the last one uploaded.
        entries = entries[:: -1 if self.num_launched % 2 else 1]
        passes = self.config.num_draft_passes(self.config.num_speculative_tokens)
        header = StepHeader(self.num_launched, bool(self.config.graph_sizes), passes)
        self.deliver(StepPlan(0, header, requests, entries, entries[0].max_drafts, overlap=overlap))
        self.tick()

    def step(self) -> None:
        """Each request verifies all its drafts. The last stage also samples and drafts."""
        self._plan([], self._entries, overlap=self.num_launched)

    def time_sending(self) -> float:
        """The last stage's part of the turn: from the device's end of a step until its tokens are sent."""
        self.step()
        ended = mark_time(on_gpu := self.config.device == "cuda")
        while self.tick():
            time.sleep(DEVICE_POLL_S)
        return elapsed_ms(ended, mark_time(on_gpu))

    def step_after_waiting(self) -> None:
        """The first stage's step, whose tokens are sent only once the device is idle."""
        self._plan([], self._entries, overlap=0)
        self._inbox.receive()  # what it has sent to other roles
        if self.config.device == "cuda":
            torch.cuda.synchronize()
        self._post(self.actor_id, structs.replace(self._progress, step=self.num_launched - 1))
        [progress] = self._inbox.receive(10)
        self.deliver(progress)
        self.tick()


def time_stage(config: EngineConfig, stage: int, num_requests: int, context: int) -> tuple[float, float]:
    """A decode step, and the stage's part in the hosts' turn between the end of a batch's step and its next."""
    sizes = {config.padded_size(num_requests * rows) for rows in (1, config.num_speculative_tokens + 1)}
    config = replace(config, graph_sizes=tuple(each for each in config.graph_sizes if each in sizes))
    with patch("outrider.models.layers.moe.route", route_evenly), tempfile.TemporaryDirectory() as folder:
        rank = LoneStage(config, stage, Path(folder))
        rank.load()
        rank.admit(num_requests, context)
        step_ms = median_ms(rank.step, config.device)
        if stage == 0:
            return step_ms, median_ms(rank.step_after_waiting, config.device) - step_ms
        if rank.actor_id.later_stages:
            return step_ms, 0
        return step_ms, statistics.median(rank.time_sending() for _ in range(NUM_RUNS))


def time_apart(*arguments: Any) -> tuple[float, float]:
    """In a process of its own, so that it finds no memory that another stage has left."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(time_stage, arguments)


def busy_shares(stages_ms: list[float], turn_ms: float) -> list[float]:
    """Each stage runs each batch once in a round. That lasts as long as the slowest stage needs, or one batch's way."""
    count = len(stages_ms)
    round_ms = max(count * max(stages_ms), sum(stages_ms) + count * LINK_MS + turn_ms)
    return [count * each / round_ms for each in stages_ms]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--options", type=json.loads, default={}, help="JSON: engine options that replace a case's")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="any will do")
    args = parser.parse_args()
    for name in args.cases:
        options = COMMON | {"tokenizer": args.tokenizer, "max_num_seqs": args.clients} | CASES[name] | args.options
        config = resolve(parse_options(options))
        num_requests = -(-args.clients // (pp_size := config.layout.pp_size))
        times_ms = [time_apart(config, stage, num_requests, args.context) for stage in range(pp_size)]
        stages_ms, turn_ms = [step_ms for step_ms, _ in times_ms], sum(part_ms for _, part_ms in times_ms)
        print(f"{name} on {device_name(config.device)}, batches of {num_requests}: the hosts' turn is {turn_ms:.2f} ms")
        for layers, took_ms, share in zip(config.pp_partition, stages_ms, busy_shares(stages_ms, turn_ms), strict=True):
            print(f"  {layers:3} layers {took_ms:7.2f} ms  projected: busy {share:.0%}", flush=True)


if __name__ == "__main__":
    main()
