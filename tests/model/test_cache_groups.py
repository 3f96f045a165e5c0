"""Prefix caching and KV transfer with recurrent layers or sliding windows, against an engine that has neither."""

from functools import cache

import pytest

from outrider.engine import SamplingParams
from tests.support.checkpoints import build, fill_random, save
from tests.support.engines import generate_counted, imitate_graphs, make_llm, random_prompt, tokens_of
from tests.support.newer_families import NEWER, save_with_head
from tests.support.threaded import ids_of, layout, threaded
from tests.transfer.test_handover import lease, pair, transfer

WINDOW = 7
SLIDING = ["sliding_attention", "sliding_attention", "full_attention", "sliding_attention"]
WINDOWED = {
    "mixed": ("qwen2", {"use_sliding_window": True, "num_hidden_layers": 4, "layer_types": SLIDING}),
    "sliding": ("mistral", {}),
}
SMALL_BLOCKS = {"block_size": 4}
# Each model with a drafter whose own KV must survive a hit.
each_model = pytest.mark.parametrize(
    ("name", "draft"), [("qwen3-next", "mtp"), ("nemotron", "mtp"), ("mixed", "itself"), ("sliding", None)]
)


def sampled(seed=0, max_tokens=10):
    """Hot, so that a random head is often right under the shared noise."""
    return SamplingParams(seed=seed, temperature=2, max_tokens=max_tokens, ignore_eos=True)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def folder(name):
        if name in NEWER:
            # At TP2 both ranks then have the KV head, and each has its own part of the state.
            changes = {"num_key_value_heads": 1} if name == "qwen3.5" else {}
            return save_with_head(name, tmp_path_factory.mktemp("groups"), **changes)
        family, settings = WINDOWED[name]
        return save(fill_random(build(family, sliding_window=WINDOW, **settings)), tmp_path_factory.mktemp("groups"))

    return folder


def drafted(saved, name, draft):
    return saved(name), saved(name) if draft == "itself" else draft


def answer(llm, prompt, params):
    """Its tokens and acceptance counts, and how much of the prompt was cached."""
    [result], counts = generate_counted(llm, [prompt], params)
    return (result.outputs[0].token_ids, counts["draft_tokens"], counts["accepted_tokens"]), result.num_cached_tokens


