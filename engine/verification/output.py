"""One request's committed output: detokenizes it, and applies the stop rules."""

from tokenizers import Tokenizer

from ..requests.types import Request
from ..text.detokenizer import Detokenizer
from ..text.harmony.channels import ChannelReader
from ..text.harmony.tokens import find_harmony
from .stop_strings import StopStrings

_NOT_FINITE = "the model's logits for this request were not finite. Try dtype bfloat16 or float32."
_NOTHING_LEFT = (
    "no token was left to draw: the request's grammar, allowed_token_ids, bad_words and min_tokens together "
    "forbid them all, or the model's logits were not finite."
)


class CommittedOutput:
    """Takes tokens one at a time, so that speculation stops exactly where plain decoding would."""

    def __init__(self, request: Request, tokenizer: Tokenizer, eos_token_ids: frozenset[int]) -> None:
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None
        self._stops = request.stops
        self._stop_token_ids = frozenset(request.stops.token_ids)
        self._eos_token_ids = frozenset() if request.stops.ignore_eos else eos_token_ids
        self._tokens_left = request.max_len - len(request.prompt_ids)
        requested = request.processing
        self._tokens_before_stops = requested.min_tokens
        has_masks = request.grammar or requested.allowed_ids or requested.bad_words or requested.min_tokens
        self._failure = _NOTHING_LEFT if has_masks else _NOT_FINITE
        self._detokenizer = Detokenizer(tokenizer, request.prompt_ids, request.skip_special_tokens)
        harmony = find_harmony(tokenizer) if request.stops.strings and request.stops.thinking_markers else None
        self._channels = ChannelReader(harmony, request) if harmony else None
        # Harmony's channels show only in the tokens.
        self._strings = StopStrings(request, None if harmony else request.stops.thinking_markers)
        self.commit(request.resume_output_ids)

    def commit(self, sampled: list[int]) -> tuple[list[int], str]:
        """The tokens that the stop rules keep, and the text that can be sent now."""
        text = ""
        for count, token in enumerate(sampled):
            if self.finish_reason:
                return sampled[:count], text
            if token < 0:
                self.finish_reason, self.stop_reason = "error", self._failure
                return sampled[:count], text
            text += self._add(token)
        return sampled, text

    def _add(self, token: int) -> str:
        self._tokens_left -= 1
        self._tokens_before_stops -= 1
        is_stop = token in self._eos_token_ids or token in self._stop_token_ids
        is_last = is_stop or self._tokens_left == 0
        text = self._detokenizer.add(token) if not is_stop or self._stops.include_in_text else ""
        is_answer = True
        if self._channels:
            is_answer = self._channels.is_answering and self._channels.is_text(token)
            self._channels.add(token)
        may_stop = not is_stop and self._tokens_before_stops < 0
        text, stop = self._strings.add(text, is_last, may_stop, is_answer)
        if stop is not None:
            self.finish_reason, self.stop_reason = "stop", stop
            return text
        if is_stop:
            self.finish_reason, self.stop_reason = "stop", None if token in self._eos_token_ids else token
        elif is_last:
            self.finish_reason = "length"
        return text + self._detokenizer.flush() if is_last else text
