"""Writes a random checkpoint with a model's published tensor names, which both servers then load."""

import json
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor

from outrider.models.decoder import weight_shapes
from outrider.models.families.config_spellings import config_class, make_config
from outrider.models.families.registry import describe
from outrider.models.heads.describe import describe_eagle3
from outrider.models.heads.loading import head_shapes
from outrider.models.spec import ModelSpec

Shapes = dict[str, tuple[int, ...]]

_SHARD_VALUES = 2**29
_WRITERS = 12
_END_OF_TEXT = "<|endoftext|>"
# Attention adds nearly the same vector to every token. Small updates keep that from deciding the experts.
_UPDATE_SCALE = 0.25


def spec_of(settings: dict[str, Any]) -> ModelSpec:
    return describe(make_config(config_class(settings["architectures"][0], settings["model_type"]), settings))


def _random_weight(name: str, shape: tuple[int, ...], unit_norm: float, generator: torch.Generator) -> Tensor:
    """Activations stay near 1. `unit_norm` is the stored weight of a norm that scales by 1."""
    if name == "d2t":
        return torch.arange(shape[0])  # the head drafts the even tokens
    weight = torch.empty(shape, dtype=torch.bfloat16, device=generator.device)
    if name.endswith("norm.weight"):
        return weight.fill_(1 if name.endswith("linear_attn.norm.weight") else unit_norm)
    if name.endswith("A_log"):
        return weight.uniform_(0, math.log(16), generator=generator)
    if name.endswith("dt_bias"):
        return weight.uniform_(math.log(0.001), math.log(0.1), generator=generator)
    if name.endswith("bias"):
        return weight.zero_()
    std = 1 if name.endswith("embed_tokens.weight") else shape[-1] ** -0.5
    is_update = name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight"))
    return weight.normal_(std=std * (_UPDATE_SCALE if is_update else 1), generator=generator)


def _write_shard(path: Path, shapes: Shapes, unit_norm: float, seed: int) -> None:
    """One tensor at a time, since safetensors' own writer needs a whole file's tensors in memory."""
    header, end = {}, 0
    for name, shape in shapes.items():
        dtype, value_bytes = ("I64", 8) if name == "d2t" else ("BF16", 2)
        start, end = end, end + value_bytes * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
    text += b" " * (-len(text) % 8)
    generator = torch.Generator("cuda" if torch.cuda.is_available() else "cpu").manual_seed(seed)
    # Fresh pages for every tensor would take longer than the copy.
    staging = torch.empty(2**26, dtype=torch.uint8, pin_memory=torch.cuda.is_available())
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, shape in shapes.items():
            data = _random_weight(name, shape, unit_norm, generator).flatten().view(torch.uint8)
            for part in data.split(len(staging)):
                file.write(staging[: len(part)].copy_(part).numpy().data)


def _shards(shapes: Shapes) -> Iterator[Shapes]:
    shard: Shapes = {}
    values = 0
    for name, shape in shapes.items():
        if shard and values + math.prod(shape) > _SHARD_VALUES:
            yield shard
            shard, values = {}, 0
        shard[name] = shape
        values += math.prod(shape)
    yield shard


def _write_tokenizer(folder: Path, vocab_size: int) -> None:
    """Byte-level like the real ones, and filled up with words, so that every sampled token has a text to stream."""
    pieces = [_END_OF_TEXT, *sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġw"]
    pieces += [f"Ġw{number}" for number in range(len(pieces), vocab_size)]
    tokenizer = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, [("Ġ", "w")]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens([_END_OF_TEXT])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": _END_OF_TEXT,
        "chat_template": "{% for message in messages %}{{ message['content'] }}{% endfor %}",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_checkpoint(folder: Path, settings: dict[str, Any], target: ModelSpec | None = None) -> None:
    """With a `target`, `settings` are those of its EAGLE3 head. A folder that already holds them is kept."""
    config = folder / "config.json"
    if config.exists() and json.loads(config.read_text()) == settings:
        return
    folder.mkdir(parents=True, exist_ok=True)
    config.unlink(missing_ok=True)
    for old in folder.glob("model-*.safetensors"):
        old.unlink()
    if target:
        # As published, the head calls its layer `midlayer`, and has an LM head but no embedding.
        shapes = head_shapes(describe_eagle3(settings, ["midlayer.", "lm_head.weight"], target))
    else:
        shapes = weight_shapes(spec_of(settings))
    unit_norm = 0 if settings["model_type"] == "qwen3_next" else 1
    shards = {f"model-{number:05}.safetensors": shard for number, shard in enumerate(_shards(shapes))}
    with ThreadPoolExecutor(_WRITERS) as pool:
        writes = [
            pool.submit(_write_shard, folder / file, shard, unit_norm, seed)
            for seed, (file, shard) in enumerate(shards.items())
        ]
        _write_tokenizer(folder, settings["vocab_size"])
        for write in writes:
            write.result()
    torch.cuda.empty_cache()
    weight_map = {name: file for file, shard in shards.items() for name in shard}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    # Last, so that it marks a whole checkpoint.
    config.write_text(json.dumps(settings, indent=2))
