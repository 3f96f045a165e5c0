"""Builds the integer tables that describe a pass's ragged batch to the kernels."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ....kernels.inputs.progress import BY_MATCH, PADDING
from ....kernels.sampling.limits import NO_MASK, ON_DEVICE

ROW_FIELDS = 5  # the four of `PlannedRows`, then whether a row is live
RUN_FIELDS = 5  # the four of `Runs`, then the bitmask indices


class RequestInput(NamedTuple):
    """One request's input to a pass."""

    request_index: int
    start: int  # or ON_DEVICE
    token_ids: list[int]  # the first may be ON_DEVICE
    num_logits: int  # how many of the last rows sample a token
    forced_accepts: int = BY_MATCH
    is_committed: bool = True  # false if the first sampling row's token is itself a draft
    logprob_token_ids: Sequence[int] = ()  # the prompt tokens that follow the first rows, if their logprobs are wanted
    next_token: int = ON_DEVICE  # the prompt token after the last row
    next_drafts: int = 0  # drafts that the head makes after this pass


def aligned(count: int) -> int:
    """Triton compiles again for a pointer that is not a multiple of 16 bytes."""
    return -(-count // 4) * 4


def int_table(columns: Sequence[list[int]], size: int) -> np.ndarray:
    table = np.zeros((len(columns), aligned(size)), dtype=np.int32)
    for line, values in zip(table, columns, strict=True):
        line[: len(values)] = values
    return table


def stage_rows(inputs: Sequence[RequestInput], num_rows: int, padding_index: int) -> np.ndarray:
    """The row table, padded to `num_rows`."""
    table = np.zeros((ROW_FIELDS, aligned(num_rows)), dtype=np.int32)
    counts = np.array([len(each.token_ids) for each in inputs], dtype=np.intp)
    num_live = int(counts.sum())
    request_indices, starts, offsets, tokens, is_live = table[:, :num_live]
    request_indices[:] = np.repeat([each.request_index for each in inputs], counts)
    starts[:] = np.repeat([each.start for each in inputs], counts)
    offsets[:] = np.arange(num_live) - np.repeat(counts.cumsum() - counts, counts)
    tokens[:] = np.fromiter(chain.from_iterable(each.token_ids for each in inputs), np.int32, num_live)
    is_live[:] = 1
    table[0, num_live:num_rows] = padding_index
    return table


def stage_requests(inputs: Sequence[RequestInput], size: int, lag: int) -> np.ndarray:
    """The table of `PlannedRuns`."""
    counts = [len(request_input.token_ids) for request_input in inputs]
    lags = [lag if request_input.num_logits else 0 for request_input in inputs]
    return int_table(([*accumulate(counts, initial=0)][:-1], counts, lags), size)


def stage_runs(
    inputs: Sequence[RequestInput], num_logits: int, indices_by_request: Mapping[int, list[int]]
) -> np.ndarray:
    """The run table, padded to `num_logits`."""
    columns: tuple[list[int], ...] = tuple([] for _ in range(RUN_FIELDS))
    rows, lengths, forced_accepts, is_committed, mask_indices = columns
    end = 0
    for request_input in inputs:
        end += len(request_input.token_ids)
        if request_input.num_logits:
            rows += range(end - request_input.num_logits, end)
            lengths += [request_input.num_logits] + [0] * (request_input.num_logits - 1)
            forced_accepts += [request_input.forced_accepts] * request_input.num_logits
            is_committed += [request_input.is_committed] * request_input.num_logits
            mask_indices += indices_by_request.get(request_input.request_index, ())
            mask_indices += [NO_MASK] * (len(rows) - len(mask_indices))
    lengths += [PADDING] * (num_logits - len(lengths))
    return int_table(columns, num_logits)


def stage_next_tokens(inputs: Sequence[RequestInput], num_rows: int) -> np.ndarray:
    """The token after each row, for a head's extend pass."""
    next_tokens: list[int] = []
    for request_input in inputs:
        # The token after a decoding row is the target's, and not the draft.
        is_decoding = request_input.start == ON_DEVICE
        next_tokens += (
            [ON_DEVICE] * len(request_input.token_ids)
            if is_decoding
            else [*request_input.token_ids[1:], request_input.next_token]
        )
    next_tokens += [ON_DEVICE] * (num_rows - len(next_tokens))
    return int_table((next_tokens,), num_rows)


def stage_drafting(inputs: Sequence[RequestInput], depths: list[int], num_rows: int, padding_index: int) -> np.ndarray:
    """The request indices and depths of `DraftingRows`."""
    request_indices = [request_input.request_index for request_input in inputs]
    return int_table((request_indices + [padding_index] * (num_rows - len(inputs)), depths), num_rows)


def pinned_for(device: torch.device, values: Tensor) -> Tensor:
    """A copy from pinned memory does not make the host wait for the device."""
    return values.pin_memory() if device.type == "cuda" else values


def upload(target: Tensor, values: np.ndarray) -> None:
    target.copy_(pinned_for(target.device, torch.from_numpy(values)), non_blocking=True)


def to_device(values: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    return pinned_for(device, torch.tensor(values, dtype=dtype)).to(device, non_blocking=True)


def to_host(values: Tensor) -> Tensor:
    """An asynchronous copy, which is complete once the stream has reached it."""
    return torch.empty(values.shape, dtype=values.dtype, pin_memory=values.is_cuda).copy_(values, non_blocking=True)


class RequestColumns:
    """Several values for each request in one tensor, so that a step's new requests cost one upload."""

    def __init__(self, defaults: Sequence[float], num_requests: int, dtype: torch.dtype, device: torch.device) -> None:
        self.table = torch.tensor(defaults, dtype=dtype, device=device)[:, None].repeat(1, aligned(num_requests))
        self.columns = self.table.unbind()

    def set(self, request_indices: Tensor, values: Sequence[Sequence[float]]) -> None:
        self.table.index_copy_(1, request_indices, to_device(values, self.table.dtype, request_indices.device).T)


class DeviceTable:
    """A table at a fixed address, as CUDA graphs need. The device only reads it."""

    def __init__(self, num_fields: int, capacity: int, device: torch.device) -> None:
        self._num_fields = num_fields
        self._buffer = torch.zeros(num_fields * aligned(capacity), dtype=torch.int32, device=device)
        self._uploaded = b""

    def upload(self, table: np.ndarray) -> None:
        # While the same requests decode, each step's tables equal the last one's.
        if (contents := table.tobytes()) != self._uploaded:
            upload(self._buffer[: table.size], table.reshape(-1))
            self._uploaded = contents

    def fields(self, size: int) -> tuple[Tensor, ...]:
        return self._buffer[: self._num_fields * aligned(size)].view(self._num_fields, -1)[:, :size].unbind()
