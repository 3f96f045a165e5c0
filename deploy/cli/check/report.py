"""A plan as the figures of `--json`, and as text."""

from typing import Any

from ....engine.startup.kv_cache_size import GPU_RESERVE_BYTES
from .plan import GIB, Plan

# Small models would round to nothing at a fixed number of places.
_DIGITS = 6


def _gib(size_bytes: float) -> float:
    return float(f"{size_bytes / GIB:.{_DIGITS}g}")


def figures(plan: Plan) -> dict[str, Any]:
    config, (rank, *beside) = plan.config, plan.forecast.fullest()
    # Under PP they share the last stage's GPU, which need not be the fullest.
    draft, trainer = (each if each in beside else None for each in (plan.forecast.draft, plan.forecast.trainer))
    layout, block_size, on_gpu = config.layout, config.options.block_size, config.device == "cuda"
    loads = [rank, draft] if draft else [rank]
    token_bytes = sum(each.sizes.block_bytes for each in loads) // block_size
    group_tokens = plan.num_blocks and config.cache.capacity_tokens(plan.num_blocks, config.max_model_len)
    pool_bytes = (plan.num_blocks or 0) * block_size * token_bytes
    return {
        "model": config.options.model,
        "device": config.device,
        "device_memory_gib": _gib(plan.hardware.total_bytes) or None,
        "dtype": config.dtype,
        "quantization": "+".join(quantization.encodings) if (quantization := config.target.spec.quantization) else None,
        "max_model_len": config.max_model_len,
        "max_num_seqs": config.max_requests,
        "prefix_caching": config.caches_prefixes,
        "drafter": config.draft_method or None,
        "num_speculative_tokens": config.num_speculative_tokens,
        "tensor_parallel_size": layout.tp_size,
        "pipeline_parallel_size": layout.pp_size,
        "pp_layer_partition": list(config.pp_partition) or None,
        "data_parallel_size": layout.dp_size,
        "expert_parallel_size": layout.ep_size,
        "num_ranks": layout.num_ranks,
        "weights_gib_per_rank": _gib(rank.sizes.weight_bytes),
        "draft_model_gib": _gib(draft.sizes.weight_bytes if draft else 0),
        "trainer_gib": _gib(trainer.fixed_bytes if trainer else 0),
        "recurrent_state_gib_per_rank": _gib(rank.sizes.state_bytes),
        "activations_gib_per_rank": _gib(sum(each.working_bytes for each in loads)),
        "reserved_gib_per_rank": _gib(GPU_RESERVE_BYTES * len(loads) + rank.collective_bytes if on_gpu else 0),
        "kv_bytes_per_token_per_rank": pool_bytes // group_tokens if group_tokens else token_bytes,
        "kv_cache_gib_per_rank": group_tokens and _gib(pool_bytes),
        "kv_cache_tokens_per_group": group_tokens,
        "kv_cache_tokens": group_tokens and group_tokens * layout.dp_size,
    }


def as_text(known: dict[str, Any]) -> str:
    size, ranks = known["device_memory_gib"], known["num_ranks"]
    place = f"{ranks} {'GPUs' if ranks > 1 else 'GPU'}" if known["device"] == "cuda" else "this machine's CPU"
    drafter = f"{known['drafter']}, up to {known['num_speculative_tokens']} drafts" if known["drafter"] else "none"
    sizes = "TP {}, DP {}, EP {}".format(*(known[f"{kind}_parallel_size"] for kind in ("tensor", "data", "expert")))
    if partition := known["pp_layer_partition"]:
        sizes += f", PP {len(partition)} ({' + '.join(map(str, partition))} layers)"
    encodings = (known["quantization"] or "").upper().replace("+", " and ")
    lines = {
        "model": f"{known['model']}, in {known['dtype']}" + (f" with {encodings} weights" if encodings else ""),
        "layout": f"{sizes} on {place}" + (f" of {size:.4g} GiB" if size else ""),
        "drafter": drafter,
        "max_model_len": f"{known['max_model_len']:,} tokens",
        "max_num_seqs": f"{known['max_num_seqs']:,}",
        "prefix caching": "on" if known["prefix_caching"] else "off",
    }
    parts = {
        "weights": (known["weights_gib_per_rank"], "a rank"),
        "draft model": (known["draft_model_gib"], "on each group's first rank"),
        "trainer": (known["trainer_gib"], "beside the first rank, estimated"),
        "recurrent state": (known["recurrent_state_gib_per_rank"], "a rank"),
        "activations": (known["activations_gib_per_rank"], "a rank, estimated"),
        "CUDA and NCCL": (known["reserved_gib_per_rank"], "a rank, reserved"),
        "KV cache": (known["kv_cache_gib_per_rank"], "a rank"),
    }
    lines |= {name: f"{value:.4g} GiB {whose}" for name, (value, whose) in parts.items() if value}
    lines["KV a token"] = f"{known['kv_bytes_per_token_per_rank'] / 1024:.4g} KiB a rank"
    if tokens := known["kv_cache_tokens"]:
        num_longest = known["kv_cache_tokens_per_group"] // known["max_model_len"] * known["data_parallel_size"]
        lines["KV capacity"] = f"{tokens:,} tokens, or {num_longest:,} of the longest requests"
    return "\n".join(f"{name:17}{value}" for name, value in lines.items())
