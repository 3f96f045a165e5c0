"""The invariant kernels. Only a GPU shows that its tensor cores keep the order; the interpreter shows the rest."""

import pytest
import torch

from outrider.kernels.attention.tiling import invariant_gqa_tiling
from outrider.kernels.linear import batch_invariant
from tests.support.tensors import (
    DTYPES,
    ON_GPU,
    assert_close,
    attend,
    attend_in_float32,
    filled_cache,
    paged_batch,
    randn,
)

pytestmark = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@pytest.fixture(autouse=True)
def invariant_matmuls(monkeypatch):
    """The interpreter multiplies with the host's BLAS, which rounds a row by its place in the tile."""
    monkeypatch.setattr("numpy.matmul", lambda a, b, dtype: (a.astype(dtype)[:, :, None] * b.astype(dtype)).sum(1))


@pytest.mark.parametrize(("rows", "heads", "columns", "width"), [(1, 1, 70, 256), (19, 3, 33, 100), (300, 1, 20, 72)])
def test_the_product_equals_its_twin(dtype, rows, heads, columns, width):
    x, weights = randn(rows, heads, width, dtype=dtype), randn(heads, columns, width, dtype=dtype, seed=1) / 10
    for bias in (None, randn(columns, dtype=dtype, seed=2)):
        assert_close(
            batch_invariant.invariant_matmul_triton(x, weights, bias),
            batch_invariant.invariant_matmul_torch(x, weights, bias),
        )


@pytest.mark.parametrize("columns", [4096, 6144, 9000] if ON_GPU else [50])
def test_a_rows_product_has_the_same_bits_in_any_batch(dtype, columns):
    x, weights = randn(1100, 1, 1024, dtype=dtype), randn(1, columns, 1024, dtype=dtype, seed=1)
    alone = batch_invariant.invariant_matmul(x[-1:], weights)
    for rows in (5, 30, 60, 100, 180, 250, 300, 1000, 1100):
        assert torch.equal(batch_invariant.invariant_matmul(x[-rows:], weights)[-1:], alone)


def test_the_sum_equals_its_twin_to_the_bit(dtype):
    parts = randn(3, 5, 700, dtype=dtype)
    assert torch.equal(batch_invariant.invariant_sum_triton(parts), batch_invariant.invariant_sum_torch(parts))


@pytest.mark.parametrize(("context", "window"), [(600, None), (4400, 900)])
def test_attention_has_the_same_bits_whether_its_splits_run_in_turn_or_at_once(dtype, context, window):
    queries, results = randn(6, 4, 16, dtype=dtype), []
    for rows, num_tiles in [(6, 1000), (1, 1)]:
        run, tiling = (context - rows, rows), invariant_gqa_tiling(num_tiles, 4, 2, 16, dtype)
        assert (tiling.max_splits > 1) == (rows == 1)
        batch = paged_batch([run], tiling._replace(tile_rows=8))
        cache = filled_cache(batch, [run], 16, dtype)
        results.append(attend(batch, queries[-rows:].clone(), cache, window)[-1])
    assert torch.equal(*results)
    assert_close(results[0], attend_in_float32(batch, queries[-1:], cache, window)[0])
