"""What `LLM` returns, under vLLM's names."""

from dataclasses import dataclass, field

from ..requests.types import Output, Request
from ..text.logprobs import Logprob, tabulate, tabulate_prompt
from ..text.vocabulary import Vocabulary


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None
    stop_reason: int | str | None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    # Results are equal if their tokens are, whichever call they came from.
    request_id: str = field(compare=False)
    prompt: str | None = field(compare=False)  # None if it was given as token ids
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int


def request_output(
    request_id: str, prompt: str | None, request: Request, outputs: list[Output], vocabulary: Vocabulary
) -> RequestOutput:
    """`outputs` are the whole ones of a prompt's `n` requests, and `request` is the first of those."""
    completions = []
    for index, output in enumerate(outputs):
        logprobs, total = None, None
        if request.logprobs.num_top >= 0:
            pairs = zip(output.token_ids, output.logprobs, strict=True)
            logprobs = [tabulate(*pair, not request.logprobs.token_ids, vocabulary) for pair in pairs]
            total = sum((scores.value for scores in output.logprobs), 0.0)
        reasons = (output.finish_reason, output.stop_reason)
        completions.append(CompletionOutput(index, output.text, output.token_ids, total, logprobs, *reasons))
    prompt_logprobs, first = None, outputs[0]
    # A request that failed may have none.
    if request.logprobs.num_prompt_top >= 0 and len(first.prompt_logprobs) == len(request.prompt_ids) - 1:
        prompt_logprobs = tabulate_prompt(request.prompt_ids, first.prompt_logprobs, vocabulary)
    return RequestOutput(
        request_id, prompt, request.prompt_ids, prompt_logprobs, completions, True, first.num_cached_tokens
    )
