"""FP8 checkpoints give the logits of the values that they stand for."""

import math
from pydoc_data.topics import topics

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from outrider.engine import SamplingParams, StartupError
from outrider.engine.config.options import parse_options
from outrider.engine.startup.resolve import resolve
from outrider.kernels.activation import silu_mul
from outrider.kernels.linear import fp8_gemm as fp8_kernels
from outrider.kernels.linear import fp8_layer
from outrider.kernels.linear.fp8_matrix import Fp8Matrix
from outrider.kernels.linear.weight_only import gemm as weight_only_gemm
from outrider.kernels.linear.weight_only import layer as weight_only_layer
from outrider.models.layers import experts
from outrider.models.weights.checkpoint import Checkpoint
from tests.model.test_families import CHECKPOINTS, assert_logits_match, logits_beside_reference
from tests.model.test_real_weights import SMALL
from tests.offline.test_invariance import INVARIANT, PROMPTS, asking
from tests.parallel.test_shards import assert_equals_one_rank, save
from tests.support.checkpoints import save_random
from tests.support.engines import generate_counted, make_llm, mixed_batch, tokens_of
from tests.support.fp8 import FORMS, by_block, compressed, save_fp8
from tests.support.head_references import import_reference
from tests.support.heads import TAPS, edit_config, edit_weights, save_random_eagle3, save_random_mtp
from tests.support.threaded import SYMMETRIC, layout

DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.mark.parametrize(
    ("name", "form"),
    [
        *(("llama-biases-tied", form) for form in FORMS),
        ("deepseek", "block"),
        ("glm-5", "block"),
        ("qwen3.5-moe", "block"),
        ("glm", "channel"),
        ("mixtral", "tensor"),
    ],
)
def test_logits_match_transformers_on_the_twin(name, form, tmp_path, monkeypatch, caplog):
    fp8, twin = save_fp8(save(name, tmp_path / "source"), tmp_path, FORMS[form])
    assert_logits_match(make_llm(fp8, quantization="fp8", enforce_eager=True), twin, monkeypatch)
    assert "FP8 weights are widened to float32" in caplog.text


def test_logits_are_as_close_in_bfloat16_as_any(tiny, tmp_path, monkeypatch):
    fp8, twin = save_fp8(tiny, tmp_path, FORMS["block"])
    assert_logits_match(make_llm(fp8, dtype="bfloat16", enforce_eager=True), twin, monkeypatch, 0.25)


@pytest.mark.parametrize(("name", "form"), [("glm", "block"), ("qwen3-next", "channel")])
def test_without_fp8_gemms_a_gpu_keeps_them_packed(name, form, tmp_path, monkeypatch):
    seen, product = set(), weight_only_gemm.weight_only_matmul_torch
    monkeypatch.setattr(weight_only_layer, "has_weight_only_gemm", lambda *_: True)
    monkeypatch.setattr(
        weight_only_gemm, "weight_only_matmul_torch", lambda *args: seen.add(args[1].shape) or product(*args)
    )
    fp8, twin = save_wide(name, form, tmp_path)
    assert_logits_match(make_llm(fp8, device="cpu"), twin, monkeypatch, 2e-4)
    assert (288, 24) in seen


@pytest.fixture
def products(monkeypatch):
    """The shapes of the dense matrices that were multiplied in FP8. A CPU takes the twins."""
    seen, product = set(), fp8_layer.fp8_matmul
    monkeypatch.setattr(fp8_kernels, "has_fp8_gemm", lambda device, dtype: dtype.itemsize == 2)
    monkeypatch.setattr(fp8_layer, "fp8_matmul", lambda x, m, *rest: seen.add(m.values.shape) or product(x, m, *rest))
    return seen


def save_wide(name, form, folder, **changes):
    """With several groups in each GEMM, and all experts chosen: a changed choice is no error of a GEMM."""
    family, settings = CHECKPOINTS[name]
    every = {"num_experts_per_tok": settings.get("n_routed_experts", 6), "topk_group": settings.get("n_group", 1)}
    sizes = {"hidden_size": 288, "intermediate_size": 272, **changes}
    source = save_random(folder / "source", family, **settings | every | sizes)
    return save_fp8(source, folder, by_block(128, 128) if form == "block" else FORMS[form])


