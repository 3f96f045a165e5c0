"""`batch_invariant`: in bfloat16, a seed's tokens and logprobs have the same bits however they are computed."""

import pytest

from outrider.engine import SamplingParams
from tests.support.checkpoints import save_random
from tests.support.engines import generate_counted, make_llm, random_prompt
from tests.support.threaded import layout, threaded

INVARIANT = {"dtype": "bfloat16", "batch_invariant": True, "enable_prefix_caching": False}
PROMPTS = [random_prompt(length, length) for length in (1, 7, 30, 41, 66, 90)]


def asking(depth):
    fields = {"max_tokens": 10, "ignore_eos": True, "logprobs": 3, "speculation": {"max_draft_tokens": depth}}
    return [SamplingParams(seed=seed, temperature=seed % 2, top_p=0.9, **fields) for seed in range(len(PROMPTS))]


@pytest.mark.parametrize("kind", ["dense", "experts and latent attention"])
def test_the_batch_the_chunks_and_the_depth_change_no_bit(kind, trained, tmp_path):
    model, drafter = (save_random(tmp_path),) * 2 if kind == "dense" else (trained[0], "mtp")
    plain = make_llm(model, **INVARIANT)
    expected = [plain.generate(*pair)[0] for pair in zip(PROMPTS, asking(0), strict=True)]
    drafted = make_llm(model, drafter, 5, max_num_batched_tokens=37, **INVARIANT)
    for depth in (0, 2, 5):
        results, counts = generate_counted(drafted, PROMPTS, asking(depth))
        assert results == expected
        assert (counts["accepted_tokens"] > 0) == (depth > 0)
    usual = make_llm(model, dtype="bfloat16").generate(PROMPTS, asking(0))
    for ours, theirs in zip(expected, usual, strict=True):
        best = (max(each.logprob for each in one.outputs[0].logprobs[0].values()) for one in (ours, theirs))
        assert next(best) == pytest.approx(next(best), abs=0.3)


@pytest.mark.parametrize("sizes", [{"tp": 3}, {"dp": 3, "ep": True}], ids=str)
def test_sums_among_ranks_keep_their_order(trained, sizes):
    with threaded(trained[0], "mtp", 2, **layout(**sizes), **INVARIANT) as engine:
        alone = [engine.generate([prompt], [each])[0] for prompt, each in zip(PROMPTS[1:4], asking(0), strict=False)]
        together = engine.generate(PROMPTS[1:4], asking(2)[:3])
    assert [(each.token_ids, each.logprobs) for each in alone] == [(each.token_ids, each.logprobs) for each in together]
