"""Launch scripts as they are written for vLLM."""

import json
import os
import shlex

import pytest

from tests.offline.test_thinking import END, SAMPLED, SCRIPTS, START
from tests.support import heads
from tests.support.checkpoints import COUNTING, encode
from tests.support.drills import batch_of, complete
from tests.support.engines import make_llm, tokens_of
from tests.support.fp8 import by_block, save_fp8
from tests.support.newer_families import save_scripted_with_head, save_with_head
from tests.support.servers import OUTRIDER, free_port, running

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "description": "Weather now", "parameters": CITY}}]
GLM_FLAGS = """
    --speculative-config.method mtp --speculative-config.num_speculative_tokens 1 --tensor-parallel-size 2
    --kv-transfer-config '{"kv_connector": "NixlConnector", "kv_role": "kv_both",
                           "kv_connector_extra_config": {"enforce_handshake_compat": false}}'
    --tool-call-parser glm47 --reasoning-parser glm45 --enable-auto-tool-choice --chat-template-content-format=string
    --enable-prompt-tokens-details --served-model-name team/glm --trust-remote-code --shutdown-timeout 20
    --fingerprint-mode none
"""


def launch(model, flags, folder):
    port, env = free_port(), os.environ | {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())}
    command = [*OUTRIDER, "serve", model, "--port", str(port), *shlex.split(flags)]
    return running(command, port, folder, timeout_s=600, env=env)


def save_glm_5_in_fp8(folder):
    # Each rank's part is whole blocks of 128.
    sizes = {"num_attention_heads": 16, "num_key_value_heads": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
    sizes |= {"intermediate_size": 256, "moe_intermediate_size": 256}
    return save_fp8(save_scripted_with_head("glm-5", folder / "source", **sizes), folder, by_block(128, 128))[0]


@pytest.mark.parametrize("save", [heads.save_scripted_mtp, save_glm_5_in_fp8], ids=["glm-4.5", "glm-5-fp8"])
def test_a_glm_with_all_its_usual_flags(save, tmp_path):
    with launch(save(tmp_path / "glm"), GLM_FLAGS, tmp_path) as server:
        asked = {"model": "team/glm", "messages": [{"role": "user", "content": "Use get_weather. " * 4}]}
        create = server.openai.chat.completions.create
        first, second = (create(**asked, tools=TOOLS, temperature=0) for _ in range(2))
        assert first.choices[0].message.content == second.choices[0].message.content == COUNTING
        assert second.usage.prompt_tokens_details.cached_tokens > 0 and second.system_fingerprint is None
        # These steer the scripted model past its thinking, and to the shortest call.
        brief = {str(encode(each)[0]): bias for each, bias in zip('["]}:{', (3, 8, 6, 6, 5, 5), strict=True)}
        called = create(**asked, tools=TOOLS, tool_choice="required", temperature=0, logit_bias=brief, max_tokens=99)
        [call] = called.choices[0].message.tool_calls
        assert call.function.name == "get_weather" and "city" in json.loads(call.function.arguments)


def test_nemotron_with_five_drafts_keeps_a_thinking_budget(tmp_path):
    drafts = {"method": "mtp", "num_speculative_tokens": 5, "enable_adaptive_verification": False}
    markers = {"reasoning_start_str": START, "reasoning_end_str": END}
    flags = shlex.join(["--speculative-config", json.dumps(drafts), "--reasoning-config", json.dumps(markers)])
    with launch(save_scripted_with_head("nemotron", tmp_path / "model", SCRIPTS), flags, tmp_path) as server:
        for budget in (0, 3, 20):
            reply = server.http.post(
                "/v1/completions", json={"prompt": START, "thinking_token_budget": budget, **SAMPLED}
            )
            assert reply.raise_for_status().json()["choices"][0]["text"] == "~" * budget + END + "XYZ"
        assert server.metrics()["accepted_tokens_per_pos/4"] > 0


def test_qwen3_5_on_two_ranks_equals_one(tmp_path):
    model, batch = save_with_head("qwen3.5-moe", tmp_path / "model"), batch_of(4, 24)
    flags = "-tp 2 --speculative-config.method mtp --speculative-config.num_speculative_tokens 2"
    with launch(model, flags, tmp_path) as server:
        assert complete(server, *batch) == tokens_of(make_llm(model).generate(*batch))


def test_real_granite_calls_a_tool_and_reads_its_result(tmp_path):
    flags = "--enable-auto-tool-choice --tool-call-parser granite --max-model-len 1K --spec-method suffix"
    with launch("ibm-granite/granite-3.1-1b-a400m-instruct", flags, tmp_path) as server:

        def ask(messages, **fields):
            create = server.openai.chat.completions.create
            return create(model="", messages=messages, tools=TOOLS, temperature=0, max_tokens=60, **fields).choices[0]

        question = [{"role": "user", "content": "What is the weather in Oslo?"}]
        for choice in ("required", "auto"):
            [call] = (message := ask(question, tool_choice=choice).message).tool_calls
            assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Oslo"})
        result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17}'}
        assert "17" in ask([*question, message, result]).message.content
