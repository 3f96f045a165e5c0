"""`LLM` as a script that was written for vLLM uses it."""

import copy
import gc
import json
import pickle
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from openai.types.chat import ChatCompletionMessage
from transformers import AutoModelForCausalLM, AutoTokenizer

import outrider
from outrider import (
    LLM,
    EngineArgs,
    FlexibleArgumentParser,
    GenerationError,
    RequestError,
    SamplingParams,
    StartupError,
    StructuredOutputsParams,
    TextPrompt,
    TokensPrompt,
)
from outrider.engine.config.parallel import TARGET, ActorId
from tests.support.captures import assert_captured, capturing
from tests.support.checkpoints import encode
from tests.support.engines import make_llm, mixed_batch, read_metrics, tiny_options, tokens_of

GREEDY = SamplingParams(temperature=0, max_tokens=5, ignore_eos=True)
HI = [{"role": "user", "content": "one"}]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
TOOL_TEMPLATE = "{{ tools | tojson }}{% for m in messages %}[{{ m.content }}]{% endfor %}{{ ending }}"


@pytest.fixture(scope="module")
def llm(tiny):
    return make_llm(tiny, "ngram")


def test_every_name_of_the_package_exists():
    assert all(getattr(outrider, name) for name in outrider.__all__)
    assert (outrider.engine.LLM, outrider.engine.SamplingParams) == (LLM, SamplingParams)
    assert not hasattr(outrider, "SamplingParam")


def test_a_prompt_in_each_of_its_forms(llm):
    ids = encode("one two")
    forms = ["one two", TextPrompt(prompt="one two"), ids, TokensPrompt(prompt_token_ids=ids), np.array(ids)]
    forms += [{"prompt_token_ids": torch.tensor(ids), "prompt": "mine", "multi_modal_data": None}]
    results = llm.generate(forms, GREEDY)
    assert [each.prompt for each in results] == ["one two", "one two", None, None, None, "mine"]
    assert all(each.prompt_token_ids == ids and each.finished for each in results)
    alone = [result for form in forms for result in llm.generate(form, GREEDY)]
    assert results == alone == [results[0]] * len(forms)
    numbers = [int(each.request_id) for each in results + alone]
    assert numbers == list(range(numbers[0], numbers[0] + 12))
    assert llm.generate([]) == llm.chat([]) == []


def test_a_cache_salt_in_a_prompt_keeps_caches_apart(llm):
    prompts = [{"prompt_token_ids": list(range(1, 40)), "cache_salt": salt} for salt in "aba"]
    assert [llm.generate(each, GREEDY)[0].num_cached_tokens for each in prompts] == [0, 0, 32]


def test_the_cumulative_logprob_is_that_of_transformers(llm, tiny):
    params = [SamplingParams(n=2, seed=1, logprobs=2, max_tokens=6, temperature=0.7), GREEDY]
    scored, plain = llm.generate(["one", "two"], params)
    assert plain.outputs[0].cumulative_logprob is None and len(scored.outputs) == 2
    model = AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
    for output in scored.outputs:
        logprobs = model(torch.tensor([encode("one") + output.token_ids])).logits[0].log_softmax(-1)
        expected = logprobs[len(encode("one")) - 1 : -1].gather(1, torch.tensor(output.token_ids)[:, None]).sum()
        assert output.cumulative_logprob == pytest.approx(expected.item(), abs=1e-3)


def test_the_progress_bar_counts_prompts(llm, capsys):
    llm.generate(["one", "two", "three"], SamplingParams(n=2, max_tokens=2))
    shown = capsys.readouterr()
    assert "3/3" in shown.err and not shown.out
    llm.generate("one", GREEDY, use_tqdm=False)
    llm.chat(HI, GREEDY, False)
    assert not capsys.readouterr().err


def test_chats_are_rendered_as_by_transformers(llm, tiny):
    answer = ChatCompletionMessage(role="assistant", content="two")
    chats, reference = [HI, [*HI, answer, *HI]], AutoTokenizer.from_pretrained(tiny)
    plain = [HI, [*HI, {"role": "assistant", "content": "two"}, *HI]]
    for ours, theirs in [
        ({}, {"add_generation_prompt": True}),
        ({"add_generation_prompt": False}, {}),
        ({"continue_final_message": True}, {"continue_final_message": True}),
        (
            {"tools": TOOLS, "chat_template": TOOL_TEMPLATE, "chat_template_kwargs": {"ending": "?"}},
            {"tools": TOOLS, "chat_template": TOOL_TEMPLATE, "ending": "?"},
        ),
        ({}, {"add_generation_prompt": True}),
    ]:
        expected = reference.apply_chat_template(plain, tokenize=False, **theirs)
        results = llm.chat(chats, GREEDY, **ours)
        assert [(each.prompt, each.prompt_token_ids) for each in results] == [(each, encode(each)) for each in expected]
    assert llm.chat(HI, GREEDY, {"ending": "?"}, chat_template=TOOL_TEMPLATE)[0].prompt == "null[one]?"


