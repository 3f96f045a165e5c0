"""Offline engines, and readings of their metrics."""

import random
from collections import Counter
from contextlib import nullcontext

import pytest
from prometheus_client.parser import text_string_to_metric_families

from outrider.engine import LLM, SamplingParams
from outrider.engine.config.options import parse_options
from outrider.engine.config.parallel import SCHEDULER, ActorId
from outrider.engine.execution import model_runner
from tests.support.checkpoints import EOS, VOCAB_SIZE, encode

SETTINGS = [
    {"temperature": 0},
    {"temperature": 1e-7},
    {"temperature": 1.0},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 1.3, "top_k": 5},
    {"temperature": 1.0, "min_p": 0.1},
    {"temperature": 0.9, "top_k": 20, "top_p": 0.8, "min_p": 0.02},
]
PLACE_LABELS = ("model_name", "engine", "deployment", "replica")
RATIO_RULE = {"rejection_sample_method": "standard", "draft_sample_method": "probabilistic"}
FEW = encode("abcdef")
OPTIONS = [
    {"repetition_penalty": 1.8},
    {"frequency_penalty": 1.5},
    {"presence_penalty": -2},
    {"logit_bias": {FEW[0]: 6, FEW[1]: 5.5}},
    {"allowed_token_ids": FEW},
    {"min_tokens": 9, "logit_bias": {EOS: 30}},
    {"allowed_token_ids": FEW, "bad_words": ["ab", "ba", "cc", "dd", "aa", "bb", "e", "fff"]},
    {"thinking_token_budget": 4},
    {"allowed_token_ids": FEW, "frequency_penalty": 0.7, "repetition_penalty": 1.3, "thinking_token_budget": 2},
]
GRAMMARS = [{"structured_outputs": {"regex": "([a-m]{2}[0-9]){8}"}}, {"structured_outputs": {"json_object": True}}]
SAMPLINGS = [{"temperature": 0}, {"temperature": 0.8, "top_p": 0.9}]
THINKING = {"reasoning_config": {"reasoning_start_str": "<t>", "reasoning_end_str": "</t>"}}


def speculation_with(draft, depth=3):
    lookup = {"prompt_lookup_min": 1, "prompt_lookup_max": 3} if draft == "ngram" else {}
    drafter = {"method" if draft in ("mtp", "ngram", "suffix") else "model": draft}
    return {**drafter, "num_speculative_tokens": depth, "enable_adaptive_verification": False, **lookup}


def make_llm(model, *args, **options):
    given = tiny_options(*args, **options)
    llm = LLM(model, **given)
    # Under Serve, an ingress would wait for ever for a model that had changed its options.
    assert llm._factory._config.options == parse_options({"model": model, **given})
    return llm


def tiny_options(draft=None, depth=3, draft_options=(), **options):
    if draft:
        options["speculative_config"] = speculation_with(draft, depth) | dict(draft_options)
    defaults = {"dtype": "float32", "async_scheduling": True, "max_num_seqs": 16, "max_model_len": 128}
    return {**defaults, "gpu_memory_utilization": 0.5, "max_num_batched_tokens": 256, **options}


def imitate_graphs(monkeypatch):
    """A replay then runs what was captured, with the arguments that it had then. Returns the kinds replayed."""
    replayed = set()

    class Replays(dict):
        capturing = nullcontext

        def capture(self, key, work):
            self[key] = work

        def replay(self, key):
            replayed.add(key[0])
            self[key]()

    monkeypatch.setattr(model_runner, "GraphSet", Replays)
    return replayed


def random_prompt(length, seed=0):
    return random.Random(seed).choices(range(1, VOCAB_SIZE), k=length)


def mixed_batch(count=14, max_tokens=24):
    """Prompts of many lengths, with every kind of sampling."""
    prompts = [random_prompt(1 + 7 * index % 45, index) for index in range(count)]
    settings = [SETTINGS[index % len(SETTINGS)] for index in range(count)]
    common = {"max_tokens": max_tokens, "ignore_eos": True}
    return prompts, [SamplingParams(**each, **common, seed=7 + index) for index, each in enumerate(settings)]


def option_batch(options):
    cases = [(option, sampling) for option in options for sampling in SAMPLINGS]
    prompts = [
        random_prompt(3 + index, index) + encode("<t>") * ("structured_outputs" not in case[0])
        for index, case in enumerate(cases)
    ]
    return prompts, [SamplingParams(**option, **sampling, seed=3, max_tokens=30) for option, sampling in cases]


def assert_same_logprobs(output, expected):
    assert output.token_ids == expected.token_ids
    for ours, theirs in zip(output.logprobs, expected.logprobs, strict=True):
        assert [(token, ours[token].rank) for token in ours] == [(token, theirs[token].rank) for token in theirs]
        values = [each.logprob for each in theirs.values()]
        assert [each.logprob for each in ours.values()] == pytest.approx(values, abs=1e-4)


def tokens_of(results):
    return [result.outputs[0].token_ids for result in results]


def read_metrics(text, deployment=None):
    """Values by short name, such as `generation_tokens`, or `request_success/abort` with a label of its own.

    The groups' and replicas' values are added up.
    """
    values = Counter()
    for family in text_string_to_metric_families(text):
        for sample in (each for each in family.samples if deployment in (None, each.labels.get("deployment"))):
            name = sample.name.split(":")[-1].removesuffix("_total").removeprefix("spec_decode_num_")
            own_labels = [value for label, value in sample.labels.items() if label not in PLACE_LABELS]
            values["/".join([name, *own_labels])] += sample.value
    return values


def set_depth_limit(llm, depth):
    llm._engine.roles[ActorId(SCHEDULER)]._depths.depth_limit = depth


def vary_ceiling(llm, depth_for):
    """Before each step is planned, `depth_for` gets the running sequences."""
    scheduler = llm._engine.roles[ActorId(SCHEDULER)]
    plan_step = scheduler._plan_step

    def varying():
        set_depth_limit(llm, depth_for(scheduler._running.values()))
        return plan_step()

    scheduler._plan_step = varying


def generate_counted(llm, prompts, params):
    """The results, and how far each metric rose meanwhile."""
    before = read_metrics(llm.metrics())
    results = llm.generate(prompts, params)
    return results, read_metrics(llm.metrics()) - before
