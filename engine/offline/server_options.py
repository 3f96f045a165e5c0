"""The options that mean nothing without a server."""

from ...models.errors import StartupError
from ..config.options import Options

SERVER_OPTIONS = (
    *("api_key", "api_key_tenants", "max_num_queued_reqs", "max_num_queued_tokens"),
    *("fingerprint_mode", "fingerprint_value", "per_request_spec_decode_metrics"),
    *("tool_call_parser", "enable_auto_tool_choice", "log_level", "log_format"),
    *("allowed_origins", "allowed_methods", "allowed_headers", "allow_credentials", "enable_scale_out", "tokens_only"),
    *("enable_fault_injection", "kv_transfer_config", "kv_events_config", "shutdown_timeout"),
    *("enable_elastic_ep", "elastic_ep_max_dp_size", "admin_api_key"),
)


def refuse_server_options(options: Options, host: str) -> None:
    for name in SERVER_OPTIONS:
        if getattr(options, name) != Options.model_fields[name].default:
            raise StartupError(f"option {name}: it needs a server, and {host} has none. Use `outrider serve`.")
    if options.watchdog_config and options.layout.num_ranks == 1:
        raise StartupError(f"option watchdog_config: it needs Ray actors, and {host} has none for one rank. Remove it.")
