"""Resolves `speculative_config` to a drafter, and checks it against the target."""

import glob
import re
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch

from ...models.errors import StartupError, first_line
from ...models.heads.block.describe import describe_block_head
from ...models.heads.block.mask_embedding import MASK_EMBEDDING_FILE, with_mask_embedding
from ...models.heads.describe import (
    declared_method,
    describe_assistant,
    describe_eagle,
    describe_eagle3,
    describe_mtp,
    describe_plugin,
    is_assistant,
)
from ...models.heads.head import DraftHead
from ...models.heads.loading import head_shapes, holds_mtp, open_head_weights
from ...models.parallel.state import ParallelState
from ...models.spec import ModelSpec
from ...models.weights.checkpoint import Checkpoint
from ...models.weights.quantization import SCHEMES_AT_START_UP
from ..config.engine_config import HeadSource, ModelSource
from ..config.options import Options
from ..config.plugins import installed_plugins
from ..config.speculation import (
    BLOCK_METHODS,
    BUILT_IN_METHODS,
    DEFAULT_SUFFIX,
    MAX_SPECULATIVE_TOKENS,
    SpeculativeOptions,
)
from ..config.training import TrainingSpec
from ..drafting.plugin import TokenDrafter
from ..text.prompts import load_tokenizer
from .hub import fetch, fetch_checkpoint, fetch_config, fetch_description, read_json
from .quantization_files import with_quantization
from .sources import fetch_weights, read_model, reading_config_of
from .trained_head import resolve_trained_head

_META = (torch.float32, torch.device("meta"))
# Of method "auto", where a deeper limit would take much memory for a head's logits or for recurrent states.
_AUTO_DEPTH = 8


class ResolvedDrafter(NamedTuple):
    method: str = ""
    draft: ModelSource | None = None
    head: HeadSource | None = None
    defaults: dict[str, Any] = {}  # for the keys of `speculative_config` that were left out  # noqa: RUF012
    training: TrainingSpec | None = None


def resolve_drafter(options: Options, target: ModelSource, tokenizer: Any) -> ResolvedDrafter:
    """Without a `tokenizer`, the drafter's own is neither fetched nor compared."""
    if (given := options.speculative_config) is None:
        return ResolvedDrafter()
    defaults = _best_without_download(given, target) if given.method == "auto" else {}
    if given.online_training:
        defaults["lookup"] = given.lookup or given.default_lookup
    speculation = _in_subfolder(options, given.model_copy(update=defaults), tokenizer is None)
    drafter = _resolve(options, speculation, target, tokenizer)
    if given.num_speculative_tokens is None and drafter.head and drafter.method in BLOCK_METHODS:
        defaults["num_speculative_tokens"] = drafter.head.spec.drafts_per_pass
    if given.num_speculative_tokens is None:
        # Other keys are checked against the depth.
        keys = given.model_dump(exclude_defaults=True) | {"num_speculative_tokens": defaults["num_speculative_tokens"]}
        SpeculativeOptions.parse(keys, "option speculative_config's")
    _check_head_keys(speculation, drafter)
    return drafter._replace(defaults=defaults)


def has_own_head(target: ModelSource) -> bool:
    """Whether it has an MTP head that can run. Without its weights, its config decides."""
    try:
        describe_mtp(target.spec, target.spec, 1)
    except StartupError:
        return False
    return not target.folder or holds_mtp(Checkpoint(target.folder, *_META), target.spec)


def _best_without_download(given: SpeculativeOptions, target: ModelSource) -> dict[str, Any]:
    """The depth follows from the model's config alone, since the memory is planned before the weights are seen."""
    is_costly = bool(target.spec.mtp_layers or target.spec.recurrent)
    depth = given.num_speculative_tokens or (_AUTO_DEPTH if is_costly else DEFAULT_SUFFIX)
    lookup = given.lookup or "suffix"
    if has_own_head(target):
        return {"method": "mtp", "num_speculative_tokens": depth, "lookup": None if given.uses_ratio_rule else lookup}
    return {"method": lookup, "num_speculative_tokens": depth, "lookup": None}


def _in_subfolder(options: Options, speculation: SpeculativeOptions, is_dry_run: bool) -> SpeculativeOptions:
    """Fetches a drafter that lies in a subfolder of `model` or of the target, and names it by its local path."""
    if not (subfolder := speculation.subfolder):
        return speculation
    name, revision = (
        (speculation.model, speculation.revision) if speculation.model else (options.model, options.revision)
    )
    pattern = f"{glob.escape(subfolder)}/{'*.json' if is_dry_run or options.load_format == 'dummy' else '*'}"
    folder = fetch(name, revision, options.download_dir, [pattern]) / subfolder
    if not (folder / "config.json").is_file():
        raise StartupError(f"option speculative_config.subfolder: {name} has no {subfolder}/config.json. Correct it.")
    return speculation.model_copy(update={"model": str(folder), "revision": None})


