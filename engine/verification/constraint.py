"""One request's grammar: which tokens may follow its output, and each draft after that."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from ...kernels.thinking import MAX_MARKER_TOKENS, NOT_THINKING, Markers, count_thought
from ..messages import Request


class _Phase(Enum):
    UNDECIDED = auto()  # the output so far could be the start marker, or the answer
    THINKING = auto()
    ANSWERING = auto()
    ENDED = auto()  # under `ignore_eos`, the output goes on with end tokens


class _Stage(NamedTuple):
    phase: _Phase
    tokens: list[int]  # while undecided, the output; while thinking, the newest tokens
    thought: int = NOT_THINKING


def _allow(line: np.ndarray, token: int) -> None:
    line.view(np.uint8)[token // 8] |= 1 << token % 8


def _allows(line: np.ndarray, token: int) -> bool:
    return bool(line.view(np.uint8)[token // 8] >> token % 8 & 1)


class Constraint:
    """The grammar binds the answer, which starts when the thinking ends."""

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
        if (thought := request.processing.prompt_thought) != NOT_THINKING:
            self._stage = _Stage(_Phase.THINKING, request.prompt_ids[-MAX_MARKER_TOKENS:], thought)
        else:
            self._stage = _Stage(_Phase.UNDECIDED if request.grammar.may_think_first else _Phase.ANSWERING, [])
        self.commit(request.resume_output_ids)
        # After a resume, the next mask can build much of the lexer. Here that delays no step.
        self.matcher.compute_bitmask()

    def commit(self, tokens: list[int]) -> None:
        self._tokens_before_stops -= len(tokens)
        for token in tokens:
            self._stage, _ = self._advance(self._stage, token)

    def is_plain(self, drafts: list[int]) -> bool:
        """Whether the matcher alone decides every row."""
        is_answering = self._stage.phase is _Phase.ANSWERING
        return is_answering and self._tokens_before_stops <= 0 and self._eos_token_ids.isdisjoint(drafts)

    def fill(self, drafts: list[int], lines: np.ndarray) -> list[bool]:
        """Writes a line for each row that needs one, and says which do. Those after a forbidden draft do not."""
        stage, num_consumed = self._stage, 0
        is_masked = [False] * len(lines)
        for row, line in enumerate(lines):
            # A mask would override the tokens that a spent budget forces.
            is_early = row < self._tokens_before_stops and not self._is_forced(stage)
            is_masked[row] = is_early or stage.phase is not _Phase.THINKING
            if is_masked[row]:
                self._write(stage, line)
            if is_early:
                self._forbid_stops(line)
            if row == len(drafts) or (is_masked[row] and not _allows(line, drafts[row])):
                break
            stage, count = self._advance(stage, drafts[row])
            num_consumed += count
        self.matcher.rollback(num_consumed)
        return is_masked

    def _is_forced(self, stage: _Stage) -> bool:
        return 0 <= self._budget <= stage.thought

    def _forbid_stops(self, line: np.ndarray) -> None:
        """`min_tokens` yields to a grammar that has nothing else left, so it is applied here and not on the device."""
        allowed = [token for token in self._stop_ids if token < line.nbytes * 8 and _allows(line, token)]
        for token in allowed:
            line.view(np.uint8)[token // 8] ^= 1 << token % 8
        if not line.any():
            for token in allowed:
                _allow(line, token)

    def _write(self, stage: _Stage, line: np.ndarray) -> None:
        if stage.phase is _Phase.THINKING:
            line.view(np.uint8)[:] = 0xFF
            return
        line[:] = 0
        if stage.phase is _Phase.ENDED:
            for token in self._eos_token_ids:
                _allow(line, token)
            return
        num_consumed = self.matcher.try_consume_tokens(stage.tokens)
        if num_consumed == len(stage.tokens):
            self.matcher.unsafe_compute_mask_ptr(line.ctypes.data, line.nbytes)
        self.matcher.rollback(num_consumed)
        if stage.phase is _Phase.UNDECIDED:
            _allow(line, self._markers.start[len(stage.tokens)])

    def _advance(self, stage: _Stage, token: int) -> tuple[_Stage, int]:
        """The stage after `token`, and how many tokens that gave the matcher."""
        tokens = [*stage.tokens, token]
        if stage.phase is _Phase.THINKING:
            thought = count_thought(self._markers, stage.thought, self._budget, tokens)
            if thought == NOT_THINKING:
                return _Stage(_Phase.ANSWERING, []), 0
            if not self._is_forced(stage) and (rest := self._after_end(tokens)) is not None:
                return _Stage(_Phase.ANSWERING, []), self.matcher.try_consume_tokens(rest)
            return _Stage(_Phase.THINKING, tokens[-MAX_MARKER_TOKENS:], thought), 0
        if token in self._eos_token_ids:
            return _Stage(_Phase.ENDED, []), 0
        if stage.phase is _Phase.UNDECIDED and tokens == self._markers.start:
            return _Stage(_Phase.THINKING, tokens, 0), 0
        if stage.phase is _Phase.UNDECIDED and tokens == self._markers.start[: len(tokens)]:
            return _Stage(_Phase.UNDECIDED, tokens), 0
        self.matcher.consume_tokens(tokens)
        return _Stage(_Phase.ANSWERING, []), len(tokens)

    def _after_end(self, tokens: list[int]) -> list[int] | None:
        """The rest of the last token, if that ends the marker. A model may spell it otherwise than the tokenizer."""
        last = self._tokenizer.decode_bytes(tokens[-1:])
        for end in self._ends:
            if end[-1] in last:
                text = self._tokenizer.decode_bytes(tokens[-len(end) :])[1 - len(end) - len(last) :]
                if end in text:
                    return self._tokenizer.tokenize_bytes(text.partition(end)[2].lstrip())
        return None
