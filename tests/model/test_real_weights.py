import pytest
import torch
from transformers import AutoModelForCausalLM

from outrider.engine import SamplingParams
from tests.support.engines import make_llm, read_metrics, tokens_of

SMALL, MEDIUM = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
OLMO = "allenai/OLMo-2-0425-1B-Instruct"
QUESTIONS = ["Why is the sky blue?", "Write a Python function that reverses a list, and explain it."]


@pytest.mark.parametrize(
    ("model", "draft"),
    [
        (SMALL, "ngram"),
        *(
            pytest.param(*pair, marks=pytest.mark.slow)
            for pair in [(MEDIUM, SMALL), (GRANITE, None), (GRANITE, "ngram"), (OLMO, None), (OLMO, "ngram")]
        ),
    ],
)
def test_greedy_output_equals_transformers(model, draft):
    llm = make_llm(model, draft)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    results = llm.chat(chats, SamplingParams(temperature=0, max_tokens=40))
    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    for result, tokens in zip(results, tokens_of(results), strict=True):
        prompt = torch.tensor([result.prompt_token_ids])
        expected = reference.generate(
            prompt, attention_mask=torch.ones_like(prompt), do_sample=False, max_new_tokens=40, use_cache=True
        )
        assert tokens == expected[0, prompt.shape[1] :].tolist()
    assert (read_metrics(llm.metrics())["accepted_tokens"] > 0) == bool(draft)