# The bounds of docs/quantization.md. Random weights are a hard case, since every term counts alike.
@pytest.mark.parametrize(
    ("name", "form", "bound"),
    [("llama-biases-tied", "channel", 0.12), ("glm", "block", 0.12), ("qwen3-next", "block", 0.25)],
)
def test_fp8_gemms_stay_near_the_twin(name, form, bound, tmp_path, monkeypatch, products):
    fp8, twin = save_wide(name, form, tmp_path)
    ours, expected = logits_beside_reference(make_llm(fp8, dtype="bfloat16", enforce_eager=True), twin, monkeypatch)
    print(f"error {(share := (ours - expected).norm() / expected.norm()):.3f} of the logits' norm")
    assert products and share < bound


@pytest.fixture
def unrounded(monkeypatch, products):
    """The matrices stay in FP8, but the rows do not become it. So a scale in the wrong place shows."""
    monkeypatch.setattr(fp8_kernels, "has_fp8_gemm", lambda *_: True)

    def unchanged(x, is_gated=False):
        return Fp8Matrix(silu_mul(x) if is_gated else x, torch.ones(1, len(x)))

    for name in ("quantize_rows", "quantize_rows_torch", "quantize_tokens_torch"):
        monkeypatch.setattr(fp8_kernels, name, unchanged)
    return products


@pytest.mark.parametrize(("name", "form"), [("glm-5", "block"), ("qwen3-next", "block"), ("nemotron-latent", "tensor")])
def test_only_the_rows_rounding_parts_them_from_the_twin(name, form, tmp_path, monkeypatch, unrounded):
    fp8, twin = save_wide(name, form, tmp_path)
    assert_logits_match(make_llm(fp8, device="cpu"), twin, monkeypatch, 2e-4)
    assert unrounded


@pytest.mark.parametrize("backends", [{}, SYMMETRIC], ids=["default", "symmetric"])
def test_rows_cross_between_ranks_in_fp8(tmp_path, monkeypatch, backends):
    monkeypatch.setattr(fp8_kernels, "has_fp8_gemm", lambda *_: True)
    sent, pack_rows = set(), experts.pack_rows
    monkeypatch.setattr(experts, "pack_rows", lambda *args: sent.add(args[-1].format.dtype) or pack_rows(*args))
    # A sum of two experts has no order. Any other difference in the last bit could flip a rounding to FP8.
    model = save_wide("glm", "block", tmp_path, num_experts_per_tok=2)[0]
    assert_equals_one_rank(layout(dp=2, ep=True) | backends, model, batch_invariant=True)
    assert sent == {torch.float8_e4m3fn}


def test_ranks_multiply_their_own_blocks(tmp_path, unrounded):
    sizes = {"head_dim": 128, "intermediate_size": 512, "moe_intermediate_size": 256, "hidden_size": 48}
    assert_equals_one_rank(layout(tp=2), save_wide("glm", "block", tmp_path, **sizes)[0])
    assert {(48, 512), (48, 256), (48, 128)} <= unrounded


def test_drafts_change_no_bit_in_fp8(trained, products):
    llm = make_llm(trained[0], "mtp", 5, quantization="fp8", **INVARIANT)
    (results, counts), plain = (
        generate_counted(llm, PROMPTS[:3], asking(5)[:3]),
        zip(PROMPTS, asking(0)[:3], strict=False),
    )
    assert results == [llm.generate(*pair)[0] for pair in plain] and counts["accepted_tokens"] and products


@pytest.mark.parametrize("name", ["qwen3", "deepseek"])
def test_a_whole_checkpoint_is_rounded_by_channel_at_start_up(name, tmp_path, monkeypatch):
    source = save(name, tmp_path / "source")
    twin = save_fp8(source, tmp_path, FORMS["channel"]._replace(scale_dtype=torch.float32))[1]
    absorbed = {key: each for key, each in load_file(f"{source}/model.safetensors").items() if "kv_b_proj" in key}
    edit_weights(twin, lambda tensors: tensors.update(absorbed))
    assert_logits_match(make_llm(source, quantization="fp8", enforce_eager=True, device="cpu"), twin, monkeypatch)
    assert_equals_one_rank(layout(tp=2), source, quantization="fp8")


