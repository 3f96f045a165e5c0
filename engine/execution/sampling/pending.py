"""Asynchronous copies of a pass's results to the host."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ....kernels.inputs.progress import REJECTED
from ...requests.types import PositionLogprobs
from ..batch.inputs import RequestInput, to_host
from .logprobs import PendingLogprobs


class HostCopy:
    def __init__(self, values: Tensor) -> None:
        self._values = to_host(values)
        self._copied = torch.cuda.current_stream(values.device).record_event() if values.is_cuda else None

    def is_ready(self) -> bool:
        return self._copied is None or self._copied.query()

    def read(self) -> Tensor:
        """Waits for the device."""
        if self._copied is not None:
            self._copied.synchronize()
        return self._values


class PendingPass:
    def __init__(
        self,
        inputs: Sequence[RequestInput],
        sampled: Tensor,
        logprobs: PendingLogprobs | None,
        prompt_logprobs: Mapping[int, list[PendingLogprobs]],
    ) -> None:
        self._inputs, self._logprobs, self._prompt_logprobs = inputs, logprobs, prompt_logprobs
        self._sampled = HostCopy(sampled)

    def is_ready(self) -> bool:
        return self._sampled.is_ready()

    def sampled_ids(self) -> list[list[int]]:
        """Each request's new tokens. Waits for the device."""
        sampled, sampled_ids, end = self._sampled.read().tolist(), [], 0
        for request_input in self._inputs:
            end += request_input.num_logits
            sampled_ids.append([token for token in sampled[end - request_input.num_logits : end] if token != REJECTED])
        return sampled_ids

    def logprobs(self, sampled_ids: list[list[int]]) -> dict[int, list[PositionLogprobs]]:
        """By request index: the logprobs for each of its new tokens."""
        logprobs, first = {}, 0
        for request_input, sampled in zip(self._inputs, sampled_ids, strict=True):
            if self._logprobs and request_input.request_index in self._logprobs.request_indices:
                logprobs[request_input.request_index] = self._logprobs.read(first, sum(token >= 0 for token in sampled))
            first += request_input.num_logits
        return logprobs

    def prompt_logprobs(self) -> dict[int, list[PositionLogprobs]]:
        return {
            request_index: [logprobs for part in parts for logprobs in part.read(0, len(part.ids))]
            for request_index, parts in self._prompt_logprobs.items()
        }
