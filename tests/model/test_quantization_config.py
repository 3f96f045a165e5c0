"""What each format's config says of a layer, and which configs are refused."""

import pytest

from outrider.engine import StartupError
from outrider.models.weights.quantization import Scheme
from outrider.models.weights.quantization_config import describe_quantization
from tests.support.fp8 import compressed

INT4 = {"type": "int", "num_bits": 4, "group_size": 128}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
MIXED = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
BY_128, BY_32, NVFP4 = Scheme("int4", (1, 128)), Scheme("int4", (1, 32)), Scheme("nvfp4", (1, 16))
LAYERS = ["model.layers.1.self_attn.q_proj", "model.layers.1.mlp.experts.0.up_proj", "model.layers.10.mlp.up_proj"]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (compressed(**INT4) | {"format": None, "ignore": ["re:.*self_attn", LAYERS[2]]}, [None, BY_128, None]),
        ({"quant_method": "awq", "zero_point": False, "modules_to_not_convert": ["mlp"]}, [BY_128, None, None]),
        (GPTQ | {"dynamic": {"-:.*attn.*": {}, r"+:.*\.10\.": {"group_size": 32}}}, [None, BY_128, BY_32]),
        (GPTQ | {"modules_in_block_to_quantize": [["self_attn.q_proj"]]}, [BY_128, None, None]),
        (GPTQ | {"desc_act": True, "static_groups": True}, [BY_128] * 3),
        ({"quant_method": "AWQ", "zero_point": False, "w_bit": 4, "q_group_size": 32, "version": "GEMM"}, [BY_32] * 3),
        (GPTQ | {"desc_act": True, "group_size": -1}, [Scheme("int4", (1, 0))] * 3),
        ({"quant_algo": "NVFP4", "exclude_modules": ["model.layers.1.*"]}, [None, None, NVFP4]),
        (MIXED | {"quantized_layers": {"backbone.layers.1": {"quant_algo": "NVFP4"}}}, [NVFP4, NVFP4, None]),
    ],
)
def test_a_layers_scheme(settings, expected):
    assert [describe_quantization(settings).scheme_of(f"{name}.weight") for name in LAYERS] == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes'"),
        ({"quant_method": "quark"}, "quant_method 'quark'"),
        ({"quant_method": "awq", "version": "gemv"}, "version 'gemv'"),
        ({"quant_method": "awq", "w_bit": 3}, "int3"),
        ({"bits": 4, "group_size": 64}, "has no quant_method"),
        (GPTQ | {"is_marlin_format": True}, "'marlin'"),
        (GPTQ | {"bits": 8}, "int8"),
        (GPTQ | {"dynamic": {"+:.*": {"bits": 3}}}, "int3"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "bad pattern"),
        (GPTQ | {"group_size": 16}, "group_size of 16"),
        (GPTQ | {"desc_act": True}, "activation order .desc_act"),
        (GPTQ | {"checkpoint_format": "marlin"}, "'marlin'"),
        (GPTQ | {"pack_dtype": "int16"}, "in int16"),
        (compressed(**INT4, actorder="group"), "activation order .actorder"),
        (compressed(**INT4) | {"format": "marlin-24"}, "format 'marlin-24'"),
        (compressed(type="int", num_bits=4), "INT4 scales by 'tensor'"),
        (compressed(num_bits=4, group_size=64), "neither NVFP4 nor MXFP4"),
        ({"quant_algo": "NVFP4_AWQ"}, "quant_algo 'NVFP4_AWQ'"),
        ({"quant_algo": "NVFP4", "group_size": 32}, "group_size of 32"),
        (MIXED, "lists no quantized_layers"),
        (MIXED | {"quantized_layers": {"lm_head": {"quant_algo": "MXFP8"}}}, "quant_algo 'MXFP8'"),
    ],
)
def test_another_form_is_named(settings, message):
    with pytest.raises(StartupError, match=message):
        describe_quantization(settings)


def test_a_spec_reads_the_same_whatever_the_order_of_its_config():
    """Engines compare this text before a KV transfer."""
    layers = [(name, {"quant_algo": algo}) for name, algo in zip(LAYERS, ["FP8", "NVFP4", "NVFP4"], strict=True)]
    first, second = (describe_quantization(MIXED | {"quantized_layers": dict(each)}) for each in (layers, layers[::-1]))
    assert first.scheme_of(LAYERS[1]) == NVFP4 and repr(first) == repr(second)
