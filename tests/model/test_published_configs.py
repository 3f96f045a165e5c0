"""Every published config of a listed family describes a model, and every head fits its target."""

import json
import math
import re

import pytest
import torch

from outrider.engine.config.options import parse_options
from outrider.engine.startup.sources import read_model
from outrider.models.decoder import weight_bytes, weight_shapes
from outrider.models.errors import StartupError
from outrider.models.heads.describe import declared_method, describe_eagle3
from outrider.models.heads.loading import head_shapes
from outrider.models.parallel.sharding import UNSHARDED
from tests.support.published import PUBLISHED, needs_published, published

pytestmark = needs_published
FOLDERS = [name.partition("/")[0] for name in published("*/config.json")]
UNLISTED = re.compile(r"MiniMax|DeepSeek-V4|Llama-4|Kimi-K2\.5")
TARGETS = {
    "deepseek-v3": "deepseek-ai--DeepSeek-V3",
    "llama3-70b": "meta-llama--Meta-Llama-3.1-70B",
    "llama3(.1)?-8b": "meta-llama--Meta-Llama-3.1-8B",
    "qwen2.5-7b": "Qwen--Qwen2.5-7B",
    "qwen3.8b": "Qwen--Qwen3-8B",
    "qwen3-30b": "Qwen--Qwen3-30B-A3B",
    "qwen3-32b": "Qwen--Qwen3-32B",
    "qwen3-235b": "Qwen--Qwen3-235B-A22B-FP8",
    "qwen3-coder": "Qwen--Qwen3-Coder-480B-A35B-Instruct",
    "qwen3-next": "Qwen--Qwen3-Next-80B-A3B-Instruct",
    "qwen3.5-35b": "Qwen--Qwen3.5-35B-A3B",
}
HEADS = [name for name in FOLDERS if re.search("eagle3|ealge3", name, re.IGNORECASE)]


def settings_of(name):
    return json.loads((PUBLISHED / name / "config.json").read_text())


def spec_of(name):
    return read_model(parse_options({"model": str(PUBLISHED / name)}), name, PUBLISHED / name, {})[1]


@pytest.mark.parametrize("name", [name for name in FOLDERS if name not in HEADS])
def test_a_model_is_described_or_refused_for_what_it_is(name):
    if UNLISTED.search(name):
        with pytest.raises(StartupError, match=r"architecture \w+ is not"):
            spec_of(name)
        return
    spec, settings = spec_of(name), settings_of(name).get("text_config", settings_of(name))
    assert (spec.hidden_size, spec.vocab_size) == (settings["hidden_size"], settings.get("vocab_size", 262208))


@pytest.mark.parametrize(
    ("name", "encodings", "bits"),
    [
        ("nvidia--Llama-3.1-70B-Instruct-FP8", ["fp8"], 8.24),
        ("nvidia--GLM-5.2-NVFP4", ["nvfp4"], 4.79),
        ("nvidia--NVIDIA-Nemotron-3.5-Lightning-30B-A3B-NVFP4", ["fp8", "nvfp4"], 5.0),
        ("nvidia--Qwen3.6-35B-A3B-NVFP4", ["fp8", "nvfp4"], 4.98),
    ],
)
def test_modelopts_layers_are_planned_in_their_own_formats(name, encodings, bits):
    """`bits` is the mean over the parameters: 4.5 in NVFP4, 8 in FP8, and 16 in embeddings, LM heads and the rest."""
    spec = spec_of(name)
    size_bytes = weight_bytes(spec, torch.bfloat16, torch.device("cuda"), UNSHARDED, keeps_fp8=True)
    assert spec.quantization.encodings == encodings
    assert 8 * size_bytes / sum(map(math.prod, weight_shapes(spec).values())) == pytest.approx(bits, rel=0.01)


def test_kimi_k2_has_its_published_count_of_parameters():
    shapes = weight_shapes(spec_of("moonshotai--Kimi-K2-Instruct"))
    assert sum(map(math.prod, shapes.values())) == pytest.approx(1.03e12, rel=0.01)


@pytest.mark.parametrize(
    ("name", "billions"), [("google--gemma-3", 27.01), ("google--gemma-4-26B-A4B", 25.23), ("microsoft--Phi-3", 3.82)]
)
def test_a_model_has_its_published_count_of_parameters(name, billions):
    assert sum(map(math.prod, weight_shapes(spec_of(name)).values())) == pytest.approx(billions * 1e9, rel=0.001)


@pytest.mark.parametrize("name", HEADS)
def test_a_head_fits_its_target(name):
    [target] = [spec_of(each) for pattern, each in TARGETS.items() if re.search(pattern, name, re.IGNORECASE)]
    settings = settings_of(name)
    shapes, width = head_shapes(describe_eagle3(settings, (), target)), settings["hidden_size"]
    assert declared_method(settings) == "eagle3" and shapes["fc.weight"] == (width, 3 * target.hidden_size)
    assert shapes["lm_head.weight"] == (settings.get("draft_vocab_size") or target.vocab_size, width)
