"""Has the formats' own libraries rewrite checkpoints, each beside a float32 twin with the values that they read back.

It runs as a program, since ModelOpt and AutoRound patch transformers when they are imported.
"""

import json
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.support.fp8 import QUANTISED
from tests.support.head_references import REFERENCES
from tests.support.heads import edit_config, edit_weights

GROUP_SIZE = 64


def _compressed_scheme(preset, **changes):
    from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme

    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = QuantizationArgs(**scheme.weights.model_dump() | changes)
    return scheme


def _int4_scales(weight, group_size, is_symmetric):
    """[outputs, groups] scales that are exact in float16, and zero points."""
    groups = weight.unflatten(1, (-1, group_size))
    zero_points = torch.randint(1, 15, groups.shape[:2], generator=torch.Generator().manual_seed(0))
    scales = (groups.abs().amax(2) / 7).half().float()
    return scales, torch.full_like(zero_points, 8) if is_symmetric else zero_points


def _as_linear(weight):
    linear = torch.nn.Linear(*weight.T.shape, bias=False).requires_grad_(False)
    linear.weight.copy_(weight)
    return linear


def _by_compressed_tensors(form, preset, name, weight, **changes):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig, fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = _compressed_scheme(preset, **changes)
    arguments, state = scheme.weights, {"weight": weight}
    groups = weight.unflatten(1, (-1, arguments.group_size or weight.shape[1]))
    second = None
    if preset == "NVFP4":
        second = state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
        state["input_global_scale"] = torch.ones(1)
    scales, zero_points = calculate_qparams(groups.amin(2), groups.amax(2), arguments, second)
    state |= {"weight_scale": scales.half().float(), "weight_zero_point": zero_points}
    meant = fake_quantize(weight, state["weight_scale"], zero_points, arguments, global_scale=second)
    config = QuantizationConfig(config_groups={"group_0": scheme}, format=form, ignore=["lm_head"])
    return BaseCompressor.get_value_from_registry(form).compress(state, scheme), meant, config.model_dump(mode="json")


def _fitted_int4_scales(weight, group_size):
    """Random zero points try every code, but clamp so many weights that a real model is lost."""
    groups = weight.unflatten(1, (-1, group_size))
    scales = ((groups.amax(2) - groups.amin(2)) / 15).half().float()
    return scales, (-groups.amin(2) / scales).round().clamp(0, 15).long()


def _by_awq(name, weight, choose_scales=partial(_int4_scales, is_symmetric=False)):  # noqa: B008
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm

    scales, zero_points = choose_scales(weight, GROUP_SIZE)
    layer = WQLinear_GEMM.from_linear(_as_linear(weight), 4, GROUP_SIZE, scales=scales.T, zeros=zero_points.T)
    meant = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, GROUP_SIZE).T
    settings = {"quant_method": "awq", "bits": 4, "group_size": GROUP_SIZE, "zero_point": True, "version": "gemm"}
    return layer.state_dict(), meant, settings


def _by_gptq(name, weight, is_symmetric, form="gptq"):
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    writer = qlinear_torch_zp if form == "gptq" else qlinear_torch
    layer = writer.QuantLinear(4, GROUP_SIZE, *weight.T.shape, bias=False, g_idx=True)
    layer.device = "cpu"
    layer.pack(_as_linear(weight), *_int4_scales(weight, GROUP_SIZE, is_symmetric))
    tensors = {kind: each.clone() for kind, each in layer.state_dict().items()}
    # With it, the layer's own product drops the outputs beyond its number of inputs.
    del layer.g_idx
    settings = {"quant_method": "gptq", "bits": 4, "group_size": GROUP_SIZE, "sym": is_symmetric, "desc_act": False}
    return tensors, layer.float()(torch.eye(weight.shape[1])).T, settings | {"checkpoint_format": form}


def _read_by_modelopt(tensors, shape):
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    scales = {"scale": tensors["weight_scale"]}
    if "weight_scale_2" not in tensors:
        return FP8QTensor(shape, torch.float32, tensors["weight"]).dequantize(**scales)
    scales |= {"double_scale": tensors["weight_scale_2"], "block_sizes": {-1: 16}}
    return NVFP4QTensor(shape, torch.float32, tensors["weight"]).dequantize(**scales)


