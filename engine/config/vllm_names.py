"""vLLM's options that Outrider lacks. Those that only tune vLLM get a warning, and the others are refused."""

from typing import Any


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_TUNING_SWITCHES = _names(
    """aggregate_engine_logging allow_deprecated_quantization cudagraph_metrics dcp_q_replicate disable_cascade_attn
    disable_chunked_mm_input disable_custom_all_reduce disable_fastapi_docs disable_frontend_multiprocessing
    disable_hybrid_kv_cache_manager disable_log_requests disable_mm_preprocessor_cache
    disable_nccl_for_dp_synchronization disable_uvicorn_access_log enable_batch_sharded_sampling enable_chunked_prefill
    enable_cumem_allocator enable_dbo enable_ep_weight_filter enable_extensible_kv_cache
    enable_flash_late_interaction enable_flashinfer_autotune enable_hc_sp enable_layerwise_nvtx_tracing
    enable_log_deltas enable_log_requests enable_logging_iteration_details enable_mamba_cache_stochastic_rounding
    enable_mamba_shared_prefix_checkpoint enable_mfu_metrics enable_nccl_comm_suspend enable_offline_docs
    enable_prefill_hold enable_reasoning enable_request_id_headers enable_server_load_tracking enable_shm_tensor_arena
    fail_on_environ_validation jit_monitor_verbose kv_cache_metrics kv_sharing_fast_prefill language_model_only
    log_error_stack long_prefill_token_threshold_adaptive numa_bind ray_workers_use_nsight release_weight_page_cache
    scheduler_reserve_full_isl shuffle_safetensors_files skip_mm_profiling swa_bounded_replay use_fp64_gumbel
    use_replayssm use_tqdm_on_load"""
)
TUNING_LISTS = _names("cuda_graph_sizes cudagraph_capture_sizes ignore_patterns numa_bind_cpus numa_bind_nodes")
TUNING = (_TUNING_SWITCHES | TUNING_LISTS) | _names(
    """additional_config all2all_timeout_seconds api_server_count async_scheduling_depth
    attention_backend attention_config cache_aware_admission_threshold cache_aware_admission_window compilation_config
    cp_kv_cache_interleave_size cpu_distributed_timeout_seconds data_parallel_address data_parallel_backend
    data_parallel_coordinator_startup_timeout_seconds data_parallel_rpc_port dbo_decode_token_threshold
    dbo_prefill_token_threshold dbo_schedule dcp_comm_backend dcp_kv_cache_interleave_size
    disable_access_log_for_endpoints distributed_executor_backend distributed_timeout_seconds dp_sync_interval
    encoder_cache_size expert_placement_strategy gdn_prefill_backend guided_decoding_backend ir_op_priority
    jit_monitor_mode kda_decode_backend kda_prefill_backend kernel_config kv_cache_metrics_sample limit_mm_per_prompt
    linear_backend long_prefill_token_threshold mamba_backend mamba_block_size mamba_cache_dtype mamba_cache_mode
    mamba_cache_philox_rounds mamba_prefill_backend mamba_ssm_cache_dtype mamba_ssu_algorithm master_addr master_port
    max_async_kv_loads_per_step max_cudagraph_capture_size max_log_len max_long_partial_prefills
    max_num_inflight_kv_loads max_num_partial_prefills max_num_scheduled_tokens max_parallel_loading_workers
    max_seq_len_to_capture media_io_kwargs mm_encoder_attn_backend mm_encoder_tp_mode mm_processor_cache_gb
    mm_processor_cache_type mm_processor_kwargs mm_shm_cache_max_object_size_mb model_loader_extra_config moe_backend
    monokernel num_scheduler_steps optimization_level performance_mode pp_microbatch_min_tokens prefill_hold_max_wait
    prefill_hold_ttft_weight prefill_schedule_interval prefix_cache_retention_interval prefix_caching_hash_algo
    prefix_match_unit pt_load_map_location renderer_num_workers replayssm_buffer_len safetensors_load_strategy
    safetensors_prefetch_block_size safetensors_prefetch_num_threads show_hidden_metrics_for_version
    sparse_indexer_topk_backend stream_interval swap_space ubatch_size uvicorn_log_level watermark"""
)
# The same inside JSON options. A drafter's placement and kernels change no answer.
TUNING_KEYS = {
    "speculative_config": _names(
        """attention_backend disable_by_batch_size disable_padded_drafter_batch draft_enable_eplb draft_load_config
        draft_tensor_parallel_size enforce_eager index_share_for_mtp_iteration moe_backend
        prefill_skip_draft_verification suffix_decoding_corpus_tokens use_local_argmax_reduction"""
    ),
    "eplb_config": _names(
        "communicator draft_num_redundant_experts initial_placement log_balancedness_interval policy use_async"
    ),
    "kv_events_config": _names("max_queue_size"),
    "structured_outputs_config": _names("backend disable_fallback"),
}

