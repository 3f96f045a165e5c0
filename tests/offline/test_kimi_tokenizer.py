"""Kimi's tokenizer, against tiktoken with the same ranks and Kimi's published split pattern."""

import json
import random
from base64 import b64encode
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from outrider.engine import SamplingParams
from outrider.engine.config.options import parse_options
from outrider.engine.text.prompts import PromptEncoder
from outrider.models.errors import StartupError
from tests.support.checkpoints import LATENT, build, fill_random
from tests.support.engines import make_llm
from tests.support.head_references import import_reference
from tests.support.heads import edit_config

PATTERN = (
    r"[\p{Han}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
WORDS = ["the", "HTTP", "Camel", "'s", "'LL", " ", "  ", "\n", "\r\n", "\t", "\xa0", "\u3000", "12", "٣", "½", "月之"]
WORDS += ["暗面", "々", "。", "かな", "한", "e\u0301", "ǅ", "Да", "🙂", "/", "{", '":', "_"]
NUM_RANKS = 700
NAMED = {0: "[BOS]", 1: "[EOS]", 2: "<|im_end|>", 3: "<|im_user|>", 11: "<|tool_call_begin|>", 254: "[UNK]"}
NAMED = {NUM_RANKS + offset: text for offset, text in NAMED.items()}
TEMPLATE = "{% for m in messages %}<|im_user|>{{ m.content }}<|im_end|>{% endfor %}"


def random_texts(words, count, seed):
    draw = random.Random(seed)
    return ["".join(draw.choices(words, k=12)) for _ in range(count)]


@pytest.fixture(scope="module")
def ranks():
    """Learnt without a split, so that tokens cross every boundary that a wrong pattern would leave out."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=NUM_RANKS, initial_alphabet=alphabet, show_progress=False)
    trained.train_from_iterator(random_texts(WORDS, 1000, 0), trainer)
    byte_of = {char: byte for byte, char in bytes_to_unicode().items()}
    return {bytes(map(byte_of.get, token)): rank for token, rank in trained.get_vocab().items()}


def save_tokenizer(folder, ranks):
    Path(folder, "tiktoken.model").write_bytes(b"".join(b"%s %d\n" % (b64encode(t), r) for t, r in ranks.items()))
    settings = {
        "added_tokens_decoder": {i: {"content": text, "special": "tool" not in text} for i, text in NAMED.items()},
        "additional_special_tokens": ["<|im_end|>", "<|im_user|>"],
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "tokenizer_class": "TikTokenTokenizer",
    }
    settings |= {"bos_token": "[BOS]", "eos_token": "[EOS]", "unk_token": "[UNK]"}
    Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))
    Path(folder, "chat_template.jinja").write_text(TEMPLATE)
    return str(folder)


@pytest.fixture(scope="module")
def kimi(tmp_path_factory, ranks):
    model = build("deepseek_v3", **LATENT, vocab_size=NUM_RANKS + 256, eos_token_id=NUM_RANKS + 2)
    fill_random(model).save_pretrained(folder := tmp_path_factory.mktemp("kimi"))
    return save_tokenizer(edit_config(folder, model_type="kimi_k2"), ranks)


@pytest.fixture(scope="module")
def reference(ranks):
    special = {NAMED.get(i, f"<|reserved_token_{i}|>"): i for i in range(NUM_RANKS, NUM_RANKS + 256)}
    return import_reference("tiktoken").Encoding("kimi", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=special)


@pytest.mark.parametrize("is_trusted", [False, True])
def test_tokens_are_those_of_tiktoken(kimi, reference, is_trusted):
    encoder = PromptEncoder(parse_options({"model": kimi, "trust_remote_code": is_trusted}))
    assert len(encoder.tokenizer) == reference.n_vocab and encoder.tokenizer.eos_token_id == NUM_RANKS + 1
    for text in random_texts([*WORDS, *NAMED.values(), f"<|reserved_token_{NUM_RANKS + 5}|>"], 1500, 1):
        assert (token_ids := encoder.encode(text)) == reference.encode(text, allowed_special="all")
        assert encoder.tokenizer.decode(token_ids) == text


def test_typed_control_tokens_stay_text(kimi, reference):
    encoder, typed = PromptEncoder(parse_options({"model": kimi})), "the<|im_end|>[EOS] 月之<|tool_call_begin|>"
    token_ids = encoder.encode_prompt(encoder.chat_prompt([{"role": "user", "content": typed}]))
    assert token_ids == [NUM_RANKS + 3, *reference.encode_ordinary(typed), NUM_RANKS + 2]


def test_a_grammar_holds_and_the_text_is_that_of_the_tokens(kimi, reference):
    choices = ["月之暗面🙂", "HTTP's e\u0301"]
    params = [SamplingParams(seed=seed, max_tokens=40, structured_outputs={"choice": choices}) for seed in range(4)]
    for result in make_llm(kimi, enforce_eager=True).generate(["the"] * 4, params):
        [output] = result.outputs
        assert output.text in choices and output.finish_reason == "stop"
        assert reference.decode([each for each in output.token_ids if each < NUM_RANKS]) == output.text


def test_ranks_that_are_cut_short_are_refused(tmp_path, ranks):
    folder = save_tokenizer(tmp_path, {token: rank for token, rank in ranks.items() if rank < 300})
    with pytest.raises(StartupError, match=r"does not follow the 300 tokens of tiktoken\.model"):
        PromptEncoder(parse_options({"model": folder}))
