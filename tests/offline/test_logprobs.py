"""Logprobs against transformers, and alike with any drafter, chunking or cache."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from outrider.engine import SamplingParams
from tests.support.checkpoints import COUNTING, POISON, encode
from tests.support.engines import assert_same_logprobs, generate_counted, make_llm, random_prompt

PROMPT = random_prompt(40)
ASKED = {"seed": 5, "temperature": 0.8, "top_k": 30, "top_p": 0.9, "frequency_penalty": 1, "ignore_eos": True}


@pytest.fixture(scope="module")
def logits_of(tiny):
    model = AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
    return lambda tokens: model(torch.tensor([tokens])).logits[0].detach()


def assert_tables(tables, tokens, rows, num_top):
    assert len(tables) == len(tokens) == len(rows)
    for table, token, row in zip(tables, tokens, rows, strict=True):
        assert list(table) == list(dict.fromkeys([token, *row.topk(num_top).indices.tolist()]))
        assert [each.logprob for each in table.values()] == pytest.approx(row[list(table)].tolist(), abs=1e-4)
        assert [each.rank for each in table.values()] == [1 + int((row > row[other]).sum()) for other in table]


@pytest.mark.parametrize("mode", ["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"])
def test_logprobs_are_the_same_with_any_drafter(tiny, always_wrong, logits_of, mode):
    params = SamplingParams(**ASKED, logprobs=3, prompt_logprobs=2)
    plain, *drafted = (
        make_llm(tiny, draft, logprobs_mode=mode).generate([PROMPT, [9]], [params, SamplingParams()])[0]
        for draft in (None, tiny, always_wrong)
    )
    expected = plain.outputs[0]
    for result in drafted:
        assert_same_logprobs(result.outputs[0], expected)
    rows = logits_of(PROMPT + expected.token_ids[:-1])
    rows = rows.log_softmax(1) if mode.endswith("logprobs") else rows
    assert_tables(plain.prompt_logprobs[1:], PROMPT[1:], rows[:39], 2)
    if mode.startswith("raw"):
        assert_tables(expected.logprobs, expected.token_ids, rows[39:], 3)


@pytest.mark.parametrize(("length", "most_rows"), [(1, 256), (40, 7), (40, 39), (600, 1024)])
def test_prompt_logprobs_under_chunks_and_a_cache_hit(tiny, tiny_draft, logits_of, length, most_rows):
    prompt, longer = random_prompt(length), {"hf_overrides": {"max_position_embeddings": 640}, "max_model_len": 640}
    llm = make_llm(tiny, tiny_draft, max_num_batched_tokens=most_rows, **longer)
    llm.generate(prompt)
    _, scored, unscored = llm.generate(
        [[9] * 3, prompt, prompt], [SamplingParams(), SamplingParams(prompt_logprobs=4), SamplingParams()]
    )
    assert (scored.prompt_logprobs[0], unscored.prompt_logprobs, scored.outputs[0].logprobs) == (None, None, None)
    assert_tables(scored.prompt_logprobs[1:], prompt[1:], logits_of(prompt).log_softmax(1)[:-1], 4)
    assert unscored.num_cached_tokens == (length - 1) // 16 * 16


def test_logprobs_outlive_preemption(tiny, logits_of):
    llm = make_llm(tiny, tiny, max_model_len=112, num_gpu_blocks_override=8, max_num_batched_tokens=12)
    prompts = [random_prompt(length, length) for length in (15, 15, 15, 47, 31, 60, 14, 40)]
    results, counts = generate_counted(
        llm, prompts, SamplingParams(**ASKED, max_tokens=45, logprobs=1, prompt_logprobs=1)
    )
    assert counts["num_preemptions"] > 0
    for prompt, result in zip(prompts, results, strict=True):
        tokens, tables = prompt + result.outputs[0].token_ids, result.prompt_logprobs + result.outputs[0].logprobs
        assert_tables(tables[1:], tokens[1:], logits_of(tokens).log_softmax(1)[:-1], 1)


def test_logprob_token_ids_take_the_place_of_the_top_list(tiny, logits_of):
    ids = list(range(75, 331))
    [output] = make_llm(tiny, tiny).generate(PROMPT, SamplingParams(**ASKED, logprob_token_ids=ids))[0].outputs
    rows = logits_of(PROMPT + output.token_ids[:-1]).log_softmax(1)[39:]
    for table, token, row in zip(output.logprobs, output.token_ids, rows, strict=True):
        assert set(table) == {token, *ids}
        assert [each.logprob for each in table.values()] == pytest.approx(row[list(table)].tolist(), abs=1e-4)


@pytest.mark.parametrize("words", range(1, 10))
def test_a_stop_inside_a_run_cuts_the_logprobs_too(scripted, words):
    stop = COUNTING.split()[words - 1]
    params = SamplingParams(temperature=0, stop=stop, logprobs=0)
    [output] = make_llm(scripted, scripted, 8).generate(">", params)[0].outputs
    assert [list(table) for table in output.logprobs] == [[token] for token in output.token_ids]
    assert len(output.token_ids) == words


def test_a_nan_in_a_scored_prompt_fails_the_request(scripted):
    [result] = make_llm(scripted).generate(encode(POISON + ">"), SamplingParams(prompt_logprobs=1))
    assert (result.outputs[0].finish_reason, result.outputs[0].token_ids) == ("error", [])
