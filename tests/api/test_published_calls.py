"""What a published chat template writes for a call is what its parser reads."""

import json
from pathlib import Path

import pytest

from outrider.engine.config.tool_parsers import TOOL_PARSERS
from tests.support.answers import calls_of, chat_with, pieces_of, text_of
from tests.support.checkpoints import tokenizer

PUBLISHED = Path(__file__).parents[3] / "shared/data/published"
pytestmark = pytest.mark.skipif(not PUBLISHED.is_dir(), reason="needs ../shared/data/published")

ARGUMENTS = {"text": 'a "b" \\ {[<é🙂\n  c', "zip": "007", "days": 3, "on": True, "tags": ["x"], "more": {"y": None}}
TYPES = {str: "string", int: "integer", bool: "boolean", list: "array", dict: "object"}
PROPERTIES = {key: {"type": TYPES[type(value)], "description": key} for key, value in ARGUMENTS.items()}
TOOLS = {"note": {"type": "object", "properties": PROPERTIES}, "now": {"type": "object", "properties": {}}}
CALLS = [("note", ARGUMENTS), ("now", {})]
JINJA = "chat_template.jinja"
TEMPLATES = [
    ("hermes", "Qwen--Qwen2.5-7B", JINJA),
    ("hermes", "Qwen--Qwen3-8B", "tokenizer_config.json"),
    ("hermes", "Qwen--Qwen3-Next-80B-A3B-Instruct", JINJA),
    ("qwen3_coder", "Qwen--Qwen3-Coder-480B-A35B-Instruct", JINJA),
    ("qwen3_coder", "Qwen--Qwen3.5-35B-A3B", JINJA),
    ("qwen3_xml", "nvidia--Qwen3.6-35B-A3B-NVFP4", JINJA),
    ("qwen3_coder", "nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", JINJA),
    ("qwen3_coder", "nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-FP8", JINJA),
    ("qwen3_coder", "nvidia--NVIDIA-Nemotron-3-Ultra-550B-A55B-BF16", JINJA),
    ("glm45", "zai-org--GLM-4.5", JINJA),
    ("glm45", "zai-org--GLM-4.6", JINJA),
    ("glm47", "zai-org--GLM-5.2-FP8", JINJA),
    ("deepseek_v3", "deepseek-ai--DeepSeek-V3", "vllm_tool_template.jinja"),
    ("deepseek_v3", "deepseek-ai--DeepSeek-R1", "vllm_tool_template.jinja"),
    ("deepseek_v31", "deepseek-ai--DeepSeek-V3.1", JINJA),
    ("deepseek_v31", "deepseek-ai--DeepSeek-V3.1", "vllm_tool_template.jinja"),
    ("deepseek_v32", "deepseek-ai--DeepSeek-V3.2", "llama_cpp_template.jinja"),
    ("kimi_k2", "moonshotai--Kimi-K2-Instruct", JINJA),
    ("llama3_json", "meta-llama--Meta-Llama-3.1-8B", JINJA),
    ("mistral", "mistralai--Mistral-Nemo-Instruct-2407", JINJA),
    ("mistral", "mistralai--Mistral-Small-3.2-24B-Instruct-2506", JINJA),
]
ENDS = ("<|im_end|>", "<|eot_id|>", "<\uff5cend▁of▁sentence\uff5c>", "<eos>")


def reply_by(template, calls):
    """What the template writes after the question, up to the token that ends the turn."""
    functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
    made = [{"id": f"call0000{index}", "type": "function", "function": each} for index, each in enumerate(functions)]
    messages = [{"role": "user", "content": "QUESTION"}, {"role": "assistant", "content": "", "tool_calls": made}]
    declared = [{"name": name, "description": name, "parameters": each} for name, each in TOOLS.items()]
    tools = [{"type": "function", "function": each} for each in declared]
    text = tokenizer().apply_chat_template(messages, tools, chat_template=template, tokenize=False, bos_token="")
    text = text.partition("QUESTION")[2].rstrip()
    return next((text.removesuffix(end) for end in ENDS if text.endswith(end)), text)


@pytest.mark.parametrize(("parser", "model", "file"), TEMPLATES)
def test_a_templates_calls_are_read_back(parser, model, file):
    template = (PUBLISHED / model / file).read_text()
    template = json.loads(template)["chat_template"] if file.endswith(".json") else template
    calls, form = CALLS[:1] if parser == "llama3_json" else CALLS, TOOL_PARSERS[parser]
    text = reply_by(template, calls)
    starts = [text.find(each) for each in (*form.wrappers, *form.openers, form.bare_start) if each and each in text]
    text = text[min(starts) :]
    for reply, is_open in ((text, False), (f"Hm.</think>\n\n{text}", True), (f"Hm.\n{text}", True)):
        pieces = pieces_of(reply, chat_with(TOOLS), parser, "qwen3", is_open=is_open)
        assert (calls_of(pieces), text_of(pieces).strip()) == (calls, "")


def test_the_sample_of_deepseeks_own_encoder_is_read_back():
    folder = PUBLISHED / "deepseek-ai--DeepSeek-V3.2"
    given = json.loads((folder / "encoding_test_input.json").read_text())
    chat = chat_with({each["function"]["name"]: each["function"]["parameters"] for each in given["tools"]})
    made = [call["function"] for message in given["messages"] for call in message.get("tool_calls", ())]
    turns = (folder / "encoding_test_output_vllm_parity.txt").read_text().partition("User\uff5c>")[2].split(ENDS[2])
    found = [call for turn in turns for call in calls_of(pieces_of(turn, chat, "deepseek_v32"))]
    assert found and found == [(each["name"], json.loads(each["arguments"])) for each in made]
