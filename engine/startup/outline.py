"""Resolves the options against the models' config files alone, and collects every problem.

`outrider check` stops here.
"""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ...models.errors import StartupError
from ...models.parallel.sharding import check_sharding
from ...models.parallel.stages import check_partition, stage_starts
from ...models.spec import ModelSpec
from ...models.weights.quantization import FP8_AT_START_UP
from ..config.capture import describe_capture
from ..config.engine_config import DEFAULT_NUM_SEQS, EngineConfig, ModelSource
from ..config.options import AUTO_LEN, Options
from ..config.parallel import TARGET, ActorId
from ..config.training import BATCH_SHAPES, TrainingOptions
from ..config.validation.problems import Problems
from ..config.vllm_names import QUANT_METHODS
from ..training.sizes import buffer_rows
from .drafters import ResolvedDrafter, resolve_drafter
from .generation_config import read_generation_defaults
from .hub import read_json
from .memory_estimate import Hardware, MemoryEstimate
from .partition import choose_partition
from .sources import read_model

logger = logging.getLogger(__name__)

_MIN_DEFAULT_NUM_SEQS = 16
# The share of a GPU that is planned with, since a start may find a little less than the estimate.
_SURE_SHARE = 0.97


def outline(options: Options, folder: Path, hardware: Hardware, problems: Problems) -> EngineConfig | None:
    """A config without weights or tokenizer, for the model whose config.json is in `folder`.

    Problems go into `problems`. It returns None if the memory cannot be estimated. With max_model_len "auto", the
    length is the model's limit.
    """
    read = None
    with problems.recording():
        read = read_model(options, options.model, folder, options.hf_overrides)
    with problems.recording():
        read_generation_defaults(options, folder)
    if read is None:
        return None
    model_config, spec = read
    on_gpu, capture = hardware.device == "cuda", None
    spec, dtype = _with_quantization(options, spec, problems), _choose_dtype(options, model_config, spec, on_gpu)
    target = ModelSource(spec, None, _max_len(options, spec, problems))
    if (
        "fp8" in (options.kv_cache_dtype, getattr(options.speculative_config, "kv_cache_dtype", None))
        and not hardware.has_fp8_cache
    ):
        problems.add("kv_cache_dtype 'fp8' needs a GPU of compute capability 8.9 or later. Remove it.")
    if requested := options.save_hidden_states_config:
        with problems.recording():
            capture = describe_capture(requested, options.model, dtype, spec.hidden_size, len(spec.layers))
    can_shard = _check_layout(options, spec, problems)
    # If the drafter has a problem, the memory is estimated without it.
    drafter = ResolvedDrafter(defaults={"num_speculative_tokens": _given_depth(options)})
    with problems.recording():
        drafter = _outline_drafter(options, target, can_shard)
    for source, owner in ((target, "the model's"), (drafter.draft, "the draft model's")):
        if source:
            with problems.recording():
                source.spec.check_dtype(dtype, owner)
    if drafter.head and drafter.head.spec.lm_head_scheme and not (on_gpu and dtype != "float32"):
        problems.add("option speculative_config.draft_lm_head_quantization: needs a GPU and 16 bits. Remove it.")
    specs = [spec, drafter.head and drafter.head.spec.blocks, drafter.draft and drafter.draft.spec]
    encodings = {name for each in specs if each and each.quantization for name in each.quantization.encodings}
    if encodings and not (on_gpu and dtype != "float32"):
        names = " and ".join(sorted(map(str.upper, encodings)))
        logger.warning("%s weights are widened to %s: they stay packed only on a GPU, in 16 bits.", names, dtype)
    if not can_shard:
        return None
    max_batch_rows = options.max_num_batched_tokens or (8192 if on_gpu else 1024)
    run_ahead = on_gpu if options.async_scheduling is None else options.async_scheduling
    config = EngineConfig(
        options=options,
        target=target,
        caches_prefixes=options.enable_prefix_caching is not False,
        draft=drafter.draft,
        device=hardware.device,
        dtype=dtype,
        max_batch_rows=max_batch_rows,
        steps_in_flight=options.pipeline_parallel_size + run_ahead,
        graph_sizes=(),
        eos_token_ids=_declared_eos(folder, model_config),
        tokenizer_json="",
        draft_method=drafter.method,
        head=drafter.head,
        speculation_defaults=drafter.defaults,
        capture=capture,
        training=drafter.training,
    )
    if config.training:
        _check_training(config, config.training.options, problems)
    with problems.recording():
        config = replace(config, pp_partition=choose_partition(config))
    if config.layout.pp_size > 1 and not config.pp_partition:
        return None
    return config.with_default_num_seqs(_fitting_num_seqs(config, hardware))


