"""Resolves the head of `online_training`: its sizes are those of the head that it starts from, or else new ones."""

from collections.abc import Collection
from pathlib import Path

import torch

from ...models.errors import StartupError
from ...models.heads.block.describe import describe_block_head
from ...models.heads.describe import describe_eagle3
from ...models.heads.spec import HeadSpec
from ...models.heads.trainable.settings import check_trainable, converted, for_saving, new_settings
from ...models.weights.checkpoint import Checkpoint
from ..config.engine_config import HeadSource, ModelSource
from ..config.options import Options
from ..config.speculation import SpeculativeOptions
from ..config.training import DEFAULT_DEPTH, TRAINED_METHODS, TrainingSpec
from ..training.folder import HeadFolder
from .hub import fetch_config, read_json
from .sources import reading_config_of


def _tensor_names(folder: Path) -> list[str]:
    names = Checkpoint(folder, torch.float32, torch.device("meta")).names
    return [name.replace("midlayer.", "layers.0.") for name in names]


def resolve_trained_head(
    options: Options,
    speculation: SpeculativeOptions,
    method: str,
    target: ModelSource,
    given: tuple[Path, HeadSource] | None,
) -> tuple[HeadSpec, TrainingSpec]:
    """`given` is the folder of `speculative_config.model`'s config, and that head as it would be served."""
    assert speculation.online_training is not None
    if method not in TRAINED_METHODS:
        raise StartupError(
            f"option speculative_config.online_training: trains 'dspark' and 'eagle3', not {method!r}. Remove one."
        )
    depth = speculation.num_speculative_tokens or (given[1].spec.drafts_per_pass if given else DEFAULT_DEPTH)
    # A new head has no embedding or LM head of its own.
    tensors: Collection[str] = ["fc.weight"]
    first_head, name = None, "the new head"
    if saved := HeadFolder(speculation.online_training.output_directory, options.model, method).newest():
        settings, tensors, name = read_json(saved.path / "config.json"), _tensor_names(saved.path), str(saved.path)
    elif given:
        folder, (spec, first_head) = given
        check_trainable(spec)
        settings, name = converted(method, read_json(folder / "config.json"), spec), str(speculation.model)
        tensors = _tensor_names(first_head) if first_head else ()
    else:
        settings = new_settings(method, target.spec, options.tensor_parallel_size, target.max_len)
    target_settings = read_json(fetch_config(options.model, options.revision, options.download_dir) / "config.json")
    with reading_config_of(name):
        settings = for_saving(settings, depth, options.model, target_settings.get("architectures") or [])
        if method == "eagle3":
            spec = describe_eagle3(settings, tensors, target.spec)
        else:
            spec = describe_block_head(settings, tensors, target.spec, depth, speculation.dspark_draft_topk)
    return spec, TrainingSpec(speculation.online_training, settings, first_head)