def _check_head_keys(speculation: SpeculativeOptions, drafter: ResolvedDrafter) -> None:
    has_use = {
        "draft_temperature_scale": drafter.head is not None,
        "kv_cache_dtype": drafter.head is not None and bool(drafter.head.spec.cached_blocks.layers),
        "draft_lm_head_quantization": drafter.head is not None and drafter.head.spec.has_cache,
        "dspark_draft_topk": drafter.method == "dspark",
    }
    for key in speculation.model_dump(include=set(has_use), exclude_defaults=True):
        if not has_use[key]:
            raise StartupError(
                f"option speculative_config.{key}: this {drafter.method!r} drafter has no use for it. Remove it."
            )


def _resolve(options: Options, speculation: SpeculativeOptions, target: ModelSource, tokenizer: Any) -> ResolvedDrafter:
    method, name = speculation.method, speculation.model or options.model
    folder = None
    if speculation.model and tokenizer is None:
        folder = fetch_config(name, speculation.revision, options.download_dir)
    elif speculation.model:
        folder = fetch_description(name, speculation.revision, options.download_dir, options.trust_remote_code)
    max_len = min(target.max_len, speculation.max_model_len or target.max_len)
    if folder and method in ("", "draft_model", "eagle", "eagle3", *BLOCK_METHODS):
        method = _settle_method(method, name, folder)
    if speculation.num_speculative_tokens is None and method not in BLOCK_METHODS:
        raise StartupError(
            f"option speculative_config.num_speculative_tokens: method {method!r} needs it. Set it to the most drafts."
        )
    if method not in BUILT_IN_METHODS:
        head = _plugin_head(options, speculation, folder, target.spec)
    elif method == "mtp":
        head = _mtp_head(options, speculation, folder, target)
    elif folder and method != "draft_model":
        head = _published_head(options, speculation, method, folder, target.spec)
    else:
        head = None

    training = None
    if speculation.online_training:
        spec, training = resolve_trained_head(
            options, speculation, method, target, (folder, head) if folder and head else None
        )
        if head and head.folder:
            open_head_weights(head.spec, head.folder, *_META, ParallelState())
        head = HeadSource(spec, None)
    if head:
        # A head's own max_position_embeddings is only the length of its training texts, so it is not a limit.
        spec = replace(head.spec, blocks=replace(head.spec.blocks, max_positions=max_len))
        if encoding := speculation.draft_lm_head_quantization:
            spec = replace(spec, lm_head_scheme=SCHEMES_AT_START_UP[encoding])
        if head.folder:
            open_head_weights(spec, head.folder, *_META, ParallelState())
        return ResolvedDrafter(method, head=HeadSource(spec, head.folder), training=training)
    if speculation.lookup and not folder:
        raise StartupError(f"option speculative_config.lookup: {method!r} is no draft model or head. Remove it.")
    if speculation.uses_ratio_rule:
        raise StartupError(
            f"option speculative_config: the ratio rule ('standard' with 'probabilistic') needs a draft head, and "
            f"{method!r} passes on only token ids. Remove one of the two keys."
        )
    draft = _draft_model(options, speculation, folder, target.spec, tokenizer, max_len) if folder else None
    return ResolvedDrafter(method, draft=draft)


def _settle_method(given: str, name: str, folder: Path) -> str:
    settings = read_json(folder / "config.json")
    with reading_config_of(name):
        declared = declared_method(settings)
    if given and declared and given != declared:
        kind = f"{'a' if declared in BLOCK_METHODS else 'an'} {declared}"
        raise StartupError(f"{name} is {kind} head, not for method {given!r}. Set method to {declared!r}.")
    is_named_eagle = re.search(r"\beagle\b", Path(name).name, re.IGNORECASE) and settings.get("num_hidden_layers") == 1
    return given or declared or ("eagle" if is_named_eagle else "draft_model")


def _head_weights(options: Options, speculation: SpeculativeOptions, folder: Path | None) -> Path | None:
    if speculation.model is None or folder is None or options.load_format == "dummy":
        return None
    return fetch_checkpoint(speculation.model, speculation.revision, options.download_dir, folder, may_be_pickled=True)


