import random
from array import array

import pytest
from tokenizers import Tokenizer, decoders, models

from outrider.engine.drafting.ngram import look_up
from outrider.engine.requests.types import Request, Sampling, StopRules
from outrider.engine.text.detokenizer import Detokenizer
from outrider.engine.verification.output import CommittedOutput
from tests.support.checkpoints import COUNTING, VOCAB_SIZE, encode, tokenizer


def detokenize(backend, prompt_ids, token_ids):
    detokenizer = Detokenizer(backend, prompt_ids, skip_special_tokens=True)
    return "".join(map(detokenizer.add, token_ids)) + detokenizer.flush()


@pytest.mark.parametrize("seed", range(20))
def test_deltas_join_to_the_whole_text_even_for_invalid_bytes(seed):
    backend, token_ids = tokenizer().backend_tokenizer, random.Random(seed).choices(range(VOCAB_SIZE), k=200)
    assert detokenize(backend, encode("é"), token_ids) == backend.decode(token_ids)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("skips_special", [True, False])
def test_byte_level_tokens_give_the_same_deltas_without_their_context(seed, skips_special):
    backend, chance = tokenizer().backend_tokenizer, random.Random(seed)
    token_ids = [*chance.choices(range(VOCAB_SIZE), k=100), *encode("a한🙂 é")]
    ours, windowed = (Detokenizer(backend, encode("한")[: 1 + seed % 3], skips_special) for _ in range(2))
    assert not ours._needs_context
    windowed._needs_context = True
    assert [ours.add(token) for token in token_ids] == [windowed.add(token) for token in token_ids]


def test_a_sentencepiece_tokenizer_keeps_its_spaces_and_bytes():
    pieces = ["<s>", "▁Hello", "▁world", "▁", "<0xED>", "<0x95>", "<0x9C>"]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [], byte_fallback=True))
    backend.add_special_tokens(["<s>"])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    assert detokenize(backend, [1, 0], [2, 3, 4, 5, 6, 4, 5, 6, 0, 2]) == " world 한한 world"
    assert detokenize(backend, [4, 5, 6] * 3, [4, 5, 6, 2]) == "한 world"


def test_a_resumed_request_sends_exactly_the_text_that_was_not_sent():
    token_ids = encode("one한 two threx🙂 " + COUNTING)

    def transcript(resumed):
        request = Request("a", [5], 99, Sampling(0), StopRules(["two three"]), resume_output_ids=resumed)
        return CommittedOutput(request, tokenizer().backend_tokenizer, frozenset())

    for cut in range(len(token_ids) - 10):
        before, after = transcript([]).commit(token_ids[:cut]), transcript(token_ids[:cut]).commit(token_ids[cut:])
        assert before[1] + after[1] == "one한 two threx🙂 one "


@pytest.mark.parametrize(
    ("history", "sizes", "drafts"),
    [
        ([1, 2, 3, 4, 5, 1, 2], (2, 2), [3, 4, 5]),
        ([1, 2, 7, 9, 2, 8, 1, 2], (1, 2), [7, 9, 2]),
        ([2, 7, 2, 8, 6, 2], (1, 3), [8, 6, 2]),
        ([5, 6, 5, 6], (2, 2), [5, 6, 5]),
        ([2, 7, 1, 2], (2, 3), []),
        ([1], (1, 1), []),
        # The bytes of 1 also appear across the boundary of 256 and 0.
        ([256, 0, 9, 1], (1, 1), []),
        ([1, 4, 256, 0, 1], (1, 1), [4, 256, 0]),
    ],
)
def test_lookup_continues_the_latest_longest_match(history, sizes, drafts):
    assert look_up(array("i", history), *sizes, 3).token_ids == drafts
