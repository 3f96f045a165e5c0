"""A head that does not fit stops start-up, with a message that names the cause."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from outrider.engine import SamplingParams, StartupError
from outrider.engine.config.options import parse_options
from outrider.engine.startup.resolve import resolve
from tests.support.checkpoints import LATENT, save_random
from tests.support.engines import generate_counted, make_llm
from tests.support.heads import TAPS, edit_config, edit_weights, save_random_eagle, save_random_eagle3, save_random_mtp

SHALLOW = {TAPS: [0, 1, 2]}


def resolved(model, /, **speculation):
    options = {"model": model, "speculative_config": {"num_speculative_tokens": 2, **speculation}}
    return resolve(parse_options(options))


def test_mtp_on_a_checkpoint_without_a_head(tiny, tmp_path):
    with pytest.raises(StartupError, match="declares no MTP head"):
        make_llm(tiny, "mtp")
    with pytest.raises(StartupError, match=r"holds no MTP head: no weight starts with 'model\.layers\.2\.'"):
        make_llm(save_random(tmp_path, "deepseek_v3", **LATENT), "mtp")


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("deepseek_v3", "model.layers.2.shared_head.norm.weight"),
        ("glm4_moe", "model.layers.2.mlp.experts.7.up_proj.weight"),
        ("ernie4_5_moe", "model.mtp_linear_proj.0.weight"),
        ("eagle3", "midlayer.hidden_norm.weight"),
        ("eagle3", "d2t"),
        ("eagle", "fc.weight"),
    ],
)
def test_a_missing_left_over_or_misshapen_tensor_is_named(tiny, tmp_path, kind, name):
    if kind == "eagle3":
        save_random_eagle3(tmp_path, is_original=True, **SHALLOW)
    else:
        save_random_eagle(tmp_path) if kind == "eagle" else save_random_mtp(tmp_path, kind)
    whole = load_file(tmp_path / "model.safetensors")[name].clone()
    for edit, message in [
        (lambda tensors: tensors.pop(name), f"lacks the weight {name}"),
        (lambda tensors: tensors.update({name: whole[1:]}), f"weight {name} in .* has shape"),
        (lambda tensors: tensors.update({name: whole, f"{name}_2": whole.clone()}), f"holds {name}_2, for which"),
    ]:
        folder = edit_weights(tmp_path, edit)
        with pytest.raises(StartupError, match=message):
            resolved(tiny, method=kind, model=folder) if "eagle" in kind else resolved(folder, method="mtp")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 64}, "states of width 64, and the target's hidden_size is 48"),
        ({"target_hidden_size": 96}, "states of width 96"),
        ({"vocab_size": 400}, "vocab_size of 400, and the target one of 331"),
        ({"draft_vocab_size": 400}, "draft_vocab_size is 400"),
        ({"draft_vocab_size": "many"}, "invalid config .*draft_vocab_size"),
        ({TAPS: [0, 1, 3]}, r"enter layers \[0, 1, 3\]"),
        ({TAPS: [0, 1, 1]}, "not distinct layers"),
        ({TAPS: None}, r"enter layers \[-1, 1, 2\]"),
        ({"model_type": "mixtral"}, "model_type 'mixtral' is not supported"),
        ({"num_hidden_layers": 0}, "no layer with attention. Correct num_hidden_layers"),
        ({"norm_before_fc": True, "fc_norm": True}, "exclude each other"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state is false"),
        ({"speculators_model_type": "medusa"}, "'medusa' is not supported"),
        ({"speculators_model_type": "eagle3"}, "transformer_layer_config"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quantised"),
    ],
)
def test_a_config_that_does_not_fit(tiny, tmp_path, changes, message):
    head = edit_config(save_random_eagle3(tmp_path, is_original=True, **SHALLOW), **changes)
    with pytest.raises(StartupError, match=message):
        resolved(tiny, model=head)


def test_an_mtp_or_eagle_head_of_another_width(tiny, scripted, tmp_path):
    with pytest.raises(StartupError, match="width 64, and the target's hidden_size is 48"):
        resolved(tiny, method="eagle", model=save_random_eagle(tmp_path / "wide", hidden_size=64))
    with pytest.raises(StartupError, match="width 48, and the target's hidden_size is 336"):
        resolved(scripted, method="mtp", model=save_random_mtp(tmp_path / "narrow"))


def test_d2t_must_hold_offsets(tiny, tmp_path):
    head = save_random_eagle3(tmp_path, **SHALLOW)
    edit_weights(head, lambda tensors: tensors["d2t"].add_(torch.arange(len(tensors["d2t"]))))
    with pytest.raises(StartupError, match="d2t does not lead to distinct tokens"):
        make_llm(tiny, head)


def test_the_method_is_detected_and_a_wrong_one_named(tiny, tmp_path):
    eagle3, mtp = save_random_eagle3(tmp_path / "head", **SHALLOW), save_random_mtp(tmp_path / "mtp")
    assert resolved(tiny, model=eagle3).draft_method == "eagle3"
    assert resolved(tiny, model=save_random_eagle(tmp_path / "EAGLE-tiny")).draft_method == "eagle"
    assert resolved(mtp, model=mtp).draft_method == "draft_model"
    assert resolved(mtp, method="deepseek_mtp", model=mtp).head == resolved(mtp, method="mtp").head
    with pytest.raises(StartupError, match="is an eagle3 head, not for method 'eagle'"):
        resolved(tiny, method="eagle", model=eagle3)


def test_a_head_may_come_as_a_pickle_or_from_another_checkpoint(trained, tmp_path):
    target, eagle3 = trained
    pickled, headless = shutil.copytree(eagle3, tmp_path / "pickled"), shutil.copytree(target, tmp_path / "headless")
    torch.save(load_file(f"{eagle3}/model.safetensors"), pickled / "pytorch_model.bin")
    (pickled / "model.safetensors").unlink()
    edit_weights(headless, lambda tensors: [tensors.pop(name) for name in list(tensors) if ".layers.2." in name])
    engines = [make_llm(target, eagle3), make_llm(target, pickled)]
    engines += [make_llm(target, "mtp"), make_llm(headless, "mtp", draft_options={"model": target})]
    accepted = [generate_counted(llm, [9], SamplingParams(seed=1))[1]["accepted_tokens"] for llm in engines]
    assert accepted[::2] == accepted[1::2] and min(accepted) > 0

    torch.save({"fc.weight": Path("an object")}, pickled / "pytorch_model.bin")
    with pytest.raises(StartupError, match=r"cannot read .*pytorch_model\.bin as plain tensors"):
        make_llm(target, pickled)


@pytest.mark.parametrize("kind", ["mtp", "eagle3"])
def test_dummy_weights_need_no_weight_file(tmp_path, kind):
    target, head = save_random_mtp(tmp_path / "target"), save_random_eagle3(tmp_path / "head", **SHALLOW)
    for folder in (target, head):
        Path(folder, "model.safetensors").unlink()
    llm = make_llm(target, "mtp" if kind == "mtp" else head, load_format="dummy")
    assert generate_counted(llm, [9], SamplingParams(seed=1, ignore_eos=True))[1]["draft_tokens"] > 0
