"""A recurrent layer's kernels: against their twins, and bit for bit however the tokens are cut and rejected."""

import pytest
import torch

from outrider.kernels import dispatch
from outrider.kernels.attention.metadata import PAD_SLOT_ID, AttentionMetadata, LayerState
from outrider.kernels.inputs.progress import ModelInputs, PlannedRows
from outrider.kernels.norm import gated_norm
from outrider.kernels.recurrent.convolution import ConvWeights, convolve, save_inputs
from outrider.kernels.recurrent.scan import Recurrence, scan
from outrider.kernels.recurrent.state_runs import PlannedRuns, find_runs
from tests.support.tensors import DEVICE, DTYPES, ON_GPU, TOLERANCE, ints, randn

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
LAG, TAPS, LENGTH = 3, 4, 12
GROUPS, HEADS, KEY_DIM, VALUE_DIM = (2, 4, 128, 128) if ON_GPU else (1, 2, 6, 5)
CHANNELS = 2 * GROUPS * KEY_DIM + HEADS * VALUE_DIM
# Each pass's first position, its right rows, its rejected ones and its dead ones. Position 6 is fed twice.
WHOLE = [(0, LENGTH, 0, 0)]
CUT = [(0, 1, 0, 0), (1, 6, 0, 0), (6, 1, 2, 0), (7, 3, 0, 0), (10, 0, 0, 2), (10, 1, 1, 1), (11, 1, 0, 0)]
WITHOUT_LAG = [(0, 5, 0, 0, 0), (5, 2, 0, 0, 0), (7, 3, 1, 0), (10, 2, 0, 0)]


class Layer:
    def __init__(self, is_mamba, dtype, has_prompts=False):
        self.is_mamba, gates, kept = is_mamba, HEADS * (2 - is_mamba), LAG + TAPS - 1
        self.raw, self.gates = randn(199, CHANNELS + HEADS * VALUE_DIM, dtype=dtype), randn(199, gates, dtype=dtype)
        self.filter = ConvWeights(
            randn(TAPS, CHANNELS, dtype=dtype) / 2, randn(CHANNELS, dtype=dtype) if is_mamba else None
        )
        self.rule = Recurrence(-randn(HEADS).abs() / 9, randn(HEADS), randn(HEADS) if is_mamba else None)
        shapes = ((HEADS, VALUE_DIM, KEY_DIM), (kept, CHANNELS), (kept, CHANNELS + gates))
        parts = zip(shapes, (torch.float32, dtype, dtype), strict=True)
        self.state = LayerState(*(torch.full((2, *s), torch.nan, dtype=t, device=DEVICE) for s, t in parts))
        self.bases, self.has_prompts = ints([7, 7]), has_prompts
        self.first_uncached = 0

    def run_pass(self, start, right, rejected, dead, lag=LAG):
        """A padding row comes first."""
        count = right + rejected + dead
        lines = [198, *range(start, start + right), *range(190, 190 + rejected + dead)]
        request_indices, offsets = ints([2] + [1] * count), ints([0, *range(count)])
        model_inputs = ModelInputs(
            request_indices, offsets + start, ints([PAD_SLOT_ID] + [0] * (count - dead) + [PAD_SLOT_ID] * dead)
        )
        model_inputs.slot_mapping.masked_fill_(model_inputs.positions < self.first_uncached, PAD_SLOT_ID)
        planned = PlannedRows(request_indices, request_indices, offsets, request_indices)
        runs = find_runs(
            self.bases,
            PlannedRuns(ints([0, 1]), ints([1, count]), ints([lag] * 2)),
            planned,
            model_inputs,
            ints([0, self.first_uncached, 0]),
        )
        batch = AttentionMetadata(
            request_indices,
            model_inputs.positions,
            model_inputs.slot_mapping,
            request_indices,
            1,
            None,
            runs=runs,
        )
        batch.has_prompts, raw = self.has_prompts, self.raw[lines]
        mixed = convolve(raw, self.gates[lines], self.filter, self.state, batch)
        scanned = scan(mixed, self.rule, self.state, batch)
        save_inputs(raw, mixed, self.state, batch)
        return gated_norm(scanned, raw[:, CHANNELS:], randn(HEADS, VALUE_DIM), 1e-5, self.is_mamba, True)[1 : 1 + right]

    def run(self, passes):
        results = {start + i: row for start, *rest in passes for i, row in enumerate(self.run_pass(start, *rest))}
        return torch.stack([results[position] for position in range(len(results))])


@pytest.mark.parametrize("dtype", [DTYPES[0], DTYPES[-1]], ids=str)
@pytest.mark.parametrize("is_mamba", [False, True], ids=["delta", "mamba"])
def test_a_state_rolls_back_exactly(is_mamba, dtype, monkeypatch):
    results = []
    for on_triton in (False, True):
        monkeypatch.setattr(dispatch, "runs_triton", lambda _, answer=on_triton: answer)
        layer = Layer(is_mamba, dtype)
        results.append(layer.run(WHOLE))
        assert torch.equal(layer.run(CUT), results[-1])
        # Rows that a head needs again write no KV, and still advance the state.
        layer.first_uncached = 6
        assert torch.equal(layer.run(WITHOUT_LAG), results[-1])
        assert layer.state.matrices[0].isnan().all()
    torch.testing.assert_close(*results, atol=3 * TOLERANCE[dtype], rtol=3 * TOLERANCE[dtype])


@pytest.mark.parametrize("repeats", [False, True], ids=["varied", "one token"])
@pytest.mark.parametrize("is_mamba", [False, True], ids=["delta", "mamba"])
def test_a_prompt_in_chunks_is_close(is_mamba, repeats, monkeypatch):
    results = []
    for is_chunked in (False, True):
        monkeypatch.setattr(dispatch, "runs_triton", lambda _, answer=is_chunked: answer)
        layer = Layer(is_mamba, DTYPES[-1], is_chunked)
        # Equal keys that are written whole and never decay are the hardest to solve for.
        if repeats:
            layer.raw[:], layer.gates[:] = layer.raw[0].clone(), 9
            layer.rule.decay_rates.mul_(1e-3)
        results.append(
            layer.run([(0, 41, 0, 0), (41, 70, 0, 0, 0), (111, 70, 0, 0), (181, 1, 2, 0), (182, 1, 0, 0)]).float()
        )
    assert ((results[0] - results[1]).norm(dim=1) / results[0].norm(dim=1)).max() < 0.015
