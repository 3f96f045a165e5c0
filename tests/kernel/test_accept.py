import random

import pytest

from outrider.kernels.inputs import progress as kernels
from outrider.kernels.inputs.progress import BY_MATCH, REJECTED, ModelInputs, PlannedRows, Progress, Runs
from outrider.kernels.sampling.accept import accept_drafts_torch, accept_drafts_triton
from outrider.kernels.sampling.limits import FAILED, ON_DEVICE
from tests.support.tensors import ints

KERNEL = (kernels.prepare_inputs_triton, accept_drafts_triton)
TWIN = (kernels.prepare_inputs_torch, accept_drafts_torch)


def step(implementation, requests):
    """Each request is (drafts, sampled tokens, forced accepts, final position), and is at position 10 with token 99."""
    locate_rows, accept = implementation
    rows = [
        (request_index, ON_DEVICE, offset, token, draws[offset], 0 if offset else len(draws), forced)
        for request_index, (drafts, draws, forced, _) in enumerate(requests)
        for offset, token in enumerate([ON_DEVICE, *drafts])
    ]
    *planned, sampled, lengths, forced_accepts = map(ints, zip(*rows, strict=True))
    count = len(requests)
    finals, recent = ints([request[3] for request in requests]), ints([[0] * kernels.RECENT_TOKENS.value] * count)
    no_drafts = ints([[0]] * count)
    progress = Progress(
        *(ints([value] * count) for value in (99, 10)), finals, ints([11] * count), ints([0] * count), no_drafts, recent
    )
    model_inputs = ModelInputs(*(ints([0] * len(rows)) for _ in range(3)))
    locate_rows(ints([[7, 5, 3, 1]] * count), 4, PlannedRows(*planned), progress, model_inputs)
    accept(sampled, Runs(ints(range(len(rows))), lengths, forced_accepts, lengths), planned[0], model_inputs, progress)
    return [field.tolist() for field in (sampled, *progress, *model_inputs)]


@pytest.mark.parametrize("implementation", [KERNEL, TWIN], ids=["kernel", "twin"])
@pytest.mark.parametrize(
    ("request_", "run", "last_token", "next_position"),
    [
        (([], [4], BY_MATCH, 15), [4], 4, 11),
        (([1, 2], [1, 2, 3], BY_MATCH, 15), [1, 2, 3], 3, 13),
        (([1, 2], [5, 2, 3], BY_MATCH, 15), [5, REJECTED, REJECTED], 5, 11),
        (([1, 2], [1, 2, 3], BY_MATCH, 11), [1, 2, REJECTED], 2, 12),
        (([1], [1, 2], BY_MATCH, 9), [REJECTED, REJECTED], 99, 10),
        (([1, 2], [1, FAILED, 3], BY_MATCH, 15), [1, FAILED, REJECTED], 1, 11),
        (([1, 2], [7, 8, 9], 1, 15), [1, 8, REJECTED], 8, 12),
        (([1], [REJECTED, 2], BY_MATCH, 15), [REJECTED, REJECTED], 99, 10),
        (([1], [1, REJECTED], BY_MATCH, 15), [1, REJECTED], 1, 11),
        (([1], [7, 8], 5, 15), [1, 8], 8, 12),
    ],
)
def test_a_run_ends_at_a_mismatch_the_limit_or_a_failure(implementation, request_, run, last_token, next_position):
    final_position = -1 if FAILED in run else request_[3]
    assert step(implementation, [request_])[:4] == [run, [last_token], [next_position], [final_position]]


def test_rows_are_located_through_the_block_table_and_clamped():
    assert step(TWIN, [([1, 2, 3], [0] * 4, BY_MATCH, 12)])[-3:] == [[99, 1, 2, 3], [10, 11, 12, 12], [14, 15, 4, -1]]


def test_kernels_equal_their_twins_on_a_ragged_batch():
    rng, requests = random.Random(0), []
    for _ in range(60):
        depth = rng.randrange(5)
        draws = rng.choices([1, 2, FAILED], [8, 2, 1], k=depth + 1)
        requests.append(([1] * depth, draws, rng.choice([BY_MATCH, BY_MATCH, 0, 2]), rng.randrange(9, 16)))
    assert step(KERNEL, requests) == step(TWIN, requests)
