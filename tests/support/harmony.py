"""A tokenizer like gpt-oss's, a scripted model that writes Harmony, and the Harmony library as the reference."""

import gzip
import os
import sys
import tempfile
from base64 import b64decode
from functools import cache
from pathlib import Path
from unittest import mock

import torch
from openai_harmony import load_harmony_encoding
from tokenizers import AddedToken
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter

from tests.support.checkpoints import build

_VOCABULARY = Path(sys.prefix) / "references/bpe_openai/data/o200k_base.tiktoken.gz"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = [
    rf"[^\r\n\p{{L}}\p{{N}}]?{letters}(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    for letters in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")
]
_PATTERN = "|".join([*_WORDS, r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"])
_SPECIAL_IDS = range(199_998, 200_019)
# Each token's successors, the likeliest first. Under SCRIPTED's penalty, a token's second use takes the second.
_SUCCESSORS = {
    "assistant": ["<|channel|>"],
    "<|channel|>": ["analysis", "final", "comment"],
    "analysis": ["<|message|>"],
    "final": ["<|message|>"],
    "<|message|>": ["Think", "Hello", '{"'],
}
_CHAINS = [
    "Think of it<|end|><|start|>assistant",
    "Hello, this is all<|return|>",
    "commentary to=functions.weather <|constrain|>json<|message|>",
    '{"city":"Paris"}<|call|>',
]
SCRIPTED = {"temperature": 0, "frequency_penalty": 2}


@cache
def reference():
    """The library with OpenAI's vocabulary file, whose hash it checks."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, TIKTOKEN_ENCODINGS_BASE=folder):
        Path(folder, "o200k_base.tiktoken").write_bytes(gzip.decompress(_VOCABULARY.read_bytes()))
        return load_harmony_encoding("HarmonyGptOss")


def tokens_of(text):
    return reference().encode(text, allowed_special="all")


def calling():
    """The fields under which the scripted model calls `weather` after its thinking."""
    return SCRIPTED | {"logit_bias": {str(tokens_of(text)[0]): 0.75 for text in ("comment", '{"')}}


@cache
def tokenizer():
    """Converted by transformers, as the published one was."""
    lines = gzip.decompress(_VOCABULARY.read_bytes()).splitlines()
    ranks = {b64decode(piece): int(rank) for piece, rank in map(bytes.split, lines)}
    with mock.patch.object(TikTokenConverter, "load_tiktoken_bpe", return_value=ranks):
        backend = TikTokenConverter(pattern=_PATTERN).converted()
    backend.add_special_tokens([AddedToken(reference().decode([each]), normalized=False) for each in _SPECIAL_IDS])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|return|>")


@torch.no_grad()
def save_harmony_model(folder):
    """A real model that is a table of successors. Its config names no end token of Harmony's."""
    table = {tokens_of(text)[0]: [tokens_of(each)[0] for each in after] for text, after in _SUCCESSORS.items()}
    for chain in map(tokens_of, _CHAINS):
        table |= {token: [chain[at + 1]] for at, token in enumerate(chain[:-1])}
    sizes = {"vocab_size": _SPECIAL_IDS.stop, "hidden_size": 36, "max_position_embeddings": 4096}
    model = build("llama", num_hidden_layers=1, eos_token_id=199_999, **sizes)
    layer, embedding, head = model.model.layers[0], model.model.embed_tokens.weight, model.lm_head.weight
    for weight in (layer.self_attn.o_proj.weight, layer.mlp.down_proj.weight, embedding, head):
        weight.zero_()
    for slot, (token, successors) in enumerate(table.items()):
        embedding[token, slot] = 1
        # The final norm multiplies by 6.
        head[successors, slot] = torch.tensor([21, 20, 19.5][: len(successors)]) / 6
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)
