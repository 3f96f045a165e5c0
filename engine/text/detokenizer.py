"""Incremental detokenization, one token at a time, so that the text does not depend on how steps group tokens."""

from collections.abc import Sequence
from functools import lru_cache

from tokenizers import Tokenizer, decoders

_INCOMPLETE = "\ufffd"
_MAX_CONTEXT_TOKENS = 8
# A longer run of tokens that never ends on a whole character is given up as invalid.
_MAX_WINDOW_TOKENS = 64


@lru_cache(maxsize=2**16)
def _token_text(tokenizer: Tokenizer, token_id: int, skip_special_tokens: bool) -> str:
    return tokenizer.decode([token_id], skip_special_tokens=skip_special_tokens)


class Detokenizer:
    """Decodes a short window, because a token's text can depend on the one before (a leading space, split bytes)."""

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int], skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._skip_special_tokens = skip_special_tokens
        # Byte-level BPE joins its tokens' bytes, so the text after a whole character needs no context.
        self._needs_context = not isinstance(tokenizer.decoder, decoders.ByteLevel)
        self._restart_after(list(prompt_ids[-_MAX_CONTEXT_TOKENS:]))

    def _decode(self, token_ids: list[int]) -> str:
        return self._tokenizer.decode(token_ids, skip_special_tokens=self._skip_special_tokens)

    def _restart_after(self, token_ids: list[int]) -> None:
        """Keeps as context the shortest suffix that decodes to whole characters."""
        self._window: list[int] = []
        self._emitted_chars = 0
        for count in range(1, min(len(token_ids), _MAX_CONTEXT_TOKENS) + 1) if self._needs_context else ():
            text = self._decode(token_ids[-count:])
            if text and _INCOMPLETE not in text:
                self._window, self._emitted_chars = token_ids[-count:], len(text)
                return

    def add(self, token_id: int) -> str:
        if not (self._needs_context or self._window):
            text = _token_text(self._tokenizer, token_id, self._skip_special_tokens)
            if not text.endswith(_INCOMPLETE):
                return text
        self._window.append(token_id)
        text = self._decode(self._window)
        whole = text.rstrip(_INCOMPLETE) if len(self._window) < _MAX_WINDOW_TOKENS else text
        new_text = whole[self._emitted_chars :]
        self._emitted_chars += len(new_text)
        if whole == text and (new_text or len(self._window) >= _MAX_WINDOW_TOKENS):
            self._restart_after(self._window)
        return new_text

    def flush(self) -> str:
        """What is left at the end: a replacement mark for an unfinished character."""
        return self._decode(self._window)[self._emitted_chars :]


def start_of_partial(text: str, marker: str) -> int:
    """Where the longest suffix of `text` that could grow into `marker` begins."""
    start = text.find(marker[0], max(0, len(text) - len(marker)))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return start if start >= 0 else len(text)
