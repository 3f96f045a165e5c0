"""Writes a random checkpoint with a model's published tensor names, which both servers then load."""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from outrider.models.decoder import weight_shapes
from outrider.models.families.config_spellings import config_class, make_config
from outrider.models.families.registry import describe
from outrider.models.heads.block.describe import block_kind, describe_block_head
from outrider.models.heads.describe import describe_eagle3
from outrider.models.heads.loading import head_shapes
from outrider.models.spec import ModelSpec

from .random_tensors import RandomTensor, stored_tensors

Tensors = dict[str, RandomTensor]

_SHARD_BYTES = 2**30
_DTYPE_NAMES = {torch.bfloat16: "BF16", torch.int64: "I64", torch.int32: "I32", torch.uint8: "U8"}
_WRITERS = 12
_END_OF_TEXT = "<|endoftext|>"


def spec_of(settings: dict[str, Any]) -> ModelSpec:
    return describe(make_config(config_class(settings["architectures"][0], settings["model_type"]), settings))


def _write_shard(path: Path, tensors: Tensors, seed: int) -> None:
    """One tensor at a time, since safetensors' own writer needs a whole file's tensors in memory."""
    header, end = {}, 0
    for name, each in tensors.items():
        start, end = end, end + each.size_bytes
        header[name] = {"dtype": _DTYPE_NAMES[each.dtype], "shape": each.shape, "data_offsets": [start, end]}
    text = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
    text += b" " * (-len(text) % 8)
    generator = torch.Generator("cuda" if torch.cuda.is_available() else "cpu").manual_seed(seed)
    # Fresh pages for every tensor would take longer than the copy.
    staging = torch.empty(2**26, dtype=torch.uint8, pin_memory=torch.cuda.is_available())
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for each in tensors.values():
            data = each.draw(generator).flatten().view(torch.uint8)
            for part in data.split(len(staging)):
                file.write(staging[: len(part)].copy_(part).numpy().data)


def _shards(tensors: Tensors) -> Iterator[Tensors]:
    shard: Tensors = {}
    size_bytes = 0
    for name, each in tensors.items():
        if shard and size_bytes + each.size_bytes > _SHARD_BYTES:
            yield shard
            shard, size_bytes = {}, 0
        shard[name] = each
        size_bytes += each.size_bytes
    yield shard


def _write_tokenizer(folder: Path, vocab_size: int) -> None:
    """Byte-level like the real ones, and filled up with words, so that every sampled token has a text to stream."""
    # vLLM looks up the last for gpt-oss.
    pieces = [_END_OF_TEXT, *sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġw", "<|end|>"]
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
    """With a `target`, `settings` are those of its draft head. A folder that already holds them is kept."""
    config = folder / "config.json"
    if config.exists() and json.loads(config.read_text()) == settings:
        return
    folder.mkdir(parents=True, exist_ok=True)
    config.unlink(missing_ok=True)
    for old in folder.glob("model-*.safetensors"):
        old.unlink()
    if target and block_kind(settings):
        # It borrows the target's embedding and LM head, which keeps one copy of each in both servers.
        shapes = head_shapes(describe_block_head(settings, (), target, None, None))
    elif target:
        # As published, the head calls its layer `midlayer`, and has an LM head but no embedding.
        shapes = head_shapes(describe_eagle3(settings, ["midlayer.", "lm_head.weight"], target))
    else:
        shapes = weight_shapes(spec_of(settings))
    tensors = stored_tensors(shapes, settings)
    shards = {f"model-{number:05}.safetensors": shard for number, shard in enumerate(_shards(tensors))}
    with ThreadPoolExecutor(_WRITERS) as pool:
        writes = [
            pool.submit(_write_shard, folder / file, shard, seed) for seed, (file, shard) in enumerate(shards.items())
        ]
        _write_tokenizer(folder, settings["vocab_size"])
        for write in writes:
            write.result()
    torch.cuda.empty_cache()
    weight_map = {name: file for file, shard in shards.items() for name in shard}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    # Last, so that it marks a whole checkpoint.
    config.write_text(json.dumps(settings, indent=2))
