"""Gemma 4's markers are special tokens, and its thinking begins with a label."""

import json

from tests.support.chats import TOOLS, says
from tests.support.checkpoints import save_reciting
from tests.support.local_api import run_with_api

THINKING = ["<|turn>model\n", "<|channel>", "thought\n", "Hm.", "<channel|>"]
CALL = ["<|tool_call>", 'call:get_weather{city:<|"|>Rome, ', '"IT"', '<|"|>', "}\n", "<tool_call|>", "<|tool_response>"]
MARKERS = [each for each in THINKING + CALL if each.startswith("<")]
TEMPLATE = "{{ tools }}{{ messages[0].content }}<|turn>model\n{{ tail }}"


def test_thinking_and_a_call(tmp_path):
    async def scenario(api):
        for tail, reasoning in (("", "Hm."), ("<|channel>thought\n", "Hm."), ("<|channel>thought\n<channel|>", None)):
            fields = {"tools": TOOLS[:1], "temperature": 0, "chat_template_kwargs": {"tail": tail}}
            reply = await api.call("POST", "/v1/chat/completions", messages=[says("user", "<|channel>")], **fields)
            message = reply.json()["choices"][0]["message"]
            assert (message.get("reasoning"), message["content"]) == (reasoning, None)
            [function] = [each["function"] for each in message["tool_calls"]]
            assert (function["name"], json.loads(function["arguments"])) == ("get_weather", {"city": 'Rome, "IT"'})

    model = save_reciting(tmp_path, [THINKING + CALL], TEMPLATE, MARKERS)
    parsers = {"tool_call_parser": "gemma4", "reasoning_parser": "gemma4", "enable_auto_tool_choice": True}
    run_with_api(scenario, model, max_model_len=512, **parsers)
