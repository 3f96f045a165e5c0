"""Reads the models' descriptions and settles every default. What can fail before a weight is read fails here."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ...kernels import fp8
from ...models.errors import StartupError
from ...models.sharding import check_cut
from ...models.spec import Fp8Spec, ModelSpec
from ..layout import TARGET, Seat
from ..text.prompts import PromptEncoder
from ..text.reasoning import find_markers, keep_markers_in_text
from ..text.tools.formats import FORMATS
from ..transfer.profiles import make_profile
from .capture import describe_capture
from .drafters import resolve_drafter
from .generation import read_generation_defaults
from .hub import fetch_description, read_json
from .options import Options
from .resolved import MAX_GRAPH_ROWS, EngineConfig, ModelSource
from .revisions import Commits, find_commits
from .sources import fetch_weights, read_model

logger = logging.getLogger(__name__)

_GRAPH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, *range(64, 256, 32), *range(256, MAX_GRAPH_ROWS + 1, 64))


def resolve(options: Options, commits: Commits | None = None) -> EngineConfig:
    """`commits` are those that another host has found."""
    if options.device == "cuda" and not torch.cuda.is_available():
        raise StartupError("device is 'cuda', but torch sees no GPU. Install a CUDA build of torch, or use 'cpu'.")
    if options.kv_transfer_config:
        options.kv_transfer_config.require_library()
    on_gpu = options.device != "cpu" and torch.cuda.is_available()
    commits = commits or find_commits(options)
    given, options = options, commits.pin(options)
    folder = fetch_description(options.model, options.revision, options.download_dir, options.trust_remote_code)
    model_config, spec = read_model(options, options.model, folder, options.hf_overrides)
    max_len = options.max_model_len or spec.max_positions
    if max_len > spec.max_positions:
        raise StartupError(
            f"max_model_len is {max_len}, but {options.model} has {spec.max_positions} positions. "
            "Lower it, or give the model a RoPE scaling through hf_overrides."
        )
    if options.enable_expert_parallel and spec.experts is None:
        raise StartupError(f"enable_expert_parallel is set, but {options.model} has no experts. Remove it.")
    spec = _with_quantization(options, spec)
    if spec.recurrent:
        _check_recurrent(options)
    shard = options.layout.shard(Seat(TARGET))
    check_cut(spec, shard, "the model's")
    dtype, capture = _choose_dtype(options, model_config, on_gpu), None
    if asked := options.save_hidden_states_config:
        capture = describe_capture(asked, options.model, dtype, spec.hidden_size, len(spec.layers))
    tokenizer = PromptEncoder(options).tokenizer
    speculation = options.speculative_config

    max_batch_rows = options.max_num_batched_tokens or (8192 if on_gpu else 1024)
    depth = speculation.num_speculative_tokens if speculation else 0
    most_graph_rows = min(max_batch_rows, options.max_num_seqs * (depth + 1), MAX_GRAPH_ROWS)
    graph_sizes = (*(size for size in _GRAPH_SIZES if size < most_graph_rows), most_graph_rows)
    run_ahead = on_gpu if options.async_scheduling is None else options.async_scheduling
    markers = find_markers(options, tokenizer.backend_tokenizer, spec.vocab_size)
    tool_markers = FORMATS[options.tool_call_parser].markers if options.tool_call_parser else []
    defaults = read_generation_defaults(options, folder)
    target = ModelSource(spec, fetch_weights(options, options.model, options.revision, folder, spec), max_len)
    drafter = resolve_drafter(options, target, tokenizer)
    if head := drafter.head:
        check_cut(head.spec.blocks, shard, "the draft head's", head.spec.eagle.vocab_size if head.spec.eagle else None)
    has_fp8 = spec.fp8 or (head and head.spec.blocks.fp8) or (drafter.draft and drafter.draft.spec.fp8)
    if has_fp8 and not fp8.multiplies_fp8(torch.device("cuda" if on_gpu else "cpu"), getattr(torch, dtype)):
        logger.warning("FP8 weights are widened to %s: they save memory and time only on Hopper, in 16 bits.", dtype)
    config = EngineConfig(
        options=given,
        commits=commits,
        target=target,
        caches_prefixes=options.enable_prefix_caching is not False and not spec.recurrent,
        draft=drafter.draft,
        device="cuda" if on_gpu else "cpu",
        dtype=dtype,
        max_batch_rows=max_batch_rows,
        steps_in_flight=2 if run_ahead else 1,
        graph_sizes=graph_sizes if on_gpu and not options.enforce_eager else (),
        eos_token_ids=_eos_token_ids(folder, model_config, tokenizer),
        tokenizer_json=keep_markers_in_text(tokenizer.backend_tokenizer.to_str(), markers, tool_markers),
        sampling_defaults=defaults.sampling,
        default_max_tokens=defaults.max_tokens,
        most_output_tokens=defaults.max_tokens if defaults.is_limit else None,
        thinking_markers=markers,
        draft_method=drafter.method,
        head=drafter.head,
        capture=capture,
    )
    return replace(config, profile=make_profile(config)) if options.kv_transfer_config else config


def _with_quantization(options: Options, spec: ModelSpec) -> ModelSpec:
    if spec.fp8 or not options.quantization:
        return spec
    if options.quantization != "fp8":
        raise StartupError(
            f"quantization is {options.quantization!r}, but {options.model} is unquantised. Remove it, or set it to "
            "'fp8' to quantise at start-up."
        )
    return replace(spec, fp8=Fp8Spec(None, is_stored=False))


def _check_recurrent(options: Options) -> None:
    """The prefix cache and transfers hand over blocks, and a recurrent state lies in none."""
    for name in ("enable_prefix_caching", "kv_transfer_config"):
        if getattr(options, name):
            raise StartupError(f"{name} is not supported for {options.model}, which has recurrent layers. Remove it.")
    if options.enable_prefix_caching is None:
        logger.warning("Prefix caching is off, because the model has recurrent layers.")


def _choose_dtype(options: Options, model_config: Any, on_gpu: bool) -> str:
    if options.dtype != "auto":
        return options.dtype
    if not on_gpu:
        return "float32"
    return "float16" if model_config.dtype == torch.float16 else "bfloat16"


def _eos_token_ids(folder: Path, model_config: Any, tokenizer: Any) -> frozenset[int]:
    path = folder / "generation_config.json"
    declared = (read_json(path) if path.exists() else {}).get("eos_token_id", model_config.eos_token_id)
    candidates = [*(declared if isinstance(declared, list) else [declared]), tokenizer.eos_token_id]
    return frozenset(token for token in candidates if token is not None)
