"""Prefill and decode as two deployments behind one endpoint: `import_path: outrider.deploy.disaggregated:build`."""

from typing import Any

from ray import serve

from ..engine.config.api_keys import keys_in_force
from ..engine.config.options import Options, parse_options
from ..models.errors import StartupError
from .app import bind_ingress
from .model import bind_model, new_launch_id
from .runtime.serve_run import building

_ROLES = {"decode": "kv_consumer", "prefill": "kv_producer"}
# The others shape the cache or the request, and so must be the same on both sides.
_OWN_OPTIONS = (
    *("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size", "enable_expert_parallel"),
    *("enable_eplb", "eplb_config", "gpus_per_host", "pp_layer_partition"),
    *("block_size", "num_gpu_blocks_override", "gpu_memory_utilization", "enable_prefix_caching", "kv_events_config"),
    *("max_num_seqs", "max_num_batched_tokens", "async_scheduling", "enforce_eager", "watchdog_config"),
)


def options_of(side: str, args: dict[str, Any]) -> Options:
    common, own = {key: value for key, value in args.items() if key not in _ROLES}, args.get(side) or {}
    if not isinstance(own, dict):
        raise StartupError(f"option {side}: must be a mapping of options.")
    common, own = ({str(key).replace("-", "_"): value for key, value in each.items()} for each in (common, own))
    for name in own.keys() - _OWN_OPTIONS:
        raise StartupError(f"option {side}.{name}: a side can have only its own {', '.join(_OWN_OPTIONS)}.")
    options = parse_options({**common, **own, "kv_transfer_config": common.get("kv_transfer_config") or {}})
    transfer = options.kv_transfer_config
    assert transfer is not None
    if "kv_role" in transfer.model_fields_set or transfer.kv_connector_extra_config.peers:
        raise StartupError("option kv_transfer_config: this application sets kv_role and peers itself. Remove them.")
    options.kv_transfer_config = transfer.model_copy(update={"kv_role": _ROLES[side]})
    return options


def build(args: dict[str, Any]) -> serve.Application:
    """`args` is as for `app.build`, and may hold each side's own options under `prefill` and `decode`."""
    with building():
        sides = {side: options_of(side, args) for side in _ROLES}
        keys_in_force(sides["decode"].api_key)
    launch_id = new_launch_id()
    return bind_ingress(*((bind_model(options, launch_id, side.title()), options) for side, options in sides.items()))