_UNSUPPORTED_SWITCHES = _names(
    """calculate_kv_scales data_parallel_external_lb data_parallel_hybrid_lb data_parallel_multi_port_external_lb
    disable_sliding_window enable_fault_tolerance enable_force_include_usage enable_log_outputs
    enable_lora enable_mm_embeds enable_per_request_metrics enable_prompt_embeds enable_prompt_token_ids
    enable_return_routed_experts enable_sleep_mode enable_ssl_refresh enable_tokenizer_info_endpoint
    exclude_tools_when_tool_choice_none fully_sharded_loras grpc headless return_sampling_mask
    return_tokens_as_token_ids skip_tokenizer_init trust_request_chat_template"""
)
VLLM_SWITCHES = _TUNING_SWITCHES | _UNSUPPORTED_SWITCHES

_HINTS = {
    "There is no context parallelism.": "decode_context_parallel_size prefill_context_parallel_size",
    "There is no command for each host: `serve run` spreads the ranks over a Ray cluster.": """
        data_parallel_external_lb data_parallel_hybrid_lb data_parallel_multi_port_external_lb data_parallel_rank
        data_parallel_size_local data_parallel_start_rank headless nnodes node_rank""",
    "There is no LoRA: merge the adapter into the model.": """
        enable_lora fully_sharded_loras lora_dtype lora_modules lora_target_modules max_cpu_loras max_lora_rank
        max_loras""",
    "There is no offloading to the CPU.": """
        cpu_offload_gb cpu_offload_params kv_offloading_backend kv_offloading_size offload_backend offload_params""",
    "An FP8 cache covers all layers, at fixed scales.": "calculate_kv_scales kv_cache_dtype_skip_layers",
    "There are no parser plug-ins: name a built-in parser.": "reasoning_parser_plugin tool_parser_plugin",
    "Only text is served.": "allowed_local_media_path allowed_media_domains enable_mm_embeds",
    "Only generation is served.": "convert pooler_config runner task",
    "Set the variable HF_TOKEN.": "hf_token",
    "Set the variable CUDA_VISIBLE_DEVICES.": "device_ids",
    "Recovery is always on: see watchdog_config.": "enable_fault_tolerance fault_tolerance_config",
}
HINTS = {name: hint for hint, names in _HINTS.items() for name in names.split()}

# Each with the values that mean "off".
UNSUPPORTED_OPTIONS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(HINTS, ()),
    **dict.fromkeys(
        _names(
            """code_revision collect_detailed_traces custom_histogram_buckets grpc_port hf_config_path
            io_processor_plugin logging_config logits_processors masked_token_ids max_num_active_seqs
            max_tokenize_tokens middleware otlp_traces_endpoint profiler_config quantization_config
            reasoning_effort_map root_path scheduler_cls ssl_ciphers tool_server tool_strict_level uds watermark_config
            weight_transfer_config worker_cls worker_extension_cls"""
        ),
        (),
    ),
    **dict.fromkeys(_UNSUPPORTED_SWITCHES, (False,)),
    **dict.fromkeys(("decode_context_parallel_size", "prefill_context_parallel_size"), (1,)),
    **dict.fromkeys(("cpu_offload_gb", "data_parallel_start_rank", "node_rank", "sse_keep_alive_interval"), (0,)),
    **dict.fromkeys(("runner", "task"), ("auto", "generate")),
    "config_format": ("auto", "hf"),
    "convert": ("auto", "none"),
    "model_impl": ("auto", "vllm"),
    "nnodes": (1,),
    "response_role": ("assistant",),
}

# The values of `quantization`, and the `quant_method`s that a checkpoint may have under each. vLLM's other names for a
# method choose its kernel.
QUANT_METHODS = {
    "fp8": ("fp8",),
    "compressed-tensors": ("compressed-tensors", "fp8"),
    **dict.fromkeys(("awq", "awq_marlin", "auto_awq"), ("awq",)),
    **dict.fromkeys(("gptq", "gptq_marlin", "auto_gptq"), ("gptq",)),
    **dict.fromkeys(("mxfp4", "gpt_oss_mxfp4"), ("mxfp4",)),
    "moe_wna16": ("awq", "gptq"),
    **dict.fromkeys(("modelopt", "modelopt_fp4", "modelopt_mixed"), ("modelopt",)),
}
