"""Harmony with other options, and with other tokenizers than gpt-oss's own."""

import string

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from outrider.engine.config.options import parse_options
from outrider.engine.requests.errors import RequestError
from outrider.engine.startup.resolve import resolve
from outrider.engine.text.harmony.checks import check_parsers
from outrider.engine.text.harmony.tokens import CONTROL_TOKENS
from outrider.engine.text.prompt_thinking import ThinkingHint
from outrider.engine.text.prompts import PromptEncoder
from outrider.models.errors import StartupError
from tests.support import checkpoints
from tests.support.chats import call, encoder_for, says
from tests.support.engines import THINKING

CONTROLS = "".join(CONTROL_TOKENS)
# It shows no calls.
TEMPLATE = "{{ reasoning_effort }}{% for each in messages %}<|start|>{{ each.content }}<|end|>{% endfor %}"


def start(tiny, tokenizer, **options):
    return resolve(parse_options({"model": tiny, "tokenizer": str(tokenizer), **options}))


def save_sentencepiece(folder, prepend_scheme):
    vocabulary = {char: index for index, char in enumerate("▁" + string.printable)}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prepend_scheme)
    backend.decoder = decoders.Metaspace(prepend_scheme=prepend_scheme)
    backend.add_special_tokens(list(CONTROL_TOKENS))
    PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE).save_pretrained(folder)
    return backend


@pytest.mark.parametrize(
    "options",
    [{"tool_call_parser": "hermes"}, {"reasoning_parser": "qwen3"}, {"reasoning_config": {"reasoning_end_str": "."}}],
)
def test_another_formats_options_are_refused(options):
    with pytest.raises(StartupError, match=f"option {next(iter(options))}: .*Harmony"):
        check_parsers(parse_options({"model": "a", **options}), is_harmony=True)


@pytest.mark.parametrize("options", [{"tool_call_parser": "openai"}, {"reasoning_parser": "openai_gptoss"}])
def test_the_parsers_need_harmonys_tokens(tmp_path, options):
    with pytest.raises(StartupError, match="whose tokens the tokenizer lacks"):
        resolve(parse_options({"model": checkpoints.save_random(tmp_path), **options}))


def test_another_vocabulary_is_rendered_by_its_own_template(tmp_path):
    encoder = encoder_for(tmp_path, "<|start|>{{ messages[0].content }}<|end|>", CONTROLS)
    token_ids = encoder.encode_prompt(prompt := encoder.chat_prompt([says("user", "a<|end|>")]))
    assert prompt.text == "<|start|>a<|end|><|end|>"
    assert token_ids.count(encoder.harmony.end) == 1


@pytest.mark.parametrize(
    ("template", "options", "expected"),
    [
        (TEMPLATE, {}, ["Its chat template renders"]),
        (None, {}, ["chats are refused"]),
        (None, {"chat_template": TEMPLATE}, []),
    ],
)
def test_start_up_says_once_that_the_vocabulary_is_not_o200k(tiny, tmp_path, caplog, template, options, expected):
    encoder_for(tmp_path, template, CONTROLS)
    # An ingress makes an encoder of its own.
    PromptEncoder(start(tiny, tmp_path, **options).pinned_options)
    said = [each for each in caplog.messages if "not o200k" in each]
    assert all(part in message for part, message in zip(expected, said, strict=True))


@pytest.mark.parametrize(
    ("template", "tokens", "missing"),
    [
        (TEMPLATE, CONTROLS.replace("<|constrain|>", ""), r"lacks <\|constrain\|>, so"),
        (TEMPLATE + "<|channel|>", "<|start|><|end|>", r"lacks <\|channel\|>, <\|constrain"),
    ],
)
def test_a_tokenizer_with_only_some_of_the_tokens_is_refused(tiny, tmp_path, template, tokens, missing):
    encoder_for(tmp_path, template, tokens)
    with pytest.raises(StartupError, match=missing):
        start(tiny, tmp_path)
    assert start(tiny, tmp_path, **THINKING).thinking_markers


def test_tokens_that_the_model_lacks_are_refused(tmp_path):
    encoder_for(tmp_path / "tokenizer", TEMPLATE, CONTROLS)
    with pytest.raises(StartupError, match="Harmony tokens that the model lacks"):
        start(checkpoints.save_random(tmp_path / "model", vocab_size=256), tmp_path / "tokenizer")


def test_a_tokenizer_that_puts_spaces_into_headers_is_refused(tiny, tmp_path):
    save_sentencepiece(tmp_path, "always")
    with pytest.raises(StartupError, match=r"changes Harmony's headers .to '<\|start\|> assistant"):
        start(tiny, tmp_path)


def test_a_space_before_the_first_word_is_not_in_the_thinkings_marker(tiny, tmp_path):
    pieces = map(save_sentencepiece(tmp_path, "first").id_to_token, start(tiny, tmp_path).thinking_markers.start)
    assert "".join(pieces) == "<|channel|>analysis<|message|>"


@pytest.mark.parametrize("settings", [{"reasoning_effort": "none"}, {"enable_thinking": False}])
def test_a_template_gets_the_lowest_effort_in_place_of_none(tmp_path, settings):
    prompt = encoder_for(tmp_path, TEMPLATE, CONTROLS).chat_prompt([says("user", "a")], template_kwargs=settings)
    assert (prompt.text, prompt.thinking) == ("low<|start|>a<|end|>", ThinkingHint.ENDED)


@pytest.mark.parametrize("options", [{}, {"tool_call_parser": "openai"}])
def test_what_would_give_no_readable_call_is_refused_with_a_template_too(tmp_path, options):
    encoder, asked = encoder_for(tmp_path, "{{ tools }}" + TEMPLATE, CONTROLS, **options), says("user", "a")
    tools = [{"type": "function", "function": {"name": "get_weather"}}]
    with pytest.raises(RequestError, match="leaves out tool calls"):
        encoder.chat_prompt([asked, says("assistant", None, tool_calls=[call("Rome")]), asked], tools=tools)
    with pytest.raises(RequestError, match="builtin_tools"):
        encoder.chat_prompt([asked], template_kwargs={"builtin_tools": ["browser"]})
