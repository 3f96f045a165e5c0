"""Logprobs as vLLM's clients know them: for each position, a dict by token id."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..requests.types import PositionLogprobs
from .vocabulary import Vocabulary


@dataclass
class Logprob:
    logprob: float
    rank: int | None  # 1 plus the number of likelier tokens; unknown for one that was asked for by id
    decoded_token: str


def tabulate(token_id: int, scores: PositionLogprobs, is_top_list: bool, vocabulary: Vocabulary) -> dict[int, Logprob]:
    """The position's own token comes first."""
    table = {token_id: Logprob(scores.value, scores.rank, vocabulary.text_of(token_id))}
    first_places: dict[float, int] = {}
    for place, (other, value) in enumerate(zip(scores.token_ids, scores.values, strict=True), 1):
        rank = first_places.setdefault(value, place) if is_top_list else None
        table.setdefault(other, Logprob(value, rank, vocabulary.text_of(other)))
    return table


def tabulate_prompt(
    prompt_ids: Sequence[int], scores: Sequence[PositionLogprobs], vocabulary: Vocabulary
) -> list[dict[int, Logprob] | None]:
    """Nothing predicts the first token."""
    return [None, *(tabulate(*pair, True, vocabulary) for pair in zip(prompt_ids[1:], scores, strict=True))]
