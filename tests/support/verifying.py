"""The verify call on given logits, with no model."""

import math

import numpy as np
import torch

from outrider.engine.execution.pending import PendingPass
from outrider.engine.execution.sampler import Sampler
from outrider.engine.execution.scorer import Scorer
from outrider.engine.execution.slots import SlotState
from outrider.engine.execution.staging import Feed, stage_rows, stage_runs
from outrider.engine.messages import Join, Sampling
from outrider.kernels.limits import ON_DEVICE
from outrider.kernels.progress import LocatedRows, PlannedRows, Runs, locate_rows
from tests.support.tensors import DEVICE, ints

MOST_ROWS = 512
_MOST_POSITIONS = 2**20


def make_join(slot, prompt, output=(), setting=(), **fields):
    setting = {"seed": 0, "temperature": 0, **dict(setting)}
    min_p = setting.pop("min_p", 0)
    sampling = Sampling(**setting, log_min_p=math.log(min_p) if min_p else -math.inf)
    return Join(slot, str(slot), [*prompt, *output], 0, _MOST_POSITIONS, sampling, 1, len(prompt), **fields)


def _fields(table, size):
    return torch.from_numpy(table).to(DEVICE)[:, :size].unbind()


class Verifying:
    def __init__(self, joins, vocab_size, markers=None, mode="raw_logprobs"):
        self._slots = SlotState(len(joins), 1, _MOST_POSITIONS, DEVICE)
        self._sampler = Sampler(self._slots.progress, vocab_size, markers, MOST_ROWS, MOST_ROWS)
        self._scorer = Scorer(self._sampler.state, mode, 20)
        self._newest = {}
        self.join(joins)

    def join(self, joins):
        self._slots.apply(joins, [])
        self._sampler.join(joins)
        self._scorer.join(joins)
        self._newest |= {join.slot: (len(join.token_ids) - 1, join.token_ids[-1]) for join in joins}

    def draft(self, logits):
        """A head's draw after each slot's prompt."""
        positions, tokens = zip(*self._newest.values(), strict=True)
        drawn = ints([0] * len(logits))
        located = LocatedRows(ints(tokens), ints(positions), drawn.clone())
        self._sampler.draft(logits, ints(list(self._newest)), located, False, drawn)
        return drawn.tolist()

    def step(self, logits, drafts, masks=(), draft_logits=None):
        """Each slot's new tokens, and their scores. `masks` has a boolean row for each row of a constrained slot."""
        feeds = []
        for slot, tokens in enumerate(drafts):
            start, newest = self._newest.pop(slot, (ON_DEVICE, ON_DEVICE))
            feeds.append(Feed(slot, start, [newest, *tokens], 1 + len(tokens)))
        lines, num_lines = {}, 0
        for slot, rows in dict(masks).items():
            lines[slot] = list(range(num_lines, num_lines := num_lines + len(rows)))
            padded = torch.nn.functional.pad(torch.stack(rows), (0, -logits.shape[1] % 32))
            words = np.packbits(padded.numpy(), axis=1, bitorder="little").view(np.int32)
            self._sampler.state.rows.masks[lines[slot]] = torch.from_numpy(words).to(DEVICE)

        size = len(logits)
        planned = PlannedRows(*_fields(stage_rows(feeds, size, 1, self._slots.padding_slot)[0], size)[:4])
        *run_fields, mask_lines = _fields(stage_runs(feeds, size, lines), size)
        drawn, *located = (torch.zeros(size, dtype=torch.int32, device=DEVICE) for _ in range(4))
        located = LocatedRows(*located)
        locate_rows(self._slots.block_table, _MOST_POSITIONS, planned, self._slots.progress, located)
        state = self._sampler.verify(logits, Runs(*run_fields), mask_lines, planned.slots, located, drawn, draft_logits)
        self._scorer.score(logits, drawn, state)
        pending = PendingPass(feeds, drawn, self._scorer.fetch(range(len(feeds)), size), {})
        runs = pending.runs()
        return runs, pending.scores(runs)
