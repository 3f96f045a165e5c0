"""From a generate reply's choice back to the output that the engine gave."""

import math
from collections.abc import Collection, Sequence

from tokenizers import Tokenizer

from ....engine.requests.types import Output, PositionLogprobs, Request
from ....engine.text.detokenizer import Detokenizer, start_of_partial
from .derender_body import Candidate, Choice, Generated

NO_SCORES = PositionLogprobs(0.0, 0, [], [])


class OutputText:
    """Detokenizes an output whose end the engine has decided. It only leaves out the stop string or token."""

    def __init__(self, request: Request, tokenizer: Tokenizer, eos_token_ids: Collection[int]) -> None:
        self._stops, self._eos_token_ids = request.stops, eos_token_ids
        self._detokenizer = Detokenizer(tokenizer, request.prompt_ids, request.skip_special_tokens)
        self._held = ""  # the start of what may become a stop string

    def add(self, token_ids: Sequence[int], finish_reason: str | None, stop_reason: int | str | None) -> str:
        text = self._held + "".join(map(self._detokenizer.add, token_ids[:-1]))
        keeps_stop, last_start = self._stops.include_in_text, len(text)
        for token in token_ids[-1:]:
            is_stop = token == stop_reason or (stop_reason is None and token in self._eos_token_ids)
            if keeps_stop or not (finish_reason == "stop" and is_stop):
                text += self._detokenizer.add(token)
        if finish_reason is None:
            cut = min((start_of_partial(text, stop) for stop in self._stops.strings), default=len(text))
            text, self._held = text[:cut], text[cut:]
            return text
        # It ends in the last token. An earlier one came before `min_tokens`, or in the thinking.
        if (
            isinstance(stop_reason, str)
            and (at := text.find(stop_reason, max(0, last_start - len(stop_reason) + 1))) >= 0
        ):
            return text[: at + len(stop_reason) if keeps_stop else at]
        return text + self._detokenizer.flush()


def output_of(choice: Choice, request: Request, text: OutputText, num_top: int | None) -> Output:
    """`num_top` is the length of a top list, if the original request is known."""
    token_ids, positions = choice.token_ids or [], choice.logprobs and choice.logprobs.content
    scores = [_scores(each, each.top_logprobs, request.logprobs.token_ids, num_top) for each in positions or ()]
    return Output(
        request.request_id,
        token_ids,
        text.add(token_ids, choice.finish_reason, choice.stop_reason),
        choice.finish_reason,
        choice.stop_reason,
        logprobs=scores or [NO_SCORES] * len(token_ids),
    )


def prompt_scores(generated: Generated, prompt_ids: list[int]) -> list[PositionLogprobs] | None:
    """None unless the reply has them for this prompt."""
    if len(tables := generated.prompt_logprobs or []) != len(prompt_ids):
        return None
    scores = []
    for token, table in zip(prompt_ids[1:], tables[1:], strict=True):
        if not table or token not in table:
            return None
        candidates = {
            other: Candidate(token_id=other, logprob=each.logprob, rank=each.rank) for other, each in table.items()
        }
        scores.append(_scores(candidates[token], list(candidates.values()), [], None))
    return scores


def _scores(own: Candidate, candidates: list[Candidate], asked_ids: list[int], num_top: int | None) -> PositionLogprobs:
    """The sampled token is listed first, even if it is not among the top ones."""
    if asked_ids:
        by_id = {each.token_id: each for each in candidates}
        top = [by_id[token] for token in asked_ids if token in by_id]
    else:
        top = sorted(candidates, key=lambda each: math.inf if each.rank is None else each.rank)[:num_top]
    return PositionLogprobs(own.logprob, own.rank or 0, [each.token_id for each in top], [each.logprob for each in top])
