"""The Gluon kernel, at each tiling that a pass can give it."""

import pytest
import torch

from outrider.kernels.attention.tiling import HAS_GLUON, gqa_tiling, mla_tiling
from outrider.kernels.dispatch import is_hopper
from tests.support.tensors import (
    DEVICE,
    assert_close,
    attend,
    attend_in_float32,
    filled_cache,
    paged_batch,
    randn,
    with_twin,
)

pytestmark = pytest.mark.skipif(
    not (is_hopper(DEVICE) and HAS_GLUON), reason="Gluon has no interpreter, and this kernel needs Hopper"
)
RUNS = [(2, 1), (2, 37), (63, 1), (62, 5), (260, 3), (3000, 2)]


def batch_and_cache(tiling, first_position, block_size, *shape):
    assert tiling.is_gluon
    batch = paged_batch(RUNS, tiling._replace(wave=90, merge_cost=0), block_size)
    batch.first_position = first_position
    cache = filled_cache(batch, RUNS, *shape)
    for part in cache[:2]:
        for request_index in range(len(RUNS)):
            part[batch.slots_of(request_index, torch.arange(first_position, device=part.device))] = torch.nan
    return batch, cache


@pytest.mark.parametrize(
    ("dtype", "heads", "first_position", "block_size"),
    [(torch.bfloat16, 128, 0, 16), (torch.bfloat16, 16, 2, 1), (torch.float16, 20, 1, 48)],
)
def test_mla_equals_its_twin(dtype, heads, first_position, block_size):
    tiling = mla_tiling(heads, 64, 512, dtype, True)
    batch, cache = batch_and_cache(tiling, first_position, block_size, 64, dtype, 1, 512)
    rope, absorbed = (randn(49, heads, width, dtype=dtype, seed=width) for width in (64, 512))
    wide = cache._replace(keys=cache.keys.float(), values=cache.values.float())
    expected = attend(with_twin(batch), rope.float(), wide, None, 0.05, absorbed.float())
    assert_close(attend(batch, rope, cache, None, 0.05, absorbed), expected.to(dtype))


@pytest.mark.parametrize(
    ("dtype", "group", "query_len", "window", "first_position"),
    [
        (torch.bfloat16, 4, 5, None, 0),
        (torch.float16, 7, 5, 70, 0),
        (torch.bfloat16, 4, None, 300, 1),
        (torch.float16, 3, None, None, 2),
    ],
)
@pytest.mark.parametrize(("head_dim", "has_sinks"), [(128, False), (64, True)])
def test_gqa_equals_its_twin(dtype, group, query_len, window, first_position, head_dim, has_sinks):
    tiling = gqa_tiling(query_len, 2 * group, 2, head_dim, dtype, True)
    batch, cache = batch_and_cache(tiling, first_position, 16, head_dim, dtype)
    queries = randn(49, 2 * group, head_dim, dtype=dtype, seed=99)
    rest = (window, None, None, 3 * randn(2 * group) if has_sinks else None)
    assert_close(attend(batch, queries, cache, *rest), attend_in_float32(batch, queries, cache, *rest))
