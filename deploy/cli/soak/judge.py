"""Checks an answer against its reference: the same request without speculation, with its own cache salt.

Where the two differ, the server scores both tokens again. If they are tied within the margin, the reference is
generated again from the answer's token, so that every token is checked.
"""

import asyncio
import math
import re
from collections.abc import Iterable
from typing import Any

from .cases import Case
from .server import Answer, Server

_PLAIN = {"speculation": {"max_draft_tokens": 0}, "cache_salt": "soak reference"}
# In 16 bits the next tie may be near, and the rest of a long reference wasted.
_REDRAWN_TOKENS = 32


def kept_counts(case: Case, logprobs: list[float], margin: float) -> tuple[int, int]:
    """Of the likeliest tokens, how many pass top-k and top-p for certain, and how many may, given the margin."""
    k, stretch = case.top_k, math.exp(margin / case.temperature)

    def mass(values: Iterable[float]) -> float:
        return sum(math.exp((value - logprobs[0]) / case.temperature) for value in values)

    def is_in_nucleus(mass_above: float, scale: float) -> bool:
        return mass_above * scale < case.top_p * (mass_above * (scale - 1) + mass(logprobs[:k]))

    def is_certain(value: float) -> bool:
        rivals = mass(other for other in logprobs[:k] if other > value - margin) - mass([value])
        return value - margin > logprobs[k] and is_in_nucleus(rivals, stretch)

    def is_possible(value: float) -> bool:
        betters = mass(other for other in logprobs[:k] if other > value + margin)
        return value + margin >= logprobs[k - 1] and is_in_nucleus(betters, 1 / stretch)

    return sum(map(is_certain, logprobs[:k])), sum(map(is_possible, logprobs))


class Judge:
    def __init__(self, server: Server, margin: float) -> None:
        self._server, self._margin = server, margin
        self._references: dict[int, Answer] = {}
        self._locks: dict[int, asyncio.Lock] = {}
        self.num_ties = 0

    async def _ask(self, case: Case, **fields: Any) -> Answer:
        return await self._server.complete(case.body() | _PLAIN | fields)

    async def _reference(self, case: Case) -> Answer:
        async with self._locks.setdefault(case.number, asyncio.Lock()):
            if case.number not in self._references:
                self._references[case.number] = await self._ask(case)
        return self._references[case.number]

    async def fault_in(self, case: Case, answer: Answer) -> str | None:
        """None if the answer is right. One that was aborted is checked as far as it came."""
        tokens, reference = answer.token_ids, await self._reference(case)
        if answer.finish_reason and case.classes and not re.fullmatch("".join(case.classes), answer.text):
            return f"its text {answer.text!r} breaks the grammar"
        if answer.finish_reason and not case.classes and len(tokens) != len(reference.token_ids):
            return f"it has {len(tokens)} tokens, and its reference {len(reference.token_ids)}"
        if tokens == reference.token_ids and answer.text != reference.text:
            return f"its tokens are right, but its text is {answer.text!r} and not {reference.text!r}"
        expected = reference.token_ids
        for index, token in enumerate(tokens):
            if expected[:1] != [token]:
                rest = case.after(tokens[:index], len("".join(answer.pieces[:index])))
                # A tie can change how many tokens spell a grammar, and so its end token may come here.
                if case.classes and not rest.classes:
                    return None if index == len(tokens) - 1 else f"it goes on after the grammar's end, at token {index}"
                if rest.max_tokens < 1:
                    return f"it goes on beyond its {case.max_tokens} tokens"
                expected = (
                    expected or (await self._ask(rest, max_tokens=min(rest.max_tokens, _REDRAWN_TOKENS))).token_ids
                )
                if expected[0] != token:
                    if reason := await self._why_no_tie(rest, token, expected[0]):
                        return f"token {index} is {token}, and its reference {expected[0]}: {reason}"
                    self.num_ties += 1
                    expected = []
            expected = expected[1:]
        return None

    async def _why_no_tie(self, rest: Case, token: int, other: int) -> str | None:
        """Both tokens must be able to win, since the reference may be the wrong one."""
        bare = rest._replace(max_tokens=1, top_k=0, top_p=1.0, classes=())
        if not rest.temperature:
            first, second = [await self._score(bare, each, 0) for each in (token, other)]
            gap = abs(first.logprobs[0] - second.logprobs[0])
            return f"their logprobs are {gap:.4g} apart" if gap > self._margin else None
        for candidate, rival in ((token, other), (other, token)):
            if rest.top_k:
                scored = await self._score(bare, candidate, rest.top_k + 1)
                [logprobs] = scored.top_logprobs
                num_certain, num_possible = kept_counts(rest, logprobs, self._margin)
                if scored.logprobs[0] < logprobs[num_possible - 1]:
                    return f"top-k and top-p rule out {candidate}"
                # A token at the filters' edge may have been left out, so only the others need beating.
                rival = (await self._ask(bare, top_k=num_certain)).token_ids[0] if num_certain else candidate
            duel = await self._ask(bare, allowed_token_ids=[candidate, rival], logit_bias={candidate: self._margin})
            if duel.token_ids != [candidate]:
                return f"under this seed {rival} beats {candidate} by more than the margin"
        return None

    async def _score(self, bare: Case, token: int, num_top: int) -> Answer:
        """Raw logprobs are those from before the token is forced."""
        return await self._ask(bare._replace(temperature=0.0), allowed_token_ids=[token], logprobs=num_top)