def _check_training(config: EngineConfig, training: TrainingOptions, problems: Problems) -> None:
    name, least_rows = "option speculative_config.online_training", BATCH_SHAPES[config.device].num_rows
    if training.dedicated_gpu and config.device != "cuda":
        problems.add(f"{name}.dedicated_gpu: the model runs on no GPU. Remove it.")
    if (rows := buffer_rows(config)) < least_rows:
        problems.add(f"{name}.buffer_gib: holds {rows} tokens, and a training step takes {least_rows}. Raise it.")


def _given_depth(options: Options) -> int:
    return (options.speculative_config and options.speculative_config.num_speculative_tokens) or 1


def _fitting_num_seqs(config: EngineConfig, hardware: Hardware) -> int:
    """Each request's recurrent state is allocated at start-up, so too many leave no room for one long request's KV."""
    count = DEFAULT_NUM_SEQS
    if config.options.max_num_seqs or not (config.target.spec.recurrent and config.device == "cuda"):
        return count
    sure_bytes = int(_SURE_SHARE * hardware.total_bytes)
    while sure_bytes and count > _MIN_DEFAULT_NUM_SEQS:
        with suppress(StartupError):
            MemoryEstimate(config.with_default_num_seqs(count), hardware._replace(total_bytes=sure_bytes)).num_blocks()
            break
        count //= 2
    if count < DEFAULT_NUM_SEQS:
        logger.warning(
            "max_num_seqs is %d, since more recurrent states would leave too little for the KV cache.", count
        )
    return count


def with_fitting_length(config: EngineConfig, hardware: Hardware) -> EngineConfig:
    if config.options.max_model_len != AUTO_LEN:
        return config
    return config.with_max_len(MemoryEstimate(config, hardware).longest_fit())


def _max_len(options: Options, spec: ModelSpec, problems: Problems) -> int:
    requested = options.max_model_len or AUTO_LEN
    if requested > spec.max_positions and "hf_overrides" not in problems.dropped:
        problems.add(
            f"max_model_len is {requested}, but {options.model} has {spec.max_positions} positions. "
            "Lower it, or give the model a RoPE scaling through hf_overrides."
        )
    if requested == AUTO_LEN and spec.long_rope:
        # As in vLLM: a greater length takes the long factors, with which short texts are worse.
        requested = spec.long_rope.original_max_positions
    return spec.max_positions if requested == AUTO_LEN else min(requested, spec.max_positions)


def _with_quantization(options: Options, spec: ModelSpec, problems: Problems) -> ModelSpec:
    requested, stored = options.quantization, spec.quantization
    if not requested:
        return spec
    if stored is None:
        if requested != "fp8":
            problems.add(
                f"quantization is {requested!r}, but {options.model} is unquantised. Remove it, or set it to 'fp8' to "
                "quantise at start-up."
            )
        with problems.recording():
            return replace(spec, quantization=FP8_AT_START_UP)
        return spec
    if stored.method not in QUANT_METHODS[requested] and stored.encodings != [requested]:
        problems.add(
            f"quantization is {requested!r}, but {options.model} is quantised by the quant_method {stored.method!r}. "
            "Remove it."
        )
    return spec


def _check_layout(options: Options, spec: ModelSpec, problems: Problems) -> bool:
    """Whether the model can be sharded as asked."""
    if options.enable_expert_parallel and spec.experts is None:
        problems.add(f"enable_expert_parallel is set, but {options.model} has no experts. Remove it.")
    with problems.recording():
        stage_starts(spec, options.pipeline_parallel_size)
        if options.pp_layer_partition:
            check_partition(spec, options.pp_layer_partition)
        check_sharding(spec, options.layout.shard(ActorId(TARGET)), "the model's")
        if spec.experts and spec.experts.count < (most := options.at_largest.layout.ep_size):
            raise StartupError(
                f"elastic_ep_max_dp_size would spread the model's {spec.experts.count} experts over {most} ranks. "
                "Lower it."
            )
        return True
    return False


def _outline_drafter(options: Options, target: ModelSource, checks_sharding: bool) -> ResolvedDrafter:
    drafter = resolve_drafter(options.model_copy(update={"load_format": "dummy"}), target, None)
    # An MTP head would only repeat the target's problem.
    if (head := drafter.head) and (checks_sharding or drafter.method != "mtp"):
        shard = options.layout.shard(ActorId(TARGET))
        check_sharding(head.spec.blocks, shard, "the draft head's", head.spec.vocab_size)
    return drafter


def _choose_dtype(options: Options, model_config: Any, spec: ModelSpec, on_gpu: bool) -> str:
    for requested in (options.dtype, options.kv_cache_dtype):
        if requested not in ("auto", "fp8"):
            return requested
    if not on_gpu:
        return "float32"
    return "float16" if model_config.dtype == torch.float16 and not spec.overflows_float16 else "bfloat16"


def _declared_eos(folder: Path, model_config: Any) -> frozenset[int]:
    path = folder / "generation_config.json"
    declared = (read_json(path) if path.exists() else {}).get("eos_token_id", model_config.eos_token_id)
    return frozenset(token for token in (declared if isinstance(declared, list) else [declared]) if token is not None)
