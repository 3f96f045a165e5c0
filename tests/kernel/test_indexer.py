"""Sparse attention's keys, scores and choice, against their twins."""

import pytest
import torch

from outrider.kernels import dispatch
from outrider.kernels.attention import dsa_indexer, dsa_top_k
from outrider.kernels.attention.metadata import LayerCache
from outrider.kernels.attention.tiling import mla_tiling
from tests.support.tensors import DTYPES, ON_GPU, assert_close, attend, paged_batch, randn, with_twin

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def cache_of(batch, width, dtype=torch.float32, seed=0):
    return randn(batch.block_table.numel() * batch.block_size, 1, width, dtype=dtype, seed=seed)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("heads", "width", "rotary"), [(3, 20, 12), (32, 128, 64)])
def test_keys_and_scores(dtype, heads, width, rotary):
    batch = paged_batch([(0, 2), (150, 2)])
    batch.first_position, norm = 1, dsa_indexer.KeyNorm(randn(width), randn(width, seed=1))
    inputs = (randn(4, heads, width, dtype=dtype), 1 + randn(4, width, dtype=dtype), norm, randn(160, rotary).sin())
    cache, twins_cache = cache_of(batch, width, dtype), cache_of(batch, width, dtype)
    queries = dsa_indexer.cache_index_triton(*inputs, cache, batch)
    assert_close(queries, dsa_indexer.cache_index_torch(*inputs, twins_cache, batch))
    assert_close(cache, twins_cache)
    scored = (queries, randn(4, heads, dtype=dtype) / 50, cache, batch, slice(1, 4), 9)
    ours, twins = dsa_indexer.score_positions_triton(*scored), dsa_indexer.score_positions_torch(*scored)
    assert_close(ours[1:, 1:151], twins[1:, 1:151])


@pytest.mark.parametrize("first", [0, 2])
@pytest.mark.parametrize("kind", ["spread", "tied", "close"])
def test_the_best_are_taken_and_of_equals_the_earliest(kind, first, monkeypatch):
    longest, top_k = (90_000, 2048) if ON_GPU else (200, 40)
    if not ON_GPU:
        monkeypatch.setattr(dsa_top_k, "_BLOCK", 32)
        monkeypatch.setattr(dsa_top_k, "_PROGRAMS_TO_FILL_GPU", 12)
    batch = paged_batch([(0, 1), (top_k + first - 1, 2), (longest, 1)])
    batch.first_position, scores = first, randn(4, batch.block_table.shape[1] * 16)
    scores = {"spread": scores, "tied": (scores / 4).round(), "close": -1 + scores / 1e6}[kind]
    results = []
    for select in (dsa_top_k.select_triton, dsa_top_k.select_torch):
        out = dsa_top_k.Selection(*(batch.positions.new_zeros(4, *inner) for inner in ((top_k,), (), (), ())))
        select(scores, batch, slice(0, 4), out)
        results.append([field.tolist() for field in out])
    assert results[0] == results[1]
    assert results[0][1] == [-1 if first else 0, *[top_k - 1] * 3]


def test_attention_over_the_chosen_cells_in_parts(monkeypatch):
    batch = paged_batch([(0, 2), (30, 3)], mla_tiling(2, 16, 16, torch.float32))
    cache = LayerCache(*(cache_of(batch, 16, seed=seed) for seed in range(3)))
    results = []
    for on_triton, max_scores in ((False, 10**6), (True, 100)):
        monkeypatch.setattr(dispatch, "runs_triton", lambda _, answer=on_triton: answer)
        monkeypatch.setattr(dsa_top_k, "_MAX_SCORES", max_scores)
        chosen = dsa_top_k.selected_batch(
            randn(5, 9, 16), randn(5, 9), cache.index_keys, batch if on_triton else with_twin(batch), 7
        )
        results.append(attend(chosen, randn(5, 2, 16), cache, None, 0.2, randn(5, 2, 16, seed=1)))
    assert_close(*results)
