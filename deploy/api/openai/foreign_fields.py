"""Request fields of OpenAI, vLLM and SGLang that we do not support: which are refused, and which ignored."""

from typing import Any

# These would change the result. Each has the values that mean "off".
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "truncation_side": ("left",),
    "separate_reasoning": (True,),
    "top_a": (0,),
    "logits_processors": ([],),
    **dict.fromkeys(("use_beam_search", "watermarking", "no_stop_trim"), (False,)),
    **dict.fromkeys(("return_tokens_as_token_ids", "return_token_offsets", "return_prompt_text"), (False,)),
    **dict.fromkeys(("return_weight_versions", "enable_response_messages"), (False,)),
    **dict.fromkeys(("mm_payload", "previous_input_messages"), ()),
    **dict.fromkeys(("return_hidden_states", "return_routed_experts", "return_sampling_mask"), (False,)),
    **dict.fromkeys(("prompt_embeds", "input_ids", "repetition_detection", "stop_regex", "watermark"), ()),
    **dict.fromkeys(("lora_path", "session_params", "custom_logit_processor", "moderation"), ()),
}

IGNORED = frozenset(
    # Caching, tracing and routing
    {"prompt_cache_options", "prompt_cache_retention", "request_id", "rid", "session_id", "stream_interval"}
    | {"client_metadata"}
    # Settings of what is refused by itself: beam search, images, plug-ins and the experts' routes
    | {"length_penalty", "early_stopping", "media_io_kwargs", "mm_processor_kwargs", "ec_transfer_params"}
    | {"vllm_xargs", "custom_params", "return_mm_kwargs", "routed_experts_prompt_start"}
    # Only slow tokenizers add such spaces.
    | {"spaces_between_special_tokens"}
)
