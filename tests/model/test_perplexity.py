"""Real weights in 4 bits, as their formats' libraries write them, beside the values that those stand for."""

import pytest
from huggingface_hub import snapshot_download

from tests.model.test_fp8 import SMALL, perplexity
from tests.support.four_bits import write_all
from tests.support.tensors import ON_GPU

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not ON_GPU, reason="a CPU widens the weights at load")]


@pytest.mark.parametrize("form", ["w4a16", "awq-fitted", "gptq", "nvfp4", "mxfp4"])
def test_four_bits_keep_the_perplexity_of_their_dequantized_weights(form, tmp_path):
    source = snapshot_download(SMALL, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="*/*")
    write_all([(source, form, tmp_path)])
    options = {"dtype": "bfloat16", "enforce_eager": True, "num_gpu_blocks_override": 2048}
    packed, wide = (perplexity(str(tmp_path / name), **options) for name in ("quantised", "twin"))
    print(f"{form}: perplexity {packed:.3f}, and {wide:.3f} with its dequantized weights")
    assert wide < 16 and packed == pytest.approx(wide, rel=0.005)
