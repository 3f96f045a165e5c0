"""Codex CLI and Claude Code, as npm has them, against a scripted model. `make tools` installs them."""

import json
import re
import sys
from pathlib import Path

import pytest

from tests.support.checkpoints import COUNTING, save_reciting
from tests.support.confined import run_confined
from tests.support.servers import OUTRIDER, free_port, running

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
AGENTS = Path(sys.prefix) / "agents" / "node_modules" / ".bin"
KEY, NOTE, CONTEXT = "sesame-91", "The gate code is 4172.", 65536
PATCH = '*** Begin Patch\n*** Add File: made.txt\n+"é" \\ 1\n*** End Patch\n'
# Each task is the calls that the model makes, one in each reply.
TASKS = {
    "task-shell": [("goals__get_goal", {}), ("exec_command", {"cmd": "cat note.txt"})],
    "task-patch": [("apply_patch", {"input": PATCH}), ("exec_command", {"cmd": "cat ./note.txt"})],
    "task-bash": [("ToolSearch", {"query": "select:NotebookEdit"}), ("Bash", {"command": "cat note.txt"})],
}
# Like Qwen3.5's, it allows one system message. Its last token picks the reply, and only the note leads to an answer.
# It shortens texts, since our tokenizer is small and Claude Code compacts a prompt that fills half of the context.
TEMPLATE = (
    "{% for tool in tools or [] %}{{ (tool | tojson)[:300] }}{% endfor %}"
    "{% set seen = namespace(task='', results=0, last='') %}{% for m in messages %}"
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('a system message must come first') }}{% endif %}"
    "{% for task in TASKS if task in m.content %}{% set seen.task = task %}{% endfor %}"
    "{% if m.role == 'tool' %}{% set seen.results = seen.results + 1 %}{% set seen.last = m.content %}{% endif %}"
    "|{{ m.role }}:{{ m.reasoning_content }}:{{ m.content[:9000] }}{{ m.tool_calls | default('') | tojson }}"
    "{% endfor %}{% if NOTE in seen.last %}>{% elif seen.task %}<{{ seen.task }}:{{ seen.results }}>{% endif %}"
)
CODEX_CONFIG = """\
model = "{model}"
model_provider = "outrider"
model_context_window = {context}

[model_providers.outrider]
name = "Outrider"
base_url = "http://127.0.0.1:{port}/v1"
env_key = "OUTRIDER_API_KEY"
wire_api = "responses"
"""
# Codex offers its custom tool only to a model that it knows.
KNOWN_TO_CODEX = "gpt-5.5"


def script(task, step, name, arguments):
    """No text may stand twice, so white space tells equal endings apart."""
    call = json.dumps({"name": name, "arguments": arguments})
    thought = f"<think>Step {step} of {task}.</think>"
    return [
        f"<{task}:{step}>",
        thought + f"<tool_call>{call[:-9]}",
        f"{call[-9:]}</tool_call>{' ' * len(task)}" + "\n" * step,
    ]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    scripts = [script(task, step, *call) for task, calls in TASKS.items() for step, call in enumerate(calls)]
    template = TEMPLATE.replace("TASKS", json.dumps(list(TASKS))).replace("NOTE", json.dumps(NOTE))
    model, port = save_reciting(tmp_path_factory.mktemp("model"), scripts, template), free_port()
    flags = f"{model} --port {port} --served-model-name m {KNOWN_TO_CODEX} --api-key {KEY} --max-model-len {CONTEXT}"
    flags += " --spec-method ngram --spec-tokens 3 --num-gpu-blocks-override 8192 --enable-prompt-tokens-details"
    flags += " --enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3"
    with running([*OUTRIDER, "serve", *flags.split()], port, tmp_path_factory.mktemp("server")) as started:
        yield started
    assert "Traceback" not in started.log.read_text()


def run_agent(server, tmp_path, command, settings):
    (folder := tmp_path / "project").mkdir()
    (folder / "note.txt").write_text(NOTE)
    outcome = run_confined([AGENTS / command[0], *command[1:]], server.port, tmp_path / "home", folder, settings)
    assert outcome.status == 0, outcome.stdout + outcome.stderr
    # Both agents send a request again, with less in it, after a 400.
    assert '"status": 400' not in server.log.read_text()
    sent, answered = (b"".join(each[side] for each in outcome.connections).decode() for side in (0, 1))
    return outcome.stdout, sent, answered


def run_codex(server, tmp_path, model, task):
    (config := tmp_path / "home" / ".codex").mkdir(parents=True)
    (config / "config.toml").write_text(CODEX_CONFIG.format(model=model, context=CONTEXT, port=server.port))
    # Its own sandbox cannot be set up inside ours.
    command = ["codex", "exec", "--skip-git-repo-check", "--sandbox", "danger-full-access", f"Do {task}."]
    return run_agent(server, tmp_path, command, {"OUTRIDER_API_KEY": KEY})


def test_codex_calls_a_function_and_a_tool_in_a_namespace(server, tmp_path):
    printed, sent, answered = run_codex(server, tmp_path, "m", "task-shell")
    assert printed.strip() == COUNTING.strip()
    assert '"name":"get_goal","namespace":"goals"' in answered and "unsupported call" not in sent


def test_codex_calls_a_custom_tool(server, tmp_path):
    printed, _, _ = run_codex(server, tmp_path, KNOWN_TO_CODEX, "task-patch")
    assert printed.strip() == COUNTING.strip()
    assert (tmp_path / "project" / "made.txt").read_text() == '"é" \\ 1\n'


def test_claude_code_loads_a_tool_and_runs_a_command(server, tmp_path):
    (tmp_path / "home").mkdir()
    settings = {"ANTHROPIC_BASE_URL": f"http://127.0.0.1:{server.port}", "ANTHROPIC_AUTH_TOKEN": KEY}
    settings |= {f"ANTHROPIC_DEFAULT_{size}_MODEL": "m" for size in ("OPUS", "SONNET", "HAIKU")}
    settings |= {"ANTHROPIC_MODEL": "m", "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(CONTEXT), "ENABLE_TOOL_SEARCH": "true"}
    settings |= {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
    printed, sent, answered = run_agent(
        server, tmp_path, ["claude", "-p", "Do task-bash.", "--allowedTools", "Bash"], settings
    )
    assert printed.strip() == COUNTING.strip()
    assert "x-anthropic-billing-header" in sent and '"type":"tool_reference"' in sent
    # The last request adds only a call and its result to the one before.
    [*_, (fresh, cached)] = re.findall(
        r'"input_tokens":(\d+),"output_tokens":\d+,"cache_read_input_tokens":(\d+)', answered
    )
    assert int(cached) > 10 * int(fresh)