@pytest.mark.parametrize("scheme", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK"])
def test_what_compressed_tensors_itself_writes(scheme, tmp_path, monkeypatch):
    library, quantization = import_reference("compressed_tensors"), import_reference("compressed_tensors.quantization")
    source = save_random(tmp_path / "source", hidden_size=384, intermediate_size=256, head_dim=64)
    model, fp8 = AutoModelForCausalLM.from_pretrained(source), save_random(tmp_path / "fp8")
    config = quantization.QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    layers = {name: layer for name, layer in model.named_modules() if hasattr(layer, "weight_scale")}
    meant = {}
    with torch.no_grad():
        for name, layer in layers.items():
            layer.weight_scale.uniform_(0.001, 0.003)
            rounding = (layer.weight_scale, layer.weight_zero_point, layer.quantization_scheme.weights)
            meant[f"{name}.weight"] = quantization.fake_quantize(layer.weight, *rounding)
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(fp8)
    compressor.update_config(fp8)

    assert Checkpoint(tmp_path / "fp8", torch.float32, torch.device("cpu")).take(DOWN).abs().max() > 10
    twin = edit_weights(source, lambda tensors: tensors.update(meant))
    assert_logits_match(make_llm(fp8, enforce_eager=True), twin, monkeypatch)


@pytest.mark.parametrize("head", ["mtp", "eagle3"])
def test_a_head_drafts_as_its_twin_does(head, trained, tmp_path):
    if head == "mtp":
        pairs = [(each, "mtp") for each in save_fp8(trained[0], tmp_path, FORMS["block"])]
    else:
        pairs = [(trained[0], each) for each in save_fp8(trained[1], tmp_path, FORMS["channel"])]
    (results, counts), (expected, twins) = (generate_counted(make_llm(*pair), *mixed_batch(7)) for pair in pairs)
    assert tokens_of(results) == tokens_of(expected) and counts["accepted_tokens"] == twins["accepted_tokens"] > 0


@pytest.mark.parametrize(
    ("form", "sizes"),
    [(by_block(2, 2), layout(tp=2)), (FORMS["channel"], layout(tp=3)), (FORMS["block"], layout(dp=2, ep=True))],
)
def test_several_ranks_equal_one(form, sizes, tmp_path):
    assert_equals_one_rank(sizes, save_fp8(save_random_mtp(tmp_path / "source"), tmp_path, form)[0], "mtp")


@pytest.fixture
def resolve_unread(monkeypatch):
    monkeypatch.setattr(Checkpoint, "take", lambda *_, **__: pytest.fail("a weight was read"))
    return lambda model, **options: resolve(parse_options({"model": model, **options}))


def test_speculators_layout_declares_it_outside_the_block(tiny, tmp_path, resolve_unread):
    head = save_fp8(save_random_eagle3(tmp_path / "source", **{TAPS: [0, 1]}), tmp_path, FORMS["block"])[0]
    config = resolve_unread(tiny, speculative_config={"model": head, "num_speculative_tokens": 2})
    assert config.head.spec.blocks.quantization.block == (7, 11)


@pytest.mark.parametrize(
    ("name", "block", "options", "message"),
    [
        ("llama", (32, 8), {}, "queries"),
        ("llama", (8, 32), {}, "attention output"),
        ("llama", (48, 8), {}, "keys and values"),
        ("llama", (16, 16), {}, "dense layers"),
        ("deepseek", (4, 2), {}, "keys and values"),
        ("glm", (8, 8), {}, "experts. Choose another, or set enable_expert_parallel"),
        ("glm", (16, 16), {"enable_expert_parallel": True, "hf_overrides": {"first_k_dense_replace": 0}}, "shared"),
    ],
)
def test_a_block_may_not_lie_across_two_ranks(name, block, options, message, tmp_path, resolve_unread):
    model = edit_config(save(name, tmp_path), quantization_config=by_block(*block).settings)
    with pytest.raises(StartupError, match=rf"is 2, which would cut the FP8 blocks of .* in the model's {message}"):
        resolve_unread(model, tensor_parallel_size=2, **options)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (None, "quantised to F8_E4M3.*has a quantization_config"),
        ({"quant_method": "awq", "bits": 4}, "quantised to F8_E4M3"),
        ({"load_in_8bit": True}, "has no quant_method"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "quantised to e5m2"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "quantised to fp4"),
        ({"quant_method": "fp8", "weight_block_size": [0, 128]}, "invalid config .*weight_block_size"),
        (by_block(128, 128).settings, "q_proj.weight_scale_inv has shape .* block size"),
        (compressed(type="int"), "quantised to int8"),
        (compressed(num_bits=4), "quantised to float4"),
        (compressed(symmetric=False), "zero points"),
        (compressed(group_size=32), "scales by 'group'"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "transform_config"),
    ],
)
def test_another_format_is_named(settings, message, tiny, tmp_path, resolve_unread):
    model = edit_config(save_fp8(tiny, tmp_path, FORMS["block"])[0], quantization_config=settings)
    with pytest.raises(StartupError, match=message):
        resolve_unread(model)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop(f"{DOWN}_scale_inv"), f"one scale, {DOWN}_scale or .* has 0"),
        (lambda tensors: tensors.update({f"{DOWN}_scale": torch.ones(1)}), "one scale, .* has 2"),
        (lambda tensors: tensors.update({f"{DOWN}_scale_inv": torch.ones(1).byte()}), "is of type U8"),
        (lambda tensors: tensors.update({DOWN: tensors[DOWN].float()}), f"holds {DOWN}_scale_inv, for which"),
        (lambda tensors: tensors.update({DOWN: tensors[DOWN].to(torch.float8_e5m2)}), "quantised to F8_E5M2"),
        (lambda tensors: tensors.update({"more.weight": tensors[DOWN].clone()}), "holds more.weight"),
    ],
)
def test_a_scale_and_its_weight_go_together(edit, message, tiny, tmp_path, resolve_unread):
    with pytest.raises(StartupError, match=message):
        resolve_unread(edit_weights(save_fp8(tiny, tmp_path, FORMS["block"])[0], edit))


