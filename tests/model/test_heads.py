"""Every head's logits against its reference, at every depth, and whatever the cache went through.

Acceptance is imposed, so that random heads meet runs of every length.
"""

import random
from dataclasses import replace
from itertools import count

import pytest
import torch

from outrider.engine import SamplingParams
from outrider.engine import llm as llm_module
from outrider.engine.execution.sampling.sampler import Sampler
from outrider.kernels import dispatch
from outrider.models.heads.eagle import Eagle3Head
from outrider.models.heads.head import HeadOutput
from tests.support.checkpoints import save_random
from tests.support.engines import (
    generate_counted,
    imitate_graphs,
    make_llm,
    random_prompt,
    set_depth_limit,
    vary_ceiling,
)
from tests.support.head_references import eagle3_reference, eagle_reference, load_mtp, mtp_reference
from tests.support.heads import TAPS, edit_config, save_random_eagle, save_random_eagle3, save_random_mtp
from tests.support.newer_families import NEWER, head_reference, save_with_head
from tests.support.tensors import ON_GPU

DEPTH = 4
IMPOSED = {"rejection_sample_method": "synthetic", "synthetic_acceptance_rates": [0.8, 0.6, 0.4, 0.2]}
WINDOWS = {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 128}
MTP = {
    "deepseek": ("deepseek_v3", 1),
    "deepseek-3-layers": ("deepseek_v3", 3),
    "glm": ("glm4_moe", 1),
    "glm-2-layers": ("glm4_moe", 2),
    "ernie": ("ernie4_5_moe", 1),
}
EAGLE3 = {
    "eagle3-original": {"is_original": True},
    "eagle3-speculators": {TAPS: [0, 3, 5, 6]},
    "eagle3-whole-vocabulary": {"is_reduced": False, "norm_before_residual": False, "norm_before_fc": True},
    "eagle3-qwen3": {"block": {"model_type": "qwen3", "num_hidden_layers": 2, **WINDOWS}, "fc_norm": True},
    "eagle3-norm-output": {"norm_output": True},
}
EAGLE = {"eagle": {}, "eagle-bias-2-layers": {"has_bias": True, "num_hidden_layers": 2}}


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """With enough layers for EAGLE3's default three."""
    return save_random(tmp_path_factory.mktemp("deep"), num_hidden_layers=8)


@pytest.fixture
def make(deep, tmp_path):
    def with_head(name, depth=DEPTH, imposed=IMPOSED, **options):
        if name in MTP:
            target = save_random_mtp(tmp_path, *MTP[name])
            return make_llm(target, "mtp", depth, imposed, **options), mtp_reference(target)
        if name in NEWER:
            target = save_with_head(name, tmp_path)
            return make_llm(target, "mtp", depth, imposed, **options), head_reference(name, target)
        if name in EAGLE:
            head = save_random_eagle(tmp_path / "EAGLE-tiny", **EAGLE[name])
            return make_llm(deep, head, depth, imposed | {"method": "eagle"}, **options), eagle_reference(deep, head)
        head = save_random_eagle3(tmp_path, **EAGLE3[name])
        return make_llm(deep, head, depth, imposed, **options), eagle3_reference(deep, head)

    return with_head


@pytest.fixture
def drafted(monkeypatch):
    """Each chain of drafts: its request's seed, its first position, and the token and logits of each pass."""
    chains, open_chains, draft = [], {}, Sampler.draft

    def recording(self, logits, request_indices, model_inputs, *rest):
        for row, request_index in enumerate(request_indices.tolist()):
            if model_inputs.slot_mapping[row] >= 0:
                if self._progress.drafts[request_index, 0] == 0:
                    open_chains[request_index] = (
                        int(self.state.filters.seed[request_index]),
                        int(model_inputs.positions[row]),
                        [],
                        [],
                    )
                    chains.append(open_chains[request_index])
                open_chains[request_index][2].append(int(model_inputs.tokens[row]))
                open_chains[request_index][3].append(logits[row].to("cpu", copy=True))
        draft(self, logits, request_indices, model_inputs, *rest)

    monkeypatch.setattr(Sampler, "draft", recording)
    return chains


