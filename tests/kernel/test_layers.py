import pytest
import torch

from outrider.kernels import activation, norm
from outrider.kernels.attention import paged_attention, rope
from outrider.kernels.attention.metadata import PAD_SLOT_ID, Tiling
from outrider.kernels.linear import layer as linear
from tests.support.tensors import DEVICE, DTYPES, assert_close, paged_batch, poisoned_cache, randn

pytestmark = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@pytest.mark.parametrize("has_update", [True, False])
def test_norm_equals_its_twin(dtype, has_update):
    ours, twins, weight = randn(5, 600, dtype=dtype), randn(5, 600, dtype=dtype), randn(600, dtype=dtype, seed=1)
    update = randn(5, 600, dtype=dtype, seed=2) if has_update else None
    expected = norm.add_rms_norm_torch(twins, update, weight, 1e-5)
    assert_close(norm.add_rms_norm_triton(ours, update, weight, 1e-5), expected)
    assert torch.equal(ours, twins)


@pytest.mark.parametrize(("gates_first", "is_silu"), [(True, True), (False, True), (False, False)])
def test_gated_norm_equals_its_twin(dtype, gates_first, is_silu):
    x, gate, weight = randn(5, 60, dtype=dtype), randn(5, 70, dtype=dtype, seed=1), randn(3, 20, dtype=dtype, seed=2)
    inputs = (x, gate[:, 10:], weight, 1e-5, gates_first, is_silu)
    assert_close(norm.gated_norm_triton(*inputs), norm.gated_norm_torch(*inputs))


def test_activation_equals_its_twin(dtype):
    gate_up = 3 * randn(3, 2 * 1100, dtype=dtype)
    assert_close(activation.silu_mul_triton(gate_up), activation.silu_mul_torch(gate_up))


@pytest.mark.parametrize(
    ("group", "head_dim", "has_norm"), [(1, 64, False), (3, 80, True), (7, 16, True), (0, 32, True)]
)
def test_rope_equals_its_twin_and_dead_rows_write_nothing(dtype, group, head_dim, has_norm):
    batch = paged_batch([(0, 3), (30, 4)], Tiling(4, 1))
    batch.slot_mapping[-1] = PAD_SLOT_ID
    qkv, cos_sin = randn(7, (group + 2) * 2 * head_dim, dtype=dtype), randn(40, head_dim, seed=1)
    qk_norm = rope.QKNorm(*randn(2, head_dim, dtype=dtype, seed=2), 1e-6) if has_norm else None
    ours, twins = (poisoned_cache(batch, 2, head_dim, dtype) for _ in range(2))
    expected = rope.rope_and_cache_torch(qkv, cos_sin, qk_norm, twins, batch)
    assert_close(rope.rope_and_cache_triton(qkv, cos_sin, qk_norm, ours, batch), expected)
    for our_part, twin_part in zip(ours[:2], twins[:2], strict=True):
        assert_close(our_part.nan_to_num(), twin_part.nan_to_num())
        assert our_part.isfinite().sum() == 6 * 2 * head_dim


def filled_cache(batch, runs, head_dim, dtype):
    """Every KV slot that no request has written holds NaN."""
    cache = poisoned_cache(batch, 2, head_dim, dtype)
    for request_index, run in enumerate(runs):
        positions = torch.arange(sum(run), device=DEVICE)
        slot_mapping = (
            batch.block_table[request_index, positions // batch.block_size] * batch.block_size
            + positions % batch.block_size
        )
        cache.keys[slot_mapping], cache.values[slot_mapping] = randn(
            2, sum(run), 2, head_dim, dtype=dtype, seed=request_index
        )
    return cache


@pytest.mark.parametrize(
    ("group", "head_dim", "query_len", "num_splits", "window", "block_size"),
    [
        (4, 128, 1, 5, None, 16),
        (3, 64, 5, 1, None, 16),
        (1, 80, 5, 3, 70, 5),
        (7, 16, None, 1, 9, 16),
        (4, 128, None, 1, None, 32),
    ],
)
def test_attention_equals_its_twin(dtype, group, head_dim, query_len, num_splits, window, block_size):
    runs = [(0, 1), (0, 37), (63, 1), (62, 5), (260, 3)]
    tiling = paged_attention.choose_tiling(47, query_len, group, 2, dtype)._replace(num_splits=num_splits)
    batch = paged_batch(runs, tiling, block_size)
    cache, queries = filled_cache(batch, runs, head_dim, dtype), randn(47, 2 * group, head_dim, dtype=dtype, seed=9)
    expected = paged_attention.paged_attention_torch(
        queries.float(), type(cache)(*(x.float() for x in cache[:2])), batch, window
    )
    assert_close(paged_attention.paged_attention_triton(queries, cache, batch, window), expected.to(dtype))


@pytest.mark.parametrize("num_splits", [1, 3])
def test_attention_never_loads_what_lies_before_a_heads_first_position(dtype, num_splits):
    runs = [(2, 5), (70, 1)]
    batch = paged_batch(runs, Tiling(4, num_splits))
    batch.first_position = 2
    cache, queries = filled_cache(batch, runs, 16, dtype), randn(6, 8, 16, dtype=dtype, seed=9)
    for part in cache[:2]:
        part[batch.block_table[:, :1] * 16 + torch.arange(2, device=part.device)] = torch.nan
    expected = paged_attention.paged_attention_torch(
        queries.float(), type(cache)(*(x.float() for x in cache[:2])), batch, None
    )
    assert_close(paged_attention.paged_attention_triton(queries, cache, batch, None), expected.to(dtype))


def test_attention_gives_a_row_the_same_bits_in_a_chunk_and_alone(dtype, monkeypatch):
    # The interpreter multiplies with the host's BLAS, which on some CPUs rounds a row by its place in the tile.
    monkeypatch.setattr("numpy.matmul", lambda a, b, dtype: (a.astype(dtype)[:, :, None] * b.astype(dtype)).sum(1))
    queries, results = randn(11, 8, 32, dtype=dtype), []
    for run in [(125, 11), (135, 1)]:
        batch = paged_batch([run], Tiling(4, 2))
        cache = filled_cache(batch, [run], 32, dtype)
        results.append(paged_attention.paged_attention_triton(queries[-run[1] :].clone(), cache, batch, None)[-1])
    assert torch.equal(*results)


@pytest.mark.parametrize("is_available", [True, False])
def test_linear_is_right_with_and_without_the_packed_product(dtype, is_available, monkeypatch):
    def missing(weight):
        raise AttributeError("no such operator")

    if not is_available:
        monkeypatch.setattr(linear, "_pack", missing)
    monkeypatch.setattr(linear, "can_pack", linear.can_pack.__wrapped__)
    weight, bias = randn(70, 48, dtype=dtype).cpu() / 7.1, randn(70, dtype=dtype).cpu()
    layer = linear.Linear(weight, bias)
    if dtype == torch.float32:
        assert layer.is_packed == (is_available and torch.backends.mkldnn.is_available())
    for rows in (1, 5, 300):
        x = randn(rows, 48, dtype=dtype).cpu()
        assert_close(layer(x), (x.double() @ weight.double().T + bias).to(dtype))
