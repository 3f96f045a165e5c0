"""Sampling by its definition: one token at a time, from the whole history, in float64."""

import math
from collections import Counter

import torch
from scipy import stats

from outrider.engine.requests.types import LogitsProcessing, LogprobsRequest
from outrider.kernels.sampling.limits import FAILED
from outrider.kernels.sampling.noise import RowNoise
from tests.support.verifying import make_new_request


def reference_kept(row, temperature=1.0, min_p=0.0, top_k=0, top_p=1.0, seed=0):
    """The definition, in float64."""
    row = row.double().cpu()
    mass = ((row - row.max()) / temperature).exp()
    ascending = row.sort().values
    num_not_above = torch.searchsorted(ascending, row, right=True)
    kept = (mass >= min_p) & (len(row) - num_not_above < (top_k or len(row)))
    cumulative = (mass * kept)[row.argsort()].cumsum(0)
    return kept & (cumulative[-1] - cumulative[num_not_above - 1] < top_p * cumulative[-1]) if top_p < 1 else kept


def reference_draw(row, position, setting):
    row, temperature = row.double().cpu(), setting.get("temperature", 1.0)
    if temperature == 0:
        return int((row == row.max()).nonzero()[0])
    noise = RowNoise(setting.get("seed", 0), position, len(row), row.device).of(torch.arange(len(row)))
    scores = (row - row.max()) / temperature - noise.double().log()
    return int(scores.masked_fill(~reference_kept(row, **setting), -math.inf).argmax())


def reference_forced(prompt, output, asked, markers):
    """Replays the thinking with a queue of owed tokens, where the engine matches endings."""
    thought, owed, history = asked.prompt_thinking_tokens, [], list(prompt)
    for token in [*output, None]:
        if not owed and 0 <= asked.thinking_budget <= thought:
            begun = [
                (count, marker is markers.forced_end, marker[count:])
                for marker in (markers.end, markers.forced_end)
                for count in range(len(marker))
                if history[len(history) - count :] == marker[:count]
            ]
            owed = max(begun)[2]
        if token is None:
            return owed[0] if owed else None
        history.append(token)
        if owed:
            owed = owed[1:]
            thought = thought + 1 if owed else -1
        elif thought >= 0:
            thought = -1 if history[-len(markers.end) :] == markers.end else thought + 1
        elif history[-len(markers.start) :] == markers.start:
            thought = 0


def reference_process(row, prompt, output, asked, markers, grammar_allows=None):
    raw = row.double().cpu()
    row = raw.clone()
    if grammar_allows is not None:
        row[~grammar_allows] = -math.inf
    if asked.allowed_ids is not None:
        row[~torch.isin(torch.arange(len(row)), torch.tensor(asked.allowed_ids))] = -math.inf
    for token, bias in asked.biases.items():
        row[token] += bias
    if len(output) < asked.min_tokens:
        row[asked.early_stop_ids] = -math.inf
    for token in {*prompt, *output}:
        row[token] = row[token] / asked.repetition_penalty if row[token] > 0 else row[token] * asked.repetition_penalty
    for token, count in Counter(output).items():
        row[token] -= asked.frequency_penalty * count + asked.presence_penalty
    for *before, last in asked.bad_words:
        if output[-len(before) :] == before:
            row[last] = -math.inf
    if grammar_allows is None and (forced := reference_forced(prompt, output, asked, markers)) is not None:
        row[:] = -math.inf
        row[forced] = raw[forced]
    return row


def reference_scores(raw, processed, token, setting, mode, scoring):
    """The token's value and rank, and the ids and values of the list."""
    values = raw.double().cpu()
    if mode.startswith("processed"):
        values = processed
        if temperature := setting["temperature"]:
            values = processed.masked_fill(~reference_kept(processed, **setting), -math.inf) / temperature
    order = values.sort(descending=True, stable=True).indices
    ids = scoring.token_ids or [other for other in order[: scoring.num_top].tolist() if values[other] > -math.inf]
    rank = 1 + int((values > values[token]).sum())
    values = values.log_softmax(0) if mode.endswith("logprobs") else values
    return float(values[token]), rank, ids, values[ids].tolist()


class RandomRequest:
    """Its options name mostly `likely` tokens, the ones that the logits favour, so that they change the samples."""

    def __init__(self, rng, likely, vocab_size):
        def some(choices):
            return {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.4}

        self.prompt = rng.choices(likely, k=rng.randint(1, 4)) + rng.choices(range(vocab_size), k=rng.choice([0, 300]))
        self.output = []
        self.setting = {"seed": rng.getrandbits(64) - 2**63, "temperature": rng.choice([0, 0.5, 1.0, 2.0])}
        if self.setting["temperature"]:
            self.setting |= some({"top_k": [1, 3, 9, 50], "top_p": [0.3, 0.9, 0.99], "min_p": [0.01, 0.3]})
        choices = {
            "repetition_penalty": [0.5, 1.2345, 2],
            "frequency_penalty": [-0.25, 0.75],
            "presence_penalty": [-0.5, 1.5],
            "biases": [{token: rng.choice([-math.inf, -3, 1.5, 4]) for token in rng.sample(likely, 3)}],
            "allowed_ids": [rng.sample(likely, 5) + rng.sample(range(vocab_size), 40)],
            "min_tokens": [2, 7],
            "bad_words": [[rng.choices(likely, k=rng.randint(2, 3)) for _ in range(rng.choice([12, 70]))]],
            "thinking_budget": [0, 1, 3, 6],
        }
        options = some(choices) if rng.random() < 0.8 else {}
        self.has_grammar = "thinking_budget" not in options and rng.random() < 0.25
        self.asked = LogitsProcessing(
            **options, early_stop_ids=likely[:3], prompt_thinking_tokens=rng.choice([-1, 0, 2])
        )
        ids = rng.choices(likely, k=3) + rng.choices(range(vocab_size), k=3)
        self.logprobs = rng.choice(
            [LogprobsRequest(), LogprobsRequest(0), LogprobsRequest(3), LogprobsRequest(12), LogprobsRequest(0, ids)]
        )

    def join(self, request_index):
        return make_new_request(
            request_index, self.prompt, self.output, self.setting, processing=self.asked, logprobs=self.logprobs
        )

    def next_token(self, row, output, markers, mask):
        processed = reference_process(row, self.prompt, output, self.asked, markers, mask)
        if processed.max() == -math.inf:
            return FAILED, processed
        return reference_draw(processed, len(self.prompt) + len(output), self.setting), processed


def assert_distributed(tokens, probabilities):
    assert set(tokens) <= set(probabilities)
    expected = [len(tokens) * probability for probability in probabilities.values()]
    assert stats.chisquare([tokens.count(token) for token in probabilities], expected).pvalue > 1e-3
