"""The soak's judge, on a real engine in this process, with answers that are right, tied and wrong."""

import asyncio
import random
from dataclasses import replace

import pytest

from outrider.deploy.cli.soak.cases import make_cases
from outrider.deploy.cli.soak.judge import Judge
from outrider.deploy.cli.soak.server import Answer
from outrider.engine import SamplingParams
from tests.support.checkpoints import VOCAB_SIZE
from tests.support.engines import make_llm, random_prompt

CASES = make_cases(random.Random(0), random_prompt(90), context=128, max_tokens=24, samples=True)[:27]
LONG_ENOUGH = [case for case in CASES if case.max_tokens > 8]


class Offline:
    def __init__(self, llm):
        self.llm, self.answers = llm, {}

    def answer(self, body):
        """Most tests ask the same questions."""
        if repr(body) not in self.answers:
            self.answers[repr(body)] = self.generate(body)
        return self.answers[repr(body)]

    def generate(self, body):
        params = SamplingParams(**{name: value for name, value in body.items() if name != "prompt"})
        [output] = self.llm.generate(body["prompt"], params)[0].outputs
        answer = Answer("", output.token_ids, output.text, output.finish_reason)
        for token, table in zip(output.token_ids, output.logprobs or [], strict=False):
            answer.pieces.append(table[token].decoded_token)
            answer.logprobs.append(table[token].logprob)
            answer.top_logprobs.append(sorted((each.logprob for each in table.values()), reverse=True))
        return answer

    async def complete(self, body):
        return self.answer(body)


@pytest.fixture(scope="module")
def server(tiny, tiny_draft):
    return Offline(make_llm(tiny, tiny_draft))


def verdict(judge, case, answer):
    return asyncio.run(judge.fault_in(case, answer))


def test_right_answers_pass_whole_and_cut_short(server):
    judge = Judge(server, 0.001)
    assert {case.kind for case in CASES} == {"greedy", "sampled", "top-p", "grammar", "long prompt", "context limit"}
    for case in CASES:
        answer = server.answer(case.body())
        assert verdict(judge, case, answer) is None
        assert verdict(judge, case, replace(answer, token_ids=answer.token_ids[:-1], finish_reason=None)) is None
    assert judge.num_ties == 0


@pytest.mark.parametrize("damage", ["lost", "repeated", "wrong", "short", "text"])
def test_each_kind_of_damage_is_found(server, damage):
    judge = Judge(server, 0.001)
    for case in LONG_ENOUGH:
        answer = server.answer(case.body())
        ids = answer.token_ids
        at = next(index for index in range(2, len(ids)) if ids[index - 1] != ids[index] != ids[index + 1])
        # All but one keep the length, which would give them away.
        damaged = {
            "lost": [*ids[:at], *ids[at + 1 :], ids[-1]],
            "repeated": [*ids[:at], *ids[at - 1 : -1]],
            "wrong": [*ids[:at], (ids[at] + 1) % VOCAB_SIZE, *ids[at + 1 :]],
            "short": ids[:-2],
            "text": ids,
        }[damage]
        text = answer.text[:-1] if damage in ("short", "text") else answer.text
        found = verdict(judge, case, replace(answer, token_ids=damaged, text=text))
        assert found and (damage in ("short", "text") or found.startswith(f"token {at} is"))


@pytest.mark.slow_on_cpu
def test_in_16_bits_ties_pass_within_the_margin_and_not_beyond_it(server, tiny):
    coarse = Offline(make_llm(tiny, dtype="bfloat16"))
    cases = make_cases(random.Random(1), random_prompt(90), context=128, max_tokens=40, samples=True)
    answers = [(case, coarse.answer(case.body())) for case in cases]
    lenient, exact = Judge(server, 0.5), Judge(server, 1e-5)
    assert [verdict(lenient, *each) for each in answers] == [None] * len(cases)
    refused = {case.kind for case, answer in answers if verdict(exact, case, answer)}
    assert lenient.num_ties > 10 and refused >= {"greedy", "sampled", "top-p"}
