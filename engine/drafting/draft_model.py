"""Drafts with a smaller model, which samples under the target's noise and uses the scheduler's block ids.

It may lag behind the target by any distance, and uses its device only to draft or to catch up.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace
from torch import Tensor

from ...kernels.sampling.limits import ON_DEVICE
from ...models.parallel.state import ParallelState
from ..config.engine_config import DRAFT_QUERY_LEN, EngineConfig
from ..execution.batch.inputs import RequestInput
from ..execution.loader import load_model
from ..execution.sampling.pending import PendingPass
from ..messages import PlanEntry, StepPlan
from ..requests.types import Sampling
from .lookup import DraftRequest

# The device updates the penalties' counts only when it samples, and can hold few uncounted tokens.
_MAX_UNCOUNTED = 64


@dataclass
class _RequestState:
    request: DraftRequest
    blocks: list[int] = field(default_factory=list)
    num_shared: int = 0  # positions that were cached when the request came
    num_computed: int = 0  # positions with KV; within a step, rejected drafts too
    num_marked_blocks: int = 0
    num_announced_blocks: int = 0
    num_counted: int | None = None  # None until the device knows the request


class ModelDrafter:
    def __init__(self, config: EngineConfig, heartbeat: Callable[[], None]) -> None:
        assert config.draft is not None
        self._config, self._block_size = config, config.options.block_size
        self.max_positions = config.draft.max_len
        loaded = load_model(config, config.draft, ParallelState(heartbeat=heartbeat), DRAFT_QUERY_LEN, is_target=False)
        self._runner, self.footprint = loaded.runner, loaded.footprint
        self.times = loaded.times.model if loaded.times else None

    def allocate(self, num_blocks: int) -> None:
        self._runner.allocate(num_blocks)
        self._states: dict[int, _RequestState] = {}
        # A block in the prefix cache has the target's KV, but not always the draft model's.
        self._is_written = bytearray(num_blocks)

    def pools(self) -> dict[str, tuple[Tensor, int]]:
        return self._runner.pools()

    def num_computed(self, index: int) -> int:
        return self._states[index].num_computed

    def begin_step(self, plan: StepPlan, requests: Mapping[int, DraftRequest]) -> None:
        new_requests = {
            new_request.request_index: new_request
            for new_request in plan.new_requests
            if new_request.request_index in requests
        }
        self._states |= {index: _RequestState(requests[index]) for index in new_requests}
        for entry in (entry for entry in plan.entries if entry.new_blocks and entry.request_index in requests):
            state, num_kept, new_blocks = self._states[entry.request_index], 0, entry.new_blocks[0]
            state.blocks += new_blocks
            if new_request := new_requests.get(entry.request_index):
                num_kept = new_request.num_cached // self._block_size
                written = [*(self._is_written[block] for block in state.blocks[:num_kept]), 0]
                state.num_computed = (
                    new_request.num_cached if new_request.is_received else written.index(0) * self._block_size
                )
                state.num_shared = state.num_computed
            for block in new_blocks[num_kept:]:
                self._is_written[block] = False

    def propose(self, wanted: Mapping[int, int]) -> dict[int, list[int]]:
        """Takes the depths by request index, for requests that are not far behind. It goes on after forced tokens."""
        depths, catch_ups = {}, []
        for index, depth in wanted.items():
            request = self._states[index].request
            if (depth := min(depth, self.max_positions - len(request.token_ids) + 1) - len(request.forced)) > 0:
                depths[index] = depth
        self._announce(list(depths))
        for index, depth in depths.items():
            state = self._states[index]
            token_ids = state.request.token_ids[state.num_computed :].tolist() + state.request.forced
            catch_ups.append(RequestInput(index, state.num_computed, token_ids, 1))
            state.num_counted = state.num_computed + len(token_ids)
            state.num_computed = state.num_counted + depth - 1

        # Each pass takes its input from the previous one on the device, so all are launched before any is read.
        passes = self._launch(catch_ups)
        for level in range(1, max(depths.values(), default=0)):
            deeper = [index for index in depths if depths[index] > level]
            passes += self._launch(
                [RequestInput(index, ON_DEVICE, [ON_DEVICE], 1, is_committed=False) for index in deeper]
            )
        drafts: dict[int, list[int]] = {index: [] for index in depths}
        for inputs, pending in passes:
            for request_input, sampled in zip(inputs, pending.sampled_ids(), strict=True):
                # Once sampling has failed, the request's later passes yield nothing.
                drafts[request_input.request_index] += [token for token in sampled if token >= 0]
        return drafts

    def end_step(self, request_indices: list[int], catch_up_ends: Mapping[int, int]) -> None:
        """Call it once the step's result is known. Catching up earlier would delay the first token on a shared GPU."""
        for index in request_indices:
            # The KV up to the last token is valid, since those drafts were accepted.
            state = self._states[index]
            state.num_computed = min(state.num_computed, len(state.request.token_ids) - 1)
        chunks = []
        for index, end in catch_up_ends.items():
            state, end = self._states[index], min(end, self.max_positions)
            if (start := state.num_computed) < end:
                chunks.append(RequestInput(index, start, state.request.token_ids[start:end].tolist(), 0))
                state.num_computed = end
        self._announce([chunk.request_index for chunk in chunks])
        self._launch(chunks)
        for state in (self._states[index] for index in request_indices):
            num_full = state.num_computed // self._block_size
            for block in state.blocks[state.num_marked_blocks : num_full]:
                self._is_written[block] = True
            state.num_marked_blocks = num_full

    def _announce(self, request_indices: list[int]) -> None:
        """Sends the device the new requests and blocks that it has missed."""
        new_requests, entries = [], []
        for index in request_indices:
            state = self._states[index]
            new_request, token_ids = state.request.new_request, state.request.token_ids
            if state.num_counted is None or len(token_ids) - state.num_counted > _MAX_UNCOUNTED:
                sampling = (
                    Sampling(new_request.sampling.seed)
                    if self._config.speculation.drafts_greedily
                    else new_request.sampling
                )
                new_requests.append(
                    replace(
                        new_request,
                        token_ids=list(token_ids),
                        num_cached=state.num_shared,
                        sampling=sampling,
                        restored_state=[],
                    )
                )
                state.num_counted, state.num_announced_blocks = len(token_ids), 0
            new_blocks = [state.blocks[state.num_announced_blocks :]]
            entries.append(PlanEntry(index, start=0, num_tokens=0, max_drafts=0, samples=False, new_blocks=new_blocks))
            state.num_announced_blocks = len(state.blocks)
        self._runner.apply(new_requests, entries)

    def _launch(self, inputs: list[RequestInput]) -> list[tuple[list[RequestInput], PendingPass]]:
        return [(part, self._runner.launch(part)) for part in _in_passes(inputs, self._config.max_batch_rows)]


def _in_passes(inputs: list[RequestInput], most_rows: int) -> Iterator[list[RequestInput]]:
    part: list[RequestInput] = []
    room = most_rows
    for request_input in inputs:
        while len(request_input.token_ids) > room:
            if room:
                part.append(request_input._replace(token_ids=request_input.token_ids[:room], num_logits=0))
                request_input = request_input._replace(
                    start=request_input.start + room, token_ids=request_input.token_ids[room:]
                )
            yield part
            part, room = [], most_rows
        part.append(request_input)
        room -= len(request_input.token_ids)
    if part:
        yield part
