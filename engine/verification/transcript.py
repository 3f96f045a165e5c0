"""One request's committed output, and the rules that end it."""

from tokenizers import Tokenizer

from ..messages import Request
from ..text.detokenizer import Detokenizer

_FAILED_DRAW = "the model's logits for this request were not finite. Try dtype bfloat16 or float32."


class Transcript:
    """Takes tokens one at a time, so that an accepted run ends exactly where plain decoding would."""

    def __init__(self, request: Request, tokenizer: Tokenizer, eos_token_ids: frozenset[int]) -> None:
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None
        self._stops = request.stops
        self._stop_token_ids = frozenset(request.stops.token_ids)
        self._eos_token_ids = frozenset() if request.stops.ignore_eos else eos_token_ids
        self._tokens_left = request.max_len - len(request.prompt_ids)
        self._detokenizer = Detokenizer(tokenizer, request.prompt_ids, request.skip_special_tokens)
        self._held_text = ""  # the start of what may become a stop string
        self.commit(request.resume_output_ids)

    def commit(self, run: list[int]) -> tuple[list[int], str]:
        """The part of `run` that stands, and the text that can be sent now."""
        text = ""
        for count, token in enumerate(run):
            if self.finish_reason:
                return run[:count], text
            if token < 0:
                self.finish_reason, self.stop_reason = "error", _FAILED_DRAW
                return run[:count], text
            text += self._add(token)
        return run, text

    def _add(self, token: int) -> str:
        self._tokens_left -= 1
        is_stop = token in self._eos_token_ids or token in self._stop_token_ids
        text = self._held_text
        if not is_stop or self._stops.include_in_text:
            text += self._detokenizer.add(token)
        if is_stop:
            self.finish_reason, self.stop_reason = "stop", None if token in self._eos_token_ids else token
        elif matches := [
            (text.find(stop) + len(stop), -len(stop), stop) for stop in self._stops.strings if stop in text
        ]:
            end, _, stop = min(matches)
            self.finish_reason, self.stop_reason = "stop", stop
            return text[: end if self._stops.include_in_text else end - len(stop)]
        elif self._tokens_left == 0:
            self.finish_reason = "length"
        if self.finish_reason:
            return text + self._detokenizer.flush()
        cut = min((_start_of_partial(text, stop) for stop in self._stops.strings), default=len(text))
        self._held_text = text[cut:]
        return text[:cut]


def _start_of_partial(text: str, stop: str) -> int:
    """Where the longest ending of `text` that could grow into `stop` begins."""
    start = text.find(stop[0])
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
