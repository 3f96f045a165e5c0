"""Every sampling option does what it says, and gives the same tokens with any drafter."""

import json
import shutil

import pytest
from msgspec.structs import replace

from outrider.engine import RequestError, SamplingParams, StartupError
from tests.support.checkpoints import COUNTING, ENDLESS, EOS, encode
from tests.support.engines import GRAMMARS, OPTIONS, THINKING, generate_counted, make_llm, option_batch, tokens_of


@pytest.fixture(scope="module")
def plain(tiny):
    return make_llm(tiny, async_scheduling=False, **THINKING)


@pytest.fixture(scope="module")
def each_alone(plain):
    return [tokens_of(plain.generate(*pair))[0] for pair in zip(*option_batch(OPTIONS + GRAMMARS), strict=True)]


def test_each_option_changes_the_tokens(plain, each_alone):
    prompts, params = option_batch(OPTIONS + GRAMMARS)
    bare = [SamplingParams(temperature=each.temperature, top_p=each.top_p, seed=3, max_tokens=30) for each in params]
    assert all(map(list.__ne__, tokens_of(plain.generate(prompts, bare)), each_alone))


@pytest.mark.parametrize(
    ("drafter", "depth", "run_ahead"), [(None, 0, True), ("ngram", 4, True), ("close", 1, False), ("close", 5, True)]
)
def test_each_option_gives_the_same_tokens_with_any_drafter(tiny, tiny_draft, each_alone, drafter, depth, run_ahead):
    llm = make_llm(tiny, tiny_draft if drafter == "close" else drafter, depth, async_scheduling=run_ahead, **THINKING)
    results, counts = generate_counted(llm, *option_batch(OPTIONS + GRAMMARS))
    assert tokens_of(results) == each_alone
    assert (0 < counts["accepted_tokens"] < counts["draft_tokens"]) == bool(drafter)


@pytest.mark.parametrize("most_rows", [256, 20])
def test_a_draft_model_applies_the_options_too(tiny, each_alone, most_rows):
    # With 20 rows, most steps have no room for a request's drafts.
    llm = make_llm(tiny, tiny, 4, max_num_batched_tokens=most_rows, **THINKING)
    results, counts = generate_counted(llm, *option_batch(OPTIONS))
    assert tokens_of(results) == each_alone[: len(results)]
    assert counts["accepted_tokens"] == counts["draft_tokens"] > 0


def test_options_and_grammars_outlive_preemption(tiny, tiny_draft, each_alone):
    llm = make_llm(tiny, tiny_draft, max_model_len=64, num_gpu_blocks_override=8, **THINKING)
    results, counts = generate_counted(llm, *option_batch(OPTIONS + GRAMMARS))
    assert tokens_of(results) == each_alone
    assert counts["num_preemptions"] > 0


@pytest.mark.slow_on_cpu
def test_options_and_grammars_resume_from_any_point(tiny, tiny_draft, each_alone):
    llm = make_llm(tiny, tiny_draft, **THINKING)
    for prompt, params, whole in zip(*option_batch(OPTIONS + GRAMMARS), each_alone, strict=True):
        [request] = llm._factory.make(prompt, params, None)
        cuts = range(1, min(10, len(whole)))
        rests = llm._run([replace(request, request_id=str(cut), resume_output_ids=whole[:cut]) for cut in cuts])
        assert [rest.token_ids for rest in rests.values()] == [whole[cut:] for cut in cuts]


@pytest.fixture(scope="module")
def script(scripted):
    return make_llm(scripted, scripted, 8)


def say(llm, prompt=">", **params):
    return llm.generate(prompt, SamplingParams(**{"temperature": 0, "max_tokens": 40, **params}))[0].outputs[0]


def test_min_tokens_holds_off_every_kind_of_stop(script):
    assert len(say(script, min_tokens=12).token_ids) == 13
    assert EOS not in say(script, min_tokens=13).token_ids[:13]
    assert say(script, ENDLESS, stop="~", min_tokens=5).text == "~" * 5
    assert say(script, stop=" two", min_tokens=3).text == COUNTING
    assert encode(" two")[0] not in say(script, stop_token_ids=encode(" two"), min_tokens=3).token_ids[:3]


def test_a_bad_word_is_banned_with_and_without_a_space(script):
    assert say(script, bad_words=["three four"]).text.startswith("one two three")
    assert " four" not in say(script, bad_words=["three four"]).text
    assert " three" not in say(script, bad_words=["three"]).text
    assert not say(script, bad_words=[" one"]).text.startswith("one")


