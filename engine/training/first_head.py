"""Reads the head that training starts from: the folder's newest, or else the one in `speculative_config.model`."""

from pathlib import Path

import torch

from ...models.heads.loading import head_shapes
from ...models.heads.spec import HeadSpec
from ...models.weights.checkpoint import Checkpoint
from ..config.engine_config import EngineConfig
from .arrays import to_arrays
from .folder import HeadFolder
from .versions import PromotedHead, Resumed


def read_first_head(config: EngineConfig, folder: HeadFolder) -> Resumed:
    assert config.training is not None and config.head is not None
    folder.create()
    if saved := folder.newest():
        return Resumed(_read(config.head.spec, saved.path, saved.version), saved.version)
    if path := config.training.first_head:
        return Resumed(_read(config.head.spec, path, 1), 1)
    return Resumed()


def _read(spec: HeadSpec, path: Path, version: int) -> PromotedHead:
    checkpoint, shapes = Checkpoint(path, torch.bfloat16, torch.device("cpu")), head_shapes(spec)
    # The first EAGLE3 heads' name for their layer.
    layer = "midlayer." if any(name.startswith("midlayer.") for name in checkpoint.names) else "layers.0."
    stored = {name: name.replace("layers.0.", layer) for name in shapes}
    checkpoint.check({stored[name]: each for name, each in shapes.items()}, lambda _: True)
    tensors = {name: checkpoint.take(stored[name], dtype=torch.int64 if name == "d2t" else None) for name in shapes}
    if "d2t" in tensors:
        target_ids = tensors["d2t"] + torch.arange(spec.vocab_size)
        tensors["t2d"] = torch.zeros(spec.blocks.vocab_size, dtype=torch.bool).index_fill_(0, target_ids, True)
    return PromotedHead(version, to_arrays(tensors))
