"""The whole verify call on a GPU, on synthetic bfloat16 logits, beside vLLM's kernels.

Every draft is right, so no row is spared its logprobs. Ours replays as a CUDA graph, as it does in a step.
"""

import argparse
import statistics
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import vllm_peer
from torch import Tensor

from outrider.engine.execution.graphs import GraphSet
from outrider.engine.execution.sampler import Sampler
from outrider.engine.execution.scorer import Scorer
from outrider.engine.execution.slots import SlotState
from outrider.engine.execution.staging import Feed, stage_rows, stage_runs
from outrider.engine.messages import Join, Processing, Sampling, Scoring
from outrider.kernels.progress import LocatedRows, PlannedRows, Runs, locate_rows

VOCAB_SIZE, RUN_ROWS, HISTORY_TOKENS, MOST_POSITIONS = 129_280, 8, 512, 4096
TOP_P = {"temperature": 0.7, "top_p": 0.9}
PENALISED = {**TOP_P, "penalties": (1.1, 0.3, 0.2)}  # repetition, frequency, presence
CASES: dict[str, dict[str, Any]] = {
    "temperature": {"temperature": 0.7},
    "top-p 0.9": TOP_P,
    "top-k 50, top-p": {**TOP_P, "top_k": 50},
    "penalties, top-p": PENALISED,
    "the same, 5 raw logprobs": {**PENALISED, "logprobs": "raw_logprobs"},
    "the same, 5 processed": {**PENALISED, "logprobs": "processed_logprobs"},
    "grammar mask, top-p": {**TOP_P, "mask": True},
}


def make_logits(rows: int, shape: str) -> Tensor:
    logits = torch.randn(rows, VOCAB_SIZE, device="cuda")
    if shape == "peaked":
        heights = 18 - 2.2 * torch.arange(1, 33, device="cuda").log() + torch.randn(rows, 32, device="cuda")
        logits.mul_(2).scatter_(1, torch.randint(VOCAB_SIZE, (rows, 32), device="cuda"), heights)
    return logits.bfloat16()


def size_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


class OurCall:
    def __init__(self, logits: Tensor, history: Tensor, **options: Any) -> None:
        requests, rows, device = len(history), len(logits), logits.device
        self._logits, self._options = logits, options
        self._slots = SlotState(requests, 1, MOST_POSITIONS, device)
        self._sampler = Sampler(self._slots.progress, VOCAB_SIZE, None, rows, rows)
        self._scorer = Scorer(self._sampler.state, options.get("logprobs", "raw_logprobs"), 20)
        joins = [self._join(slot, output) for slot, output in enumerate(history.tolist())]
        self._slots.apply(joins, [])
        self._sampler.join(joins)
        self._scorer.join(joins)

        feeds = [Feed(join.slot, HISTORY_TOKENS, join.token_ids[-1:] * RUN_ROWS, RUN_ROWS) for join in joins]
        lines = {slot: list(range(slot * RUN_ROWS, (slot + 1) * RUN_ROWS)) for slot in range(requests)}
        self._planned = PlannedRows(*torch.from_numpy(stage_rows(feeds, rows, 1, requests)[0]).to(device)[:4])
        *run_fields, self._mask_lines = torch.from_numpy(
            stage_runs(feeds, rows, lines if "mask" in options else {})
        ).to(device)
        self._runs = Runs(*run_fields)
        self._drawn, *located = torch.zeros((4, rows), dtype=torch.int32, device=device)
        self._located = LocatedRows(*located)
        self._sampler.state.rows.masks.random_(-(2**31), 2**31 - 1)  # each allows half the tokens
        self.tokens = self._planned.tokens.view(requests, RUN_ROWS)
        self._make_drafts_right()

    def _join(self, slot: int, output: list[int]) -> Join:
        options = self._options
        sampling = Sampling(slot, options["temperature"], top_k=options.get("top_k", 0), top_p=options.get("top_p", 1))
        asked = (Processing(*options.get("penalties", ())), Scoring(5 if "logprobs" in options else -1))
        return Join(slot, "", [1, *output], 0, MOST_POSITIONS, sampling, 1, 1, *asked)

    def _make_drafts_right(self) -> None:
        for _ in range(RUN_ROWS):
            locate_rows(self._slots.block_table, MOST_POSITIONS, self._planned, self._slots.progress, self._located)
            self()
            self.tokens[:, 1:] = self._drawn.view(-1, RUN_ROWS)[:, :-1].clamp(min=0)
        if self._drawn.min() < 0:
            raise SystemExit("A draft that should be right was rejected.")

    def __call__(self) -> None:
        layout = (self._runs, self._mask_lines, self._planned.slots, self._located)
        self._scorer.score(self._logits, self._drawn, self._sampler.verify(self._logits, *layout, self._drawn))

    def row_tables_bytes(self) -> int:
        """The preallocated tables that this call fills, which count as scratch."""
        *tables, masks = self._sampler.state.rows
        tables += [self._drawn, *([masks] if "mask" in self._options else [])]
        return size_bytes([*tables, *(self._scorer.table if "logprobs" in self._options else ())])

    def state_bytes(self) -> int:
        """For each request."""
        state = self._sampler.state
        return size_bytes(field[0] for field in (*state.filters, *state.processors, state.recent, *self._scorer.asks))


def median_ms(call: Callable[[], Any], repeats: int) -> float:
    call()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for event in events:
        call()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:]))


def graph_ms(call: Callable[[], Any], repeats: int) -> float:
    graphs = GraphSet()
    graphs.capture("call", call)
    return median_ms(lambda: graphs.replay("call"), repeats)


def allocated_bytes(call: Callable[[], None]) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", type=Path, help="the folder into which vLLM 0.35's wheel was unzipped")
    parser.add_argument("--requests", type=int, nargs="+", default=[8, 256, 512])
    parser.add_argument("--repeats", type=int, default=20)
    args = parser.parse_args()
    peer = vllm_peer.load(args.vllm) if args.vllm else None
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    torch.manual_seed(0)
    for requests in args.requests:
        history = torch.randint(VOCAB_SIZE, (requests, HISTORY_TOKENS), device="cuda")
        for shape in ("peaked", "flat"):
            logits = make_logits(requests * RUN_ROWS, shape)
            untouched = logits.clone()
            read_ms = graph_ms(logits.view(torch.int64).sum, args.repeats)
            print(f"\n{requests} requests, {shape}: one read takes {read_ms:.3f} ms")
            for name, options in CASES.items():
                ours = OurCall(logits, history, **options)
                scratch_mib = (allocated_bytes(ours) + ours.row_tables_bytes()) / 2**20
                line = f"  {name:<26}{graph_ms(ours, args.repeats):7.3f} ms {scratch_mib:6.1f} MiB"
                if peer and not {"logprobs", "mask"} & options.keys():
                    theirs = vllm_peer.PeerCall(peer, logits, ours.tokens, history, **options)
                    line += (
                        f"   vLLM {median_ms(theirs, args.repeats):7.3f} ms {allocated_bytes(theirs) / 2**20:6.0f} MiB"
                    )
                print(line, flush=True)
            if not torch.equal(logits, untouched):
                raise SystemExit("The logits were written.")
    print(f"\nState for each request: {ours.state_bytes() / 2**10:.0f} KiB")


if __name__ == "__main__":
    main()
