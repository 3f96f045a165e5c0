"""The verify call on given logits, with no model."""

import math

import numpy as np
import torch

from outrider.engine.execution.batch.inputs import RequestInput, stage_rows, stage_runs
from outrider.engine.execution.batch.request_state import RequestState
from outrider.engine.execution.sampling.logprobs import LogprobsProcessor
from outrider.engine.execution.sampling.pending import PendingPass
from outrider.engine.execution.sampling.sampler import Sampler
from outrider.engine.messages import NewRequest
from outrider.engine.requests.types import Sampling
from outrider.kernels.inputs.progress import ModelInputs, PlannedRows, Runs, prepare_inputs
from outrider.kernels.sampling.limits import ON_DEVICE
from tests.support.tensors import DEVICE, ints

MAX_ROWS = 512
_MAX_POSITIONS = 2**20


def make_new_request(request_index, prompt, output=(), setting=(), **fields):
    setting = {"seed": 0, "temperature": 0, **dict(setting)}
    min_p = setting.pop("min_p", 0)
    sampling = Sampling(**setting, log_min_p=math.log(min_p) if min_p else -math.inf)
    return NewRequest(
        request_index, str(request_index), [*prompt, *output], 0, _MAX_POSITIONS, sampling, 1, len(prompt), **fields
    )


def _fields(table, size):
    return torch.from_numpy(table).to(DEVICE)[:, :size].unbind()


class Verifying:
    def __init__(self, new_requests, vocab_size, markers=None, mode="raw_logprobs"):
        self._request_indices = RequestState(len(new_requests), 1, _MAX_POSITIONS, DEVICE)
        self._sampler = Sampler(self._request_indices.progress, vocab_size, markers, MAX_ROWS, MAX_ROWS)
        self._scorer = LogprobsProcessor(self._sampler.state, mode, 20)
        self._newest = {}
        self.join(new_requests)

    def join(self, new_requests):
        self._request_indices.apply(new_requests, [])
        self._sampler.add_requests(new_requests)
        self._scorer.add_requests(new_requests)
        self._newest |= {
            new_request.request_index: (len(new_request.token_ids) - 1, new_request.token_ids[-1])
            for new_request in new_requests
        }

    def draft(self, logits):
        """A head's draft after each request's prompt."""
        positions, tokens = zip(*self._newest.values(), strict=True)
        sampled = ints([0] * len(logits))
        model_inputs = ModelInputs(ints(tokens), ints(positions), sampled.clone())
        self._sampler.draft(logits, ints(list(self._newest)), model_inputs, False, sampled)
        return sampled.tolist()

    def step(self, logits, drafts, masks=(), draft_logits=None):
        """Each request's new tokens and logprobs. `masks` has a boolean row for each row of a constrained one."""
        feeds = []
        for request_index, tokens in enumerate(drafts):
            start, newest = self._newest.pop(request_index, (ON_DEVICE, ON_DEVICE))
            feeds.append(RequestInput(request_index, start, [newest, *tokens], 1 + len(tokens)))
        lines, num_masks = {}, 0
        for request_index, rows in dict(masks).items():
            lines[request_index] = list(range(num_masks, num_masks := num_masks + len(rows)))
            padded = torch.nn.functional.pad(torch.stack(rows), (0, -logits.shape[1] % 32))
            words = np.packbits(padded.numpy(), axis=1, bitorder="little").view(np.int32)
            self._sampler.state.rows.masks[lines[request_index]] = torch.from_numpy(words).to(DEVICE)

        size = len(logits)
        planned = PlannedRows(*_fields(stage_rows(feeds, size, self._request_indices.padding_index), size)[:4])
        *run_fields, mask_indices = _fields(stage_runs(feeds, size, lines), size)
        sampled, *model_inputs = (torch.zeros(size, dtype=torch.int32, device=DEVICE) for _ in range(4))
        model_inputs = ModelInputs(*model_inputs)
        prepare_inputs(
            self._request_indices.block_table, _MAX_POSITIONS, planned, self._request_indices.progress, model_inputs
        )
        state = self._sampler.verify(
            logits, Runs(*run_fields), mask_indices, planned.request_indices, model_inputs, sampled, draft_logits
        )
        self._scorer.compute(logits, sampled, state)
        pending = PendingPass(feeds, sampled, self._scorer.fetch(range(len(feeds)), size), {})
        runs = pending.sampled_ids()
        return runs, pending.logprobs(runs)
