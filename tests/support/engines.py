"""Offline engines, and readings of their metrics."""

import random
from collections import Counter

from prometheus_client.parser import text_string_to_metric_families

from outrider.engine import LLM, SamplingParams
from tests.support.checkpoints import VOCAB_SIZE

SETTINGS = [
    {"temperature": 0},
    {"temperature": 1e-7},
    {"temperature": 1.0},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 1.3, "top_k": 5},
    {"temperature": 1.0, "min_p": 0.1},
    {"temperature": 0.9, "top_k": 20, "top_p": 0.8, "min_p": 0.02},
]


def make_llm(model, draft=None, depth=3, draft_options=(), **options):
    if draft == "ngram":
        lookup = {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 3}
        options["speculative_config"] = {**lookup, "num_speculative_tokens": depth, **dict(draft_options)}
    elif draft:
        options["speculative_config"] = {
            "method" if draft == "mtp" else "model": draft,
            "num_speculative_tokens": depth,
            **dict(draft_options),
        }
    defaults = {"dtype": "float32", "async_scheduling": True, "max_num_seqs": 16, "max_model_len": 128}
    return LLM(model, **{**defaults, "gpu_memory_utilization": 0.5, "max_num_batched_tokens": 256, **options})


def random_prompt(length, seed=0):
    return random.Random(seed).choices(range(1, VOCAB_SIZE), k=length)


def mixed_batch(count=14, max_tokens=24):
    """Prompts of many lengths, with every kind of sampling."""
    prompts = [random_prompt(1 + 7 * index % 45, index) for index in range(count)]
    settings = [SETTINGS[index % len(SETTINGS)] for index in range(count)]
    common = {"max_tokens": max_tokens, "ignore_eos": True}
    return prompts, [SamplingParams(**each, **common, seed=7 + index) for index, each in enumerate(settings)]


def tokens_of(results):
    return [result.outputs[0].token_ids for result in results]


def read_metrics(text):
    """Values by short name, such as `generation_tokens`, or `request_success/abort` with a label of its own."""
    values = Counter()
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            name = sample.name.split(":")[1].removesuffix("_total").removeprefix("spec_decode_num_")
            own_labels = [value for label, value in sample.labels.items() if label not in ("model_name", "engine")]
            values["/".join([name, *own_labels])] = sample.value
    return values


def generate_counted(llm, prompts, params):
    """The results, and how far each metric rose meanwhile."""
    before = read_metrics(llm.metrics())
    results = llm.generate(prompts, params)
    return results, read_metrics(llm.metrics()) - before
