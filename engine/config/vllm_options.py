"""vLLM's options that Outrider lacks. Those that only tune vLLM get a warning, and the others are refused."""

import logging
import re
from typing import Any

from .schema import FieldError

logger = logging.getLogger(__name__)

TUNING_SWITCHES = frozenset(
    """aggregate_engine_logging cudagraph_metrics disable_cascade_attn disable_custom_all_reduce disable_fastapi_docs
    disable_frontend_multiprocessing disable_hybrid_kv_cache_manager disable_log_requests
    disable_nccl_for_dp_synchronization disable_uvicorn_access_log enable_chunked_prefill enable_cumem_allocator
    enable_dbo enable_ep_weight_filter enable_eplb enable_flashinfer_autotune enable_log_requests enable_mfu_metrics
    enable_request_id_headers enable_server_load_tracking kv_cache_metrics language_model_only log_error_stack numa_bind
    scheduler_reserve_full_isl skip_mm_profiling use_fp64_gumbel use_tqdm_on_load""".split()  # noqa: SIM905
)
TUNING_LISTS = frozenset({"cuda_graph_sizes", "cudagraph_capture_sizes", "ignore_patterns"})
_TUNING = (TUNING_SWITCHES | TUNING_LISTS).union(
    """all2all_backend api_server_count attention_backend attention_config compilation_config data_parallel_backend
    data_parallel_rpc_port dbo_decode_token_threshold dbo_prefill_token_threshold disable_access_log_for_endpoints
    distributed_executor_backend distributed_timeout_seconds eplb_config expert_placement_strategy
    guided_decoding_backend kernel_config limit_mm_per_prompt linear_backend long_prefill_token_threshold
    max_cudagraph_capture_size max_log_len max_num_partial_prefills max_parallel_loading_workers max_seq_len_to_capture
    mm_encoder_tp_mode mm_processor_cache_gb mm_processor_cache_type model_loader_extra_config moe_backend
    num_scheduler_steps optimization_level performance_mode prefix_caching_hash_algo renderer_num_workers
    safetensors_load_strategy stream_interval swap_space ubatch_size uvicorn_log_level""".split()  # noqa: SIM905
)
# Each with the values that ask for nothing.
UNBUILT_OPTIONS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("pipeline_parallel_size", "decode_context_parallel_size", "prefill_context_parallel_size"), (1,)),
    **dict.fromkeys(("kv_cache_dtype", "convert"), ("auto",)),
    "config_format": ("auto", "hf"),
    **dict.fromkeys(("runner", "task"), ("auto", "generate")),
    **dict.fromkeys(("cpu_offload_gb", "node_rank"), (0,)),
    "nnodes": (1,),
    "model_impl": ("auto", "vllm"),
    "response_role": ("assistant",),
    **dict.fromkeys(
        """disable_sliding_window enable_force_include_usage enable_log_outputs enable_lora
        enable_prompt_embeds enable_sleep_mode exclude_tools_when_tool_choice_none headless return_tokens_as_token_ids
        skip_tokenizer_init trust_request_chat_template""".split(),  # noqa: SIM905
        (False,),
    ),
    **dict.fromkeys(
        """code_revision data_parallel_address data_parallel_rank data_parallel_size_local hf_token
        kv_cache_memory_bytes kv_events_config kv_offloading_size logits_processors middleware otlp_traces_endpoint
        reasoning_parser_plugin root_path ssl_certfile ssl_keyfile structured_outputs_config
        tool_parser_plugin tool_server uds""".split(),  # noqa: SIM905
        (),
    ),
}
_SPECULATION_KEYS = {"spec_method": "method", "spec_model": "model", "spec_tokens": "num_speculative_tokens"}
_SHORT_NUMBER = re.compile(r"(\d{1,9}(?:\.\d{1,9})?)([kKmM])")
_FACTORS = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}


def respell_vllm_options(given: dict[str, Any]) -> dict[str, Any]:
    if ignored := sorted(_TUNING.intersection(given)):
        logger.warning("These options only tune vLLM's insides, and have no effect here: %s.", ", ".join(ignored))
    kept = {name: value for name, value in given.items() if name not in _TUNING and name not in _SPECULATION_KEYS}
    if speculation := {key: given[name] for name, key in _SPECULATION_KEYS.items() if given.get(name) is not None}:
        if kept.get("speculative_config") is not None:
            raise FieldError("speculative_config", f"cannot be combined with {', '.join(_SPECULATION_KEYS)}.")
        kept["speculative_config"] = speculation
    for name in ("max_model_len", "max_num_batched_tokens", "max_num_queued_tokens"):
        if short := _SHORT_NUMBER.fullmatch(str(kept.get(name))):
            kept[name] = int(float(short[1]) * _FACTORS[short[2]])
    return kept
