"""The scales of an FP8 KV cache, from a checkpoint that was calibrated for one."""

import math
from pathlib import Path

import torch

from .cache import Scales
from .errors import StartupError
from .spec import ModelSpec
from .weights.checkpoint import Checkpoint

# After a layer's prefix: as compressed-tensors, ModelOpt, vLLM's own modules and older FP8 checkpoints name them.
_NAMES = ("{}_scale", "{0}_proj.{0}_scale", "attn.{}_scale", "kv_scale")


def _scale(checkpoint: Checkpoint, prefix: str, part: str) -> float | None:
    for name in (f"{prefix}.{each.format(part)}" for each in _NAMES):
        if name in checkpoint.names:
            # Scales by head become the largest, under which no head overflows.
            scale = float(checkpoint.take(name).max())
            if not 0 < scale < math.inf:
                raise StartupError(f"the KV cache scale {name} is {scale}. Calibrate the model again, or remove it.")
            return scale
    return None


def read_cache_scales(spec: ModelSpec, folder: Path | None) -> Scales:
    """They are 1 where the checkpoint has none."""
    checkpoint, scales = Checkpoint(folder, torch.float32, torch.device("cpu")) if folder else None, []
    for layer in spec.sublayers("attention"):
        keys, values = (_scale(checkpoint, layer.name, part) if checkpoint else None for part in "kv")
        if spec.norms_values:
            # The keys' scale says nothing about these, and they fit under 1.
            values = values or 1.0
        # MLA's latent is both key and value.
        scales.append((keys or 1.0, (None if spec.latent else values) or keys or 1.0))
    return tuple(scales[owner] for owner in spec.kv_owners())