@torch.no_grad()
def generate_and_compare(llm, reference, drafted, prompts, max_tokens=14, max_compared=12):
    drafted.clear()
    params = [SamplingParams(seed=seed, max_tokens=max_tokens, ignore_eos=True) for seed in range(len(prompts))]
    results, counts = generate_counted(llm, prompts, params)
    assert max(len(tokens) for _, _, tokens, _ in drafted) == DEPTH
    firsts = {seed: chain for chain in reversed(drafted) for seed in chain[:1]}
    for seed, position, tokens, rows in [*firsts.values(), *random.Random(0).sample(drafted, len(drafted))][
        :max_compared
    ]:
        committed = (prompts[seed] + results[seed].outputs[0].token_ids)[: position + 1]
        assert committed[-1] == tokens[0]
        torch.testing.assert_close(torch.stack(rows), reference(committed, tokens[1:]), atol=2e-4, rtol=2e-4)
    return results, counts


@pytest.mark.parametrize("name", [*MTP, *NEWER, *EAGLE3, *EAGLE])
def test_draft_logits_match_the_reference(make, drafted, name):
    prompts = [random_prompt(length, length) for length in (40, 3, 17)]
    _, counts = generate_and_compare(*make(name, max_num_batched_tokens=16, enforce_eager=True), drafted, prompts)
    assert 0 < counts["accepted_tokens"] < counts["draft_tokens"]


@pytest.mark.parametrize("name", ["glm-5", "longcat"])
def test_a_heads_latent_norms_take_the_configs_epsilon(tmp_path, drafted, name):
    target = save_with_head(name, tmp_path, rms_norm_eps=0.1)
    llm, reference = (
        make_llm(target, "mtp", DEPTH, IMPOSED, enforce_eager=True),
        head_reference(name, target, rms_norm_eps=0.1),
    )
    generate_and_compare(llm, reference, drafted, [random_prompt(9)], max_compared=3)


@pytest.mark.parametrize(("name", "target_scale"), [("eagle", 1), ("eagle", 2), ("eagle3", 1)])
def test_a_heads_logits_take_its_logit_scale(deep, tmp_path, drafted, name, target_scale):
    head = save_random_eagle(tmp_path) if name == "eagle" else save_random_eagle3(tmp_path, is_original=True)
    reference = (eagle_reference if name == "eagle" else eagle3_reference)(deep, head)
    options = {"hf_overrides": {"logit_scale": target_scale}, "enforce_eager": True}
    llm = make_llm(deep, edit_config(head, logit_scale=0.5), DEPTH, IMPOSED | {"method": name}, **options)
    generate_and_compare(llm, lambda *text: reference(*text) * 0.5, drafted, [[5, 6]], max_compared=3)


@torch.no_grad()
@pytest.mark.parametrize("name", MTP)
def test_greedy_drafts_are_those_of_transformers_own_loop(make, drafted, tmp_path, name):
    llm, _ = make(name, depth=MTP[name][1], imposed={}, enforce_eager=True)
    prompt = random_prompt(20)
    llm.generate(prompt, SamplingParams(temperature=0, max_tokens=8, ignore_eos=True))
    _, _, tokens, rows = drafted[0]
    target, head = load_mtp(tmp_path)
    states = target.model(torch.tensor([prompt])).last_hidden_state
    _, logits, _ = head(torch.tensor([prompt[1:] + tokens[:1]]), states, None, torch.arange(1, 21)[None], None)
    torch.testing.assert_close(torch.stack(rows), logits[0], atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("swap", [lambda a, b: (b, a), lambda a, b: (a, a), lambda a, b: (b, b)])
def test_the_comparison_fails_if_the_two_states_are_mixed_up(make, drafted, monkeypatch, swap):
    forward = Eagle3Head.forward
    monkeypatch.setattr(Eagle3Head, "forward", lambda *args: HeadOutput(*swap(*forward(*args))))
    with pytest.raises(AssertionError, match="Tensor-likes are not close"):
        generate_and_compare(*make("eagle3-original", enforce_eager=True), drafted, [random_prompt(9)])


def test_sglang_numbers_a_state_by_the_layer_that_it_leaves(deep, tmp_path, drafted):
    reference = eagle3_reference(deep, save_random_eagle3(tmp_path, is_original=True, **{TAPS: [1, 4]}))
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace(TAPS, "unused"))
    head = edit_config(tmp_path, eagle_config={TAPS: [0, 3]})
    generate_and_compare(make_llm(deep, head, DEPTH, IMPOSED, enforce_eager=True), reference, drafted, [[5, 6]])


