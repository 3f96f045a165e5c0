"""Saved rows equal transformers' states for the committed tokens, however they were computed."""

import threading
import time

import pytest

from outrider.engine import SamplingParams
from outrider.engine.capture.spool import Spool
from outrider.engine.config.parallel import TARGET, ActorId
from outrider.engine.verification import masker
from tests.support.captures import assert_captured, capturing, read_records
from tests.support.checkpoints import COUNTING, POISON, encode
from tests.support.engines import (
    GRAMMARS,
    generate_counted,
    imitate_graphs,
    make_llm,
    mixed_batch,
    random_prompt,
    tokens_of,
)
from tests.support.threaded import ids_of, layout, threaded

CRAMPED = {"block_size": 4, "max_model_len": 72, "max_num_batched_tokens": 16}


def count_ended(metrics):
    return sum(count for name, count in metrics.items() if name.startswith("capture_records/"))


def flush(engine, num_requests):
    engine.run_until(lambda: count_ended(engine.metrics()) == num_requests)
    for group in range(engine.config.layout.dp_size):
        engine.roles[ActorId(TARGET, group)].recorder.flush(60)
    return engine.metrics()


@pytest.mark.parametrize("drafter", [None, "ngram", "draft model", "mtp", "eagle3", "dspark"])
def test_with_rejections_chunks_and_preemption(trained, drafter_for_trained, tiny, tiny_draft, tmp_path, drafter):
    model = tiny if drafter in ("ngram", "draft model") else trained[0]
    draft = tiny_draft if drafter == "draft model" else drafter_for_trained(drafter)
    prompts, params = mixed_batch(7)
    llm = make_llm(model, draft, num_gpu_blocks_override=24, **CRAMPED, **capturing(tmp_path, write_interval=3))
    results, risen = generate_counted(llm, prompts, params)
    assert tokens_of(results) == tokens_of(make_llm(model).generate(prompts, params))
    assert risen["num_preemptions"] > 0 and risen["capture_records/saved"] == 7
    assert not drafter or 0 < risen["accepted_tokens"] < risen["draft_tokens"]
    assert_captured(tmp_path, model, prompts, tokens_of(results))


@pytest.mark.parametrize("shape", [(2, 1, False), (2, 2, True)], ids=["tp2", "dp2-tp2-ep"])
def test_ranks_with_graphs_fill_one_dataset(trained, tmp_path, monkeypatch, shape):
    replayed = imitate_graphs(monkeypatch)
    prompts, params = mixed_batch(6, 12)
    with threaded(trained[0], "mtp", graph_sizes=(8, 32), **layout(*shape), **capturing(tmp_path)) as engine:
        outputs = ids_of(engine.generate(prompts, params))
        flush(engine, 6)
    assert "forward" in replayed
    assert_captured(tmp_path, trained[0], prompts, outputs)


def test_steps_whose_masks_came_late_leave_no_row(trained, tmp_path, monkeypatch):
    fill = masker.fill_next_token_bitmask_par_with_draft_tokens
    monkeypatch.setattr(
        masker, "fill_next_token_bitmask_par_with_draft_tokens", lambda *args: time.sleep(0.3) or fill(*args)
    )
    with threaded(trained[0], "mtp", **layout(1, 2, True), **capturing(tmp_path)) as engine:
        outputs = ids_of(engine.generate([[4, 5]], [SamplingParams(seed=4, max_tokens=4, **GRAMMARS[0])]))
        assert len(engine.headers) > 4
        flush(engine, 1)
    assert_captured(tmp_path, trained[0], [[4, 5]], outputs)


def test_only_a_chosen_request_skips_the_prefix_cache(tiny, tmp_path):
    # A seed that chooses the first request, which finds no cache either way.
    llm, prompt = make_llm(tiny, seed=0, **capturing(tmp_path, sample_rate=0.5)), random_prompt(40)
    results = [llm.generate(prompt, SamplingParams(max_tokens=3))[0] for _ in range(12)]
    plain = make_llm(tiny, seed=0)
    assert tokens_of(results) == [tokens_of(plain.generate(prompt, SamplingParams(max_tokens=3)))[0] for _ in results]
    chosen = [result for result in results if not result.num_cached_tokens]
    assert 2 < len(chosen) < 10
    assert_captured(tmp_path, tiny, [prompt] * len(chosen), tokens_of(chosen))


def test_a_record_ends_at_a_stop_inside_an_accepted_run(scripted, tmp_path):
    llm, words = make_llm(scripted, scripted, 8, **capturing(tmp_path, [0])), COUNTING.split()[1:10]
    results = llm.generate([">"] * 9, [SamplingParams(temperature=0, max_tokens=40, stop=word) for word in words])
    assert [len(tokens) for tokens in tokens_of(results)] == list(range(2, 11))
    assert_captured(tmp_path, scripted, [encode(">")] * 9, tokens_of(results), [0])


def test_failed_and_aborted_requests_leave_nothing(scripted, tmp_path):
    endless = SamplingParams(temperature=0, max_tokens=20_000)
    with threaded(scripted, max_num_seqs=1, max_model_len=3000, **capturing(tmp_path, [0])) as engine:
        running, queued = (engine.submit(encode("~"), endless, 0) for _ in range(2))
        engine.run_until(lambda: engine.outputs[running])
        for request_id in (queued, running):
            engine.abort(request_id, 0)
        assert engine.generate([encode(POISON)], [endless])[0].finish_reason == "error"
        assert flush(engine, 3)["capture_records/unfinished"] == 3
    assert_captured(tmp_path, scripted, [], [])


def test_a_stuck_disk_holds_up_no_step_and_its_gaps_are_counted(tiny, tmp_path, monkeypatch):
    add, is_released = Spool.add, threading.Event()
    monkeypatch.setattr(Spool, "add", lambda *args: is_released.wait(60) and add(*args))
    prompts, params = [random_prompt(9, seed) for seed in range(4)], [SamplingParams(max_tokens=30, ignore_eos=True)]
    with threaded(tiny, max_num_batched_tokens=8, **capturing(tmp_path)) as engine:
        engine.generate(prompts[:2], params * 2)
        # This one loses its first rows, or a later part, and then finds room again.
        late = engine.submit(prompts[2], params[0], 0)
        engine.run_until(lambda: engine.outputs[late])
        is_released.set()
        engine.finish([late])
        assert flush(engine, 3)["capture_records/gap"] == 3 and not read_records(tmp_path)
        outputs = ids_of(engine.generate(prompts[3:], [SamplingParams(max_tokens=5, ignore_eos=True)]))
        flush(engine, 4)
    assert_captured(tmp_path, tiny, prompts[3:], outputs)


def test_offline_a_slow_disk_is_waited_for(tiny, tmp_path, monkeypatch):
    add = Spool.add
    monkeypatch.setattr(Spool, "add", lambda *args: time.sleep(0.03) or add(*args))
    prompt, llm = random_prompt(90), make_llm(tiny, max_num_batched_tokens=7, **capturing(tmp_path))
    assert_captured(tmp_path, tiny, [prompt], tokens_of(llm.generate(prompt)))
