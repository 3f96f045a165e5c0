import pytest
import torch

from outrider.kernels import activation, norm
from outrider.kernels.attention import rope
from outrider.kernels.attention.metadata import PAD_SLOT_ID
from outrider.kernels.linear import layer as linear
from tests.support.tensors import DTYPES, assert_close, paged_batch, poisoned_cache, randn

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


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
def test_gelu_equals_its_twin_and_torchs(dtype):
    gate_up = 3 * randn(3, 2 * 1100, dtype=dtype)
    gate_up[0, :2] = torch.tensor([-300.0, 300.0])
    gate, up = gate_up.double().chunk(2, dim=1)
    expected = (torch.nn.functional.gelu(gate, approximate="tanh") * up).to(dtype)
    assert_close(activation.gelu_mul_torch(gate_up), expected)
    assert_close(activation.gelu_mul_triton(gate_up), expected)


@pytest.mark.parametrize("num_ranks", [1, 3])
@pytest.mark.parametrize("query_width", [180, 0])
@pytest.mark.parametrize("kind", ["torch", "triton"])
def test_the_full_qk_norm_equals_torchs_however_it_is_sharded(dtype, kind, query_width, num_ranks):
    widths = (query_width, 60, 60)
    *parts, values = ((1 + seed) * randn(5, width, dtype=dtype, seed=seed) for seed, width in enumerate(widths))
    weights = randn(180, dtype=dtype, seed=3), randn(60, dtype=dtype, seed=4)
    normed = [norm.rms_norm_torch(x, each, 0.1) if x.numel() else x for x, each in zip(parts, weights, strict=True)]

    def shard(rank, *tensors):
        return [each.tensor_split(num_ranks, -1)[rank] for each in tensors]

    shards = [torch.cat(shard(rank, *parts, values), 1) for rank in range(num_ranks)]
    means = torch.stack([getattr(norm, f"qk_mean_squares_{kind}")(qkv, 60 // num_ranks) for qkv in shards])
    for rank, qkv in enumerate(shards):
        getattr(norm, f"full_qk_norm_{kind}")(qkv, *shard(rank, *weights), 0.1, means if num_ranks > 1 else None)
        assert_close(qkv, torch.cat(shard(rank, *normed, values), 1))


@pytest.mark.parametrize(
    ("group", "head_dim", "has_norm"), [(1, 64, False), (3, 80, True), (7, 16, True), (0, 32, True)]
)
def test_rope_equals_its_twin_and_dead_rows_write_nothing(dtype, group, head_dim, has_norm):
    batch = paged_batch([(0, 3), (30, 4)])
    batch.slot_mapping[-1] = PAD_SLOT_ID
    qkv, cos_sin = randn(7, (group + 2) * 2 * head_dim, dtype=dtype), randn(40, head_dim, seed=1)
    qk_norm = rope.QKNorm(*randn(2, head_dim, dtype=dtype, seed=2), 1e-6) if has_norm else None
    ours, twins = (poisoned_cache(batch, 2, head_dim, dtype) for _ in range(2))
    expected = rope.rope_and_cache_torch(qkv, cos_sin, qk_norm, twins, batch)
    assert_close(rope.rope_and_cache_triton(qkv, cos_sin, qk_norm, ours, batch), expected)
    for our_part, twin_part in zip(ours[:2], twins[:2], strict=True):
        assert_close(our_part.nan_to_num(), twin_part.nan_to_num())
        assert our_part.isfinite().sum() == 6 * 2 * head_dim


@pytest.mark.parametrize(("gates", "has_addend"), [(1100, False), (1, True)])
def test_the_gate_equals_its_twin(dtype, gates, has_addend):
    x, gate = randn(3, 1100, dtype=dtype), 3 * randn(3, gates, dtype=dtype, seed=1)
    addend = randn(3, 1100, dtype=dtype, seed=2) if has_addend else None
    assert_close(activation.apply_gate_triton(x.clone(), gate, addend), activation.apply_gate_torch(x, gate, addend))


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
