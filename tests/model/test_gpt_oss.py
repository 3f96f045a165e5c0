"""gpt-oss: attention sinks, experts with biases, and its two checkpoint forms."""

import shutil

import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from outrider.engine import StartupError
from outrider.kernels import dispatch
from tests.model.test_families import CHECKPOINTS, assert_logits_match
from tests.model.test_four_bits import packed  # noqa: F401
from tests.offline.test_invariance import INVARIANT, PROMPTS, asking
from tests.parallel.test_shards import assert_equals_one_rank
from tests.support.checkpoints import save_random
from tests.support.engines import make_llm, random_prompt, tokens_of
from tests.support.heads import edit_config, edit_weights
from tests.support.threaded import ids_of, layout
from tests.transfer.test_handover import lease, pair, sampled


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_random(tmp_path_factory.mktemp("gpt_oss"), "gpt_oss", **CHECKPOINTS["gpt-oss"][1])


@pytest.fixture(scope="module")
def mxfp4(model, tmp_path_factory):
    """Random codes and scales in the published form, and a twin with the values that transformers reads from them."""
    root, generator, blocks, values = tmp_path_factory.mktemp("mxfp4"), torch.Generator().manual_seed(0), {}, {}

    def quantise(tensors):
        for name in [each for each in tensors if each.endswith(("gate_up_proj", "down_proj"))]:
            count, inputs, outputs = tensors.pop(name).shape
            shape = (count, outputs, inputs // 32)
            codes = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
            scales = torch.randint(121, 124, shape, generator=generator, dtype=torch.uint8)
            blocks.update({f"{name}_blocks": codes, f"{name}_scales": scales})
            values[name] = convert_moe_packed_tensors(codes, scales, dtype=torch.float32).cpu().contiguous()
        tensors.update(blocks)

    quantised = edit_weights(shutil.copytree(model, root / "quantised"), quantise)
    twin = edit_weights(shutil.copytree(model, root / "twin"), lambda tensors: tensors.update(values))
    return edit_config(quantised, quantization_config={"quant_method": "mxfp4"}), twin


def test_mxfp4_stays_packed_and_gives_transformers_logits(mxfp4, monkeypatch, packed):  # noqa: F811
    assert_logits_match(make_llm(mxfp4[0], device="cpu", quantization="mxfp4"), mxfp4[1], monkeypatch, 2e-4)
    assert [each.encoding for each in packed] == ["mxfp4"]


@pytest.mark.parametrize("sizes", [layout(tp=2), layout(tp=2, dp=2, ep=True)], ids=["TP", "DP+EP"])
def test_several_ranks_give_one_ranks_logprobs(model, mxfp4, sizes):
    for folder in (model, mxfp4[0]):
        assert_equals_one_rank(sizes, folder)


def test_the_batch_the_chunks_and_the_depth_change_no_bit(model):
    plain = make_llm(model, **INVARIANT)
    expected = [plain.generate(*each)[0] for each in zip(PROMPTS[:4], asking(0), strict=False)]
    drafted = make_llm(model, model, 5, max_num_batched_tokens=37, **INVARIANT)
    assert drafted.generate(PROMPTS[:4], asking(5)[:4]) == expected


def test_a_transfer_changes_no_token(mxfp4):
    prompt = random_prompt(40)
    with pair(mxfp4[0], None, layout(tp=2), {"block_size": 4}) as (prefill, decode):
        outputs = decode.finish([decode.submit(prompt, sampled(), 0, source=lease(prefill, prompt))])
    assert ids_of(outputs) == tokens_of(make_llm(mxfp4[1], device="cpu").generate(prompt, sampled()))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.slow_on_cpu
def test_the_triton_kernels_give_transformers_logits(model, monkeypatch):
    monkeypatch.setattr(dispatch, "runs_triton", lambda tensor: True)
    assert_logits_match(make_llm(model, enforce_eager=True), model, monkeypatch)


def test_fp8_and_a_missing_scale_are_refused(model, mxfp4, tmp_path):
    with pytest.raises(StartupError, match="experts cannot run in FP8"):
        make_llm(model, quantization="fp8")
    name = "model.layers.1.mlp.experts.down_proj_scales"
    with pytest.raises(StartupError, match=r"lacks model.layers.1.mlp.experts.0.down_proj.weight_scale"):
        make_llm(edit_weights(shutil.copytree(mxfp4[0], tmp_path / "model"), lambda tensors: tensors.pop(name)))
