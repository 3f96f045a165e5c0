"""/generative_scoring, against transformers' logits."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.checkpoints import VOCAB_SIZE, encode
from tests.support.local_api import run_with_api

PATH, QUERY, ITEMS, LABELS = "/generative_scoring", "one two three", [" four", "", " six seven"], [40, 7, 300]
# The model's sampling defaults must not reach a score.
DEFAULTS = {"override_generation_config": {"temperature": 0.3, "top_k": 2, "repetition_penalty": 1.5}}


@torch.no_grad()
def expected(model, prompts, among_labels):
    logits = [model(torch.tensor([prompt])).logits[0, -1] for prompt in prompts]
    scores = [each[LABELS].softmax(0)[0] if among_labels else each.softmax(0)[LABELS[0]] for each in logits]
    return pytest.approx(list(map(float, scores)), rel=1e-3)


@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs", "processed_logits"])
def test_a_score_is_the_first_labels_probability(tiny, mode):
    model, query, items = AutoModelForCausalLM.from_pretrained(tiny), encode(QUERY), list(map(encode, ITEMS))

    async def scenario(api):
        async def scores(**fields):
            body = {"query": QUERY, "items": ITEMS, "label_token_ids": LABELS} | fields
            reply = (await api.call("POST", PATH, **body)).json()
            assert [(each["index"], each["object"]) for each in reply["data"]] == [(n, "score") for n in range(3)]
            assert (reply["object"], reply["usage"]["prompt_tokens"]) == ("list", 3 * len(query) + sum(map(len, items)))
            return [each["score"] for each in reply["data"]]

        after = [query + item for item in items]
        assert await scores() == expected(model, after, True)
        assert await scores(query=query, items=items, label_token_ids=LABELS * 2) == expected(model, after, True)
        assert await scores(item_first=True) == expected(model, [item + query for item in items], True)
        if mode.endswith("logprobs"):
            assert await scores(apply_softmax=False) == expected(model, after, False)
        else:
            refused = await api.call("POST", PATH, query="a", items=["b"], label_token_ids=[1], apply_softmax=False)
            assert refused.json()["error"]["param"] == "apply_softmax"

    run_with_api(scenario, tiny, "ngram", logprobs_mode=mode, **DEFAULTS)


def test_bad_bodies_name_their_fault(tiny):
    async def scenario(api):
        for fields, param in [
            ({"label_token_ids": []}, "label_token_ids"),
            ({"label_token_ids": [VOCAB_SIZE]}, "label_token_ids"),
            ({"items": []}, "items"),
            ({"items": "one"}, "items"),
            ({"items": ["a", [5] * 127]}, "items.1"),
            ({"items": [[-1]]}, "items.0"),
            ({"query": "", "items": [""]}, "items.0"),
            ({"query": [5] * 100, "items": ["a"] * 11}, "items"),
        ]:
            reply = await api.call("POST", PATH, **{"query": "a", "items": ["b"], "label_token_ids": [1]} | fields)
            assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
        assert not api.submitted

    run_with_api(scenario, tiny, max_num_queued_tokens=1000)
