"""The real coordinator and two schedulers on a fake clock, around ranks whose step takes as long as the slowest's."""

import dataclasses
from collections import deque
from dataclasses import replace

import pytest

from outrider.engine.config.engine_config import EngineConfig, ModelSource
from outrider.engine.config.options import parse_options
from outrider.engine.config.parallel import COORDINATOR, SCHEDULER, TARGET, ActorId
from outrider.engine.messages import DECODING, Commit, Submit
from outrider.engine.requests.types import Request, Sampling
from outrider.engine.role import Epoch, RoleContext
from outrider.engine.scheduling.prefill_budget import MIN_CHUNK_TOKENS, PrefillCost
from outrider.engine.startup.assembly import create_role
from outrider.engine.startup.sources import read_model
from outrider.engine.supervision.board import StatusBoard
from tests.support.servers import ROOT
from tests.support.threaded import layout

SHAPE = ROOT / "benchmarks/shapes/deepseek-v3-cut"
DECODE_S, TOKEN_S, PROMPT_TOKENS = 0.04, 1e-4, 30_000
# Attention costs as much as the rest at this position. The scheduler's own guess is about 4,400.
EVEN_POSITION = 3000


@pytest.fixture(scope="module")
def spec():
    return read_model(parse_options({"model": str(SHAPE)}), str(SHAPE), SHAPE, {})[1]


def run_prompt(spec, has_decoder=True, graph_sizes=(), pause_s=0.0, **given):
    """Group 1 gets one long prompt. Returns each of its chunks' tokens, the step's time, and whether it was a graph."""
    options = parse_options({"model": "m", **layout(dp=2, ep=True), **given})
    config = EngineConfig(options, ModelSource(spec, None, 2**15), None, "cuda", "", 8192, 2, (), frozenset(), "")
    mail, plans, chunks, now_s = deque(), [deque(), deque()], [], 0.0
    context = (lambda *sent: mail.append(sent), StatusBoard(), lambda: now_s)
    actor_ids = (ActorId(SCHEDULER, 0), ActorId(SCHEDULER, 1), ActorId(COORDINATOR))
    roles = {
        each: create_role(replace(config, graph_sizes=graph_sizes), RoleContext(each, *context)) for each in actor_ids
    }
    for role in roles.values():
        role.start(Epoch(0, 5000))

    def submit(dp_rank, length, max_len):
        mail.append((actor_ids[dp_rank], Submit(0, Request(str(dp_rank), [1] * length, max_len, Sampling(0)), "")))

    def step():
        nonlocal now_s
        while mail:
            while mail:
                to, message = mail.popleft()
                if to.role == TARGET:
                    plans[to.dp_rank].append(message)
                elif to in roles:
                    roles[to].deliver(message)
            for role in roles.values():
                role.tick()
        both, took_s = [each.popleft() for each in plans], DECODE_S
        for entry in (entry for entry in both[1].entries if entry.start != DECODING):
            took_s += TOKEN_S * entry.num_tokens * (1 + (entry.start + entry.num_tokens / 2) / EVEN_POSITION)
            chunks.append((entry.num_tokens, took_s, both[1].header.use_graph))
        now_s += took_s + pause_s * (len(chunks) == 10)
        for scheduler, plan in zip(actor_ids, both, strict=False):
            mail.append((scheduler, Commit(0, plan.header.step, [[1] * each.samples for each in plan.entries], [])))

    if has_decoder:
        submit(0, 1, 2**15)
        for _ in range(5):
            step()
    submit(1, PROMPT_TOKENS, PROMPT_TOKENS + 1)
    while sum(tokens for tokens, *_ in chunks) < PROMPT_TOKENS:
        step()
    return chunks


@pytest.mark.parametrize("limit_ms", [50, 100, 400])
def test_a_long_prompt_adds_about_the_limit_to_each_step(spec, limit_ms):
    chunks = run_prompt(spec, graph_sizes=(1, 1024), max_prefill_step_ms=limit_ms)
    added_ms = [1000 * (took_s - DECODE_S) for _, took_s, _ in chunks]
    # The first three chunks are planned before any has been timed.
    assert max(added_ms[3:]) < 1.15 * limit_ms and min(added_ms[-10:-1]) > 0.85 * limit_ms
    assert all(is_graph for *_, is_graph in chunks)


