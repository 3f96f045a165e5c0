"""Keeps each request's sampling state on the device, and launches the kernels that sample and accept drafts."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from msgspec.structs import astuple
from torch import Tensor

from ....kernels.inputs.progress import REJECTED, ModelInputs, Progress, Runs
from ....kernels.sampling import state as layout
from ....kernels.sampling.accept import accept_drafts
from ....kernels.sampling.gaps import score_gaps
from ....kernels.sampling.history import marker_table, prepare_rows
from ....kernels.sampling.limits import MAX_BAD_SEQUENCES, MAX_BAD_WORD_TOKENS, NO_MASK, WITHHELD
from ....kernels.sampling.noise import GROUP_LANES
from ....kernels.sampling.rejection_sample import DraftLogits, apply_ratio_rule
from ....kernels.sampling.sample import sample_tokens
from ....kernels.sampling.state import Filters, LogitRows, Processors, SamplingState
from ....kernels.sampling.thinking import NOT_THINKING, Markers, replay_thinking
from ....models.parallel.state import ParallelState
from ...messages import NewRequest
from ..batch.inputs import RequestColumns, to_device, upload

_FLOAT_DEFAULTS = {
    "temperature": 0,
    "log_min_p": -math.inf,
    "top_p": 1,
    "repetition_penalty": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
}
_INT_DEFAULTS = {
    "top_k": 0,
    "has_marks": 0,
    "has_biases": 0,
    "has_allowed": 0,
    "first_stop_position": 0,
    "output_start": 0,
    "num_bad_words": 0,
    "thinking_budget": -1,
    "num_thinking": NOT_THINKING,
}


def _packed(bits: np.ndarray) -> np.ndarray:
    """The last axis as 32-bit words."""
    return np.packbits(np.ascontiguousarray(bits), axis=-1, bitorder="little").view(np.int32)


class Sampler:
    def __init__(
        self,
        progress: Progress,
        vocab_size: int,
        markers: Markers | None,
        rows: int,
        masks: int,
        parallel: ParallelState | None = None,
    ) -> None:
        """`rows` and `masks` are the most rows of logits, and of grammar bitmasks, in one call.

        Under TP only rank 0 samples, and the other ranks take its tokens.
        """
        self._parallel = parallel or ParallelState()
        max_requests, device = len(progress.recent), progress.recent.device

        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            # On a CPU this uses calloc, so pages that no request touches cost nothing.
            if device.type == "cpu":
                return torch.from_numpy(np.zeros((*shape[:-1], shape[-1] * dtype.itemsize), np.uint8)).view(dtype)
            return torch.zeros(shape, dtype=dtype, device=device)

        self._progress, self._markers, self._marker_table = progress, markers, marker_table(markers, device)
        self._floats = RequestColumns(list(_FLOAT_DEFAULTS.values()), max_requests, torch.float32, device)
        self._ints = RequestColumns(list(_INT_DEFAULTS.values()), max_requests, torch.int32, device)
        words, lines = -(-vocab_size // 32), -(-vocab_size // layout.LINE_TOKENS.value)
        fields = {
            **dict(zip(_FLOAT_DEFAULTS, self._floats.columns, strict=True)),
            **dict(zip(_INT_DEFAULTS, self._ints.columns, strict=True)),
            "seed": zeros(max_requests, dtype=torch.int64),
            "marks": zeros(max_requests, vocab_size),
            "touched": zeros(max_requests, lines, GROUP_LANES.value),
            "biases": zeros(max_requests, layout.BIAS_ENTRIES.value, dtype=torch.float32),
            "allowed": zeros(max_requests, words),
            "bad_words": zeros(max_requests, MAX_BAD_SEQUENCES, MAX_BAD_WORD_TOKENS),
        }
        row_fields = {name: zeros(rows) for name in LogitRows._fields}
        row_fields |= {"bans": zeros(rows, MAX_BAD_SEQUENCES, dtype=torch.uint8), "masks": zeros(masks, words)}
        self.state = SamplingState(
            Filters._make(fields[name] for name in Filters._fields),
            Processors._make(fields[name] for name in Processors._fields),
            progress.recent,
            progress.counted,
            LogitRows(**row_fields),
        )
        self._greedy_filters = self.state.filters._replace(temperature=zeros(max_requests, dtype=torch.float32))
        self._no_masks = zeros(rows) + NO_MASK
        self._single_rows = Runs(torch.arange(rows, device=device).int(), zeros(rows) + 1, zeros(rows), zeros(rows))

    def draft(
        self,
        logits: Tensor,
        request_indices: Tensor,
        model_inputs: ModelInputs,
        is_greedy: bool,
        out: Tensor,
        gaps: Tensor | None = None,
    ) -> None:
        """On TP rank 0: samples a draft for each live row as `verify` would without a grammar. It commits nothing.

        `gaps` gets each draft's lead over the next best token.
        """
        state = self.state._replace(rows=self.state.rows._replace(mask_indices=self._no_masks))
        runs = Runs(*(each[: len(out)] for each in self._single_rows))
        prepare_rows(self._marker_table, runs, request_indices, model_inputs, state)
        state = state._replace(filters=self._greedy_filters) if is_greedy else state
        sample_tokens(logits, state, out, is_draft=True)
        if gaps is not None:
            score_gaps(logits, state, out, gaps)

    def verify(
        self,
        logits: Tensor,
        runs: Runs,
        mask_indices: Tensor,
        request_indices: Tensor,
        model_inputs: ModelInputs,
        out: Tensor,
        draft_logits: DraftLogits | None = None,
    ) -> SamplingState:
        """Samples the target's tokens, accepts the drafts, and fills `out` with each request's new tokens.

        A draft is accepted if it equals the sampled token, or with `draft_logits` by the ratio rule. Returns the state
        that the rows were sampled under.
        """
        state = self.state._replace(rows=self.state.rows._replace(mask_indices=mask_indices))
        if self._parallel.is_leader:
            prepare_rows(self._marker_table, runs, request_indices, model_inputs, state)
            sample_tokens(logits, state, out)
            if draft_logits:
                apply_ratio_rule(logits, draft_logits, state, out)
            # Only under DP+EP does a step go on without a late mask.
            if self._parallel.shard.ep_size > self._parallel.shard.tp_size:
                out.masked_fill_(mask_indices == WITHHELD, REJECTED)
        self._parallel.broadcast_tokens(out)
        accept_drafts(out, runs, request_indices, model_inputs, self._progress)
        return state

    def add_requests(self, new_requests: Sequence[NewRequest]) -> None:
        """Builds each request's state from its tokens alone, so that a resumed request samples as it would have."""
        device = self._marker_table.device
        request_indices = to_device([new_request.request_index for new_request in new_requests], torch.int64, device)
        seeds = to_device([new_request.sampling.seed for new_request in new_requests], torch.int64, device)
        self.state.filters.seed.index_copy_(0, request_indices, seeds)
        settings = [self._set_up(new_request) for new_request in new_requests]
        self._floats.set(request_indices, [[each[name] for name in _FLOAT_DEFAULTS] for each in settings])
        self._ints.set(request_indices, [[each[name] for name in _INT_DEFAULTS] for each in settings])

    def _set_up(self, new_request: NewRequest) -> dict[str, float]:
        """Uploads the request's tables, and returns its scalars."""
        requested, processors = new_request.processing, self.state.processors
        penalties = (requested.repetition_penalty, requested.frequency_penalty, requested.presence_penalty)
        has_marks = penalties != (1, 0, 0) or bool(requested.biases) or requested.min_tokens > 0
        if has_marks:
            self._upload_marks(new_request)
        if requested.allowed_ids is not None:
            allowed = np.zeros(processors.allowed.shape[1] * 32, dtype=bool)
            allowed[requested.allowed_ids] = True
            upload(processors.allowed[new_request.request_index], _packed(allowed))
        if requested.bad_words:
            words = np.full((len(requested.bad_words), MAX_BAD_WORD_TOKENS), -1, dtype=np.int32)
            for line, word in zip(words, requested.bad_words, strict=True):
                line[: len(word)] = word[::-1]
            upload(processors.bad_words[new_request.request_index, : len(words)], words)
        num_thinking = requested.prompt_thinking_tokens
        if self._markers and requested.thinking_budget >= 0:
            num_thinking = replay_thinking(
                self._markers,
                num_thinking,
                requested.thinking_budget,
                new_request.token_ids,
                new_request.num_prompt_tokens,
            )
        return {
            **dict(zip(Filters._fields, astuple(new_request.sampling), strict=True)),
            **dict(zip(("repetition_penalty", "frequency_penalty", "presence_penalty"), penalties, strict=True)),
            "has_marks": has_marks,
            "has_biases": bool(requested.biases),
            "has_allowed": requested.allowed_ids is not None,
            "first_stop_position": new_request.num_prompt_tokens + requested.min_tokens,
            "output_start": new_request.num_prompt_tokens,
            "num_bad_words": len(requested.bad_words),
            "thinking_budget": requested.thinking_budget,
            "num_thinking": num_thinking,
        }

    def _upload_marks(self, new_request: NewRequest) -> None:
        requested, processors = new_request.processing, self.state.processors
        lines, lanes = processors.touched.shape[1:]
        marks = np.zeros(lines * layout.LINE_TOKENS.value, dtype=np.int32)
        tokens = np.array(new_request.token_ids)
        if requested.repetition_penalty != 1:
            marks[tokens[: new_request.num_prompt_tokens]] = layout.IN_PROMPT.value
        marks[requested.early_stop_ids] |= layout.IS_STOP.value
        marks[list(requested.biases)] |= (
            np.arange(1, len(requested.biases) + 1, dtype=np.int32) << layout.BIAS_SHIFT.value
        )
        np.add.at(marks, tokens[new_request.num_prompt_tokens :], layout.ONE_COUNT.value)
        upload(processors.marks[new_request.request_index], marks[: processors.marks.shape[1]])
        upload(
            processors.touched[new_request.request_index],
            _packed((marks != 0).reshape(lines, 32, lanes).swapaxes(1, 2))[..., 0],
        )
        biases = np.array([0, *requested.biases.values()], dtype=np.float32)
        upload(processors.biases[new_request.request_index, : len(biases)], biases)