def _by_modelopt(name, weight):
    """As NVIDIA's mixed checkpoints: MLPs, experts and the LM head in NVFP4, and the rest in FP8."""
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    is_nvfp4 = name.endswith(("gate_proj", "up_proj", "down_proj", "lm_head"))
    packed, *scales = NVFP4QTensor.quantize(weight, 16) if is_nvfp4 else FP8QTensor.quantize(weight)
    tensors = {"weight": packed._quantized_data, "input_scale": torch.tensor(0.5)}
    tensors |= zip(("weight_scale", "weight_scale_2"), scales, strict=False)
    if name.endswith(("k_proj", "v_proj")):
        tensors[f"{name[-6]}_scale"] = torch.tensor(0.25)
    return tensors, _read_by_modelopt(tensors, weight.shape), {"quant_algo": "W4A16_NVFP4" if is_nvfp4 else "FP8"}


_packed_int4 = partial(_by_compressed_tensors, "pack-quantized")
WRITERS = {
    "w4a16": partial(_packed_int4, "W4A16", group_size=32),
    "w4a16-asymmetric": partial(_packed_int4, "W4A16_ASYM", group_size=GROUP_SIZE),
    "w4a16-channel": partial(_packed_int4, "W4A16", group_size=None, strategy="channel"),
    "nvfp4": partial(_by_compressed_tensors, "nvfp4-pack-quantized", "NVFP4"),
    "mxfp4": partial(_by_compressed_tensors, "mxfp4-pack-quantized", "MXFP4"),
    "awq": _by_awq,
    "awq-fitted": partial(_by_awq, choose_scales=_fitted_int4_scales),
    "gptq": partial(_by_gptq, is_symmetric=True),
    "gptq-asymmetric": partial(_by_gptq, is_symmetric=False),
    "gptq-v2": partial(_by_gptq, is_symmetric=False, form="gptq_v2"),
    "modelopt-mixed": _by_modelopt,
}
# ModelOpt's own export writes the whole checkpoint.
EXPORTS = {"modelopt-nvfp4": "NVFP4_DEFAULT_CFG", "modelopt-fp8": "FP8_DEFAULT_CFG"}


def _rewrite(form, folder):
    """Returns the values that the quantised weights stand for."""
    meant, settings, is_mixed = {}, {}, form == "modelopt-mixed"

    def quantise(tensors):
        for name in [name for name in tensors if QUANTISED.search(name) or (is_mixed and name == "lm_head.weight")]:
            layer = name.removesuffix(".weight")
            written, meant[name], settings[layer] = WRITERS[form](layer, tensors.pop(name).float())
            tensors.update({f"{layer}.{kind}": each for kind, each in written.items()})

    edit_weights(folder, quantise)
    if is_mixed:
        own = {"quant_algo": "MIXED_PRECISION", "kv_cache_quant_algo": "FP8", "quantized_layers": settings}
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": own}))
    else:
        edit_config(folder, quantization_config=settings.popitem()[1])
    return meant


def _export(form, folder):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    model = AutoModelForCausalLM.from_pretrained(shutil.copytree(folder, folder.with_name("source")))
    shapes = {name: each.shape for name, each in model.state_dict().items()}
    mtq.quantize(model, getattr(mtq, EXPORTS[form]), lambda model: model(torch.arange(20)[None]))
    export_hf_checkpoint(model, export_dir=folder)
    layers = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        layer, _, kind = name.rpartition(".")
        layers.setdefault(f"{layer}.weight", {})[kind] = tensor
    return {name: _read_by_modelopt(each, shapes[name]) for name, each in layers.items() if "weight_scale" in each}


def write_all(jobs):
    """Each job is a source, a form and a folder, which gets `quantised` and `twin`."""
    command = [sys.executable, "-m", __name__, json.dumps(jobs, default=str)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr


def main():
    sys.path.append(str(REFERENCES))
    import modelopt.torch.export  # noqa: F401

    # AutoRound imports accelerate to spread a model over GPUs, which its packing does not need.
    sys.modules.update(dict.fromkeys(("accelerate", "accelerate.utils", "accelerate.big_modeling"), mock.MagicMock()))
    for source, form, folder in json.loads(sys.argv[1]):
        quantised, twin = (shutil.copytree(source, Path(folder, name)) for name in ("quantised", "twin"))
        meant = (_export if form in EXPORTS else _rewrite)(form, quantised)
        assert meant
        edit_weights(twin, lambda tensors, meant=meant: tensors.update(meant))


if __name__ == "__main__":
    main()
