"""The workloads. Their lengths are the same in every round, and their tokens are new, so no prefix cache helps."""

import uuid
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np


class Cell(NamedTuple):
    title: str
    figure: Literal["tokens_per_s", "ttft_ms", "total_s"]
    clients: int


CELLS = {
    "1": Cell("1 client", "tokens_per_s", 1),
    "8": Cell("8 clients", "tokens_per_s", 8),
    "64": Cell("64 clients", "tokens_per_s", 64),
    "8k": Cell("prompt of 8,192", "ttft_ms", 1),
    "30k": Cell("prompt of 30,000", "ttft_ms", 1),
    "mixed": Cell("32 clients, mixed", "tokens_per_s", 32),
    "agent": Cell("agent, 20 turns", "total_s", 1),
    "long": Cell("8 clients, 20,000 in", "tokens_per_s", 8),
}
# The last fits only in an FP8 cache.
USUAL_CELLS = tuple(CELLS)[:-1]

_TURNS, _FIRST_TURN_TOKENS, _LAST_TURN_TOKENS, _REPLY_TOKENS = 20, 3000, 30_000, 32
# One row count for each tiling of vLLM's expert kernels. It compiles the smaller ones with its CUDA graphs.
_STEP_SIZES = (528, 1024, 1536, 2048, 3072, 4096, 4608)
# Lower ids are bytes and the end of text.
_FIRST_WORD = 300


class Load(NamedTuple):
    bodies: list[dict[str, Any]]
    clients: int


class Workload(Protocol):
    cells: Sequence[str]

    def load(self, cell: str) -> Load:
        """No two calls share a cached prefix."""

    def warm_up(self) -> list[Load]:
        """Reaches each kernel that the cells need."""


def _body(prompt: list[int], max_tokens: int) -> dict[str, Any]:
    return {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}


class RandomTokens:
    """`shrink` divides every length, for trials on a CPU. A cell of decoding has at least `min_requests`."""

    def __init__(
        self, vocab_size: int, shrink: int = 1, min_requests: int = 2, cells: Sequence[str] = USUAL_CELLS
    ) -> None:
        self.cells = cells
        self._vocab_size, self._shrink, self._min_requests = vocab_size, shrink, min_requests
        self._random = np.random.default_rng(0)

    def _tokens(self, count: int) -> list[int]:
        return self._random.integers(_FIRST_WORD, self._vocab_size, max(1, count // self._shrink)).tolist()

    def _request(self, prompt_tokens: int, output_tokens: int) -> dict[str, Any]:
        return _body(self._tokens(prompt_tokens), max(1, output_tokens // self._shrink))

    def _conversation(self, tool_outputs: Sequence[int]) -> list[dict[str, Any]]:
        """Each turn adds a recorded reply and not the server's own, so both servers get the same prompts."""
        turns = [self._request(_FIRST_TURN_TOKENS, _REPLY_TOKENS)]
        for count in tool_outputs:
            turns.append(turns[-1] | {"prompt": turns[-1]["prompt"] + self._tokens(_REPLY_TOKENS + count)})
        return turns

    def load(self, cell: str) -> Load:
        clients, lengths = CELLS[cell].clients, np.random.default_rng(0)
        if cell == "agent":
            total = _LAST_TURN_TOKENS - _FIRST_TURN_TOKENS - (_TURNS - 1) * _REPLY_TOKENS
            ends = lengths.lognormal(sigma=1.2, size=_TURNS - 1).cumsum()
            return Load(self._conversation(np.diff((ends / ends[-1] * total).astype(int), prepend=0).tolist()), clients)
        if cell == "mixed":
            prompts = lengths.permutation([200, 500, 1000, 4000] * 24).tolist()
            sizes = list(zip(prompts, lengths.integers(50, 301, len(prompts)).tolist(), strict=True))
        else:
            decoding = [(512, 256)] * max(self._min_requests, clients)
            sizes = {"8k": [(8192, 1)] * 3, "30k": [(30_000, 1)], "long": [(20_000, 256)] * clients}.get(cell, decoding)
        return Load([self._request(*size) for size in sizes], clients)

    def warm_up(self) -> list[Load]:
        # Triton compiles again for a size that is no multiple of 16.
        alone = [self._request(size + odd, 1) for size in _STEP_SIZES for odd in (0, 1)]
        alone += [self._request(30_000, 8), *self._conversation([40, 301])]
        # Requests end one by one, which passes through every batch size.
        draining = [self._request(64, 8 + number) for number in range(64)]
        mixed = [self._request(size, 4 + number % 16) for number, size in enumerate([200, 500, 1000, 4000] * 8)]
        # A burst cuts some prompts in two, which vLLM's MLA has another kernel for.
        return [Load(alone, 1), Load(draining, 64), Load(mixed[:16], 8), Load(mixed[16:], 16)]


class Questions:
    """Real prompts. Answers have a fixed length, so that a server whose answer ends sooner gains nothing."""

    cells: Sequence[str] = ("1", "8", "64")

    def __init__(self, prompts: list[list[int]], shrink: int = 1) -> None:
        self._prompts, self._shrink = prompts, shrink

    def _spread(self, count: int, max_tokens: int) -> list[dict[str, Any]]:
        """Over the whole file, which is sorted by task."""
        count, max_tokens = max(1, count // self._shrink), max(2, max_tokens // self._shrink)
        prompts = [self._prompts[(2 * index + 1) * len(self._prompts) // (2 * count)] for index in range(count)]
        return [_body(prompt, max_tokens) | {"cache_salt": uuid.uuid4().hex} for prompt in prompts]

    def load(self, cell: str) -> Load:
        clients = CELLS[cell].clients
        return Load(self._spread(max(6, 3 * clients), 128), clients)

    def warm_up(self) -> list[Load]:
        return [Load(self._spread(6, 16), 1), Load(self._spread(24, 16), 8), Load(self._spread(96, 32), 64)]
