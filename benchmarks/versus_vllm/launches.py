"""From a row to its checkpoint, its workload and each server's command."""

import json
import shlex
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from outrider.deploy.cli.prompt_file import as_chat, read_prompts
from outrider.models.cache import cache_bytes

from .cells import Questions, RandomTokens, Workload
from .checkpoints import spec_of, write_checkpoint
from .rows import Row, Shape

_MAX_MODEL_LEN = 32768
# No cell is preempted with this many. The floor leaves vLLM room for recurrent states, which share its KV cache.
_KV_TOKENS, _LEAST_KV_BYTES = 81920, 2**31
_TINY_SHRINK = 16


class Launch(NamedTuple):
    commands: dict[str, list[str]]  # by server
    workload: Workload


def checkpoint_folder(shape: Shape, args: Namespace) -> Path:
    return args.folder / "checkpoints" / (shape.name + shape.suffix)


def _real_model(args: Namespace) -> Path:
    if Path(args.real_model).is_dir():
        return Path(args.real_model).resolve()
    return Path(snapshot_download(args.real_model, allow_patterns=["*.json", "*.safetensors", "merges.txt"]))


def _questions(model: Path, path: str) -> list[list[int]]:
    tokenizer: Any = AutoTokenizer.from_pretrained(model)
    chats = [as_chat(item.content, has_template=True) for item in read_prompts(path)]
    return [tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False) for chat in chats]


def _commands(row: Row, model: Path, flags: list[str], args: Namespace) -> dict[str, list[str]]:
    ours = [sys.executable, "-m", "outrider.deploy.cli", "serve", str(model), *flags]
    # With a fixed KV cache, vLLM skips its memory profile, and only checks that this share is free.
    theirs = [*shlex.split(args.vllm), "serve", str(model), *flags, "--gpu-memory-utilization=0.01"]
    if row.drafter:
        drafter = dict(row.drafter) | ({"model": str(checkpoint_folder(row.head, args))} if row.head else {})
        # Imposed acceptance is comparable only at one depth, and vLLM's is always fixed.
        fixed_depth = {"enable_adaptive_verification": False} if row.head else {}
        ours += ["--speculative-config", json.dumps(drafter | fixed_depth)]
        theirs += ["--speculative-config", json.dumps(drafter)]
    return {"outrider": ours + shlex.split(args.outrider_flags), "vllm": theirs + shlex.split(args.vllm_flags)}


def prepare(row: Row, args: Namespace) -> Launch:
    shrink = _TINY_SHRINK if args.size == "tiny" else 1
    workload: Workload
    if row.shape:
        model, settings = checkpoint_folder(row.shape, args), row.shape.settings(args.size)
        write_checkpoint(model, settings)
        # Each server draws its own acceptance, whose luck would move a ratio of two requests by 5%.
        workload = RandomTokens(settings["vocab_size"], shrink, 8 if row.drafter else 2, row.cells)
    else:
        model = _real_model(args)
        settings = json.loads((model / "config.json").read_text())
        workload = Questions(_questions(model, args.questions), shrink)
    spec = spec_of(settings)
    if row.head:
        write_checkpoint(checkpoint_folder(row.head, args), row.head.settings(args.size), spec)
    flags = [
        f"--max-model-len={min(_MAX_MODEL_LEN // shrink, settings['max_position_embeddings'])}",
        f"--max-num-seqs={args.max_num_seqs}",
        f"--kv-cache-memory-bytes={max(_LEAST_KV_BYTES, cache_bytes(spec, _KV_TOKENS, torch.bfloat16)) // shrink}",
        *row.flags,
    ]
    return Launch(_commands(row, model, flags, args), workload)
