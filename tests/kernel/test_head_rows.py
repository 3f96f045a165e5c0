import random

import pytest
import torch

from outrider.kernels.inputs import head_rows, progress
from outrider.kernels.inputs.head_rows import DraftingRows, ExtendRows, HeadBounds
from outrider.kernels.inputs.progress import RECENT_TOKENS, ModelInputs, PlannedRows, Progress
from outrider.kernels.sampling.limits import FAILED, ON_DEVICE
from tests.support.tensors import ints

KERNEL = (progress.prepare_inputs_triton, head_rows.prepare_extend_triton, head_rows.advance_drafts_triton)
TWIN = (progress.prepare_inputs_torch, head_rows.prepare_extend_torch, head_rows.advance_drafts_torch)
both = pytest.mark.parametrize("implementation", [KERNEL, TWIN], ids=["kernel", "twin"])
BLOCKS = [7, 5, 3, 1, 0]


def make_progress(requests):
    """Each is (next position, final position, first uncached, drafts). Token 100 + p is at position p."""
    positions, finals, firsts, drafts = zip(*requests, strict=True)
    lines = [[len(each), *each, *[0] * (3 - len(each))] for each in drafts]
    recent = [list(range(100, 100 + RECENT_TOKENS.value))] * len(requests)
    return Progress(*map(ints, ([99] * len(requests), positions, finals, positions, firsts, lines, recent)))


def empty_rows(count):
    return ModelInputs(*(ints([0] * count) for _ in range(3)))


def as_lists(*fields):
    return [field.tolist() for field in fields]


@both
def test_rows_take_a_heads_drafts_and_those_of_missing_ones_are_dead(implementation):
    planned, out = PlannedRows(*map(ints, ([0] * 4, [ON_DEVICE] * 4, range(4), [ON_DEVICE] * 4))), empty_rows(4)
    implementation[0](ints([BLOCKS]), 4, planned, make_progress([(10, 15, 0, [41, 42])]), out)
    assert as_lists(*out) == [[99, 41, 42, 42], [10, 11, 12, 12], [14, 15, 4, -1]]


@both
def test_a_head_follows_one_position_on(implementation):
    # A run at 10 to 13 with one draft accepted, and a chunk at 2 to 4 whose first four positions are cached.
    state = make_progress([(12, 13, 0, []), (0, 15, 4, [])])
    columns = ([0] * 4 + [1] * 3, [10, 11, 12, 13, 2, 3, 4], [14, 15, 4, 5, -1, -1, 20], [ON_DEVICE] * 4 + [7, 8, 9])
    rows, out = ExtendRows(*map(ints, columns), ints([0] * 7).long()), empty_rows(7)
    implementation[1](ints([BLOCKS] * 2), HeadBounds(4, 20, 2), rows, state, out)
    assert as_lists(*out, rows.last_accepted_of) == [
        [111, 99, 99, 99, 7, 8, 9],
        [11, 12, 13, 13, 3, 4, 5],
        [15, 4, 5, -1, -1, 20, 21],
        [2, 0, 2, 2, 2, 2, 1],
    ]


def draft_three(implementation, requests, depths, draws, max_positions):
    state, count = make_progress(requests), len(requests)
    rows, out, seen = DraftingRows(ints(range(count)), ints(depths), ints([0] * count)), empty_rows(count), []
    for sampled in (None, *map(ints, draws)):
        implementation[2](ints([BLOCKS] * count), HeadBounds(4, max_positions, count), sampled, rows, state, out)
        seen.append(as_lists(*out, rows.is_live, state.recent))
    return [line[1 : 1 + line[0]] for line in state.drafts.tolist()], seen


@both
def test_drafts_end_at_the_depth_a_failure_or_either_limit(implementation):
    requests = [(10, 19, 0, [5, 5, 5])] * 4 + [(10, 11, 0, []), (14, 19, 0, []), (10, -1, 0, [5])]
    draws = [[1] * 7, [2, 2, 2, FAILED, 2, 2, 2], [3] * 7]
    drafts, _ = draft_three(implementation, requests, [3, 2, 0, 3, 3, 3, 3], draws, 16)
    assert drafts == [[1, 2, 3], [1, 2], [], [1], [1], [1, 2], []]


def test_kernels_equal_their_twins_on_a_ragged_batch():
    rng = random.Random(0)
    requests = [(rng.randrange(1, 17), rng.randrange(-1, 19), rng.choice([0, 4, 8]), []) for _ in range(50)]
    asked = (rng.choices(range(4), k=50), [rng.choices([4, 5, FAILED], k=50) for _ in range(3)], 15)
    assert draft_three(KERNEL, requests, *asked) == draft_three(TWIN, requests, *asked)
    request_indices = sorted(rng.choices(range(50), k=200))
    columns = (
        request_indices,
        rng.choices(range(19), k=200),
        rng.choices([-1, 3], k=200),
        rng.choices([ON_DEVICE, 6], k=200),
    )
    results = []
    for _, prepare_extend, _ in (KERNEL, TWIN):
        rows, out = ExtendRows(*map(ints, columns), torch.zeros_like(ints(request_indices)).long()), empty_rows(200)
        prepare_extend(ints([BLOCKS] * 50), HeadBounds(4, 15, 50), rows, make_progress(requests), out)
        results.append(as_lists(*out, rows.last_accepted_of))
    assert results[0] == results[1]
