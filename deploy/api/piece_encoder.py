"""Tokenizes a long chat on several cores. An agent sends its whole conversation again in each turn."""

import re
from collections.abc import Iterable

from tokenizers import AddedToken, Tokenizer

# A few milliseconds of work.
_MIN_PIECE_CHARS = 8192
# So that one prompt leaves cores for the engine's processes.
_MAX_PIECES = 8
_MAX_SEARCH_CHARS = 2**18


def _always_splits(token: AddedToken, added: Iterable[AddedToken]) -> bool:
    """Whether the tokenizer finds it wherever it is spelt, whatever comes before it."""
    text = token.content
    if token.normalized or token.lstrip or token.single_word or re.match(r"[\w\s]", text):
        return False
    rests = (
        other.content[start:]
        for other in added
        for start in range(other.content == text, len(other.content))
        if other.content[start] == text[0]
    )
    return not any(rest.startswith(text) or text.startswith(rest) for rest in rests)


class PieceEncoder:
    """A tokenizer first splits a text at its added tokens, so a cut just before one changes no token."""

    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        self._tokenizer, added = tokenizer, tokenizer.get_added_tokens_decoder().values()
        used = [] if tokenizer.encode_special_tokens else [each for each in added if each.content in template]
        texts = [re.escape(each.content) for each in used if _always_splits(each, added)]
        self._boundary = re.compile("|".join(texts)) if texts else None

    def cut(self, text: str) -> list[str]:
        pieces, start, size = [], 0, max(_MIN_PIECE_CHARS, len(text) // _MAX_PIECES + 1)
        # A search holds the GIL, so it looks only so far.
        while self._boundary and (found := self._boundary.search(text, start + size, start + size + _MAX_SEARCH_CHARS)):
            pieces.append(text[start : found.start()])
            start = found.start()
        return [*pieces, text[start:]]

    def encode(self, text: str) -> list[int]:
        """Without the special tokens that the tokenizer would put around it."""
        token_ids: list[int] = []
        for encoding in self._tokenizer.encode_batch_fast(self.cut(text), add_special_tokens=False):
            token_ids += encoding.ids
        return token_ids
