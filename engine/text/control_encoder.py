"""Tokenizes a prompt in which some control tokens must stay plain text.

The real control tokens are replaced by placeholders. The whole prompt then goes through a tokenizer that knows the
placeholders and no control token. Tokenizing piece by piece would give other merges, and a Metaspace prefix for each
piece.
"""

import secrets
from bisect import bisect_right
from itertools import product
from typing import NamedTuple

from tokenizers import AddedToken, Encoding, Tokenizer
from tokenizers.models import WordLevel

from ..requests.errors import RequestError
from .control_marks import PromptText
from .control_tokens import control_tokens

Span = tuple[int, int]
# Yi syllables have no case and no other form, so they pass any normalizer.
_STAND_IN_CHARS = [chr(code) for code in range(0xA000, 0xA400)]
_FLAGS = ("lstrip", "rstrip", "normalized")


class _Found(NamedTuple):
    token_id: int
    start: int
    end: int


class _Replaced:
    """A text with placeholders, and the mapping back to offsets in the original."""

    def __init__(self, text: str, found: list[_Found], stand_ins: dict[int, str]) -> None:
        parts, place = [], 0
        self._ends, self._shifts = list[int](), [0]
        for token_id, start, end in found:
            parts += [text[place:start], stand_ins[token_id]]
            self._shifts.append(self._shifts[-1] + len(stand_ins[token_id]) - (end - start))
            self._ends.append(end + self._shifts[-1])
            place = end
        self.text = "".join([*parts, text[place:]])

    def original_span(self, encoding: Encoding, index: int) -> Span:
        span = encoding.token_to_chars(index) or (0, 0)
        start, end = (place - self._shifts[bisect_right(self._ends, place)] for place in span)
        return start, end


class MaskedEncoder:
    def __init__(self, tokenizer: Tokenizer, markup: str) -> None:
        self._controls = control_tokens(tokenizer, markup)
        added = tokenizer.get_added_tokens_decoder()
        ordinary = {index: token for index, token in added.items() if index not in self._controls}

        # This one finds added tokens by the tokenizer's own rules, and spends no time on the text between them.
        self._finder = Tokenizer(WordLevel({"": 0}, unk_token=""))
        self._finder.normalizer = tokenizer.normalizer
        self._finder.add_tokens(list(added.values()))
        self._finder.encode_special_tokens = tokenizer.encode_special_tokens
        self._found_ids = {self._finder.token_to_id(token.content): index for index, token in self._controls.items()}

        # The model is shared, not copied.
        self._plain = Tokenizer(tokenizer.model)
        for step in ("normalizer", "pre_tokenizer", "post_processor"):
            setattr(self._plain, step, getattr(tokenizer, step))
        by_flags = {flags: _new_placeholder(flags) for flags in product((False, True), repeat=len(_FLAGS))}
        self._plain.add_tokens([*ordinary.values(), *by_flags.values()])
        self._ordinary_ids = {self._plain.token_to_id(token.content): index for index, token in ordinary.items()}
        self._stand_in_ids = {self._plain.token_to_id(token.content) for token in by_flags.values()}
        self._stand_ins = {
            index: by_flags[tuple(getattr(token, flag) for flag in _FLAGS)].content
            for index, token in self._controls.items()
        }
        self._model_control_ids = self._controls.keys() - self._ordinary_ids.keys() - self._stand_in_ids
        self._odd_ids = {*self._ordinary_ids, *self._stand_in_ids, *self._controls}

    def encode(self, prompt: PromptText, add_special_tokens: bool, spans: list[Span] | None = None) -> list[int]:
        """Appends each token's offsets in the prompt's text to `spans`."""
        masked = prompt.masked or prompt.text
        found = self._find(masked)
        replaced, real_ids = _Replaced(prompt.text, found, self._stand_ins), (each.token_id for each in found)
        # The batch calls release the GIL. Only the slower one gives offsets.
        encoding: Encoding = self._plain.encode_batch_fast([replaced.text], add_special_tokens=add_special_tokens)[0]
        if spans is not None or not self._model_control_ids.isdisjoint(encoding.ids):
            encoding = self._plain.encode_batch([replaced.text], add_special_tokens=add_special_tokens)[0]
        token_ids: list[int] = []
        pairs = zip(encoding.ids, encoding.special_tokens_mask, strict=True)
        for index, (token_id, is_added_around) in enumerate(pairs):
            if is_added_around or token_id not in self._odd_ids:
                token_ids.append(token_id)
            elif token_id in self._stand_in_ids:
                token_ids.append(next(real_ids))
            elif token_id in self._ordinary_ids:
                token_ids.append(self._ordinary_ids[token_id])
            else:  # the model made a control token of plain text
                start, end = replaced.original_span(encoding, index)
                is_typed = prompt.text[start:end] != masked[start:end]
                token_ids += self._spell(self._controls[token_id].content) if is_typed else [token_id]
            if spans is not None:
                spans += [replaced.original_span(encoding, index)] * (len(token_ids) - len(spans))
        return token_ids

    def _find(self, text: str) -> list[_Found]:
        encoding, found = self._finder.encode_batch([text], add_special_tokens=False)[0], []
        for finder_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if (token_id := self._found_ids.get(finder_id)) is not None:
                # A match includes the white space that the token strips. Its placeholder strips that again.
                match, content = text[start:end], self._controls[token_id].content
                core = content if content in match else match.strip()
                start += match.index(core)
                found.append(_Found(token_id, start, start + len(core)))
        return found

    def _spell(self, piece: str) -> list[int]:
        """Smaller pieces for a control token that the model made of plain text."""
        model = self._plain.model
        if len(piece) == 1:
            byte_ids = [model.token_to_id(f"<0x{byte:02X}>") for byte in piece.encode()]
            if None in byte_ids:
                raise RequestError(f"the model can read {piece!r} only as a control token. Remove it.", "messages")
            return byte_ids
        token_ids: list[int] = []
        for part in (piece[:1], piece[1:]):
            for token in model.tokenize(part):
                control = self._controls.get(token.id)
                token_ids += self._spell(control.content) if control and control.content in part else [token.id]
        return token_ids


def _new_placeholder(flags: tuple[bool, ...]) -> AddedToken:
    text = "".join(secrets.choice(_STAND_IN_CHARS) for _ in range(12))
    return AddedToken(text, **dict(zip(_FLAGS, flags, strict=True)))
