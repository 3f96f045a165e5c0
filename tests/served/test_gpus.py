"""Two ranks over NCCL, with graphs and running a step ahead. `make test-multi-gpu` runs these."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from outrider import LLM, SamplingParams
from outrider.actors.placement import SHARE_GPU_VARIABLE
from tests.support.drills import LONG_CONTEXT, WAVES, batch_of, complete, drill, drilled_options, inject, run_wave
from tests.support.engines import generate_counted, make_llm, random_prompt, tiny_options, tokens_of
from tests.support.newer_families import save_with_head
from tests.support.servers import serve_run
from tests.support.threaded import SYMMETRIC, layout

pytestmark = [pytest.mark.gpus, pytest.mark.timeout(900)]
TIMEOUT_S = 10
# Rounding alone stays under 0.125. On one rank too, about one batch in ten has a single token at 0.35 to 0.42, as a
# near-tie in the router would give.
BFLOAT16_MARGIN = 0.5
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
each_backend = pytest.mark.parametrize("backends", [{}, SYMMETRIC], ids=["nccl", "symm_mem"])


@pytest.fixture(autouse=True)
def enough_gpus(monkeypatch):
    if os.environ.get(SHARE_GPU_VARIABLE):
        monkeypatch.setenv("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES", "1")
    needed = 1 if os.environ.get(SHARE_GPU_VARIABLE) else 2
    assert torch.cuda.device_count() >= needed, f"these need two GPUs, or one and {SHARE_GPU_VARIABLE}=1"


def assert_waves_equal_one_rank(server, one_rank):
    for sampling in WAVES:
        prompts, params = batch_of(8, 30, **sampling)
        prompts[3] = random_prompt(300, len(sampling))
        tokens, risen = run_wave(server, 2, prompts, params)
        results, alone = generate_counted(one_rank, prompts, params)
        assert tokens == tokens_of(results)
        assert risen["accepted_tokens"] == alone["accepted_tokens"] > 0


@each_backend
def test_tensor_parallel_with_local_experts_through_a_hang(trained, tmp_path, backends):
    options = layout(tp=2, ep=True) | backends | drilled_options(tmp_path, TIMEOUT_S)
    with serve_run(trained[0], tiny_options("mtp", device="cuda", **options), tmp_path) as server:
        assert_waves_equal_one_rank(server, one_rank := make_llm(trained[0], "mtp", **LONG_CONTEXT))
        batch = batch_of(8, 120)
        expected = tokens_of(one_rank.generate(*batch))
        report, *_ = drill(server, batch, expected, lambda: inject(server, kind="stall", rank=1, draft_pass=3))
        assert "rank 0 waits in the " in report["summary"] and report["recovery"]["replaced"] == ["rank 1"]
        assert "dispatch" not in {
            each["operation"] for rank in report["processes"] for each in rank.get("collectives", ())
        }
    assert ("NCCL has fallen back to TCP" in server.log.read_text()) == bool(os.environ.get(SHARE_GPU_VARIABLE))


def test_random_arrivals_of_mixed_prompts_stay_in_graphs(trained, tmp_path):
    sizes = {"hf_overrides": {"max_position_embeddings": 4096}, "max_model_len": 4096, "max_num_batched_tokens": 8192}
    chance, (_, params) = random.Random(0), batch_of(60, 60)
    prompts = [random_prompt(chance.choice([20, 100, 300, 700, 1500, 3000]), seed) for seed in range(len(params))]
    options = tiny_options("mtp", device="cuda", **sizes, **layout(dp=2, ep=True))
    with serve_run(trained[0], options, tmp_path) as server, ThreadPoolExecutor(len(prompts)) as clients:
        replies = []
        for prompt, each in zip(prompts, params, strict=True):
            replies.append(clients.submit(complete, server, [prompt], [each]))
            time.sleep(chance.expovariate(5))
        tokens, counts = [reply.result()[0] for reply in replies], server.metrics()
    print(f"{counts['graph_steps'] / 2:.0f} of {counts['steps'] / 2:.0f} steps ran in CUDA graphs")
    assert tokens == tokens_of(make_llm(trained[0], **sizes).generate(prompts, params))
    assert counts["graph_steps"] >= 0.9 * counts["steps"] and counts["accepted_tokens"] > 0


def test_real_granite_gives_one_ranks_tokens_in_float32(tmp_path):
    options = {"device": "cuda", "dtype": "float32", "max_model_len": 2048, "num_gpu_blocks_override": 1024}
    story = "The lighthouse keeper climbed the stairs, and counted them as he went. "
    prompts = ["The capital of France is", "def fibonacci(n):", story * 8, story * 100] * 2
    params = [SamplingParams(seed=seed, temperature=seed // 4, max_tokens=48, ignore_eos=True) for seed in range(8)]
    with serve_run(GRANITE, options | layout(dp=2, ep=True), tmp_path) as server:
        tokens = complete(server, prompts, params)
    results = LLM(GRANITE, **options).generate(prompts, params)
    assert tokens == tokens_of(results) and "Paris" in results[0].outputs[0].text


def largest_shortfall(llm, prompts, replies):
    """How far any reply's token falls below the likeliest one, given that reply's own earlier tokens."""
    texts = [prompt + reply for prompt, reply in zip(prompts, replies, strict=True)]
    results = llm.generate(texts, SamplingParams(max_tokens=1, prompt_logprobs=1))
    return max(
        max(each.logprob for each in table.values()) - table[token].logprob
        for prompt, reply, result in zip(prompts, replies, results, strict=True)
        for token, table in zip(reply, result.prompt_logprobs[len(prompt) :], strict=True)
    )


def test_two_waves_in_bfloat16(trained, tmp_path):
    """Both waves are greedy. Rounding may flip a near-tie, and nothing else."""
    options = tiny_options("mtp", device="cuda", dtype="bfloat16", **layout(dp=2, ep=True))
    with serve_run(trained[0], options, tmp_path) as server:
        exact = make_llm(trained[0], dtype="float32")
        for sampling in WAVES:
            prompts, params = batch_of(16, 48, **sampling)
            tokens, risen = run_wave(server, 2, prompts, params)
            shortfall = largest_shortfall(exact, prompts, tokens)
            print(f"{sampling}: each token is within {shortfall:.3f} nats of float32's likeliest")
            assert shortfall < BFLOAT16_MARGIN and risen["accepted_tokens"] > 0
            # The same measure must notice one wrong token.
            tokens[5][20] += 1
            assert largest_shortfall(exact, prompts, tokens) > BFLOAT16_MARGIN


@each_backend
def test_hangs_and_their_recovery(trained, tmp_path, backends):
    options = layout(dp=2, ep=True) | backends | drilled_options(tmp_path, TIMEOUT_S)
    with serve_run(trained[0], tiny_options("mtp", device="cuda", **options), tmp_path) as server:
        assert_waves_equal_one_rank(server, one_rank := make_llm(trained[0], "mtp", **LONG_CONTEXT))
        batch = batch_of(20, 120)
        expected = tokens_of(one_rank.generate(*batch))
        report, delay_s, _ = drill(server, batch, expected, lambda: inject(server, kind="stall", rank=1, draft_pass=3))
        assert report["summary"].startswith("rank 1 stalled in draft pass 3")
        assert report["summary"].endswith("rank 0 waits in the expert all-to-all of pass 3")
        assert delay_s < TIMEOUT_S + 2 and report["recovery"]["replaced"] == ["rank 1"]
        report, *_ = drill(
            server, batch, expected, lambda: inject(server, kind="skip_draft_pass", rank=0, draft_pass=3)
        )
        assert report["summary"].startswith("rank 0 ran 2 of 3 draft passes")
        report, *_ = drill(server, batch, expected, lambda: inject(server, kind="die", rank=1))
        assert report["summary"].startswith("rank 1 died") and report["recovery"]["replaced"] == ["rank 1"]


def test_the_depth_adapts_under_shared_experts(trained, tmp_path):
    adapts = {"enable_adaptive_verification": True}
    options = tiny_options("mtp", 3, adapts, device="cuda", **layout(dp=2, ep=True), **LONG_CONTEXT)
    with serve_run(trained[0], options, tmp_path) as server:
        plain = make_llm(trained[0], **LONG_CONTEXT)
        for count in (1, 20, 3):
            batch = batch_of(count, 200, temperature=0)
            assert complete(server, *batch) == tokens_of(plain.generate(*batch))
        counts = server.metrics()
    print({name: counts[name] for name in ("drafts", "draft_tokens", "accepted_tokens")})
    # A fixed depth would draft three tokens in every run but a request's last.
    assert 0 < counts["accepted_tokens"] < counts["draft_tokens"] < 2.9 * counts["drafts"]


def test_bfloat16_answers_outlast_a_rank_when_batch_invariant(trained, tmp_path):
    options = drilled_options(tmp_path, TIMEOUT_S) | layout(dp=2, ep=True) | {"batch_invariant": True}
    with serve_run(trained[0], tiny_options("mtp", device="cuda", dtype="bfloat16", **options), tmp_path) as server:
        expected = complete(server, *batch_of(20, 200, temperature=1.5, speculation={"max_draft_tokens": 0}))
        batch = batch_of(20, 200, temperature=1.5)
        drill(server, batch, expected, lambda: inject(server, kind="stall", rank=1, draft_pass=3))


@pytest.mark.parametrize("name", ["glm-5", "longcat", "qwen3-next", "nemotron"])
def test_the_newer_families_in_fp8_under_shared_experts(name, tmp_path):
    exact = {"dtype": "bfloat16", "quantization": "fp8", "batch_invariant": True}
    options = tiny_options("mtp", device="cuda", **exact, **layout(dp=2, ep=True))
    with serve_run(save_with_head(name, tmp_path / "model"), options, tmp_path) as server:
        expected = complete(server, *batch_of(8, 40, speculation={"max_draft_tokens": 0}))
        assert complete(server, *batch_of(8, 40)) == expected and server.metrics()["draft_tokens"] > 0


@each_backend
def test_five_minutes_of_soak(trained, tmp_path, backends):
    options = drilled_options(tmp_path, TIMEOUT_S, max_restarts=1000) | layout(dp=2, ep=True) | backends
    with serve_run(trained[0], tiny_options("mtp", device="cuda", **options), tmp_path) as server:
        report = server.soak("--duration 300 --round-seconds 15")
        assert server.metrics()["device_memory_bytes/1"] > 0
    assert "not judged" not in report
