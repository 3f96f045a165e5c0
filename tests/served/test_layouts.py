"""Each layout in real processes, against one rank."""

import operator

import pytest
from transformers import AutoTokenizer

from outrider.engine import SamplingParams
from tests.model.test_real_weights import GRANITE, QUESTIONS
from tests.support.drills import LONG_CONTEXT, batch_of, complete, drilled_options, inject, reports_of, run_wave
from tests.support.engines import GRAMMARS, generate_counted, make_llm, option_batch, tiny_options, tokens_of
from tests.support.gemma4 import save_assistant, save_gemma4
from tests.support.newer_families import save_with_head
from tests.support.servers import ROOT, running, serve_run
from tests.support.threaded import layout

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.mark.parametrize("sizes", [layout(tp=2), layout(dp=2), layout(2, 2, True)], ids=["tp2", "dp2", "dp2-tp2-ep"])
def test_the_tiny_mtp_model(trained, sizes, tmp_path):
    batch, num_ranks = batch_of(8, 24), sizes["tensor_parallel_size"] * sizes["data_parallel_size"]
    results, alone = generate_counted(make_llm(trained[0], "mtp"), *batch)
    options = tiny_options("mtp", **sizes, watchdog_config={"dump_dir": str(tmp_path)}, enable_fault_injection=True)
    with serve_run(trained[0], options, tmp_path) as server:
        tokens, risen = run_wave(server, num_ranks, *batch)
        assert (tokens, risen["accepted_tokens"]) == (tokens_of(results), alone["accepted_tokens"])
        inject(server, kind="skip_draft_pass", rank=1, draft_pass=2)
        assert complete(server, *batch) == tokens
        assert reports_of(server)[0]["summary"].startswith("rank 1 ran 2 of 3 draft passes")
        # Leaving presses Ctrl-C, which must not wait for this one.
        server.actor("Rank0").suspend()


@pytest.mark.parametrize("name", ["glm-5", "longcat", "qwen3-next", "nemotron"])
def test_the_newer_families_come_through_a_lost_rank(name, tmp_path):
    model, batch = save_with_head(name, tmp_path / "model"), batch_of(4, 24)
    options = tiny_options("mtp", **layout(dp=2, ep=True), watchdog_config={"dump_dir": str(tmp_path)})
    with serve_run(model, options | {"enable_fault_injection": True}, tmp_path) as server:
        inject(server, kind="die", rank=1, step=9)
        assert complete(server, *batch) == tokens_of(make_llm(model).generate(*batch))
        assert len(reports_of(server)) == 1


def test_gemma4_with_its_assistant_comes_through_a_lost_rank(tmp_path):
    model, batch = save_gemma4(tmp_path / "model", "experts"), batch_of(4, 24)
    options = tiny_options(save_assistant(tmp_path / "assistant", "experts"), **layout(dp=2, ep=True))
    options |= {"watchdog_config": {"dump_dir": str(tmp_path)}, "enable_fault_injection": True}
    with serve_run(model, options, tmp_path) as server:
        inject(server, kind="die", rank=1, step=9)
        assert complete(server, *batch) == tokens_of(make_llm(model).generate(*batch))
        assert len(reports_of(server)) == 1 and server.metrics()["accepted_tokens"] > 0


@pytest.mark.parametrize("adapts", [False, True])
def test_a_block_drafter_comes_through_a_lost_rank(trained, drafter_for_trained, tmp_path, adapts):
    (prompts, params), keys = batch_of(8, 60), {"enable_adaptive_verification": adapts, "lookup": "suffix"}
    batch = list(map(operator.add, (prompts, params), option_batch(GRAMMARS[:1])))
    options = tiny_options(drafter_for_trained("dspark"), 7, keys, **layout(2, 2, True))
    options |= {"watchdog_config": {"dump_dir": str(tmp_path)}, "enable_fault_injection": True}
    with serve_run(trained[0], options, tmp_path) as server:
        inject(server, kind="die", rank=1, step=9)
        assert complete(server, *batch) == tokens_of(make_llm(trained[0]).generate(*batch))
        assert len(reports_of(server)) == 1 and server.metrics()["accepted_tokens"] > 0


@pytest.mark.parametrize("sizes", [layout(tp=2), layout(2, 2, True)], ids=["tp2", "dp2-tp2-ep"])
def test_a_rank_that_skips_its_block_is_named_and_changes_no_token(trained, drafter_for_trained, tmp_path, sizes):
    """Its next all-reduce meets one of another size. Gloo may then end a process, so threads cannot stand in."""
    batch = batch_of(4, 40)
    options = tiny_options(drafter_for_trained("dspark"), **sizes, **drilled_options(tmp_path, 8))
    with serve_run(trained[0], options, tmp_path) as server:
        inject(server, kind="skip_draft_pass", rank=1, step=2)
        assert complete(server, *batch) == tokens_of(make_llm(trained[0], **LONG_CONTEXT).generate(*batch))
        [report] = reports_of(server)
        assert report["summary"].startswith("rank 1 ran 0 of 1 draft passes")


@pytest.fixture(scope="module")
def granite():
    tokenizer = AutoTokenizer.from_pretrained(GRANITE)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]
    batch = (prompts, [SamplingParams(temperature=0, max_tokens=40), SamplingParams(seed=1, max_tokens=40)])
    results, counts = generate_counted(make_llm(GRANITE, "ngram"), *batch)
    return batch, tokens_of(results), counts["accepted_tokens"]


@pytest.mark.parametrize("sizes", [layout(tp=2), layout(dp=2, ep=True)], ids=["tp2", "dp2-ep"])
def test_real_granite(granite, sizes, tmp_path):
    batch, expected, accepted = granite
    with serve_run(GRANITE, tiny_options("ngram", **sizes), tmp_path) as server:
        assert complete(server, *batch) == expected
        assert server.metrics()["accepted_tokens"] == accepted > 0


def test_the_laptop_config_and_the_drill_of_the_docs(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with running(["make", "serve", "CONFIG=deploy/dp-ep-laptop.yaml"], 8000, tmp_path, 800, cwd=ROOT) as server:
        inject(server, kind="stall", rank=1, step=5)
        question = [{"role": "user", "content": "What is the capital of France?"}]
        chunks = server.openai.chat.completions.create(model=GRANITE, messages=question, temperature=0, stream=True)
        assert "Paris" in "".join(chunk.choices[0].delta.content for chunk in chunks)
        [report] = reports_of(server)
        assert report["summary"].startswith("rank 1 stalled in the forward pass of step 5; rank 0 waits")
        assert len(list(tmp_path.glob("outrider/hangs/*.json"))) == 1
        print(report["recovery"])
