"""Reads the file in which some block drafters keep a trained embedding for their mask token."""

from dataclasses import replace
from pathlib import Path

import torch

from ...errors import StartupError
from ..spec import BlockHeadSpec

MASK_EMBEDDING_FILE = "mask_embedding.pt"


def with_mask_embedding(spec: BlockHeadSpec, folder: Path) -> BlockHeadSpec:
    """The file holds a tensor, or a dict with `embedding` and perhaps `mask_token_id`."""
    if not (path := folder / MASK_EMBEDDING_FILE).exists():
        return spec
    try:
        # `weights_only` runs no code from the file.
        saved = torch.load(path, map_location="cpu", weights_only=True)
        saved = saved if isinstance(saved, dict) else {"embedding": saved}
        values, token = saved["embedding"].flatten().tolist(), int(saved.get("mask_token_id", spec.mask_token_id))
    except Exception as error:  # a damaged pickle raises many kinds
        raise StartupError(f"cannot read {path} as an embedding ({type(error).__name__}). Download it again.") from None
    if (len(values), token) != (spec.blocks.hidden_size, spec.mask_token_id):
        raise StartupError(
            f"{path} has {len(values)} values for token {token}, and the head needs {spec.blocks.hidden_size} for "
            f"token {spec.mask_token_id}. Download it again."
        )
    return replace(spec, mask_embedding=tuple(values))