@pytest.mark.parametrize("name", ["deepseek", "deepseek-3-layers", "eagle3-original"])
def test_drafts_are_as_when_cold_after_cache_hits_and_preemption(make, drafted, name):
    small = {"block_size": 4, "max_model_len": 48, "num_gpu_blocks_override": 20, "max_num_batched_tokens": 11}
    llm, reference = make(name, enforce_eager=True, **small)
    shared = random_prompt(12)
    [first], _ = generate_and_compare(llm, reference, drafted, [shared], max_compared=1)
    prompts = [[*shared, 5], [*shared, 6], shared + first.outputs[0].token_ids, [*shared[:4], 9], shared[:9]]
    results, counts = generate_and_compare(llm, reference, drafted, prompts, max_tokens=22, max_compared=30)
    assert [result.num_cached_tokens for result in results[:3]] == [12, 12, 24]
    assert counts["num_preemptions"] > 0


@pytest.mark.parametrize("name", ["deepseek", "eagle3-original", "eagle3-qwen3", "glm-5", "qwen3-next", "nemotron"])
@pytest.mark.slow_on_cpu(when=lambda name: name in NEWER)
def test_drafts_are_right_after_steps_without_any(make, drafted, name):
    small = {"block_size": 4, "max_model_len": 64, "num_gpu_blocks_override": 26, "max_num_batched_tokens": 16}
    llm, reference = make(name, enforce_eager=True, **small)
    set_depth_limit(llm, 0)
    [first] = llm.generate([prompt := random_prompt(5)], SamplingParams(seed=9, max_tokens=28, ignore_eos=True))
    steps = count()
    vary_ceiling(llm, lambda _: DEPTH * (next(steps) % 12 < 3))
    prompts = [prompt + first.outputs[0].token_ids, *(random_prompt(length, length) for length in (3, 14, 9))]
    results, counts = generate_and_compare(llm, reference, drafted, prompts, max_tokens=30, max_compared=24)
    assert (results[0].num_cached_tokens >= 28 or name in ("qwen3-next", "nemotron")) and counts["num_preemptions"] > 0


@pytest.mark.skipif(ON_GPU, reason="there the engine tests run the kernels in real graphs")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("name", "on_triton"),
    [
        ("glm-2-layers", False),
        ("eagle3-original", False),
        *(pytest.param(name, True, marks=pytest.mark.slow) for name in ("glm-2-layers", "eagle3-original")),
    ],
)
def test_padded_passes_that_replay_what_start_up_captured(make, drafted, monkeypatch, name, on_triton):
    replayed, resolve = imitate_graphs(monkeypatch), llm_module.resolve
    monkeypatch.setattr(llm_module, "resolve", lambda options: replace(resolve(options), graph_sizes=(2, 4, 8, 16)))
    monkeypatch.setattr(dispatch, "runs_triton", lambda tensor: on_triton)
    prompts = [random_prompt(length, length) for length in ((5,) if on_triton else (20, 3, 9))]
    generate_and_compare(*make(name, block_size=4), drafted, prompts, max_tokens=7 if on_triton else 14)
    assert replayed == {"forward", "verify", "fill" if "eagle" in name else "extend", "first draft", "next draft"}
