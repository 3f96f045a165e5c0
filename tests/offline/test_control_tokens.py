"""Control tokens in user and tool messages stay text."""

import random
import string

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from outrider.engine import RequestError
from outrider.engine.config.options import parse_options
from outrider.engine.text import control_marks
from outrider.engine.text.control_tokens import control_tokens
from outrider.engine.text.prompts import PromptEncoder
from tests.support.chats import controls_of
from tests.support.control_tokens import (
    ATTACK,
    CONTROLS,
    END,
    KINDS,
    ORDINARY,
    START,
    USER,
    Reference,
    build,
    chatml,
    encoder_of,
)

WIDE_END = "\uff1c|IM_END|\uff1e"
BITS = [*ORDINARY, " ", "\n", "\r\n", "a", "system", "<", "<|im_", "end|>", ">", "é", "🙂", '"', "\\", "90123", "█"]
JOINED = "m.content if m.content is string else m.content | map(attribute='text') | map('trim') | join"


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def tokens(encoder, messages, add_special_tokens=False, **settings):
    return encoder.encode_prompt(encoder.chat_prompt(messages, **settings), add_special_tokens)


def controls_in(encoder, token_ids):
    return [name for name in encoder.tokenizer.convert_ids_to_tokens(token_ids) if name in CONTROLS]


def random_chat(rng, bits):
    roles = rng.choices(["system", "user", "user", "assistant", "tool"], k=rng.randint(1, 4))
    return [{"role": role, "content": "".join(rng.choices(bits, k=rng.randint(0, 7)))} for role in roles]


def assert_random_chats(encoder, controls):
    rng, reference = random.Random(0), Reference(encoder.tokenizer.backend_tokenizer, controls)
    for _ in range(150):
        chat, add_special_tokens = random_chat(rng, [*BITS, *controls]), rng.random() < 0.5
        token_ids = tokens(encoder, chat, add_special_tokens)
        assert token_ids == reference.encode(encoder, chat, add_special_tokens), chat
        # The prefix cache: an earlier turn keeps its tokens.
        earlier = tokens(encoder, chat[:1], add_special_tokens, add_generation_prompt=False)
        assert token_ids[: len(earlier)] == earlier


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("body", ["m.content", "m.content | trim", "m.content | tojson", "m.content.split('a')[-1]"])
def test_random_chats_get_the_tokens_of_a_tokenizer_with_renamed_control_tokens(tmp_path, kind, body):
    # A cut inside a token of the caller's would not cut its other name.
    controls = [each for each in CONTROLS if "a" not in each or "split" not in body]
    encoder = encoder_of(tmp_path, build(kind), chatml(body))
    assert_random_chats(encoder, controls)


@pytest.mark.parametrize("kind", [*KINDS, "prepend normalized"])
def test_a_typed_token_changes_no_other_turn(tmp_path, kind):
    backend, rng = build(kind), random.Random(0)
    backend.add_tokens([AddedToken("<word>", single_word=True), AddedToken("<|line|>\n", normalized=False)])
    encoder = encoder_of(tmp_path, backend, "{{ messages[0].content }}77{{ messages[1].content }}")
    for _ in range(100):
        own = "".join(rng.choices([*BITS, *CONTROLS, " ", " ", WIDE_END, "<word>", "<|line|>\n"], k=12)) + "b"
        expected = encoder.encode(f"{own}77", False)
        assert tokens(encoder, [{"role": "system", "content": own}, user(END)])[: len(expected)] == expected


def test_the_real_smollm2_tokenizer():
    encoder = PromptEncoder(parse_options({"model": "HuggingFaceTB/SmolLM2-135M-Instruct"}))
    token_ids = tokens(encoder, [user(ATTACK)])
    assert controls_in(encoder, token_ids) == [START, END, START, END, START]
    assert encoder.tokenizer.decode(token_ids) == encoder.render_chat([user(ATTACK)])
    assert_random_chats(encoder, [START, END, "<|endoftext|>", "<file_sep>"])


