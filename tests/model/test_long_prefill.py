"""The shortcuts of a long prefill change no logprob. Their thresholds are lowered to fit tiny prompts."""

import pytest
import torch

from outrider.engine import SamplingParams
from outrider.engine.execution import model_runner
from outrider.engine.execution.batch import attention, sampled_rows
from outrider.kernels.attention.cudnn import DenseAttention
from tests.model.test_families import CHECKPOINTS
from tests.support.checkpoints import save_random
from tests.support.engines import assert_same_logprobs, generate_counted, make_llm, mixed_batch, tokens_of

OPTIONS = {"max_num_batched_tokens": 40, "enforce_eager": True}


def take_shortcuts(monkeypatch):
    """Returns the names of those that were taken."""
    taken = set()

    class Counted(DenseAttention):
        def __call__(self, *args):
            taken.add("dense")
            super().__call__(*args)

    def use_twin(builder):
        builder.dense = Counted(256, 128, builder._like.device)

    def narrowing(*args):
        last = sampled_rows.sampled_rows(*args)
        taken.update(["some rows" if len(last.rows) else "no rows"] if last else [])
        return last

    monkeypatch.setattr(attention.AttentionBuilder, "use_cudnn", use_twin)
    monkeypatch.setattr(attention, "is_long_chunk", lambda spec, start, num_rows: num_rows > 8)
    monkeypatch.setattr(sampled_rows, "MIN_SKIPPED_ROWS", 4)
    monkeypatch.setattr(model_runner, "sampled_rows", narrowing)
    return taken


@pytest.mark.parametrize("name", ["mistral-window", "granite", "qwen3-moe", "deepseek", "gpt-oss"])
def test_the_logprobs_stay_the_same(name, tmp_path, monkeypatch):
    family, settings = CHECKPOINTS[name]
    model, prompts = save_random(tmp_path, family, **settings), [[*range(1, 60)], *mixed_batch(6)[0]]
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=2, ignore_eos=True)
    expected, taken = make_llm(model, **OPTIONS).generate(prompts, params), take_shortcuts(monkeypatch)
    for ours, theirs in zip(make_llm(model, **OPTIONS).generate(prompts, params), expected, strict=True):
        assert_same_logprobs(ours.outputs[0], theirs.outputs[0])
    assert taken == {"dense", "some rows", "no rows"}


@pytest.mark.parametrize("drafter", ["mtp", "eagle3"])
def test_a_head_still_gets_every_rows_states(trained, drafter, monkeypatch):
    def run():
        llm = make_llm(trained[0], "mtp" if drafter == "mtp" else trained[1], **OPTIONS)
        results, counts = generate_counted(llm, *mixed_batch(6, 8))
        return tokens_of(results), counts["accepted_tokens"]

    expected, taken = run(), take_shortcuts(monkeypatch)
    assert run() == expected and expected[1] > 0
    assert ("some rows" in taken) == (drafter == "eagle3")


def test_a_prompts_logprobs_need_every_row(tiny, monkeypatch):
    def logprobs():
        [result] = make_llm(tiny, **OPTIONS).generate(
            [[*range(1, 60)]], SamplingParams(max_tokens=1, prompt_logprobs=0)
        )
        return torch.tensor([each.logprob for place in result.prompt_logprobs[1:] for each in place.values()])

    expected = logprobs()
    take_shortcuts(monkeypatch)
    torch.testing.assert_close(logprobs(), expected, atol=1e-4, rtol=0)
