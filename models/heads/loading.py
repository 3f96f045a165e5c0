"""Checks a head's checkpoint against its spec, and builds the head."""

from functools import cache, partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor

from ..decoder import Decoder
from ..errors import StartupError
from ..parallel.sharding import UNSHARDED, Shard
from ..parallel.state import ParallelState
from ..spec import ModelSpec
from ..weights.checkpoint import Checkpoint, ShapeRecorder, Weights
from ..weights.sources import open_source
from .head import HeadContext
from .spec import HeadSpec

# An MTP layer repeats two of the target's matrices.
_SPARE_IN_MTP = ("embed_tokens.weight", "shared_head.head.weight")


def _not_yet(_: Tensor) -> Tensor:
    raise StartupError("a head may not call `embed` or `logits` while it is being made.")


@cache
def _record(spec: HeadSpec, shard: Shard) -> ShapeRecorder:
    recorder = ShapeRecorder(shard)
    resolve_name(spec.implementation)(HeadContext(spec, recorder, _not_yet, _not_yet, _not_yet))
    return recorder


def head_shapes(spec: HeadSpec) -> dict[str, tuple[int, ...]]:
    return _record(spec, UNSHARDED).shapes


def head_bytes(spec: HeadSpec, dtype: torch.dtype, shard: Shard, keeps_fp8: bool, device: torch.device) -> int:
    size_bytes = _record(spec, shard).size_bytes(spec.blocks, dtype, keeps_fp8, device)
    if not spec.lm_head_scheme:
        return size_bytes
    # An NVFP4 value takes half a byte, and a sixteenth of a scale.
    value_bytes = 1 if spec.lm_head_scheme.encoding == "fp8" else 9 / 16
    if _borrows_lm_head(spec):
        return size_bytes + int(value_bytes * shard.vocab_per_rank(spec.blocks.vocab_size) * spec.blocks.hidden_size)
    return size_bytes - int(
        (dtype.itemsize - value_bytes) * shard.vocab_per_rank(spec.vocab_size) * spec.blocks.hidden_size
    )


def _borrows_lm_head(spec: HeadSpec) -> bool:
    return "lm_head.weight" not in head_shapes(spec)


def open_head_weights(
    spec: HeadSpec, folder: Path | None, dtype: torch.dtype, device: torch.device, parallel: ParallelState
) -> Weights:
    """The checked checkpoint in `folder`, or random weights without one."""
    return open_source(
        spec.blocks.quantization, folder, dtype, device, parallel, lambda each: _check(each, spec, folder)
    )


def holds_mtp(checkpoint: Checkpoint, spec: ModelSpec) -> bool:
    """Many checkpoints declare an MTP head in their config, and were saved without it."""
    prefixes = tuple(layer.prefix for layer in spec.mtp_layers)
    return any(name.startswith(prefixes) for name in checkpoint.names)


def _check(checkpoint: Checkpoint, spec: HeadSpec, folder: Path | None) -> None:
    prefixes = tuple(layer.prefix for layer in spec.blocks.mtp_layers)
    if prefixes and not holds_mtp(checkpoint, spec.blocks):
        raise StartupError(
            f"{folder} holds no MTP head: no weight starts with {prefixes[0]!r}. Use a checkpoint that kept its "
            "head, or another method."
        )

    def is_unused(name: str) -> bool:
        if name.endswith("rotary_emb.inv_freq"):
            return True
        if prefixes:
            return not name.startswith(prefixes) or name.endswith(_SPARE_IN_MTP)
        return spec.is_spare(name)

    checkpoint.check(head_shapes(spec), is_unused)


def load_head(spec: HeadSpec, weights: Weights, target: Decoder, num_positions: int) -> Any:
    """An instance of the spec's `implementation`."""
    lm_head = target.lm_head
    if spec.lm_head_scheme and _borrows_lm_head(spec):
        lm_head = lm_head.quantized(spec.lm_head_scheme, weights)
    logits = partial(target.logits, lm_head=lm_head)
    context = HeadContext(spec, weights, target.embed, logits, lm_head, target.ropes, num_positions)
    with weights.reading_ahead(_record(spec, weights.parallel.shard).reads):
        return resolve_name(spec.implementation)(context)
