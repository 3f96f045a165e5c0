"""What EPLB makes of a skewed routing, in one MoE layer of DeepSeek-V3's shape with random FP8 weights.

Every rank's experts lie on one GPU, and take turns on it. The routing is imposed, by Zipf's law. Only the experts' own
work is timed: the rest of a step is equal on all ranks, and would bring every ratio closer to 1.
"""

import argparse
import json
import statistics
import time
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch
from gpu_ep_rank import FP8_BLOCKS, SHAPE
from lone_rank import device_name, median_ms

from outrider.engine.balancing.expert_map import MAX_MOVES, ExpertMap
from outrider.engine.balancing.policy import rebalanced
from outrider.engine.config.engine_config import EngineConfig
from outrider.engine.config.options import parse_options
from outrider.engine.execution.expert_mover import ExpertMover
from outrider.engine.startup.resolve import resolve
from outrider.kernels.moe.expert_slots import to_slots
from outrider.kernels.moe.routing import Routing, RoutingRule, route
from outrider.models.decoder import open_weights
from outrider.models.layers.balanced_experts import BalancedExperts
from outrider.models.parallel.state import ParallelState

DECODE_ROWS_PER_RANK, PREFILL_ROWS = 128, 8192
WINDOW_STEPS, MEASURED_STEPS = 100, 3
# No dense or shared MLP is built, but their FP8 blocks must divide among the ranks.
OVERRIDES = {"quantization_config": FP8_BLOCKS, "intermediate_size": 4096, "n_shared_experts": 2}


class Layer:
    """As under TP+EP, each rank has all rows. So its experts get the pairs that a dispatch would bring them."""

    def __init__(self, config: EngineConfig, exponent: float) -> None:
        spec, self._device, dtype = config.target.spec, torch.device(config.device), getattr(torch, config.dtype)
        assert spec.experts is not None
        self.ranks, self._movers = [], []
        for actor_id in config.layout.ranks_of(0):
            parallel = ParallelState(config.layout.shard(actor_id))
            weights = open_weights(spec, None, dtype, self._device, parallel)
            self.ranks.append(
                BalancedExperts(weights, spec.sublayers("experts")[0].name, spec.experts, spec.hidden_size)
            )
            self._movers.append(ExpertMover(parallel.balanced_layers, config.device))
        self._rule = RoutingRule(spec.experts.per_token, False, 1, 1, True, 1.0)
        self._popularity = -exponent * (1 + torch.randperm(spec.experts.count, device=self._device)).log()
        self._hidden = torch.randn(PREFILL_ROWS, spec.hidden_size, dtype=dtype, device=self._device)

    def _draw(self, num_rows: int) -> Routing:
        """With Gumbel noise, a row's top experts are drawn by their popularity."""
        noise = -self._popularity.new_empty(num_rows, len(self._popularity)).exponential_().log()
        is_live = torch.ones(num_rows, dtype=torch.int32, device=self._device)
        return route(self._popularity + noise, None, self._rule, is_live, range(0))

    def rebalance(self, num_rows: int) -> int:
        """One round, by the counts on the device. Returns the number of experts that were read."""
        [(name, before)], num_moves = self._movers[0].read_loads().items(), 0
        for _ in range(WINDOW_STEPS):
            # This waits for the device, which `read_loads` does not.
            self._slots(self._draw(num_rows)).cpu()
        loads = np.subtract(self._movers[0].read_loads()[name].loads, before.loads)
        for version in count(1):
            placement = self.ranks[0].placement
            if (wanted := rebalanced(placement, loads, len(self.ranks), MAX_MOVES)) == placement:
                break
            num_moves += np.not_equal(placement, wanted).sum()
            for mover in self._movers:
                mover.stage(ExpertMap(version, {name: wanted}))
                mover.use(version)
        return int(num_moves)

    def _slots(self, routing: Routing) -> torch.Tensor:
        return to_slots(routing.topk_ids, self.ranks[0].table, 0).flatten()

    def _time_ms(self, rank: BalancedExperts, routing: Routing) -> float:
        work: Any = partial(rank, self._hidden[: len(routing.topk_ids)], routing, 0)
        if self._device.type == "cuda":
            work()
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                work()
            work = graph.replay
        return median_ms(work, self._device.type)

    def measure(self, num_rows: int) -> str:
        """Of steps that the balancer has not seen. A step waits for its own busiest rank."""
        steps = []
        for routing in map(self._draw, [num_rows] * MEASURED_STEPS):
            pairs = (
                self._slots(routing).bincount(minlength=len(self.ranks[0].placement)).view(len(self.ranks), -1).sum(1)
            )
            times_ms = [self._time_ms(rank, routing) for rank in self.ranks]
            steps.append((float(pairs.max() / pairs.float().mean()), max(times_ms) / np.mean(times_ms), max(times_ms)))
        figures = map(statistics.fmean, zip(*steps, strict=True))
        return "the busiest has {:.2f} times the mean pairs and {:.2f} times the mean time, {:.3f} ms".format(*figures)


def report(config: EngineConfig, exponent: float) -> None:
    layer, num_ranks = Layer(config, exponent), config.layout.ep_size
    sizes = (min(PREFILL_ROWS, DECODE_ROWS_PER_RANK * num_ranks), PREFILL_ROWS)
    print(f"{device_name(config.device)}, {num_ranks} ranks, {config.layout.num_redundant_experts} redundant experts")
    for num_rows in sizes:
        print(f"  before, {num_rows:5} rows: {layer.measure(num_rows)}", flush=True)
    began_s = time.perf_counter()
    print(f"  {layer.rebalance(sizes[0])} moves in {time.perf_counter() - began_s:.1f} s")
    for num_rows in sizes:
        print(f"  after,  {num_rows:5} rows: {layer.measure(num_rows)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 16, 32], help="each has one redundant expert")
    parser.add_argument("--exponent", type=float, default=0.8, help="of Zipf's law")
    parser.add_argument("--hf-overrides", type=json.loads, default=OVERRIDES)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="any will do")
    args = parser.parse_args()
    torch.manual_seed(0)
    for num_ranks in args.ranks:
        options = {"model": str(SHAPE), "tokenizer": args.tokenizer, "load_format": "dummy", "max_model_len": 4096}
        options |= {"tensor_parallel_size": num_ranks, "gpus_per_host": num_ranks, "hf_overrides": args.hf_overrides}
        options |= {"enable_expert_parallel": True, "enable_eplb": True}
        report(resolve(parse_options(options | {"eplb_config": {"num_redundant_experts": num_ranks}})), args.exponent)


if __name__ == "__main__":
    main()
