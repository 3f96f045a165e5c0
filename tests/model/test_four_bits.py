"""Checkpoints that the formats' own libraries wrote give the logits of the values that those libraries read back."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from outrider.engine import SamplingParams, StartupError
from outrider.engine.config.options import parse_options
from outrider.engine.startup.resolve import resolve
from outrider.engine.transfer.profiles import _sample_weights
from outrider.kernels import dispatch
from outrider.kernels.linear.weight_only import gemm, layer
from outrider.kernels.linear.weight_only.matrix import Codes
from outrider.models.decoder import _record, load_decoder, open_weights, weight_shapes
from outrider.models.parallel.sharding import Shard
from outrider.models.parallel.state import ParallelState
from outrider.models.weights.checkpoint import Checkpoint
from outrider.models.weights.reader import SafetensorsReader
from tests.capture.test_rows import flush
from tests.model.test_families import CHECKPOINTS, assert_logits_match
from tests.offline.test_invariance import INVARIANT
from tests.parallel.test_shards import assert_equals_one_rank
from tests.support.captures import assert_captured, capturing
from tests.support.checkpoints import fill_random, save_random
from tests.support.engines import generate_counted, make_llm, mixed_batch, random_prompt, tokens_of
from tests.support.four_bits import EXPORTS, WRITERS, write_all
from tests.support.head_references import REFERENCES
from tests.support.heads import (
    MTP_FAMILIES,
    TAPS,
    MtpLayer,
    add_mtp,
    edit_weights,
    save_random_eagle,
    save_random_eagle3,
)
from tests.support.threaded import ids_of, layout, threaded
from tests.transfer.test_handover import lease, pair

CPU, DOWN = torch.device("cpu"), "model.layers.1.mlp.down_proj"
# Half of the MLP's width ends inside a group of 64, and the whole inside a chunk.
SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "head_dim": 32}
EXPERTS = SIZES | {"moe_intermediate_size": 64}
LATENT = {"num_key_value_heads": 4, "q_lora_rank": 64, "kv_lora_rank": 64, "v_head_dim": 16, "head_dim": 16}
NEMOTRON = {"moe_intermediate_size": 48, "moe_shared_expert_intermediate_size": 32}
SCALES = {
    "w4a16-asymmetric": ["weight_zero_point"],
    "nvfp4": ["weight_scale", "weight_global_scale"],
    "awq": ["scales", "qzeros"],
    "gptq": ["scales", "qzeros", "g_idx"],
}
CASES = [
    *(("llama", form) for form in (*WRITERS, *EXPORTS)),
    *(("glm-mtp", form) for form in ("awq", "modelopt-mixed")),
    ("deepseek", "w4a16-asymmetric"),
    ("nemotron-latent", "modelopt-mixed"),
    ("eagle3", "modelopt-mixed"),
]


def save_source(name, folder):
    if name == "glm-mtp":
        save_random(folder, "glm4_moe", **MTP_FAMILIES["glm4_moe"] | EXPERTS)
        return add_mtp(folder, [fill_random(MtpLayer("glm4_moe", **EXPERTS), seed=2)])
    if name == "eagle3":
        return save_random_eagle3(folder, block={"intermediate_size": 64}, **{TAPS: [0, 1]})
    family, settings = CHECKPOINTS[name]
    sizes = {"llama": SIZES, "deepseek": EXPERTS | LATENT, "nemotron-latent": NEMOTRON}[name]
    return save_random(folder, family, **settings | sizes | {"max_shard_size": "1GB"})


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """The quantised checkpoint and its twin, by case."""
    if torch.cuda.is_available() and not REFERENCES.is_dir():
        pytest.skip("needs tests/references.txt")
    root = tmp_path_factory.mktemp("four_bits")
    sources = {name: save_source(name, root / f"{name}-source") for name in dict(CASES)}
    write_all([(sources[name], form, root / name / form) for name, form in CASES])
    return {case: [str(root.joinpath(*case, each)) for each in ("quantised", "twin")] for case in CASES}


@pytest.fixture
def packed(monkeypatch):
    """Weights stay packed in float32 on the CPU, as they do in 16 bits on a GPU. Gives the formats multiplied."""
    seen, pack, product = set(), Codes.packed, gemm.weight_only_matmul_torch
    monkeypatch.setattr(layer, "has_weight_only_gemm", lambda *_: True)
    monkeypatch.setattr(Codes, "packed", lambda codes, _: pack(codes, torch.float16))
    monkeypatch.setattr(gemm, "weight_only_matmul_torch", lambda x, m, b: seen.add(m.format) or product(x, m, b))
    return seen


def spec_of(model, **options):
    return resolve(parse_options({"model": model, **options})).target.spec


def quantization_of(model):
    return json.loads(Path(model, "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize("case", CASES[:-1], ids="-".join)
def test_packed_weights_give_the_logits_of_the_twin(case, written, monkeypatch, packed):
    model, twin = written[case]
    llm = make_llm(model, device="cpu")
    assert_logits_match(llm, twin, monkeypatch, 2e-4)
    assert {each.encoding for each in packed} == set(spec_of(model).quantization.encodings)


@pytest.mark.parametrize(("form", "name"), [("awq", "awq_marlin"), ("modelopt-nvfp4", "modelopt_fp4")])
def test_they_are_widened_in_float32(form, name, written, monkeypatch, caplog):
    model, twin = written["llama", form]
    assert_logits_match(make_llm(model, quantization=name, enforce_eager=True), twin, monkeypatch)
    assert "4 weights are widened to float32" in caplog.text


@pytest.mark.parametrize("form", ["gptq-asymmetric", "modelopt-mixed"])
def test_logits_are_as_close_in_float16_as_any(form, written, monkeypatch):
    monkeypatch.setattr(layer, "has_weight_only_gemm", lambda *_: True)
    model, twin = written["llama", form]
    assert_logits_match(make_llm(model, dtype="half", enforce_eager=True), twin, monkeypatch, 0.04)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_whole_engine_with_experts_on_triton(written, monkeypatch):
    monkeypatch.setattr(layer, "has_weight_only_gemm", lambda *_: True)
    model, twin = written["glm-mtp", "awq"]
    request = random_prompt(9), SamplingParams(temperature=0, max_tokens=3, logprobs=0)
    [expected] = make_llm(twin, device="cpu").generate(*request)[0].outputs
    monkeypatch.setattr(dispatch, "runs_triton", lambda _: True)
    [ours] = make_llm(model, dtype="half", enforce_eager=True).generate(*request)[0].outputs
    assert ours.token_ids == expected.token_ids
    assert ours.cumulative_logprob == pytest.approx(expected.cumulative_logprob, abs=0.04)


@pytest.mark.parametrize(
    ("case", "sizes"),
    [
        (("llama", "gptq-asymmetric"), layout(tp=2)),
        (("deepseek", "w4a16-asymmetric"), layout(tp=2)),
        (("glm-mtp", "awq"), layout(tp=2)),
        (("glm-mtp", "modelopt-mixed"), layout(2, 2, True)),
    ],
)
def test_several_ranks_equal_one(case, sizes, written, packed):
    assert_equals_one_rank(sizes, written[case][0], *["mtp"] * ("mtp" in case[0]))
    assert packed


@pytest.mark.parametrize("form", WRITERS)
def test_a_shard_may_begin_inside_a_word_and_inside_a_group(form, written):
    (model, twin), name, part = written["llama", form], f"{DOWN}.weight", (slice(11, 29), slice(37, 150))
    shard = open_weights(spec_of(model), Path(model), torch.float32, CPU, ParallelState()).take(name, part=part)
    torch.testing.assert_close(shard, load_file(Path(twin, "model.safetensors"))[name][part])


@pytest.mark.parametrize("drafter", ["ngram", "suffix", "eagle", "draft model"])
def test_a_drafter_changes_no_token_of_a_packed_target(drafter, written, tmp_path, packed):
    (model, twin), batch, own = written["llama", "gptq-asymmetric"], mixed_batch(4, max_tokens=12), {}
    batch[1][0] = SamplingParams(temperature=0, max_tokens=12, allowed_token_ids=[5, 6])
    draft = model if drafter == "draft model" else drafter
    if drafter == "eagle":
        draft, own = save_random_eagle(tmp_path, hidden_size=SIZES["hidden_size"]), {"method": "eagle"}
    results, counts = generate_counted(make_llm(model, draft, 3, own, device="cpu"), *batch)
    assert tokens_of(results) == tokens_of(make_llm(twin, device="cpu").generate(*batch))
    assert packed and counts["draft_tokens"] > 0


def test_captured_states_are_the_twins(written, tmp_path, packed):
    (model, twin), (prompts, params) = written["llama", "nvfp4"], mixed_batch(3, max_tokens=6)
    with threaded(model, **capturing(tmp_path, layers=[0])) as engine:
        outputs = ids_of(engine.generate(prompts, params))
        flush(engine, 3)
    assert packed
    assert_captured(tmp_path, twin, prompts, outputs, layers=[0])


def test_a_transfer_to_two_ranks_changes_no_token(written, packed):
    (model, twin), prompt = written["llama", "awq"], random_prompt(40)
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    with pair(model, None, decode=layout(tp=2)) as (prefill, decode):
        outputs = decode.finish([decode.submit(prompt, params, 0, source=lease(prefill, prompt))])
        assert packed and decode.metrics()["kv_tokens_received"] > 0
    assert ids_of(outputs) == tokens_of(make_llm(twin, device="cpu").generate(prompt, params))


@pytest.mark.parametrize("drafter", ["mtp", "eagle3", "draft model"])
def test_a_drafter_drafts_as_its_twin_does(drafter, written, tiny, packed):
    pairs = {
        "mtp": [(each, "mtp") for each in written["glm-mtp", "awq"]],
        "eagle3": [(tiny, each) for each in written["eagle3", "modelopt-mixed"]],
        "draft model": [(written["llama", "awq"][1], each) for each in written["llama", "nvfp4"]],
    }[drafter]
    batch = mixed_batch(4, max_tokens=12)
    (results, counts), (expected, twins) = (generate_counted(make_llm(*each, device="cpu"), *batch) for each in pairs)
    assert packed and tokens_of(results) == tokens_of(expected)
    assert counts["accepted_tokens"] == twins["accepted_tokens"] > 0


def test_a_batch_and_drafts_change_no_bit(written, monkeypatch):
    monkeypatch.setattr(layer, "has_weight_only_gemm", lambda *_: True)
    params = [SamplingParams(seed=seed, max_tokens=6, logprobs=0) for seed in range(3)]
    model, batch = written["glm-mtp", "awq"][0], (mixed_batch(3)[0], params)
    plain = make_llm(model, **INVARIANT)
    alone = [plain.generate(*each)[0].outputs for each in zip(*batch, strict=True)]
    assert [each.outputs for each in make_llm(model, "mtp", **INVARIANT).generate(*batch)] == alone


@pytest.mark.parametrize("is_dummy", [False, True], ids=["stored", "dummy"])
@pytest.mark.parametrize("form", ["w4a16", "w4a16-channel", "awq", "gptq", "mxfp4", "modelopt-mixed"])
def test_a_rank_holds_the_planned_bytes_and_reads_ahead(form, is_dummy, written, monkeypatch):
    monkeypatch.setattr(layer, "has_weight_only_gemm", lambda *_: True)
    spec, shard = spec_of(folder := written["llama", form][0]), Shard(1, 2)
    weights = open_weights(spec, None if is_dummy else Path(folder), torch.float16, CPU, ParallelState(shard))
    recorder, held_bytes, read = _record(spec, shard), 0, SafetensorsReader.read
    for name, part, is_matrix in recorder.reads:
        taken = (weights.take_matrix if is_matrix else weights.take)(name, *recorder.shapes[name], part=part)
        held_bytes += sum(each.nbytes for each in (taken.tensors if is_matrix else [taken]))
    assert held_bytes == recorder.size_bytes(spec, torch.float16, False, CPU)
    monkeypatch.setattr(
        SafetensorsReader, "read", lambda self, span: read(self, span) if span in self._started else pytest.fail("late")
    )
    load_decoder(spec, weights, 8)


@pytest.mark.parametrize("form", ["gptq", "awq", "nvfp4", "mxfp4"])
def test_random_weights_are_near_their_16_bit_values_in_every_layout(form, written):
    spec, name = spec_of(written["llama", form][0]), f"{DOWN}.weight"
    weights = open_weights(spec, None, torch.float32, CPU, ParallelState())
    whole, exact = weights.take_matrix(name, 128, 192), weights.take(name, 128, 192)
    assert 0.05 < (whole - exact).norm() / exact.norm() < 0.15
    assert torch.equal(weights.take_matrix(name, 128, 192, part=(slice(8, 24), slice(96, 192))), whole[8:24, 96:])


@pytest.mark.parametrize("form", ["awq", "gptq-asymmetric", "mxfp4"])
def test_the_handshake_samples_the_values_that_the_weights_stand_for(form, written):
    def sampled(folder):
        spec = spec_of(folder)
        return _sample_weights(spec, Path(folder), weight_shapes(spec))

    model, twin = written["llama", form]
    assert sampled(model) == sampled(twin) != sampled(written["llama", "gptq"][0])


@pytest.fixture
def copy_unread(written, tmp_path, monkeypatch):
    monkeypatch.setattr(Checkpoint, "take", lambda *_, **__: pytest.fail("a weight was read"))
    return lambda form: str(shutil.copytree(written["llama", form][0], tmp_path / "copy"))


def without(kind):
    return lambda tensors: tensors.pop(f"{DOWN}.{kind}")


def changed(kind, change):
    return lambda tensors: tensors.update({f"{DOWN}.{kind}": change(tensors.get(f"{DOWN}.{kind}"))})


@pytest.mark.parametrize(
    ("form", "edit", "message"),
    [
        ("w4a16", without("weight_scale"), f"lacks {DOWN}.weight_scale,"),
        ("w4a16", changed("weight_scale", lambda old: old[:, :3]), r"has shape \(128, 3\), not \(128, 6\)"),
        ("w4a16", changed("weight_g_idx", lambda _: torch.zeros(192).int()), "activation order"),
        ("w4a16", changed("weight_zero_point", lambda _: torch.zeros(16, 6).int()), "says that it is symmetric"),
        ("w4a16-asymmetric", without("weight_zero_point"), "lacks .*weight_zero_point"),
        ("nvfp4", without("weight_global_scale"), "lacks .*weight_global_scale"),
        ("nvfp4", changed("weight_scale", lambda old: old.view(torch.uint8)), "MXFP4, which its config does not"),
        ("mxfp4", changed("weight_scale", lambda old: old.float()), "of type F32, not F8_E4M3 or U8"),
        ("awq", without("qzeros"), "lacks .*qzeros"),
        *(
            (form, changed(kind, lambda old: old[1:]), f"{DOWN}.{kind} has shape")
            for form, kinds in SCALES.items()
            for kind in kinds
        ),
        ("awq", changed("qweight", lambda old: old[:160]), r"has shape \(128, 160\), not \(128, 192\)"),
        ("gptq", without("scales"), "lacks .*scales"),
        ("gptq", changed("qweight", lambda old: old.short()), "quantised to I16"),
        ("modelopt-nvfp4", without("weight_scale_2"), "lacks .*weight_scale_2"),
        ("modelopt-nvfp4", changed("pre_quant_scale", lambda _: torch.ones(192)), "pre_quant_scale, for which"),
    ],
)
def test_a_missing_or_wrong_scale_is_refused_before_a_weight_is_read(form, edit, message, copy_unread):
    with pytest.raises(StartupError, match=message):
        spec_of(edit_weights(copy_unread(form), edit))


@pytest.mark.parametrize(
    ("form", "options", "message"),
    [
        ("awq", {"quantization": "gptq"}, "'gptq', but .* by the quant_method 'awq'"),
        ("w4a16", {"quantization": "fp8"}, "'fp8', but .* by the quant_method 'compressed-tensors'"),
        ("awq", {"tensor_parallel_size": 4}, "cut the INT4 weights within 32 inputs in the model's dense layers"),
        ("awq", {"hf_overrides": {"quantization_config": None}}, "quantised to I32"),
    ],
)
def test_options_that_do_not_fit_the_checkpoint_are_refused(form, options, message, copy_unread):
    with pytest.raises(StartupError, match=message):
        spec_of(copy_unread(form), **options)


def test_layers_may_have_group_sizes_of_their_own(written, tmp_path, monkeypatch):
    def in_groups_of_32(tensors):
        for kind in ("scales", "qzeros"):
            changed(kind, lambda old: old.repeat_interleave(2, 0))(tensors)
        without("g_idx")(tensors)

    source, twin = written["llama", "gptq-asymmetric"]
    model = edit_weights(shutil.copytree(source, tmp_path / "copy"), in_groups_of_32)
    overrides = {"quantization_config": quantization_of(model) | {"dynamic": {f"+:{DOWN}": {"group_size": 32}}}}
    assert_logits_match(make_llm(model, hf_overrides=overrides, enforce_eager=True), twin, monkeypatch)


def test_act_order_is_refused_even_if_the_config_denies_it(written, tmp_path):
    model = shutil.copytree(written["llama", "gptq"][0], tmp_path / "copy")
    with pytest.raises(StartupError, match=f"activation order .*{DOWN}.g_idx"):
        make_llm(edit_weights(model, changed("g_idx", lambda old: old.flip(0))))


@pytest.mark.parametrize(("form", "claim"), [("gptq-asymmetric", {"sym": True}), ("awq", {"zero_point": False})])
def test_zero_points_are_not_dropped_if_the_config_denies_them(form, claim, written):
    model = written["llama", form][0]
    with pytest.raises(StartupError, match="has zero points, but its config says that it is symmetric"):
        make_llm(model, hf_overrides={"quantization_config": quantization_of(model) | claim})


def test_one_zero_point_throughout_is_symmetric_only_in_the_middle(written, tmp_path):
    model = shutil.copytree(written["llama", "gptq"][0], tmp_path / "copy")
    with pytest.raises(StartupError, match="has zero points, but its config says that it is symmetric"):
        make_llm(edit_weights(model, changed("qzeros", lambda old: torch.full_like(old, 0x33333333))))


def test_symmetric_gptq_may_lack_zero_points_and_have_a_bias_of_zeros(written, tmp_path, monkeypatch):
    source, twin = written["llama", "gptq"]
    model = edit_weights(shutil.copytree(source, tmp_path / "copy"), without("qzeros"))
    edit_weights(model, changed("bias", lambda _: torch.zeros(128)))
    assert_logits_match(make_llm(model, enforce_eager=True), twin, monkeypatch)


def test_a_gptq_zero_point_of_0_borrows_as_in_gptqmodel(written, tmp_path):
    def with_zeros(offset, form):
        words = torch.full((3, 16), 0x30507010 - offset, dtype=torch.int32)
        model = shutil.copytree(written["llama", form][0], tmp_path / form)
        spec = spec_of(edit_weights(model, changed("qzeros", lambda _: words)))
        return open_weights(spec, model, torch.float32, CPU, ParallelState()).take(f"{DOWN}.weight")

    assert torch.equal(with_zeros(0x11111111, "gptq-asymmetric"), with_zeros(0, "gptq-v2"))


def test_a_checkpoint_that_quantises_only_its_kv_cache_loads(tiny, tmp_path):
    scales = {f"model.layers.0.self_attn.{name}": torch.tensor(0.5) for name in ("k_proj.k_scale", "v_scale")}
    model = edit_weights(shutil.copytree(tiny, tmp_path / "copy"), lambda tensors: tensors.update(scales))
    own = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
    Path(model, "hf_quant_config.json").write_text(json.dumps(own))
    assert spec_of(model) == spec_of(tiny)
