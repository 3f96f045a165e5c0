"""Harmony's control tokens in a model's tokenizer."""

from collections.abc import Sequence
from typing import NamedTuple

from tokenizers import Tokenizer

from ....kernels.sampling.thinking import NOT_THINKING, Markers

HARMONY_REASONING_PARSER = "openai_gptoss"
# The analysis channel is the thinking.
THINKING_MARKERS = ("<|channel|>analysis<|message|>", "<|end|>")
CONTROL_TOKENS = tuple(f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end", "call", "return"))
# A search for the start of a prompt's last message gives up on a longer header.
_MAX_HEADER_TOKENS = 512


class Harmony(NamedTuple):
    tokenizer: Tokenizer
    start: int
    channel: int
    constrain: int
    message: int
    end: int
    call: int
    return_: int

    @property
    def stop_ids(self) -> frozenset[int]:
        return frozenset((self.call, self.return_))

    @property
    def control_ids(self) -> frozenset[int]:
        return frozenset((self.start, self.channel, self.constrain, self.message, self.end, *self.stop_ids))

    @property
    def markers(self) -> Markers:
        # As a whole, since a tokenizer may put a space before a text's first word.
        start = self.tokenizer.encode(THINKING_MARKERS[0], add_special_tokens=False).ids
        return Markers(start, [self.end], [self.end])

    def open_message(self, prompt_ids: Sequence[int]) -> tuple[Sequence[int], int]:
        """The header of the message that a prompt leaves open, and how many tokens of its text follow."""
        controls = self.control_ids
        last = next((at for at in reversed(range(len(prompt_ids))) if prompt_ids[at] in controls), -1)
        if last < 0 or prompt_ids[last] in (self.end, *self.stop_ids):
            return [], 0
        end = last + 1 if prompt_ids[last] == self.message else len(prompt_ids)
        starts = (at for at in range(last, max(-1, end - _MAX_HEADER_TOKENS), -1) if prompt_ids[at] == self.start)
        return prompt_ids[next(starts, end) : end], len(prompt_ids) - end

    def read_thinking(self, prompt_ids: Sequence[int]) -> tuple[int, bool]:
        """As `PromptThinking.read`."""
        header, num_tokens = self.open_message(prompt_ids)
        text = self.tokenizer.decode(list(header), skip_special_tokens=False)
        return num_tokens if text.endswith(THINKING_MARKERS[0]) else NOT_THINKING, text == "<|start|>assistant"

    def precedes_answer(self, prompt_ids: Sequence[int]) -> bool:
        """Whether the model has yet to write the header of its answer."""
        return prompt_ids[-1] in (self.end, self.call) or self.read_thinking(prompt_ids) != (NOT_THINKING, False)


def find_harmony(tokenizer: Tokenizer) -> Harmony | None:
    token_ids = [found for each in CONTROL_TOKENS if (found := tokenizer.token_to_id(each)) is not None]
    return Harmony(tokenizer, *token_ids) if len(token_ids) == len(CONTROL_TOKENS) else None
