"""A chat that is tokenized in pieces has the tokens of the whole."""

import random

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, trainers

from outrider.deploy.api import piece_encoder
from outrider.deploy.api.piece_encoder import PieceEncoder

WORDS = ["ab", "abc", "b", "c<", "<", ">", "T", " ", "  ", "\n", "<T>", "<T>", "<t>", "<e>"]
STYLES = {
    "bytes": (None, pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "first": (None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "always": (normalizers.Sequence([normalizers.Strip(), normalizers.Prepend("_")]), None),
}


def turn(**flags):
    return AddedToken("<T>", **{"normalized": False, "special": True, **flags})


def trained(style, added):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer, tokenizer.pre_tokenizer = STYLES[style]
    tokenizer.train_from_iterator(["".join(WORDS)], trainers.BpeTrainer(vocab_size=24, show_progress=False))
    tokenizer.add_tokens(added)
    return tokenizer


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    ("added", "is_cut"),
    [
        ([turn()], True),
        ([turn(rstrip=True), AddedToken("<e>", rstrip=True, single_word=True, normalized=False)], True),
        ([turn(lstrip=True)], False),
        ([turn(single_word=True)], False),
        ([turn(normalized=True, special=False)], False),
        ([turn(), AddedToken("b<", normalized=False)], False),
        ([turn(), AddedToken("<T>b", lstrip=True, normalized=False)], False),
    ],
)
def test_cuts_change_no_token(monkeypatch, style, added, is_cut):
    monkeypatch.setattr(piece_encoder, "_MIN_PIECE_CHARS", 1)
    tokenizer, rng = trained(style, added), random.Random(0)
    encoder = PieceEncoder(tokenizer, "{{ '<T>' + role }}")
    texts = ["".join(rng.choices(WORDS, k=count)) for count in range(200)]
    assert [encoder.encode(text) for text in texts] == [tokenizer.encode(text).ids for text in texts]
    assert (max(len(encoder.cut(text)) for text in texts) > 1) == is_cut


@pytest.mark.parametrize(("num_turns", "num_pieces"), [(8, 1), (20, 3), (1000, 8)])
def test_pieces_are_long_and_few(num_turns, num_pieces):
    encoder = PieceEncoder(trained("bytes", [turn()]), "<T>")
    assert len(encoder.cut(("<T>" + "a" * 997) * num_turns)) == num_pieces
