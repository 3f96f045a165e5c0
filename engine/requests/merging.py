"""Joins a request's consecutive outputs into one."""

from msgspec.structs import replace

from .types import Output


class OutputMerger:
    __slots__ = ("_draft_counts", "_first", "_last", "_logprobs", "_origin", "_texts", "_token_ids")

    def __init__(self, first: Output) -> None:
        self._first = self._last = first
        self._token_ids, self._texts, self._logprobs = first.token_ids.copy(), [first.text], first.logprobs.copy()
        self._draft_counts, self._origin = first.draft_counts, first.origin

    def add(self, output: Output) -> None:
        self._last, self._origin = output, output.origin or self._origin
        self._token_ids += output.token_ids
        self._texts.append(output.text)
        self._logprobs += output.logprobs
        if output.draft_counts.steps:
            self._draft_counts += output.draft_counts

    def merged(self) -> Output:
        return replace(
            self._last,
            token_ids=self._token_ids,
            text="".join(self._texts),
            logprobs=self._logprobs,
            prompt_logprobs=self._first.prompt_logprobs,
            draft_counts=self._draft_counts,
            offset=self._first.offset,
            origin=self._origin,
        )


def merge_outputs(outputs: list[Output]) -> Output:
    merger = OutputMerger(outputs[0])
    for output in outputs[1:]:
        merger.add(output)
    return merger.merged()
