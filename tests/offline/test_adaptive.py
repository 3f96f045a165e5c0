"""Real models under depths that change, draft models that fall behind, and lookups."""

import random
from array import array
from types import SimpleNamespace

import numpy as np
import pytest

from outrider.engine import SamplingParams
from outrider.engine.config.parallel import ActorId
from outrider.engine.config.speculation import SpeculativeOptions
from outrider.engine.drafting import suffix
from outrider.engine.drafting.adaptive.policy import Policy
from outrider.engine.drafting.lookup import DraftRequest
from outrider.engine.messages import NewRequest
from outrider.engine.requests.types import Sampling
from tests.support.engines import (
    GRAMMARS,
    OPTIONS,
    THINKING,
    generate_counted,
    make_llm,
    mixed_batch,
    option_batch,
    random_prompt,
    set_depth_limit,
    tokens_of,
    vary_ceiling,
)
from tests.support.threaded import ids_of, layout, threaded

ADAPTIVE = {"enable_adaptive_verification": True}
LOOKUP = {"lookup": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 3}
SAMPLED = SamplingParams(seed=7, max_tokens=30, ignore_eos=True)


@pytest.fixture
def fickle(monkeypatch):
    """The policy still runs, but dice decide."""
    rng, neural_depths = np.random.default_rng(0), Policy.neural_depths

    def at_random(self, load, request_indices, chances, *rest):
        neural_depths(self, load, request_indices, chances, *rest)
        depths = rng.integers(0, (chances > 0).sum(1) + 1) * (rng.random() < 0.7)
        return depths, rng.random(len(request_indices)) < 0.3

    monkeypatch.setattr(Policy, "neural_depths", at_random)
    monkeypatch.setattr(Policy, "cut_gain", property(lambda _: float(rng.choice([0.9, 1.1, 1.1]))))
    monkeypatch.setattr(Policy, "lookup_depth", lambda *_: int(rng.integers(0, 4)))


@pytest.mark.parametrize(
    "drafter", ["model", "mtp", "eagle3", "dspark", "suffix", *(f"{x} and lookup" for x in ("model", "mtp", "dspark"))]
)
def test_no_depth_changes_the_answer(fickle, trained, drafter_for_trained, drafter):
    draft = drafter_for_trained(drafter.split()[0])
    own = ADAPTIVE | (LOOKUP if "lookup" in drafter else {})
    llm = make_llm(trained[0], draft, 3, own, num_gpu_blocks_override=14, max_num_batched_tokens=40, **THINKING)
    prompts, params = map(list.__add__, mixed_batch(5), option_batch([OPTIONS[-1], GRAMMARS[0]]))
    results, counts = generate_counted(llm, prompts, params)
    assert tokens_of(results) == tokens_of(make_llm(trained[0], **THINKING).generate(prompts, params))
    assert counts["accepted_tokens"] > 0


@pytest.mark.parametrize("own", [ADAPTIVE, ADAPTIVE | LOOKUP], ids=["alone", "with lookup"])
@pytest.mark.parametrize("head", ["mtp", "dspark"])
def test_groups_that_share_experts_may_wish_for_different_depths(fickle, trained, drafter_for_trained, head, own):
    prompts, params = mixed_batch(5, 16)
    with threaded(trained[0], drafter_for_trained(head), 3, own, **layout(tp=2, dp=2, ep=True)) as engine:
        assert ids_of(engine.generate(prompts, params)) == tokens_of(make_llm(trained[0]).generate(prompts, params))


def test_a_draft_model_fills_in_the_cached_blocks_that_it_never_read(tiny, monkeypatch):
    llm, prompt = make_llm(tiny, tiny, 4, max_num_batched_tokens=24), random_prompt(70)
    set_depth_limit(llm, 0)
    with monkeypatch.context() as patch:
        patch.setattr(llm._engine.roles[ActorId("draft")]._model._runner, "launch", None)
        [expected] = llm.generate(prompt, SAMPLED)
    set_depth_limit(llm, 4)
    for _ in range(2):
        [result], counts = generate_counted(llm, prompt, SAMPLED)
        assert result.outputs == expected.outputs and result.num_cached_tokens == 64
        assert counts["accepted_tokens"] == counts["draft_tokens"] >= 18


