"""The text of `--help`, made from each command's schemas."""

import argparse
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from ...engine.config.options import Options, switches_of
from ..api.server.settings import ListenSettings
from .commands import COMMANDS, SHORT_FLAGS

_NETWORK = "address and access"
_GROUPS = {
    "model": """served_model_name tokenizer revision tokenizer_revision tokenizer_mode download_dir trust_remote_code
        hf_overrides device dtype quantization load_format""",
    "speculative decoding": "speculative_config per_request_spec_decode_metrics",
    "parallelism": """tensor_parallel_size pipeline_parallel_size data_parallel_size enable_expert_parallel
        enable_eplb eplb_config gpus_per_host all2all_backend all_reduce_backend max_prefill_step_ms
        pp_layer_partition enable_elastic_ep elastic_ep_max_dp_size kv_transfer_config""",
    "memory and KV cache": """max_model_len gpu_memory_utilization kv_cache_dtype kv_cache_memory_bytes
        num_gpu_blocks_override block_size enable_prefix_caching kv_events_config""",
    "scheduling": """max_num_seqs max_num_batched_tokens scheduling_policy async_scheduling enforce_eager
        max_num_queued_reqs max_num_queued_tokens""",
    "chat, tools and reasoning": """chat_template chat_template_content_format default_chat_template_kwargs
        allow_control_tokens enable_auto_tool_choice tool_call_parser reasoning_parser reasoning_config""",
    "sampling and replies": """generation_config override_generation_config seed batch_invariant max_logprobs
        logprobs_mode structured_outputs_config enable_prompt_tokens_details fingerprint_mode fingerprint_value""",
    _NETWORK: """api_key api_key_tenants admin_api_key allowed_origins allowed_methods allowed_headers
        allow_credentials
        enable_scale_out tokens_only""",
    "logs and operation": """log_level log_format disable_log_stats shutdown_timeout watchdog_config
        enable_fault_injection save_hidden_states_config""",
}
GROUP_OF = {name: title for title, names in _GROUPS.items() for name in names.split()}
_SPELLINGS = """
Flags may have underscores, "=" or dotted keys (--speculative-config.method mtp).
vLLM's tuning flags are accepted with a warning."""
EXAMPLES = {
    "serve": """
  outrider serve HuggingFaceTB/SmolLM2-360M-Instruct --max-model-len 4096
  outrider serve Qwen/Qwen3-8B --spec-method ngram --spec-tokens 4 \\
      --enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3
  outrider serve deepseek-ai/DeepSeek-V3 -dp 8 -ep --max-model-len auto \\
      --speculative-config '{"method": "mtp", "num_speculative_tokens": 3}'""",
    "check": """
  outrider check Qwen/Qwen3-32B -tp 2 --gpu-memory-gib 80
  outrider check deepseek-ai/DeepSeek-V3 -dp 8 -ep --gpu-memory-gib 140 --json""",
    "bench": """
  outrider bench Qwen/Qwen3-8B prompts.jsonl --spec-method ngram --spec-tokens 4
  outrider bench Qwen/Qwen3-8B prompts.jsonl --urls http://127.0.0.1:8000 http://127.0.0.1:8001""",
    "capture": """
  outrider capture Qwen/Qwen3-8B prompts.jsonl --output-directory states""",
    "train": """
  outrider train Qwen/Qwen3-8B prompts.jsonl --output-directory heads --minutes 30
  outrider train Qwen/Qwen3-8B prompts.jsonl --output-directory heads --spec-method eagle3 --spec-tokens 3""",
    "soak": """
  outrider soak http://127.0.0.1:8000""",
}


def _parser(prog: str, usage: str, description: str, examples: str) -> argparse.ArgumentParser:
    description = f"{description}\n\nexamples:{examples}"
    return argparse.ArgumentParser(prog, usage, description, formatter_class=argparse.RawDescriptionHelpFormatter)


def overview() -> str:
    commands = "".join(f"\n  {name:9}{command.summary}" for name, command in COMMANDS.items())
    examples = "".join("\n" + EXAMPLES[name].splitlines()[1] for name in ("serve", "check"))
    description = f"An LLM server built around speculative decoding.\n\ncommands:{commands}"
    parser = _parser("outrider", "outrider COMMAND [--help] ...", description, examples)
    parser.add_argument("-v", "--version", action="store_true", help="show the version and exit")
    return parser.format_help()


def command_help(name: str) -> str:
    command = COMMANDS[name]
    usage = " ".join(["outrider", name, *map(str.upper, command.arguments), "[flags]"])
    examples = f"{EXAMPLES[name]}\n{_SPELLINGS}" if Options in command.schemas else EXAMPLES[name]
    parser = _parser(f"outrider {name}", usage, f"{command.summary[0].upper()}{command.summary[1:]}.", examples)
    if command.is_a_launch:
        parser.add_argument("--model", dest="named", metavar="MODEL", help="in place of the argument")
        parser.add_argument("--config", metavar="FILE", help="a YAML file of options, which flags override")
    groups = {title: parser.add_argument_group(title) for title in _GROUPS}
    # A command's own flags come first.
    for schema in reversed(command.schemas):
        for field_name, field in schema.model_fields.items():
            title = _NETWORK if schema is ListenSettings else GROUP_OF.get(field_name) if schema is Options else None
            group = groups[title] if title else parser
            _add_flag(group, field.alias or field_name, field, field_name in switches_of(schema))
    return parser.format_help()


def _add_flag(group: Any, name: str, field: FieldInfo, is_switch: bool) -> None:
    if field.is_required():
        group.add_argument(name, metavar=name.upper(), help=field.description)
        return
    flags = [*(f"-{short}" for short, full in SHORT_FLAGS.items() if full == name), "--" + name.replace("_", "-")]
    text = (f"{field.description} (default: {field.default})" if field.default else f"{field.description}").replace(
        "%", "%%"
    )
    if is_switch:
        # The form with "no" is worth a line only where it differs from the default.
        action: Any = "store_true" if field.default is False else argparse.BooleanOptionalAction
        group.add_argument(*flags, action=action, help=text)
    elif get_origin(field.annotation) is list:
        group.add_argument(*flags, nargs="+", metavar="VALUE", help=text)
    else:
        choices = "|".join(get_args(field.annotation)) if get_origin(field.annotation) is Literal else "VALUE"
        group.add_argument(*flags, metavar=choices, help=text)