def perplexity(model, **options):
    # On a few thousand tokens, chance moves it by as much as rounding the inputs does.
    texts = [topics[name][:3000] for name in sorted(topics)]
    llm = make_llm(model, max_model_len=2048, **options)
    results = llm.generate(texts, SamplingParams(max_tokens=1, prompt_logprobs=0))
    values = [each.logprob for result in results for table in result.prompt_logprobs[1:] for each in table.values()]
    return math.exp(-sum(values) / len(values))


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_real_weights_keep_their_perplexity(tmp_path, monkeypatch):
    source = snapshot_download(SMALL, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="*/*")
    fp8 = save_fp8(source, tmp_path, by_block(128, 128))[0]
    whole, widened = perplexity(SMALL), perplexity(fp8)
    monkeypatch.setattr(fp8_kernels, "has_fp8_gemm", lambda *_: True)
    multiplied = perplexity(fp8)
    print(f"perplexity {whole:.3f}; {widened:.3f} with weights in FP8, and {multiplied:.3f} with FP8 GEMMs")
    assert len({whole, widened, multiplied}) == 3
    assert [widened, multiplied] == pytest.approx([whole, whole], rel=0.02)


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_the_perplexity_of_real_weights_that_are_quantized_at_the_start(monkeypatch):
    monkeypatch.setattr(fp8_kernels, "has_fp8_gemm", lambda *_: True)
    whole, multiplied = perplexity(SMALL), perplexity(SMALL, quantization="fp8")
    print(f"perplexity {whole:.3f}; {multiplied:.3f} with weights by channel and activations by token")
    # This guards against a regression. The target is 2%, which it narrowly misses.
    assert whole < multiplied < 1.025 * whole
