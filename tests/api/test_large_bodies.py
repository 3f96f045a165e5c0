"""What a large body may cost."""

import json
import random
import subprocess
import sys

import pytest

from outrider.deploy.api import routes
from outrider.deploy.api.openai.protocol import ChatBody, CompletionBody
from outrider.deploy.api.responses.body import ResponsesBody
from outrider.deploy.api.server.bodies import parse_body
from outrider.engine import RequestError
from outrider.engine.requests import json_budget
from tests.support.servers import ROOT

QUICK = ["floats", "empty messages", "text and an emoji", "arguments"]


@pytest.mark.parametrize("names", [QUICK, pytest.param([], marks=pytest.mark.slow)], ids=["some", "all"])
def test_the_largest_bad_bodies_are_refused_under_caps_on_cpu_time_and_memory(names):
    command = [sys.executable, ROOT / "benchmarks/bad_bodies.py", "--capped", *names]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(f"{name} " in done.stdout for name in QUICK)


def nodes_of(schema):
    if isinstance(schema, dict):
        yield schema
    if isinstance(schema, dict | list):
        for key, inner in schema.items() if isinstance(schema, dict) else enumerate(schema):
            if key not in ("json_schema_input_schema", "serialization"):
                yield from nodes_of(inner)


@pytest.mark.parametrize("path", routes._BODIES)
def test_every_list_stops_at_its_first_error(path):
    lists = [node for node in nodes_of(routes._BODIES[path].__pydantic_core_schema__) if node.get("type") == "list"]
    assert lists
    assert [node for node in lists if not node.get("fail_fast") and node["items_schema"]["type"] != "any"] == []


def random_json(rng, depth):
    def text():
        return "".join(rng.choices('ab"\\\\{}[]:,.e\nué', k=rng.randrange(12)))

    kind = rng.randrange(4 if depth else 2)
    if kind < 2:
        return text() if kind else rng.randrange(1000)
    inner = [random_json(rng, depth - 1) for _ in range(rng.randrange(1, 6))]
    return inner if kind == 2 else {f"{index}{text()}": each for index, each in enumerate(inner)}


def weight_of(value):
    """By the documented table, from the parsed value. It leaves out the text's own bytes."""
    if isinstance(value, dict):
        return 1024 + sum(192 + weight_of(key) + weight_of(each) + 52 for key, each in value.items()) - 52
    if isinstance(value, list):
        return 128 + sum(weight_of(each) + 52 for each in value) - 52
    return 96 * isinstance(value, str)


def spent(raw):
    budget = json_budget.JsonBudget()
    budget.spend(raw)
    return budget.spent_bytes


@pytest.mark.parametrize("chunk_bytes", [6, 7, 13, 2**16])
def test_the_scan_counts_what_a_parser_builds_wherever_a_chunk_ends(monkeypatch, chunk_bytes):
    monkeypatch.setattr(json_budget, "_CHUNK_BYTES", chunk_bytes)
    factors = [(spent(b'"%sa"' % each) - spent(b'"%s"' % each)) - 1 for each in WIDTHS]
    assert factors == list(WIDTHS.values())
    monkeypatch.setattr(json_budget._Tally, "_text_factor", 0)
    rng = random.Random(0)
    for _ in range(300):
        value = random_json(rng, 4)
        raw = json.dumps(value, ensure_ascii=rng.random() < 0.5).encode()
        assert spent(raw) == len(raw) + weight_of(json.loads(raw)), raw


WIDTHS = {rb"\u0041": 3, rb"\\ud83d": 3, rb"abc\u20ac": 5, "€".encode(): 5, rb"ab\uD83D\uDE42": 9, "🙂".encode(): 9}


def parse(schema, body):
    return parse_body(schema, json.dumps(body).encode())


def test_a_refusal_names_the_limit_and_the_cause():
    with pytest.raises(RequestError, match="limit of 120 MiB, mostly for its JSON objects"):
        parse(ChatBody, {"messages": [{}] * 300_000})


def test_json_inside_strings_shares_one_budget_also_after_translation():
    call = {"type": "function_call", "call_id": "1", "name": "f", "arguments": json.dumps({"a": [{}] * 50_000})}
    body = {"instructions": "a" * 2**20}
    parse(ResponsesBody, body | {"input": [call] * 2}).as_chat([])
    with pytest.raises(RequestError, match=r"tool_calls\.2\.function\.arguments: .* limit of 120 MiB"):
        parse(ResponsesBody, body | {"input": [call] * 3}).as_chat([])


def test_large_requests_of_real_clients_are_accepted():
    prompts = [list(range(50_000, 52_048))] * 1024
    biases = dict.fromkeys(range(1024), -1.5)
    body = parse(CompletionBody, {"prompt": prompts, "logit_bias": biases})
    assert (body.prompt, body.logit_bias) == (prompts, biases)
    properties = {f"p{index}": {"type": "string", "description": "A property. " * 5} for index in range(20)}
    tools = [{"function": {"name": f"f{index}", "parameters": {"properties": properties}}} for index in range(1024)]
    call = {"id": "1", "function": {"name": "f1", "arguments": json.dumps({"p1": "int main() { return 0; }"})}}
    turn = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "🙂 " + "word " * 60}]
    assert len(parse(ChatBody, {"messages": turn * 500, "tools": tools}).tools) == 1024
    assert len(parse(ChatBody, {"messages": turn * 7500, "tools": tools[:50]}).messages) == 15_000