def test_a_prompt_is_not_cut_short_while_nothing_decodes(spec):
    assert [tokens for tokens, *_ in run_prompt(spec, False, (1, 1024))] == [8192] * 3 + [5424]


def test_a_prompt_advances_under_any_limit(spec):
    assert {tokens for tokens, *_ in run_prompt(spec, max_prefill_step_ms=0.001)[3:-1]} == {MIN_CHUNK_TOKENS}


def test_under_a_huge_limit_only_the_graphs_bound_a_chunk(spec):
    assert {tokens for tokens, *_ in run_prompt(spec, graph_sizes=(1, 1024), max_prefill_step_ms=1e304)[:-1]} == {1024}


def test_one_long_pause_does_not_starve_the_prompt(spec):
    usual, paused = (len(run_prompt(spec, graph_sizes=(1, 1024), pause_s=each)) for each in (0, 20))
    assert usual < paused < usual + 5


@pytest.mark.parametrize(("start", "num_tokens"), [(0, 1), (0, 8192), (100_000, 17)])
def test_the_tokens_within_a_cost_invert_it(spec, start, num_tokens):
    costs = PrefillCost(spec)
    assert costs.tokens_within(costs.of(start, num_tokens + 0.5), start) == num_tokens


def one_group(name, device="cuda", **given):
    folder = ROOT / "benchmarks/shapes" / name
    options = parse_options({"model": str(folder), **given})
    source = ModelSource(read_model(options, str(folder), folder, {})[1], None, 2**15)
    config = EngineConfig(options, source, None, device, "bfloat16", 8192, 1, (), frozenset(), "")
    return config.with_default_num_seqs(256)


def first_mixed_plan(config, num_decoding, prompts):
    """The plan after `prompts`, which are lengths, have come to a group whose other requests all decode."""
    plans, actor_id = [], ActorId(SCHEDULER)
    context = RoleContext(actor_id, lambda to, message: to.role == TARGET and plans.append(message), StatusBoard())
    scheduler = create_role(config, context)
    scheduler.start(Epoch(0, 20_000))
    for number, length in enumerate([2] * num_decoding + prompts):
        if number == num_decoding > 0:
            scheduler.tick()
            scheduler.deliver(Commit(0, 0, [[1]] * num_decoding, []))
        scheduler.deliver(Submit(0, Request(str(number), [number] * length, length + 9, Sampling(0)), ""))
    scheduler.tick()
    return plans[-1]


@pytest.mark.parametrize(
    ("name", "device", "num_decoding", "num_prompts", "rows"),
    [
        ("llama-3.1-8b", "cuda", 0, 1, 8192),
        ("llama-3.1-8b", "cuda", 31, 1, 512),
        ("llama-3.1-8b", "cuda", 250, 1, 512),
        ("llama-3.1-8b", "cuda", 28, 4, 1280),
        ("llama-3.1-8b", "cuda", 4, 4, 8192),
        ("qwen3-30b-a3b", "cuda", 31, 1, 1024),
        ("llama-3.1-8b", "cpu", 31, 1, 8192),
    ],
)
def test_chunks_beside_decoding_requests_grow_with_the_queue(name, device, num_decoding, num_prompts, rows):
    plan = first_mixed_plan(one_group(name, device), num_decoding, [9000] * num_prompts)
    assert sum(entry.start == DECODING for entry in plan.entries) == num_decoding
    assert sum(entry.num_tokens for entry in plan.entries) == rows


@pytest.mark.parametrize(
    ("name", "length", "given", "uses_graph"),
    [
        ("deepseek-v3-cut", 1024, {}, False),
        ("deepseek-v3-cut", 300, {}, True),
        ("deepseek-v3-cut", 1024, {"tensor_parallel_size": 8}, True),
        ("deepseek-v3-cut", 1024, {"batch_invariant": True}, True),
        ("llama-3.1-8b", 1024, {}, True),
    ],
)
def test_mla_leaves_its_graphs_only_where_expanding_pays(name, length, given, uses_graph):
    config = one_group(name, **given)
    # With DeepSeek's own 128 heads, a chunk that fits a graph has enough scores only after some context.
    wider = dataclasses.replace(config.target, spec=dataclasses.replace(config.target.spec, num_heads=256))
    assert first_mixed_plan(dataclasses.replace(config, target=wider), 0, [length]).header.use_graph == uses_graph