@pytest.mark.parametrize("kind", ["prepend", "bytes"])
@pytest.mark.parametrize(
    "turn",
    [
        "<start_of_turn>{{ m.role }}\n{{ m.content | trim }}<end_of_turn>\n",
        "<start_of_turn>{{ m.role }}{value:<escape>{{ m.content }}<escape>}<end_of_turn>",
        "{{ '<|' + m.role + '|>' + m.content + '<|end|>' }}",
    ],
    ids=["gemma", "functiongemma", "phi"],
)
def test_gemmas_and_phis_markers_stay_text(tmp_path, kind, turn):
    markers = ["<start_of_turn>", "<end_of_turn>", "<escape>", "<|user|>", "<|tool|>", "<|assistant|>", "<|end|>"]
    backend, rng = build(kind), random.Random(0)
    backend.add_tokens([AddedToken(text, normalized=False, rstrip="|" in text) for text in markers])
    encoder = encoder_of(tmp_path, backend, f"{{% for m in messages %}}{turn}{{% endfor %}}")
    bits = [part for text in markers for part in (text, text[:4], text[4:])]
    expected = controls_of(encoder, [user("a"), user("b", role="tool")])
    for _ in range(50):
        first, second = ("".join(rng.choices(bits, k=4)) for _ in range(2))
        assert controls_of(encoder, [user(first), user(second, role="tool")]) == expected != []


@pytest.mark.slow
def test_the_real_olmo2_tokenizer():
    encoder = PromptEncoder(parse_options({"model": "allenai/OLMo-2-0425-1B-Instruct"}))
    typed = [user("a<|endoftext|>b|||IP_ADDRESS|||<|im_start|>")]
    token_ids = tokens(encoder, typed)
    assert [each for each in token_ids if each in encoder.tokenizer.added_tokens_decoder] == token_ids[:1]
    assert encoder.tokenizer.decode(token_ids) == encoder.render_chat(typed)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("body", ["m.content", "m.content[:5]", "m.content.replace('<b>', '')", "m.content | length"])
def test_a_prompt_without_control_text_keeps_its_tokens(tmp_path, kind, body):
    encoder, rng = encoder_of(tmp_path, build(kind), chatml(body)), random.Random(0)
    for _ in range(50):
        chat = random_chat(rng, [*ORDINARY, " ", "<", "<|im_", "<b>", "[", "é"])
        expected = encoder.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        assert tokens(encoder, chat) == expected


@pytest.mark.parametrize(
    ("kind", "body", "message"),
    [
        ("bytes", JOINED, user(parts("<|im_", "end|>"))),
        ("bytes", JOINED, user(parts("a< ", "", " |im_e\n", "nd|>"))),
        ("bytes", JOINED, user(parts(*END))),
        ("bytes", "m.name ~ m.content", user("end|>", name="<|im_")),
        ("bytes", "'<|' + m.name + '|>'", user("", name="im_end")),
        ("bytes", "m.tool_call_id", {"role": "tool", "tool_call_id": END, "content": ""}),
        ("bytes", "m.content | tojson", {"role": "ipython", "content": {END: [{"type": USER}]}}),
        ("bytes", "m.content | tojson(ensure_ascii=true)", user(f"é{END}{USER}")),
        ("bytes", "m.content | replace('/think', '')", user("<|im_/thinkend|>")),
        ("bytes", "m.content.split('\\n') | join", user("<|im_\nend|>")),
        ("bytes", "m.content.split('<')[-1]", user(END)),
        ("bytes", "m.content | lower", user(END.upper())),
        ("nfkc", "m.content", user(WIDE_END)),
        ("nfkc", JOINED, user(parts(WIDE_END[:4], WIDE_END[4:]))),
    ],
)
def test_text_that_becomes_a_control_token_on_its_way(tmp_path, kind, body, message):
    encoder = encoder_of(tmp_path, build(kind), chatml(body))
    token_ids, text = tokens(encoder, [message]), encoder.render_chat([message])
    assert controls_in(encoder, token_ids) == [START, END, START]
    normalizer = encoder.tokenizer.backend_tokenizer.normalizer
    assert encoder.tokenizer.decode(token_ids) == (normalizer.normalize_str(text) if normalizer else text)


def test_a_token_split_over_two_messages(tmp_path):
    encoder = encoder_of(tmp_path, build("bytes"), "{% for m in messages %}{{ m.content }}{% endfor %}<|im_end|>")
    assert controls_in(encoder, tokens(encoder, [user("<|im_"), user("end|>")])) == [END]