def test_a_request_with_nothing_left_fails_alone_and_is_counted(script):
    params = [SamplingParams(temperature=0), SamplingParams(allowed_token_ids=[EOS], min_tokens=2)]
    results, counts = generate_counted(script, [">", ">"], params)
    healthy, failed = (result.outputs[0] for result in results)
    assert (healthy.text, failed.token_ids, failed.finish_reason) == (COUNTING, [], "error")
    assert "no token was left" in failed.stop_reason
    assert counts["corrupted_requests"] == 1


def test_child_i_of_n_draws_with_seed_plus_i(plain):
    [result] = plain.generate([9], SamplingParams(n=3, seed=2**64 - 2))
    alone = plain.generate([[9]] * 3, [SamplingParams(seed=seed) for seed in (2**64 - 2, 2**64 - 1, 0)])
    assert [output.token_ids for output in result.outputs] == tokens_of(alone)
    assert [output.index for output in result.outputs] == [0, 1, 2]


@pytest.mark.parametrize(
    ("params", "field"),
    [
        ({"logit_bias": {331: 1}}, "logit_bias"),
        ({"logit_bias": {-1: 1}}, "logit_bias"),
        ({"allowed_token_ids": [331]}, "allowed_token_ids"),
        ({"logprob_token_ids": [331]}, "logprob_token_ids"),
        ({"logprobs": 21}, "logprobs"),
        ({"prompt_logprobs": 21}, "prompt_logprobs"),
        ({"bad_words": ["z" * 33]}, "bad_words"),
        ({"min_tokens": 128}, "min_tokens"),
        ({"thinking_token_budget": 0}, "thinking_token_budget"),
        ({"structured_outputs": {"json": {"type": "wrong"}}}, "structured_outputs"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs"),
        ({"structured_outputs": {"json": {"$ref": "#"}}}, "structured_outputs"),
        ({"structured_outputs": {"grammar": "root ::= missing"}}, "structured_outputs"),
    ],
)
def test_a_field_that_does_not_fit_the_model_is_named(script, params, field):
    with pytest.raises(RequestError, match=field) as caught:
        script.generate(">", SamplingParams(**params))
    assert caught.value.param == field


@pytest.fixture(scope="module")
def opinionated(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("opinionated"), dirs_exist_ok=True)
    stored = {"do_sample": True, "temperature": 0.5, "top_k": 3, "repetition_penalty": 1.5, "max_new_tokens": 5}
    (folder / "generation_config.json").write_text(json.dumps(stored))
    return str(folder)


def test_defaults_come_from_the_generation_config(plain, tiny, opinionated):
    def sample(llm, **params):
        conversation = [{"role": "user", "content": "hello"}]
        return tokens_of(llm.chat(conversation, SamplingParams(seed=1, ignore_eos=True, **params)))

    stored, llm = {"temperature": 0.5, "top_k": 3, "repetition_penalty": 1.5}, make_llm(opinionated)
    assert sample(llm) == sample(plain, **stored, max_tokens=5) != sample(plain, max_tokens=5)
    assert sample(llm, top_k=0, max_tokens=20) == sample(plain, **stored | {"top_k": 0}, max_tokens=20)
    assert sample(make_llm(opinionated, generation_config="vllm")) == sample(plain)
    # The operator's `max_new_tokens` is a limit.
    assert sample(make_llm(tiny, generation_config=opinionated), max_tokens=20) == sample(llm)
    overridden = make_llm(opinionated, override_generation_config='{"temperature": 0, "max_new_tokens": 9}')
    assert sample(overridden, max_tokens=20) == sample(plain, **stored | {"temperature": 0}, max_tokens=9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"generation_config": "/no/such/folder"}, "generation_config.*does not exist"),
        ({"override_generation_config": {"top_p": 2}}, "override_generation_config.top_p"),
        ({"override_generation_config": {"num_beams": 2}}, "num_beams: unknown name"),
        ({"reasoning_parser": "other"}, "'other' is unknown. Use one of deepseek_r1"),
        ({"reasoning_config": {"reasoning_end_str": "x"}}, "give both markers"),
        ({"reasoning_parser": "qwen3", "reasoning_config": {"reasoning_end_str": "x"}}, "must hold qwen3's end"),
        ({"reasoning_parser": "qwen3", "reasoning_config": {"reasoning_end_str": "x" * 60 + "</think>"}}, "1 to 63"),
    ],
)
def test_a_bad_option_stops_start_up(tiny, options, message):
    with pytest.raises(StartupError, match=message):
        make_llm(tiny, **options)
