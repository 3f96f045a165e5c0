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

from outrider.engine.execution.batch.inputs import RequestInput, stage_rows, stage_runs
from outrider.engine.execution.batch.request_state import RequestState
from outrider.engine.execution.cuda_graphs import GraphSet
from outrider.engine.execution.sampling.logprobs import LogprobsProcessor
from outrider.engine.execution.sampling.sampler import Sampler
from outrider.engine.messages import NewRequest
from outrider.engine.requests.types import LogitsProcessing, LogprobsRequest, Sampling
from outrider.kernels.inputs.progress import ModelInputs, PlannedRows, Runs, prepare_inputs

VOCAB_SIZE, RUN_ROWS, HISTORY_TOKENS, MAX_POSITIONS = 129_280, 8, 512, 4096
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
        self._request_indices = RequestState(requests, 1, MAX_POSITIONS, device)
        self._sampler = Sampler(self._request_indices.progress, VOCAB_SIZE, None, rows, rows)
        self._scorer = LogprobsProcessor(self._sampler.state, options.get("logprobs", "raw_logprobs"), 20)
        new_requests = [self._join(request_index, output) for request_index, output in enumerate(history.tolist())]
        self._request_indices.apply(new_requests, [])
        self._sampler.add_requests(new_requests)
        self._scorer.add_requests(new_requests)

        inputs = [
            RequestInput(new_request.request_index, HISTORY_TOKENS, new_request.token_ids[-1:] * RUN_ROWS, RUN_ROWS)
            for new_request in new_requests
        ]
        lines = {
            request_index: list(range(request_index * RUN_ROWS, (request_index + 1) * RUN_ROWS))
            for request_index in range(requests)
        }
        self._planned = PlannedRows(*torch.from_numpy(stage_rows(inputs, rows, requests)).to(device)[:4])
        *run_fields, self._mask_indices = torch.from_numpy(
            stage_runs(inputs, rows, lines if "mask" in options else {})
        ).to(device)
        self._runs = Runs(*run_fields)
        self._sampled, *model_inputs = torch.zeros((4, rows), dtype=torch.int32, device=device)
        self._model_inputs = ModelInputs(*model_inputs)
        self._sampler.state.rows.masks.random_(-(2**31), 2**31 - 1)  # each allows half the tokens
        self.tokens = self._planned.tokens.view(requests, RUN_ROWS)
        self._make_drafts_right()

    def _join(self, request_index: int, output: list[int]) -> NewRequest:
        options = self._options
        sampling = Sampling(
            request_index, options["temperature"], top_k=options.get("top_k", 0), top_p=options.get("top_p", 1)
        )
        asked = (LogitsProcessing(*options.get("penalties", ())), LogprobsRequest(5 if "logprobs" in options else -1))
        return NewRequest(request_index, "", [1, *output], 0, MAX_POSITIONS, sampling, 1, 1, *asked)

    def _make_drafts_right(self) -> None:
        for _ in range(RUN_ROWS):
            prepare_inputs(
                self._request_indices.block_table,
                MAX_POSITIONS,
                self._planned,
                self._request_indices.progress,
                self._model_inputs,
            )
            self()
            self.tokens[:, 1:] = self._sampled.view(-1, RUN_ROWS)[:, :-1].clamp(min=0)
        if self._sampled.min() < 0:
            raise SystemExit("A draft that should be right was rejected.")

    def __call__(self) -> None:
        layout = (self._runs, self._mask_indices, self._planned.request_indices, self._model_inputs)
        self._scorer.compute(self._logits, self._sampled, self._sampler.verify(self._logits, *layout, self._sampled))

    def row_tables_bytes(self) -> int:
        """The preallocated tables that this call fills, which count as scratch."""
        *tables, masks = self._sampler.state.rows
        tables += [self._sampled, *([masks] if "mask" in self._options else [])]
        return size_bytes([*tables, *(self._scorer.table if "logprobs" in self._options else ())])

    def state_bytes(self) -> int:
        """For each request."""
        state = self._sampler.state
        return size_bytes(
            field[0] for field in (*state.filters, *state.processors, state.recent, *self._scorer.settings)
        )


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