def test_a_draft_model_catches_up_with_the_penalties_too(tiny):
    llm = make_llm(tiny, tiny, 4)
    vary_ceiling(llm, lambda running: 4 * all(not 15 < len(each.token_ids) < 95 for each in running))
    params = SAMPLED.model_copy(update={"max_tokens": 120, "frequency_penalty": 1.0})
    _, counts = generate_counted(llm, [9], params)
    assert counts["accepted_tokens"] == counts["draft_tokens"] > 30


@pytest.mark.parametrize("kind", ["model", "eagle3"])
def test_a_lookup_stands_in_for_a_neural_drafter_that_is_wrong(scripted_with, kind):
    model, draft = scripted_with(f"wrong {kind}")
    params = SamplingParams(temperature=0, max_tokens=40)
    results, counts = generate_counted(make_llm(model, draft, 3, LOOKUP), "~", params)
    alone, none = generate_counted(make_llm(model, draft, 3), "~", params)
    assert results == alone and none["accepted_tokens"] == 0 and counts["accepted_tokens"] > 15


def test_a_neural_drafter_that_is_right_keeps_its_place(tiny):
    params = SAMPLED.model_copy(update={"max_tokens": 100, "temperature": 2})
    _, counts = generate_counted(make_llm(tiny, tiny, 3, LOOKUP), random_prompt(20), params)
    assert counts["accepted_tokens"] > 0.9 * counts["draft_tokens"]


def test_the_suffix_drafter_learns_from_earlier_answers_under_the_same_salt_only(tiny):
    llm, prompt = make_llm(tiny, "suffix", 8), random_prompt(12)

    def accepted(salt):
        params = SAMPLED.model_copy(update={"cache_salt": salt, "max_tokens": 60, "temperature": 2})
        return generate_counted(llm, prompt, params)[1]["accepted_tokens"]

    first, again, other = map(accepted, ["a", "a", "b"])
    assert first == other < 10 and again > 45


def suffix_drafter(**keys):
    keys = {f"suffix_decoding_{name}": value for name, value in keys.items()}
    return suffix.SuffixDrafter(SimpleNamespace(speculation=SpeculativeOptions(method="suffix", **keys)))


def request_of(prompt, answer=()):
    return DraftRequest(NewRequest(0, "", prompt, 0, 99, Sampling(0), 8, len(prompt)), array("i", [*prompt, *answer]))


@pytest.mark.parametrize(
    ("keys", "drafts"),
    [
        ({}, [4, 5, 6]),
        ({"max_spec_factor": 9}, [4, 5, 6, 7]),
        ({"max_tree_depth": 2}, [4, 5]),
        ({"min_token_prob": 0.9}, []),
        ({"max_cached_requests": 1}, [9]),
        ({"max_cached_requests": 0}, []),
    ],
)
def test_the_suffix_drafters_keys(keys, drafts):
    drafter = suffix_drafter(**keys)
    for answer in [[4, 5, 6, 7]] * 3 + [[9]]:
        drafter.learn(request_of([1, 2, 3], answer), len(answer))
    assert drafter.propose(request_of([1, 2, 3]), 8).token_ids == drafts


def test_a_full_suffix_table_keeps_its_size_and_learns_on(monkeypatch):
    monkeypatch.setattr(suffix, "NUM_ENTRIES", 4096)
    drafter, rng = suffix_drafter(), random.Random(0)
    answers = [rng.choices(range(50_000), k=40) for _ in range(100)]
    for answer in answers:
        drafter.learn(request_of([1], answer), len(answer))
    known = [
        sum(drafter.propose(request_of(answer[:end]), 1).token_ids == [answer[end]] for end in range(1, 40))
        for answer in (answers[0], answers[-1])
    ]
    assert len(drafter._keys) == 4096 and known[0] < 3 and known[1] > 25