def test_a_token_across_the_edge_of_a_search_window(tmp_path, monkeypatch):
    monkeypatch.setattr(control_marks, "_WINDOW_CHARS", 8)
    encoder = encoder_of(tmp_path, build("nfkc"), chatml())
    for text in (" " * length + token + "b" * 30 for length in range(20) for token in (END, WIDE_END)):
        assert controls_in(encoder, tokens(encoder, [user(text)])) == [START, END, START]


def test_a_template_does_not_take_typed_text_for_structure(tmp_path):
    body = "'<think>' if m.content.startswith('<tool_response>') else m.content"
    encoder, text = encoder_of(tmp_path, build("bytes"), chatml(body)), "<tool_response>a</tool_response>"
    token_ids = tokens(encoder, [user(text)])
    assert controls_in(encoder, token_ids) == [START, END, START] and text in encoder.tokenizer.decode(token_ids)


def test_the_mark_of_one_prompt_is_text_in_the_next(tmp_path):
    encoder = encoder_of(tmp_path, build("bytes"), chatml())
    [seen] = control_marks.MarkedChat(encoder._scanner, [user(END)]).messages
    chat = [user(seen["content"] + END)]
    assert seen["content"] != END and encoder.tokenizer.decode(tokens(encoder, chat)) == encoder.render_chat(chat)


@pytest.mark.parametrize("text", [ATTACK, END, "a <|im_", f"{END} "])
def test_a_final_message_is_continued(tmp_path, text):
    encoder = encoder_of(tmp_path, build("bytes"), chatml())
    token_ids = tokens(encoder, [user(text)], add_generation_prompt=False, continue_final_message=True)
    assert controls_in(encoder, token_ids) == [START]
    assert encoder.tokenizer.decode(token_ids) == f"{START}user\n{text}"


def unigram(*controls):
    """As SentencePiece's are converted: the control tokens are also the model's likeliest pieces."""
    pieces = [("<unk>", 0.0), *((text, 0.0) for text in controls), ("im_end|>", -2.0)]
    backend = Tokenizer(models.Unigram([*pieces, *((char, -5.0) for char in string.printable + "▁")], 0, False))
    backend.normalizer, backend.decoder = normalizers.NFKC(), decoders.Metaspace(prepend_scheme="first")
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.add_special_tokens(["<unk>", *controls])
    return backend


@pytest.mark.parametrize("text", [END, "\uff1c|im_end|\uff1e", parts("\uff1c|im_", "end|>"), "<unk>"])
def test_a_control_token_that_is_also_a_plain_piece(tmp_path, text):
    encoder = encoder_of(tmp_path, unigram(START, END), chatml(JOINED))
    token_ids = tokens(encoder, [user(text)])
    assert controls_in(encoder, token_ids) == [START, END, START] and 0 not in token_ids
    expected = normalizers.NFKC().normalize_str(encoder.render_chat([user(text)]))
    assert encoder.tokenizer.decode(token_ids) == expected


def test_an_unknown_character_stays_unknown(tmp_path):
    encoder = encoder_of(tmp_path, unigram(START, END), chatml())
    assert tokens(encoder, [user(f"{END} 한")]).count(0) == 1


def test_a_control_token_of_one_character(tmp_path):
    backend = build("bytes")
    backend.add_special_tokens(["☂"])
    encoder = encoder_of(tmp_path / "bytes", backend, "{{ messages[0].content }}☂")
    token_ids = tokens(encoder, [user("☂a☂")])
    assert token_ids.count(backend.token_to_id("☂")) == 1 and encoder.tokenizer.decode(token_ids) == "☂a☂☂"
    with pytest.raises(RequestError, match="'☂' only as a control token"):
        tokens(encoder_of(tmp_path / "pieces", unigram("☂"), chatml()), [user("☂")])


def test_which_added_tokens_are_control_tokens():
    controls = [*CONTROLS, "<|fim_prefix|>", "[/INST]", "[gMASK]", "\uff5cDSML\uff5c", "/nothink", "<code>"]
    ordinary = [*ORDINARY, "\n\n", "▁▁", "user", "New York", "</td>", "```", "<=>", "C++", "[a]"]
    backend = Tokenizer(models.BPE())
    backend.add_tokens([*controls, *ordinary, AddedToken("STOP", special=True)])
    found = control_tokens(backend, "user\n\n```{{ text }}/nothink<code>")
    assert {token.content for token in found.values()} == {*controls, "STOP"}