def test_what_a_caller_does_to_the_tokenizer_changes_no_prompt(llm):
    text = "one two three four"
    assert llm.get_tokenizer()(text, truncation=True, max_length=2).input_ids == encode(text)[:2]
    assert llm.generate(text, GREEDY)[0].prompt_token_ids == encode(text)
    cut = llm.generate(text, GREEDY, tokenization_kwargs={"truncate_prompt_tokens": 2})
    assert cut[0].prompt_token_ids == encode(text)[-2:]


def test_structured_outputs(llm):
    schema = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": False}
    kinds = [{"choice": ["yes", "no"]}, {"regex": "x[0-9]y"}, {"json": schema}, {"grammar": 'root ::= "a" | "b"'}]
    params = [SamplingParams(structured_outputs=StructuredOutputsParams(**each), max_tokens=100) for each in kinds]
    choice, regex, value, word = (each.outputs[0].text for each in llm.generate(["one"] * 4, params))
    assert choice in ("yes", "no") and regex[::2] == "xy" and json.loads(value)["a"] in (1, 2) and word in ("a", "b")


def test_the_length_of_an_answer(llm):
    params = [SamplingParams(ignore_eos=True), SamplingParams(ignore_eos=True, max_tokens=None)]
    params += [pickle.loads(pickle.dumps(params[1])), copy.deepcopy(params[1]), params[0].clone()]
    assert [len(each) for each in tokens_of(llm.generate([[1]] * 5, params))] == [16, 127, 127, 127, 16]


def test_sampling_params_are_checked_when_assigned(llm):
    params = GREEDY.clone()
    params.max_tokens, params.detokenize = 3, False
    for name, value in [("temperature", -1), ("max_token", 4), ("min_tokens", 4), ("stop", "a")]:
        with pytest.raises(ValueError, match=name):
            setattr(params, name, value)
    [output] = llm.generate("one", params)[0].outputs
    assert (output.token_ids, output.text) == (tokens_of(llm.generate("one", GREEDY))[0][:3], "")
    params.stop_token_ids.append(-1)
    with pytest.raises(RequestError, match=r"prompts\[0\]: stop_token_ids"):
        llm.generate("one", params)
    assert SamplingParams().stop_token_ids == []


def test_a_misspelt_keyword_is_an_error(llm, tiny):
    for name in ("temprature", "quite_unlike_any"):
        with pytest.raises(ValueError, match=name):
            SamplingParams(**{name: 1})
    with pytest.raises(ValueError, match="regexp"):
        StructuredOutputsParams(regexp="a")
    with pytest.raises(TypeError, match="tool"):
        llm.chat(HI, tool=TOOLS)
    with pytest.raises(StartupError, match="Did you mean tensor_parallel_size"):
        LLM(tiny, tensor_paralel_size=2)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "the prompt is empty"),
        ([1] * 128, "maximum context"),
        ([1, 331], "holds 331"),
        ([1, 2.0], "whole numbers"),
        (None, "a prompt is text"),
        (b"one", "of type bytes"),
        ("\ud800", "surrogate"),
        ({"prompt": 3}, "needs text"),
        ({"promt": "one"}, "'promt' is not supported"),
        ({"prompt": "one", "multi_modal_data": {"image": 1}}, "'multi_modal_data' is not supported"),
        ({"prompt": "one", "cache_salt": 3}, "cache_salt"),
    ],
)
def test_a_bad_prompt_is_named_and_nothing_runs(llm, prompt, message):
    before = read_metrics(llm.metrics())["prompt_tokens"]
    with pytest.raises(RequestError, match=rf"^prompts\[2\]: .*{message}"):
        llm.generate(["one", "two", prompt, "three"], GREEDY)
    llm.generate([7, 8], GREEDY)
    assert read_metrics(llm.metrics())["prompt_tokens"] == before + 2


