"""Sampling by its definition: one token at a time, from the whole history, in float64."""

import math
from collections import Counter

import torch

from outrider.kernels.noise import RowNoise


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
    thought, owed, history = asked.prompt_thought, [], list(prompt)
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
