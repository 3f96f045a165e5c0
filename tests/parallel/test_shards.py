"""Every family and drafter gives one rank's logprobs and acceptance, however it is cut."""

import math
from collections import Counter

import pytest
import torch

from outrider.engine import SamplingParams, StartupError
from outrider.engine.config.options import parse_options
from outrider.engine.config.parallel import ParallelLayout
from outrider.engine.startup.resolve import resolve
from outrider.models.decoder import Decoder, open_weights, weight_shapes
from outrider.models.parallel.state import ParallelState
from outrider.models.weights.checkpoint import Checkpoint
from tests.model.test_families import CHECKPOINTS
from tests.support.checkpoints import save_random
from tests.support.engines import GRAMMARS, RATIO_RULE, generate_counted, make_llm, random_prompt, tokens_of
from tests.support.heads import TAPS, save_random_eagle3, save_random_mtp
from tests.support.threaded import SYMMETRIC, ids_of, layout, threaded

PROMPTS = [random_prompt(30), random_prompt(5, 1)]
PARAMS = [SamplingParams(seed=seed, max_tokens=6, ignore_eos=True, logprobs=0, prompt_logprobs=0) for seed in (0, 1)]
SMALL = {"max_num_batched_tokens": 16, "max_num_seqs": 2, "device": "cpu"}


def assert_equals_one_rank(sizes, model, *drafter, params=PARAMS, **options):
    results, alone = generate_counted(make_llm(model, *drafter, **SMALL, **options), PROMPTS, params)
    with threaded(model, *drafter, **SMALL | options | sizes) as engine:
        outputs = engine.generate(PROMPTS, params)
        assert engine.metrics()["accepted_tokens"] == alone["accepted_tokens"]
    assert ids_of(outputs) == tokens_of(results)
    for output, result in zip(outputs, results, strict=True) if params is PARAMS else ():
        tables = result.prompt_logprobs[1:] + result.outputs[0].logprobs
        expected = [each.logprob for table in tables for each in table.values()]
        assert [each.value for each in output.prompt_logprobs + output.logprobs] == pytest.approx(expected, abs=2e-4)
    return alone["accepted_tokens"]


def save(name, folder):
    family, settings = CHECKPOINTS[name]
    return save_random(folder, family, **settings)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("llama-biases-tied", layout(tp=2)),
        ("qwen3", layout(tp=6)),  # fewer KV heads than ranks, and a width that does not divide
        ("granite", layout(tp=2)),
        ("granite", layout(dp=3, ep=True)),  # five experts
        ("granite", layout(dp=3, ep=True) | SYMMETRIC),
        ("granite", layout(dp=3, ep=True) | {"batch_invariant": True}),
        ("deepseek-whole-queries", layout(tp=3) | SYMMETRIC),
        ("mixtral", layout(tp=2, ep=True)),
        ("qwen3-moe-one-dense", layout(dp=2)),
        ("glm", layout(2, 2, True)),
        ("ernie", layout(tp=2, dp=2)),
        ("deepseek-whole-queries", layout(tp=3, ep=True)),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(map(str, value.values())),
)
def test_families(name, sizes, tmp_path):
    assert_equals_one_rank(sizes, save(name, tmp_path))


@pytest.mark.parametrize("sizes", [layout(tp=2), layout(dp=2), layout(tp=2, ep=True)], ids=["tp", "dp", "tp-ep"])
def test_mtp(trained, sizes):
    assert assert_equals_one_rank(sizes, trained[0], "mtp") > 0


def test_a_head_of_two_layers_with_imposed_acceptance(tmp_path):
    imposed = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 3}
    assert assert_equals_one_rank(layout(2, 2, True), save_random_mtp(tmp_path, "glm4_moe", 2), "mtp", 3, imposed) > 0


def test_eagle3_under_the_ratio_rule(trained):
    assert assert_equals_one_rank(layout(tp=2), *trained, 3, RATIO_RULE) > 0


def test_a_draft_model_and_a_grammar_on_a_following_rank(tiny, tiny_draft):
    params = [SamplingParams(seed=1, **GRAMMARS[0]), SamplingParams(seed=2, repetition_penalty=1.5)]
    assert assert_equals_one_rank(layout(tp=2), tiny, tiny_draft, params=params) > 0


def test_random_weights_are_the_same_in_every_layout(tmp_path):
    assert_equals_one_rank(layout(2, 2, True), save("deepseek", tmp_path), load_format="dummy")


@pytest.mark.parametrize("name", ["granite", "mixtral"])
@pytest.mark.parametrize("layout", [ParallelLayout(2), ParallelLayout(2, 2, True)], ids=str)
def test_a_rank_reads_only_its_own_part(name, layout, tmp_path, monkeypatch):
    spec, read, take = resolve(parse_options({"model": save(name, tmp_path)})).target.spec, Counter(), Checkpoint.take

    def counting(self, name, *shape, **options):
        tensor = take(self, name, *shape, **options)
        read[name] += tensor.numel()
        return tensor

    monkeypatch.setattr(Checkpoint, "take", counting)
    for rank in range(layout.num_ranks):
        parallel = ParallelState(layout.shard(layout.actor_id_of(rank)))
        Decoder(spec, open_weights(spec, tmp_path, torch.float32, torch.device("cpu"), parallel), 8)
    for name, shape in weight_shapes(spec).items():
        is_whole = any(word in name for word in ("norm", "router", "gate.weight"))
        copies = layout.num_ranks if is_whole else 1 if "moe" in name else layout.dp_size
        assert read[name] == copies * math.prod(shape), name


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        (layout(tp=4), "tensor_parallel_size is 4, which does not divide the model's 6 attention heads"),
        (layout(tp=3), "tensor_parallel_size is 3, which neither divides nor is a multiple of the model's 2 KV heads"),
        (layout(2, 3, True), "would spread the model's 4 experts over 6 ranks"),
        (layout(dp=0), "data_parallel_size: Input should be greater than or equal to 1"),
    ],
)
def test_sizes_that_cannot_work_are_named(sizes, message, tmp_path):
    with pytest.raises(StartupError, match=message):
        resolve(parse_options({"model": save("mixtral", tmp_path), **sizes}))


def test_a_head_that_cannot_be_cut_is_named(tiny, tmp_path):
    speculation = {"model": save_random_eagle3(tmp_path, **{TAPS: [0, 1]}), "num_speculative_tokens": 2}
    with pytest.raises(StartupError, match="does not divide the draft head's 4 attention heads"):
        resolve(parse_options({"model": tiny, "speculative_config": speculation, **layout(tp=6)}))