@pytest.mark.parametrize(
    ("chat", "message"),
    [
        ([], "is empty"),
        ("one", "must be a list"),
        ([{"content": "one"}], "message 0 is not a dict with a role"),
        ([*HI, {"role": "user", "content": [{"type": "image_url", "image_url": {}}]}], "message 1 is not text"),
    ],
)
def test_a_bad_conversation_is_named(llm, chat, message):
    with pytest.raises(RequestError, match=rf"^conversations\[1\]: .*{message}"):
        llm.chat([HI, chat], GREEDY)


def test_a_script_with_the_engines_flags(tiny):
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.set_defaults(model=tiny)
    flags = ["--max_model_len", "40", "--no-enable-prefix-caching", "--num-gpu-blocks-override=8", "--dtype", "float"]
    flags += ["--override-generation-config", '{"temperature": 0.25, "max_new_tokens": 7}']
    llm = LLM(**vars(parser.parse_args(flags)))
    params = llm.get_default_sampling_params()
    assert (params.temperature, params.max_tokens) == (0.25, 7)
    params.ignore_eos = True
    first, second = llm.generate([[1] * 36] * 2, params)
    assert (len(first.outputs[0].token_ids), second.num_cached_tokens) == (4, 0)


def test_vllms_variable_makes_runs_repeat(tiny, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    llms = [LLM.from_engine_args(EngineArgs(model=tiny, **tiny_options())) for _ in range(2)]
    assert llms[0].generate("one") == llms[1].generate("one") and llms[0]._config.options.batch_invariant


def test_metrics_as_objects(llm):
    llm.generate([5, 6] * 9, SamplingParams(allowed_token_ids=[5, 6], seed=1, max_tokens=40))
    metrics, expected = {each.name: each for each in llm.get_metrics()}, read_metrics(llm.metrics())
    accepted = metrics["vllm:spec_decode_num_accepted_tokens"].value
    assert accepted == expected["accepted_tokens"] > 0
    assert sum(metrics["vllm:spec_decode_num_accepted_tokens_per_pos"].values) == accepted
    times = metrics["vllm:e2e_request_latency_seconds"]
    assert times.buckets["+Inf"] == times.count > 0 and times.sum == expected["e2e_request_latency_seconds_sum"]


def press_in_a_step(llm, monkeypatch, turn, times=1):
    target = llm._engine.roles[ActorId(TARGET)]
    tick, turns = target.tick, iter(range(10**9))

    def pressed():
        for _ in range(times * (next(turns) == turn)):
            signal.raise_signal(signal.SIGINT)
        return tick()

    monkeypatch.setattr(target, "tick", pressed)


@pytest.fixture
def terminal():
    """A shell's background job ignores SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


@pytest.mark.parametrize("turn", [0, 1, 4, 11])
def test_it_goes_on_after_ctrl_c(llm, terminal, monkeypatch, turn):
    batch = mixed_batch(20)
    expected, before = tokens_of(llm.generate(*batch)), read_metrics(llm.metrics())
    press_in_a_step(llm, monkeypatch, turn)
    with pytest.raises(KeyboardInterrupt):
        llm.generate(*batch)
    after = read_metrics(llm.metrics())
    assert after["generation_tokens"] - before["generation_tokens"] < 20 * 24
    assert after.get("kv_cache_usage_perc") == 0
    assert tokens_of(llm.generate(*batch)) == expected


def test_ctrl_c_publishes_the_records_that_were_finished(tiny, terminal, monkeypatch, tmp_path):
    llm = make_llm(tiny, **capturing(tmp_path))
    press_in_a_step(llm, monkeypatch, 30)
    with pytest.raises(KeyboardInterrupt):
        llm.generate([[1, 2], [3, 4]], [GREEDY, GREEDY.clone(max_tokens=100)])
    assert_captured(tmp_path, tiny, [[1, 2]], tokens_of(make_llm(tiny).generate([1, 2], GREEDY)))


def test_a_second_ctrl_c_does_not_wait_for_the_step(tiny, terminal, monkeypatch):
    press_in_a_step(llm := make_llm(tiny), monkeypatch, 2, times=2)
    with pytest.raises(KeyboardInterrupt):
        llm.generate("one", GREEDY)
    with pytest.raises(GenerationError, match=r"KeyboardInterrupt.*Make a new LLM"):
        llm.generate("one", GREEDY)


def test_another_thread_may_call_it(llm):
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(llm.generate, "one", GREEDY).result() == llm.generate("one", GREEDY)


def test_dropping_it_frees_the_engine_at_once(tiny):
    llm = make_llm(tiny)
    gc.disable()
    try:
        llm.chat(HI, GREEDY, chat_template=TOOL_TEMPLATE)
        engine = weakref.ref(llm._engine)
        del llm
        assert engine() is None
    finally:
        gc.enable()
