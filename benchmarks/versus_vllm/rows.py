"""The models that are compared, and the options that both servers get for each."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from .cells import USUAL_CELLS

# "thin" has the real widths and few layers, to see that a server loads each shape. "tiny" is for a CPU.
Size = Literal["full", "thin", "tiny"]

_SHAPES = Path(__file__).parents[1] / "shapes"
_TINY = {
    **dict.fromkeys(("hidden_size", "intermediate_size"), 128),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size", "q_lora_rank", "kv_lora_rank"), 32),
    **dict.fromkeys(("head_dim", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "num_experts"), 16),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 16),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "linear_num_key_heads"), 2),
    "linear_num_value_heads": 2,
    "vocab_size": 2048,
    "draft_vocab_size": 512,
}


class Shape(NamedTuple):
    name: str  # of a folder in `benchmarks/shapes`
    layers: int
    fewest_layers: int  # that still include every kind
    overrides: Mapping[str, Any] = {}
    suffix: str = ""  # tells its checkpoint from another of that shape

    def settings(self, size: Size) -> dict[str, Any]:
        """Its config.json."""
        settings = json.loads((_SHAPES / self.name / "config.json").read_text()) | dict(self.overrides)
        if size == "tiny":
            settings |= {key: value for key, value in _TINY.items() if key in settings}
        if size != "full" and "target_layer_ids" in settings:
            settings["target_layer_ids"] = [1, 3]
        # Without a version, transformers warns that a large tokenizer may be a faulty one of Mistral's.
        settings["transformers_version"] = "5.17.0"
        layers = self.layers if size == "full" else self.fewest_layers
        return settings | {"num_hidden_layers": layers, "dtype": "bfloat16", "bos_token_id": 0, "eos_token_id": 0}


# EAGLE3 reads three distinct layers.
_LLAMA = Shape("llama-3.1-8b", 32, 7)
# vLLM fails on a prompt that is longer than the head's positions.
_EAGLE3 = Shape("llama-3.1-8b-eagle3", 1, 1, {"max_position_embeddings": 131072})
_DSPARK = Shape("llama-3.1-8b-dspark", 5, 1)
_QWEN3_MOE = Shape("qwen3-30b-a3b", 20, 1)
# Without these published keys, vLLM routes by softmax, and has no place for the router's bias.
_DEEPSEEK_ROUTER = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "norm_topk_prob": True}
_DEEPSEEK = Shape("deepseek-v3-cut", 6, 2, {**_DEEPSEEK_ROUTER, "n_routed_experts": 32, "num_nextn_predict_layers": 0})
_QWEN3_NEXT = Shape("qwen3-next-cut", 8, 4, {"partial_rotary_factor": 0.25, "rope_theta": 1e7})

_INT4_WEIGHTS = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 128}
_W4A16 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "quantization_status": "compressed",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": _INT4_WEIGHTS}},
    "ignore": ["lm_head"],
}
_LLAMA_INT4 = _LLAMA._replace(overrides={"quantization_config": _W4A16}, suffix="-int4")
_GPT_OSS = Shape("gpt-oss-20b", 24, 2)

_SYNTHETIC = {
    "method": "eagle3",
    "num_speculative_tokens": 4,
    "rejection_sample_method": "synthetic",
    "synthetic_acceptance_rates": [0.8, 0.6, 0.4, 0.2],
}
# A length of 4.8, as DSpark's authors report. Each draft is accepted about 85 times in 100.
_SYNTHETIC_BLOCK = {
    "method": "dspark",
    "num_speculative_tokens": 7,
    "rejection_sample_method": "synthetic",
    "synthetic_acceptance_rates": [0.85, 0.72, 0.61, 0.52, 0.43, 0.36, 0.31],
}
_NGRAM = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 2, "prompt_lookup_max": 5}


class Row(NamedTuple):
    title: str
    shape: Shape | None  # None stands for real weights, which answer real questions
    head: Shape | None = None
    drafter: Mapping[str, Any] | None = None
    flags: Sequence[str] = ()
    cells: Sequence[str] = USUAL_CELLS  # with random weights

    @property
    def shapes(self) -> list[Shape]:
        return [shape for shape in (self.shape, self.head) if shape]


ROWS = {
    "llama": Row("Llama-3.1-8B", _LLAMA),
    "eagle3": Row("Llama-3.1-8B, EAGLE3", _LLAMA, _EAGLE3, _SYNTHETIC),
    "dspark": Row("Llama-3.1-8B, DSpark", _LLAMA, _DSPARK, _SYNTHETIC_BLOCK),
    "fp8": Row("Llama-3.1-8B, FP8", _LLAMA, flags=["--quantization=fp8"]),
    "int4": Row("Llama-3.1-8B, INT4", _LLAMA_INT4),
    "fp8-cache": Row(
        "Llama-3.1-8B, FP8 KV cache", _LLAMA, flags=["--kv-cache-dtype=fp8"], cells=[*USUAL_CELLS, "long"]
    ),
    "gpt-oss": Row("gpt-oss-20b", _GPT_OSS),
    "qwen3-moe": Row("Qwen3-30B-A3B, 20 layers", _QWEN3_MOE),
    "deepseek": Row("DeepSeek-V3, 6 layers of 32 experts", _DEEPSEEK),
    "qwen3-next": Row("Qwen3-Next, 8 layers", _QWEN3_NEXT, flags=["--enable-prefix-caching"]),
    "smollm2": Row("SmolLM2-135M, Spec-Bench", None),
    "smollm2-ngram": Row("SmolLM2-135M, Spec-Bench, n-gram", None, drafter=_NGRAM),
}
# Both servers of all the rows in a group fit on an H200 together.
H200_GROUPS = [
    ["llama", "eagle3"],
    ["fp8", "qwen3-moe", "smollm2", "smollm2-ngram"],
    ["deepseek", "qwen3-next"],
    ["int4", "gpt-oss"],
    ["fp8-cache", "dspark"],
]