def _mtp_head(
    options: Options, speculation: SpeculativeOptions, folder: Path | None, target: ModelSource
) -> HeadSource:
    name, owner, weights = speculation.model or options.model, target.spec, target.folder
    if folder and is_assistant(settings := read_json(folder / "config.json")):
        with reading_config_of(name):
            spec = describe_assistant(with_quantization(settings, folder), target.spec)
        return HeadSource(spec, _head_weights(options, speculation, folder))
    if folder and (name, speculation.revision or options.revision) != (options.model, options.revision):
        owner, weights = read_model(options, name, folder, {})[1], _head_weights(options, speculation, folder)
    with reading_config_of(name):
        return HeadSource(describe_mtp(owner, target.spec, speculation.depth), weights)


def _published_head(
    options: Options, speculation: SpeculativeOptions, method: str, folder: Path, target: ModelSpec
) -> HeadSource:
    settings, weights = read_json(folder / "config.json"), _head_weights(options, speculation, folder)
    tensors, name = Checkpoint(weights, *_META).names if weights else (), str(speculation.model)
    if method in BLOCK_METHODS and weights:
        fetch(name, speculation.revision, options.download_dir, [MASK_EMBEDDING_FILE])
    with reading_config_of(name):
        settings = with_quantization(settings, folder)
        if method not in BLOCK_METHODS:
            describe = describe_eagle if method == "eagle" else describe_eagle3
            return HeadSource(describe(settings, tensors, target), weights)
        depth, top_k = speculation.num_speculative_tokens, speculation.dspark_draft_topk
        spec = describe_block_head(settings, tensors, target, depth, top_k)
        spec = replace(spec, num_drafts=min(spec.num_drafts, MAX_SPECULATIVE_TOKENS))
        return HeadSource(with_mask_embedding(spec, weights) if weights else spec, weights)


def _plugin_head(
    options: Options, speculation: SpeculativeOptions, folder: Path | None, target: ModelSpec
) -> HeadSource | None:
    """None for a plug-in that drafts from token ids."""
    implementation = installed_plugins()[speculation.method]
    name = f"drafter {speculation.method!r} ({implementation})"
    try:
        plugin = resolve_name(implementation)
    except Exception as error:  # importing runs the plug-in's code
        raise StartupError(f"{name} cannot be imported ({first_line(error)}). Reinstall its package.") from error
    if not isinstance(plugin, type) or not issubclass(plugin, DraftHead | TokenDrafter):
        raise StartupError(f"{name} is no subclass of DraftHead or TokenDrafter. Correct its entry point.")
    if issubclass(plugin, TokenDrafter):
        if speculation.model or speculation.max_model_len or speculation.draft_sample_method == "probabilistic":
            raise StartupError(f"{name} has no use for model, max_model_len or 'probabilistic'. Remove it.")
        return None
    spec = describe_plugin(implementation, target)
    if head_shapes(spec) and not folder and options.load_format != "dummy":
        raise StartupError(f"{name} has weights. Name their folder in speculative_config.model.")
    return HeadSource(spec, _head_weights(options, speculation, folder))


def _draft_model(
    options: Options, speculation: SpeculativeOptions, folder: Path, target: ModelSpec, tokenizer: Any, max_len: int
) -> ModelSource:
    name = str(speculation.model)
    _, spec = read_model(options, name, folder, {})
    if spec.recurrent:
        raise StartupError(f"the draft model {name} has recurrent layers, which is not supported. Use method 'mtp'.")
    advice = "Choose a draft model that shares the target's tokenizer, or use method 'ngram'."
    if spec.vocab_size != target.vocab_size:
        raise StartupError(
            f"the draft model {name} has a vocabulary of {spec.vocab_size} tokens, and the target one of "
            f"{target.vocab_size}. {advice}"
        )
    has_tokenizer = any((folder / file).exists() for file in ("tokenizer.json", "tokenizer.model", "vocab.json"))
    if has_tokenizer and tokenizer is not None:
        # Added tokens are left out: a base model and its chat version often name the same spare ids differently.
        ours, theirs = (
            each.backend_tokenizer.get_vocab(with_added_tokens=False)
            for each in (tokenizer, load_tokenizer(options, name, speculation.revision))
        )
        if ours != theirs:
            raise StartupError(f"the draft model {name} has another vocabulary than the target. {advice}")
    draft_len = min(max_len, spec.max_positions)
    return ModelSource(spec, fetch_weights(options, name, speculation.revision, folder, spec), draft_len)
