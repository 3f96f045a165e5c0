"""Tokens as bytes, for grammars and for naming a token in logprobs."""

import json
from functools import lru_cache

from llguidance import LLTokenizer
from tokenizers import Tokenizer

from ..config.engine_config import EngineConfig
from .harmony.tokens import find_harmony


def describe_within(tokenizer: Tokenizer, vocab_size: int) -> str:
    """As JSON, without added tokens that the model lacks, such as Gemma 3 1B's for images. llguidance refuses those."""
    if tokenizer.get_vocab_size() <= vocab_size:
        return tokenizer.to_str()
    description = json.loads(tokenizer.to_str())
    description["added_tokens"] = [token for token in description["added_tokens"] if token["id"] < vocab_size]
    return json.dumps(description)


@lru_cache(maxsize=1)
def _read_bytes(tokenizer_json: str, vocab_size: int, eos_token_ids: frozenset[int]) -> LLTokenizer | str:
    if not eos_token_ids:
        return "it has no end token"
    try:
        return LLTokenizer(tokenizer_json, n_vocab=vocab_size, eos_token=sorted(eos_token_ids))
    except ValueError as error:
        return str(error)


class Vocabulary:
    def __init__(self, config: EngineConfig) -> None:
        self.tokenizer = Tokenizer.from_str(config.tokenizer_json)
        self.harmony = find_harmony(self.tokenizer)
        # Or the reason why llguidance cannot read this tokenizer; the server then runs without grammars.
        self.for_grammars = _read_bytes(config.tokenizer_json, config.target.spec.vocab_size, config.eos_token_ids)

    def encode(self, text: str) -> list[int]:
        # The batch call releases the GIL.
        return self.tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def bytes_of(self, token_id: int) -> bytes:
        if isinstance(self.for_grammars, str) or self.for_grammars.is_special_token(token_id):
            return self.tokenizer.decode([token_id], skip_special_tokens=False).encode()
        return self.for_grammars.decode_bytes([token_id])

    def text_of(self, token_id: int) -> str:
        """Part of a character is written as OpenAI writes it, so that no two such tokens share a name."""
        raw = self.bytes_of(token_id)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)
