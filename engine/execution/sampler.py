"""Each request's sampling state on the device, and the kernels that turn logits into accepted runs."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from msgspec.structs import astuple
from torch import Tensor

from ...kernels import sampling_state as layout
from ...kernels.draw import draw
from ...kernels.history import marker_table, prepare_rows
from ...kernels.limits import MAX_BAD_SEQUENCES, MAX_BAD_WORD_TOKENS, NO_MASK, WITHHELD
from ...kernels.noise import GROUP_LANES
from ...kernels.progress import REJECTED, LocatedRows, Progress, Runs, accept
from ...kernels.ratio import DraftLogits, apply_ratio_rule
from ...kernels.sampling_state import Filters, LogitRows, Processors, SamplingState
from ...kernels.thinking import NOT_THINKING, Markers, replay_thought
from ...models.peers import Peers
from ..messages import Join
from .staging import SlotColumns, to_device, upload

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
    "thought": NOT_THINKING,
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
        peers: Peers | None = None,
    ) -> None:
        """`rows` and `masks` are the most rows of logits, and of grammar masks, in a call.

        Among `peers` only the leader draws, and the others take its tokens.
        """
        self._peers = peers or Peers()
        slots, device = len(progress.recent), progress.recent.device

        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            # From calloc on a CPU, where pages that no request uses then cost nothing.
            if device.type == "cpu":
                return torch.from_numpy(np.zeros((*shape[:-1], shape[-1] * dtype.itemsize), np.uint8)).view(dtype)
            return torch.zeros(shape, dtype=dtype, device=device)

        self._progress, self._markers, self._marker_table = progress, markers, marker_table(markers, device)
        self._floats = SlotColumns(list(_FLOAT_DEFAULTS.values()), slots, torch.float32, device)
        self._ints = SlotColumns(list(_INT_DEFAULTS.values()), slots, torch.int32, device)
        words, lines = -(-vocab_size // 32), -(-vocab_size // layout.LINE_TOKENS.value)
        fields = {
            **dict(zip(_FLOAT_DEFAULTS, self._floats.columns, strict=True)),
            **dict(zip(_INT_DEFAULTS, self._ints.columns, strict=True)),
            "seed": zeros(slots, dtype=torch.int64),
            "marks": zeros(slots, vocab_size),
            "touched": zeros(slots, lines, GROUP_LANES.value),
            "biases": zeros(slots, layout.BIAS_PLACES.value, dtype=torch.float32),
            "allowed": zeros(slots, words),
            "bad_words": zeros(slots, MAX_BAD_SEQUENCES, MAX_BAD_WORD_TOKENS),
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
        self._greedy_filters = self.state.filters._replace(temperature=zeros(slots, dtype=torch.float32))
        self._no_masks = zeros(rows) + NO_MASK
        self._single_rows = Runs(torch.arange(rows, device=device).int(), zeros(rows) + 1, zeros(rows), zeros(rows))

    def draft(self, logits: Tensor, slots: Tensor, located: LocatedRows, is_greedy: bool, out: Tensor) -> None:
        """Draws after each live row as `verify` would without a grammar, and commits nothing."""
        if self._peers.is_leader:
            state = self.state._replace(rows=self.state.rows._replace(mask_lines=self._no_masks))
            runs = Runs(*(each[: len(out)] for each in self._single_rows))
            prepare_rows(self._marker_table, runs, slots, located, state)
            draw(logits, state._replace(filters=self._greedy_filters) if is_greedy else state, out)
        self._peers.adopt_leaders(out)

    def verify(
        self,
        logits: Tensor,
        runs: Runs,
        mask_lines: Tensor,
        slots: Tensor,
        located: LocatedRows,
        out: Tensor,
        draft_logits: DraftLogits | None = None,
    ) -> SamplingState:
        """Fills `out` with each run's new tokens. Returns the state that the rows were drawn under.

        With `draft_logits` the ratio rule decides, and otherwise a match.
        """
        state = self.state._replace(rows=self.state.rows._replace(mask_lines=mask_lines))
        if self._peers.is_leader:
            prepare_rows(self._marker_table, runs, slots, located, state)
            draw(logits, state, out)
            if draft_logits:
                apply_ratio_rule(logits, draft_logits, state, out)
            # Only groups that share experts go on without a late mask.
            if self._peers.shard.expert_size > self._peers.shard.tensor_size:
                out.masked_fill_(mask_lines == WITHHELD, REJECTED)
        self._peers.adopt_leaders(out)
        accept(out, runs, slots, located, self._progress)
        return state

    def join(self, joins: Sequence[Join]) -> None:
        """Builds each slot's state from its tokens alone, so a resumed request goes on as it would have."""
        device = self._marker_table.device
        slots = to_device([join.slot for join in joins], torch.int64, device)
        seeds = to_device([join.sampling.seed for join in joins], torch.int64, device)
        self.state.filters.seed.index_copy_(0, slots, seeds)
        settings = [self._set_up(join) for join in joins]
        self._floats.set(slots, [[each[name] for name in _FLOAT_DEFAULTS] for each in settings])
        self._ints.set(slots, [[each[name] for name in _INT_DEFAULTS] for each in settings])

    def _set_up(self, join: Join) -> dict[str, float]:
        """Uploads the lines that the request needs, and returns its scalars."""
        asked, processors = join.processing, self.state.processors
        penalties = (asked.repetition_penalty, asked.frequency_penalty, asked.presence_penalty)
        has_marks = penalties != (1, 0, 0) or bool(asked.biases) or asked.min_tokens > 0
        if has_marks:
            self._upload_marks(join)
        if asked.allowed_ids is not None:
            allowed = np.zeros(processors.allowed.shape[1] * 32, dtype=bool)
            allowed[asked.allowed_ids] = True
            upload(processors.allowed[join.slot], _packed(allowed))
        if asked.bad_words:
            words = np.full((len(asked.bad_words), MAX_BAD_WORD_TOKENS), -1, dtype=np.int32)
            for line, word in zip(words, asked.bad_words, strict=True):
                line[: len(word)] = word[::-1]
            upload(processors.bad_words[join.slot, : len(words)], words)
        thought = asked.prompt_thought
        if self._markers and asked.thinking_budget >= 0:
            thought = replay_thought(
                self._markers, thought, asked.thinking_budget, join.token_ids, join.num_prompt_tokens
            )
        return {
            **dict(zip(Filters._fields, astuple(join.sampling), strict=True)),
            **dict(zip(("repetition_penalty", "frequency_penalty", "presence_penalty"), penalties, strict=True)),
            "has_marks": has_marks,
            "has_biases": bool(asked.biases),
            "has_allowed": asked.allowed_ids is not None,
            "first_stop_position": join.num_prompt_tokens + asked.min_tokens,
            "output_start": join.num_prompt_tokens,
            "num_bad_words": len(asked.bad_words),
            "thinking_budget": asked.thinking_budget,
            "thought": thought,
        }

    def _upload_marks(self, join: Join) -> None:
        asked, processors = join.processing, self.state.processors
        lines, lanes = processors.touched.shape[1:]
        marks = np.zeros(lines * layout.LINE_TOKENS.value, dtype=np.int32)
        tokens = np.array(join.token_ids)
        if asked.repetition_penalty != 1:
            marks[tokens[: join.num_prompt_tokens]] = layout.IN_PROMPT.value
        marks[asked.early_stop_ids] |= layout.IS_STOP.value
        marks[list(asked.biases)] |= np.arange(1, len(asked.biases) + 1, dtype=np.int32) << layout.BIAS_SHIFT.value
        np.add.at(marks, tokens[join.num_prompt_tokens :], layout.ONE_COUNT.value)
        upload(processors.marks[join.slot], marks[: processors.marks.shape[1]])
        upload(processors.touched[join.slot], _packed((marks != 0).reshape(lines, 32, lanes).swapaxes(1, 2))[..., 0])
        biases = np.array([0, *asked.biases.values()], dtype=np.float32)
        upload(processors.biases[join.slot, : len(biases)], biases)
