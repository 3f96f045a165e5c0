"""One request's grammar state: the bitmask after its output, and after each draft."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from ...kernels.sampling.thinking import MAX_MARKER_TOKENS, NOT_THINKING, Markers, count_thinking
from ..requests.types import Request


class _Phase(Enum):
    UNDECIDED = auto()  # the output so far could be the start marker, or the answer
    THINKING = auto()
    ANSWERING = auto()
    ENDED = auto()  # under `ignore_eos`, the output goes on with end tokens


class _Stage(NamedTuple):
    phase: _Phase
    tokens: list[int]  # while undecided, the whole output; while thinking, the last tokens
    num_thinking: int = NOT_THINKING


def _allow(bitmask: np.ndarray, token: int) -> None:
    bitmask.view(np.uint8)[token // 8] |= 1 << token % 8


def _allows(bitmask: np.ndarray, token: int) -> bool:
    return bool(bitmask.view(np.uint8)[token // 8] >> token % 8 & 1)


class Constraint:
    """The grammar constrains the answer, which starts when the thinking ends."""

    def __init__(
        self,
        request: Request,
        matcher: LLMatcher,
        tokenizer: LLTokenizer,
        markers: Markers | None,
        end_texts: Sequence[str],
    ) -> None:
        assert request.grammar is not None
        self.matcher = matcher
        self._tokenizer, self._eos_token_ids = tokenizer, frozenset(tokenizer.eos_tokens)
        self._ends = [text.encode() for text in end_texts]
        self._markers = markers or Markers([], [], [])
        self._budget = request.processing.thinking_budget
        self._stop_ids = sorted({*self._eos_token_ids, *request.stops.token_ids})
        self._tokens_before_stops = request.processing.min_tokens
        if (num_thinking := request.processing.prompt_thinking_tokens) != NOT_THINKING:
            self._stage = _Stage(_Phase.THINKING, request.prompt_ids[-MAX_MARKER_TOKENS:], num_thinking)
        else:
            self._stage = _Stage(_Phase.UNDECIDED if request.grammar.may_think_first else _Phase.ANSWERING, [])
        self.commit(request.resume_output_ids)
        # After a resume, the next mask can build much of the lexer. Here that delays no step.
        self.matcher.compute_bitmask()

    def commit(self, tokens: list[int]) -> None:
        self._tokens_before_stops -= len(tokens)
        for token in tokens:
            self._stage, _ = self._advance(self._stage, token)

    def forced_tokens(self) -> list[int]:
        """The next tokens, as far as the grammar leaves no choice."""
        return self.matcher.compute_ff_tokens() if self._stage.phase is _Phase.ANSWERING else []

    def is_plain(self, drafts: list[int]) -> bool:
        """Whether the matcher alone decides every row."""
        is_answering = self._stage.phase is _Phase.ANSWERING
        return is_answering and self._tokens_before_stops <= 0 and self._eos_token_ids.isdisjoint(drafts)

    def fill(self, drafts: list[int], bitmasks: np.ndarray) -> list[bool]:
        """Writes a bitmask for each row that needs one, and returns which do. Rows after a forbidden draft do not."""
        stage, num_consumed = self._stage, 0
        is_masked = [False] * len(bitmasks)
        for row, bitmask in enumerate(bitmasks):
            # A mask would override the tokens that a spent budget forces.
            is_early = row < self._tokens_before_stops and not self._is_forced(stage)
            is_masked[row] = is_early or stage.phase is not _Phase.THINKING
            if is_masked[row]:
                self._write(stage, bitmask)
            if is_early:
                self._forbid_stops(bitmask)
            if row == len(drafts) or (is_masked[row] and not _allows(bitmask, drafts[row])):
                break
            stage, count = self._advance(stage, drafts[row])
            num_consumed += count
        self.matcher.rollback(num_consumed)
        return is_masked

    def _is_forced(self, stage: _Stage) -> bool:
        return 0 <= self._budget <= stage.num_thinking

    def _forbid_stops(self, bitmask: np.ndarray) -> None:
        """`min_tokens` yields to a grammar that has nothing else left, so it is applied here and not on the device."""
        allowed = [token for token in self._stop_ids if token < bitmask.nbytes * 8 and _allows(bitmask, token)]
        for token in allowed:
            bitmask.view(np.uint8)[token // 8] ^= 1 << token % 8
        if not bitmask.any():
            for token in allowed:
                _allow(bitmask, token)

    def _write(self, stage: _Stage, bitmask: np.ndarray) -> None:
        if stage.phase is _Phase.THINKING:
            bitmask.view(np.uint8)[:] = 0xFF
            return
        bitmask[:] = 0
        if stage.phase is _Phase.ENDED:
            for token in self._eos_token_ids:
                _allow(bitmask, token)
            return
        num_consumed = self.matcher.try_consume_tokens(stage.tokens)
        if num_consumed == len(stage.tokens):
            self.matcher.unsafe_compute_mask_ptr(bitmask.ctypes.data, bitmask.nbytes)
        self.matcher.rollback(num_consumed)
        if stage.phase is _Phase.UNDECIDED:
            _allow(bitmask, self._markers.start[len(stage.tokens)])

    def _advance(self, stage: _Stage, token: int) -> tuple[_Stage, int]:
        """The stage after `token`, and how many tokens the matcher consumed for it."""
        tokens = [*stage.tokens, token]
        if stage.phase is _Phase.THINKING:
            num_thinking = count_thinking(self._markers, stage.num_thinking, self._budget, tokens)
            if num_thinking == NOT_THINKING:
                return _Stage(_Phase.ANSWERING, []), 0
            if not self._is_forced(stage) and (rest := self._after_end(tokens)) is not None:
                return _Stage(_Phase.ANSWERING, []), self.matcher.try_consume_tokens(rest)
            return _Stage(_Phase.THINKING, tokens[-MAX_MARKER_TOKENS:], num_thinking), 0
        if token in self._eos_token_ids:
            return _Stage(_Phase.ENDED, []), 0
        if stage.phase is _Phase.UNDECIDED and tokens == self._markers.start:
            return _Stage(_Phase.THINKING, tokens, 0), 0
        if stage.phase is _Phase.UNDECIDED and tokens == self._markers.start[: len(tokens)]:
            return _Stage(_Phase.UNDECIDED, tokens), 0
        self.matcher.consume_tokens(tokens)
        return _Stage(_Phase.ANSWERING, []), len(tokens)

    def _after_end(self, tokens: list[int]) -> list[int] | None:
        """If the last token completes the end marker, the tokens for its remaining text.

        A model may split the marker differently from the tokenizer.
        """
        last = self._tokenizer.decode_bytes(tokens[-1:])
        for end in self._ends:
            if end[-1] in last:
                text = self._tokenizer.decode_bytes(tokens[-len(end) :])[1 - len(end) - len(last) :]
                if end in text:
                    return self._tokenizer.tokenize_bytes(text.partition(end)[2].lstrip())
        return None
