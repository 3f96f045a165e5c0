"""Computes logprobs of sampled tokens and of prompts, and copies them to the host."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ....kernels.sampling.limits import MAX_LOGPROB_IDS
from ....kernels.sampling.logprobs import LogprobMode, LogprobSettings, LogprobTable, compute_logprobs
from ....kernels.sampling.state import SamplingState
from ...messages import NewRequest
from ...requests.types import LogprobsRequest, PositionLogprobs
from ..batch.inputs import RequestColumns, RequestInput, to_device, to_host, upload

# A prompt's logits are computed in slices of this many rows, to bound memory.
PROMPT_SLICE_ROWS = 256


class PendingLogprobs(NamedTuple):
    """Rows of a `LogprobTable`, on their way to the host."""

    ids: Tensor
    values: Tensor
    request_indices: frozenset[int]  # requests that asked; the other rows are stale

    def read(self, first: int, count: int) -> list[PositionLogprobs]:
        lines = zip(self.ids[first : first + count].tolist(), self.values[first : first + count].tolist(), strict=True)
        logprobs = []
        for ids, values in lines:
            end = ids.index(-1) if -1 in ids else len(ids)
            logprobs.append(PositionLogprobs(values[0], ids[0], ids[1:end], values[1:end]))
        return logprobs


class LogprobsProcessor:
    def __init__(self, state: SamplingState, mode: str, max_top: int) -> None:
        max_requests, rows, device = len(state.recent), len(state.rows.request_indices), state.recent.device
        self._state = state
        self._mode = LogprobMode(mode.startswith("processed"), mode.endswith("logprobs"))
        self._counts = RequestColumns((-1, 0, -1, 0), max_requests, torch.int32, device)
        ids = torch.zeros((max_requests, MAX_LOGPROB_IDS), dtype=torch.int32, device=device)
        self.settings = LogprobSettings._make((*self._counts.columns[:2], ids))
        self._prompt_settings = LogprobSettings._make((*self._counts.columns[2:], ids))
        shape = (rows, 1 + max(max_top, MAX_LOGPROB_IDS))
        self.table = LogprobTable(
            *(torch.zeros(shape, dtype=each, device=device) for each in (torch.int32, torch.float32))
        )
        self._requests = [LogprobsRequest()] * max_requests

    def add_requests(self, new_requests: Sequence[NewRequest]) -> None:
        request_indices = to_device(
            [new_request.request_index for new_request in new_requests], torch.int64, self.settings.ids.device
        )
        counts = []
        for new_request in new_requests:
            requested = self._requests[new_request.request_index] = new_request.logprobs
            counts.append((requested.num_top, len(requested.token_ids), requested.num_prompt_top, 0))
            if requested.token_ids:
                upload(
                    self.settings.ids[new_request.request_index, : len(requested.token_ids)],
                    np.array(requested.token_ids, dtype=np.int32),
                )
        self._counts.set(request_indices, counts)

    def compute(self, logits: Tensor, tokens: Tensor, state: SamplingState) -> None:
        compute_logprobs(logits, tokens, state, self.settings, self._mode, self.table)

    def fetch(self, request_indices: Sequence[int], num_rows: int) -> PendingLogprobs | None:
        """The result of `compute`, if any of these requests asked for logprobs."""
        asking = {
            request_index: self._requests[request_index]
            for request_index in request_indices
            if self._requests[request_index].num_top >= 0
        }
        if not asking:
            return None
        width = 1 + max(len(requested.token_ids) or requested.num_top for requested in asking.values())
        return self._fetch(num_rows, width, frozenset(asking))

    def compute_for_prompt(self, request_input: RequestInput, logits: Iterable[Tensor]) -> list[PendingLogprobs]:
        """`logits` come in slices of PROMPT_SLICE_ROWS."""
        device = self.settings.ids.device
        request_indices = torch.full(
            (PROMPT_SLICE_ROWS,), request_input.request_index, dtype=torch.int32, device=device
        )
        state = self._state._replace(rows=self._state.rows._replace(request_indices=request_indices))
        mode = self._mode._replace(is_processed=False)
        width = 1 + max(0, self._requests[request_input.request_index].num_prompt_top)
        tokens = to_device(request_input.logprob_token_ids, torch.int32, device)
        slices = []
        for rows, scored in zip(logits, tokens.split(PROMPT_SLICE_ROWS), strict=True):
            compute_logprobs(rows, scored, state, self._prompt_settings, mode, self.table)
            slices.append(self._fetch(len(scored), width, frozenset([request_input.request_index])))
        return slices

    def _fetch(self, num_rows: int, width: int, request_indices: frozenset[int]) -> PendingLogprobs:
        return PendingLogprobs(
            to_host(self.table.ids[:num_rows, :width]), to_host(self.table.logprobs[:num_rows, :width]), request_indices
        )