@each_model
def test_a_repeated_prompt_hits_at_any_length_and_changes_nothing(saved, name, draft):
    llm, cold = (
        make_llm(*drafted(saved, name, draft), **SMALL_BLOCKS, enable_prefix_caching=on) for on in (None, False)
    )
    num_accepted = 0
    for length in (9, *range(12, 18), 41):
        prompt, params = random_prompt(length, length), sampled(length, 6)
        expected, _ = answer(cold, prompt, params)
        tail = 8 if name in NEWER else 1
        assert [answer(llm, prompt, params) for _ in range(2)] == [(expected, 0), (expected, (length - tail) // 4 * 4)]
        num_accepted += expected[2]
    assert bool(num_accepted) == bool(draft)


@each_model
def test_each_turn_of_a_conversation_hits(saved, name, draft):
    llm, cold = (
        make_llm(*drafted(saved, name, draft), **SMALL_BLOCKS, enable_prefix_caching=on) for on in (None, False)
    )
    prompt, last_length = random_prompt(21), 0
    for turn in range(4):
        outcome, num_cached = answer(llm, prompt, sampled(turn))
        assert outcome == answer(cold, prompt, sampled(turn))[0] and num_cached > last_length - 12
        # A template may drop the tokens that opened the thinking.
        prompt, last_length = prompt[: len(prompt) - 4 * (turn % 2)] + outcome[0] + random_prompt(7, turn), len(prompt)


def test_a_shared_system_prompt_hits_once_a_second_request_has_branched_off_it(saved):
    llm, cold = (make_llm(saved("qwen3.5"), **SMALL_BLOCKS, enable_prefix_caching=on) for on in (None, False))
    prompts = [random_prompt(22) + random_prompt(20, seed) for seed in (1, 2, 3)]
    outcomes, num_cached = zip(*(answer(llm, prompt, sampled()) for prompt in prompts), strict=True)
    assert num_cached == (0, 0, 20) and outcomes[2] == answer(cold, prompts[2], sampled())[0]


@pytest.mark.parametrize(("name", "draft", "num_blocks"), [("qwen3-next", "mtp", 30), ("mixed", "ngram", 50)])
def test_hits_in_a_pool_that_is_too_small_for_all(saved, name, draft, num_blocks):
    tight = {"num_gpu_blocks_override": num_blocks, "max_model_len": 64, "max_num_batched_tokens": 13, **SMALL_BLOCKS}
    prompts, params = [random_prompt(20 + seed) for seed in range(5)], [sampled(seed, 30) for seed in range(5)]
    llm = make_llm(saved(name), draft, **tight)
    llm.generate(prompts[:1], sampled(max_tokens=1))
    results, counts = generate_counted(llm, prompts, params)
    assert tokens_of(results) == tokens_of(make_llm(saved(name), enable_prefix_caching=False).generate(prompts, params))
    assert counts["num_preemptions"] > 0 and counts["prefix_cache_hits"] > 0


@pytest.mark.parametrize(("name", "num_blocks"), [("mixed", 32 + 3 * 7), ("sliding", 7)])
def test_a_window_needs_only_its_own_blocks(saved, name, num_blocks):
    prompt, params = random_prompt(90), sampled(max_tokens=37)
    llm = make_llm(saved(name), num_gpu_blocks_override=num_blocks, max_num_batched_tokens=8, **SMALL_BLOCKS)
    assert answer(llm, prompt, params) == answer(make_llm(saved(name)), prompt, params)


@pytest.mark.parametrize(("name", "draft"), [("nemotron", "mtp"), ("mixed", None)])
def test_hits_on_several_ranks_in_padded_passes(saved, name, draft, monkeypatch):
    replayed, prompt = imitate_graphs(monkeypatch), random_prompt(30)
    sizes = layout(tp=2, dp=2, ep=True) if name in NEWER else layout(tp=2)
    with threaded(saved(name), draft, 2, graph_sizes=(8, 32), **sizes, **SMALL_BLOCKS) as engine:
        first, second = (engine.generate([prompt], [sampled()])[0] for _ in range(2))
    assert ids_of([first, second]) == 2 * tokens_of(make_llm(saved(name)).generate([prompt], sampled()))
    assert second.num_cached_tokens >= 20 and "forward" in replayed


@each_model
def test_a_transfer_changes_nothing(saved, name, draft):
    model, draft = drafted(saved, name, draft)
    # The last continues the one before it, so that both sides have a hit.
    prompts = [*(random_prompt(length, length) for length in (1, 9, 10, 17)), random_prompt(33), random_prompt(60)]
    cold = make_llm(model, draft, device="cpu", enable_prefix_caching=False)
    with pair(model, draft, decode=SMALL_BLOCKS) as (prefill, decode):
        for seed, prompt in enumerate(prompts):
            before, source = decode.metrics(), lease(prefill, prompt)
            [output] = decode.finish([decode.submit(prompt, sampled(seed), 0, source=source)])
            risen = decode.metrics() - before
            outcome = (output.token_ids, risen["draft_tokens"], risen["accepted_tokens"])
            assert outcome == answer(cold, prompt, sampled(seed))[0]
            assert risen["prefill_tokens"] <= (9 if name in NEWER else 1)
        assert prefill.metrics()["prefix_cache_hits"] > 0 and risen["prefix_cache_hits"] > 0


@pytest.mark.parametrize(("name", "tp_sizes"), [("qwen3.5", (2, 2)), ("mixed", (2, 1))])
def test_a_transfer_between_other_layouts_and_drafters(saved, name, tp_sizes):
    model = saved(name)
    options = transfer(enforce_handshake_compat=False)
    drafter = {"method": "mtp" if name in NEWER else "ngram", "num_speculative_tokens": 3}
    prompt = random_prompt(45)
    with pair(
        model, None, layout(tp_sizes[0]), layout(tp_sizes[1]) | {"speculative_config": drafter}, **options
    ) as both:
        outputs = both[1].finish([both[1].submit(prompt, sampled(), 0, source=lease(both[0], prompt))])
    assert ids_of(outputs) == tokens_of(make_llm(model).generate([prompt], sampled()))


def test_a_state_is_not_sent_to_another_tensor_parallel_size(saved):
    with pair(saved("qwen3.5"), None, layout(tp=2)) as (prefill, decode):
        prompt = random_prompt(20)
        [output] = decode.finish([decode.submit(prompt, sampled(), 0, source=lease(prefill, prompt))])
    assert "tensor_parallel_size of a recurrent model is '1' here and '2' there" in output.stop_reason
