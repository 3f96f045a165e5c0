"""Turns options into an `EngineConfig`: fetches the files and fills in every default.

Whatever can fail before a weight is read fails here.
"""

from dataclasses import replace
from pathlib import Path

import torch

from ...models.cache_scales import read_cache_scales
from ..config.commits import Commits
from ..config.engine_config import EngineConfig
from ..config.options import Options
from ..config.tool_parsers import TOOL_PARSERS
from ..config.validation.problems import Problems
from ..text.harmony.checks import check_harmony
from ..text.prompts import PromptEncoder
from ..text.reasoning import find_markers, keep_markers_in_text
from ..text.vocabulary import describe_within
from ..transfer.profiles import make_profile
from .drafters import has_own_head, resolve_drafter
from .generation_config import read_generation_defaults
from .hub import fetch_description, find_commits
from .memory_estimate import Hardware
from .outline import outline, with_fitting_length
from .preflight import check_without_model
from .sources import fetch_weights


def resolve(options: Options, commits: Commits | None = None) -> EngineConfig:
    """`commits` are those that another host has resolved."""
    problems = Problems()
    if options.device == "cuda" and not torch.cuda.is_available():
        problems.add("device is 'cuda', but torch sees no GPU. Install a CUDA build of torch, or use 'cpu'.")
    check_without_model(options, problems)
    problems.raise_if_any()
    hardware = Hardware.here("cuda" if options.device != "cpu" and torch.cuda.is_available() else "cpu")
    commits = commits or find_commits(options)
    pinned = commits.pin(options)
    folder = fetch_description(pinned.model, pinned.revision, pinned.download_dir, pinned.trust_remote_code)
    config = outline(pinned, folder, hardware, problems)
    if config is None or problems.found:
        raise problems.error()
    # Only now is it known whether a draft head has an embedding of its own.
    config = with_fitting_length(_with_files(config, folder), hardware)
    config = replace(config, options=options, commits=commits)
    return replace(config, profile=make_profile(config)) if options.kv_transfer_config else config


def _with_files(config: EngineConfig, folder: Path) -> EngineConfig:
    """Adds to an outline all that needs the tokenizer or the weights."""
    options, spec = config.options, config.target.spec
    encoder = PromptEncoder(options)
    tokenizer, harmony = encoder.tokenizer, encoder.harmony
    check_harmony(options, encoder, spec.vocab_size)
    markers = find_markers(options, tokenizer.backend_tokenizer, spec.vocab_size)
    tool_markers = TOOL_PARSERS[options.tool_call_parser].markers if options.tool_call_parser else []
    described = describe_within(tokenizer.backend_tokenizer, spec.vocab_size)
    defaults = read_generation_defaults(options, folder)
    target = replace(config.target, folder=fetch_weights(options, options.model, options.revision, folder, spec))
    if config.has_fp8_cache:
        target = replace(target, cache_scales=read_cache_scales(spec, target.folder))
    drafter = resolve_drafter(options, target, tokenizer)
    return replace(
        config,
        target=target,
        draft=drafter.draft,
        head=drafter.head,
        training=drafter.training,
        draft_method=drafter.method,
        speculation_defaults=drafter.defaults,
        has_unused_head=bool(not options.speculative_config and target.folder and has_own_head(target)),
        eos_token_ids=config.eos_token_ids
        | ({tokenizer.eos_token_id, *(harmony.stop_ids if harmony else ())} - {None}),
        tokenizer_json=keep_markers_in_text(described, markers, tool_markers),
        tokenizer_folder=fetch_description(*options.tokenizer_source, options.download_dir, options.trust_remote_code),
        sampling_defaults=defaults.sampling,
        default_max_tokens=defaults.max_tokens,
        max_output_tokens=defaults.max_tokens if defaults.is_limit else None,
        thinking_markers=harmony.markers if harmony else markers,
    )
