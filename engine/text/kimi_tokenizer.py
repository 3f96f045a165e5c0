"""Kimi's tokenizer as a fast one. It is published as tiktoken ranks, with remote code that holds its split pattern."""

from base64 import b64decode
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter

KIMI_CLASS = "TikTokenTokenizer"
_NUM_RESERVED_IDS = 256
_NAMES = ("bos_token", "eos_token", "unk_token", "pad_token")
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_PIECES = (
    r"[\p{Han}]+",
    f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
    f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)


class _Converter(TikTokenConverter):
    @staticmethod
    def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
        """tiktoken's own reader keeps a copy for each path, and would miss a change of the file."""
        lines = filter(None, Path(tiktoken_url).read_bytes().splitlines())
        return {b64decode(token, validate=True): int(rank) for token, rank in map(bytes.split, lines)}


def load_kimi_tokenizer(folder: Path, settings: dict[str, Any]) -> Any:
    """`settings` are those of tokenizer_config.json."""
    if (folder / "tokenizer.json").exists():
        return PreTrainedTokenizerFast.from_pretrained(folder)
    backend = _Converter(str(folder / "tiktoken.model"), "|".join(_PIECES)).converted()
    _add_reserved_ids(backend, {int(index): token for index, token in settings.get("added_tokens_decoder", {}).items()})
    # `from_pretrained` would convert the ranks again, with another pattern.
    template = folder / "chat_template.jinja"
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=template.read_text(encoding="utf-8") if template.exists() else settings.get("chat_template"),
        **{key: each["content"] if isinstance(each, dict) else each for key in _NAMES if (each := settings.get(key))},
    )


def _add_reserved_ids(backend: Tokenizer, named: dict[int, dict[str, Any]]) -> None:
    """The config names only some. A token gets the next free id, so the gaps must be filled."""
    first = backend.get_vocab_size()
    ids = range(first, first + _NUM_RESERVED_IDS)
    if outside := sorted(named.keys() - ids):
        raise ValueError(f"added token {outside[0]} does not follow the {first} tokens of tiktoken.model")
    tokens = (named.get(index, {"content": f"<|reserved_token_{index}|>"}) for index in ids)
    backend.add_tokens(
        [AddedToken(each["content"], normalized=False, special=each.get("special", True)) for each in tokens]
    )
