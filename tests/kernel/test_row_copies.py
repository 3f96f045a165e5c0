import pytest
import torch

from outrider.kernels.row_copies import gather_rows_triton, store_sum_triton
from tests.support.tensors import DTYPES, assert_close, ints, randn

pytestmark = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@pytest.mark.parametrize("indices", [[4], [6, 0, 6], [*range(7)] * 3])
def test_gathered_rows_are_the_tables(dtype, indices):
    table = randn(7, 1100, dtype=dtype)
    assert torch.equal(gather_rows_triton(table, ints(indices)), table[indices])


@pytest.mark.parametrize("has_update", [False, True])
def test_a_sum_leaves_the_columns_beside_it(dtype, has_update):
    residual, update, out = (
        randn(3, 1100, dtype=dtype),
        randn(3, 1100, dtype=dtype, seed=1),
        randn(3, 3, 1100).to(dtype),
    )
    before = out.clone()
    store_sum_triton(residual, update if has_update else None, out[:, 1])
    assert_close(out[:, 1], residual + update * has_update)
    assert torch.equal(out[:, ::2], before[:, ::2])
