"""Quantization settings in the other places where their writers put them."""

import json
import shutil

import pytest

from outrider.engine import StartupError
from outrider.engine.config.options import parse_options
from outrider.engine.startup.sources import read_model
from outrider.models.weights.quantization import Scheme
from tests.support.fp8 import compressed
from tests.support.heads import edit_config

AWQ = {"zero_point": True, "q_group_size": 64, "w_bit": 4, "version": "GEMM"}
GPTQ = {"bits": 4, "group_size": 32, "damp_percent": 0.01, "desc_act": False, "sym": True, "model_name_or_path": None}
NVFP4 = {"quant_algo": "NVFP4", "group_size": 16}


@pytest.fixture
def read(tiny, tmp_path):
    def method_and_scheme(name, settings, quantization=None):
        folder = shutil.copytree(tiny, tmp_path / "model")
        if name.endswith(".json"):
            (folder / name).write_text(json.dumps(settings))
        else:
            edit_config(folder, **{name: settings})
        options = parse_options({"model": str(folder), "quantization": quantization})
        found = read_model(options, options.model, folder, {})[1].quantization
        return found and (found.method, found.default)

    return method_and_scheme


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (("quant_config.json", AWQ, "awq_marlin"), ("awq", Scheme("int4", (1, 64), True))),
        (("quantize_config.json", GPTQ, "gptq"), ("gptq", Scheme("int4", (1, 32)))),
        (("quantize_config.json", GPTQ | {"quant_method": "gptq"}, "moe_wna16"), ("gptq", Scheme("int4", (1, 32)))),
        (("quantize_config.json", GPTQ), None),
        (("hf_quant_config.json", NVFP4), ("modelopt", Scheme("nvfp4", (1, 16)))),
        (("compression_config", compressed(strategy="channel")), ("compressed-tensors", Scheme("fp8", (1, 0)))),
        (("compression_config", {"sparsity_config": {"format": "dense"}}), None),
    ],
)
def test_settings_are_found(read, given, expected):
    assert read(*given) == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (("quantize_config.json", GPTQ | {"desc_act": True}, "gptq"), "activation order"),
        (("quantize_config.json", GPTQ | {"bits": None}, "gptq"), r"bits: .* Correct quantize_config\.json"),
        (("quant_config.json", AWQ, "moe_wna16"), "has no quant_method"),
        (("hf_quant_config.json", {"quantization": NVFP4 | {"group_size": "n/a"}}), r"Correct hf_quant_config\.json"),
        (("hf_quant_config.json", {"quantization": "NVFP4"}), "is 'NVFP4', and not a JSON object"),
        (("quantization_config", "awq"), "quantization_config is 'awq', and not a JSON object"),
    ],
)
def test_a_fault_is_named(read, given, message):
    with pytest.raises(StartupError, match=message):
        read(*given)
