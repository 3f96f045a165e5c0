"""The requests of a soak: a seeded pool, so that each reference is computed once and compared many times."""

import random
from collections.abc import Sequence
from typing import Any, NamedTuple

# Prompts are cut from its tokens, which gives a real model something to continue and a drafter something to get right.
SOURCE_TEXT = (
    "The ferry left the harbour at six, and the keeper wrote the time in his book. He counted the boats: one, two, "
    "three, four. The wind turned north, the glass fell, and by noon the rain had hidden the far shore. Why does a "
    "tide come later each day? Because the moon moves on while the earth turns. def total(items):\n    return "
    "sum(item.price for item in items)\nThe ferry came back at nine, and the keeper wrote the time in his book."
)
_POOL_SIZE = 72
_KINDS = ("greedy", "sampled", "top-p", "grammar", "greedy", "sampled", "top-p", "long prompt", "context limit")
_LONGEST_PROMPT = 8192
# Each is spelt out, since a server may have other defaults.
_NEUTRAL = {"min_p": 0, "repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0}


class Case(NamedTuple):
    number: int
    kind: str
    prompt_ids: list[int]
    max_tokens: int
    seed: int
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    # A grammar, as one class for each character. What is left of it after any token is then a grammar too.
    classes: Sequence[str] = ()

    def body(self) -> dict[str, Any]:
        sampling = {name: getattr(self, name) for name in ("max_tokens", "seed", "temperature", "top_k", "top_p")}
        rules = {"structured_outputs": {"regex": "".join(self.classes)}, "logprobs": 0}
        return {"prompt": self.prompt_ids, **sampling, **_NEUTRAL, **(rules if self.classes else {"ignore_eos": True})}

    def after(self, token_ids: list[int], num_characters: int = 0) -> "Case":
        """The rest of this request. Noise is keyed by absolute position, so the same seed samples the same tokens."""
        return self._replace(
            prompt_ids=self.prompt_ids + token_ids,
            max_tokens=self.max_tokens - len(token_ids),
            classes=self.classes[num_characters:],
        )


def _prompt(draw: random.Random, source_ids: list[int], length: int) -> list[int]:
    # Half begin alike, for the prefix cache.
    prompt = source_ids[: length // 2] if draw.random() < 0.5 else []
    while len(prompt) < length:
        start = draw.randrange(len(source_ids))
        prompt += source_ids[start : start + draw.randint(4, 32)]
    return prompt[:length]


def make_cases(draw: random.Random, source_ids: list[int], context: int, max_tokens: int, samples: bool) -> list[Case]:
    """Without `samples`, all are greedy."""
    cases = []
    for number in range(_POOL_SIZE):
        kind = _KINDS[number % len(_KINDS)]
        num_out = draw.randint(1, min(max_tokens, context // 2))
        length = draw.randint(1, min(96, context // 2))
        classes = []
        if kind == "grammar":
            classes = draw.choices(["[a-m]", "[n-z]", "[0-9]"], k=min(24, max_tokens - 1, context // 2 - 1))
            num_out = len(classes) + 1
        elif kind == "long prompt":
            limit = min(_LONGEST_PROMPT, context - num_out)
            length = draw.randint(limit // 2, limit)
        elif kind == "context limit":
            num_out = min(num_out, draw.randint(1, 8))
            length = context - num_out
        case = Case(number, kind, _prompt(draw, source_ids, length), num_out, draw.getrandbits(63), classes=classes)
        if not samples:
            case = case._replace(kind="greedy" if kind in ("sampled", "top-p") else kind)
        elif kind == "top-p":
            case = case._replace(temperature=0.8, top_k=12, top_p=0.9)
        elif kind == "sampled" or (kind != "greedy" and draw.random() < 0.5):
            case = case._replace(temperature=1.0)
        cases.append(case)
    return cases
