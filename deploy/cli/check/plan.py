"""Works out the layout and memory of a launch from its models' config files."""

import logging
from dataclasses import dataclass

import torch

from ....actors.placement import TP_SPANS_HOSTS, gpus_per_rank
from ....engine.config.engine_config import EngineConfig
from ....engine.config.options import AUTO_LEN, Options
from ....engine.config.validation.problems import Problems
from ....engine.startup.hub import fetch_config
from ....engine.startup.memory_estimate import Hardware, MemoryEstimate
from ....engine.startup.outline import outline, with_fitting_length
from ....models.errors import StartupError

logger = logging.getLogger(__name__)

GIB = 2**30
# If one of these is refused, a memory estimate would describe a launch that nobody asked for.
_SIZING_OPTIONS = frozenset(
    """block_size config data_parallel_size device dtype enable_expert_parallel gpu_memory_gib gpu_memory_utilization
    hf_overrides kv_cache_memory_bytes max_model_len max_num_batched_tokens max_num_seqs num_gpu_blocks_override
    quantization tensor_parallel_size kv_cache_dtype pipeline_parallel_size decode_context_parallel_size
    prefill_context_parallel_size cpu_offload_gb eplb_config pp_layer_partition""".split()  # noqa: SIM905
)


@dataclass
class Plan:
    config: EngineConfig
    hardware: Hardware  # without a size, if nothing tells it
    forecast: MemoryEstimate
    num_blocks: int | None = None


def outline_launch(
    options: Options, gpu_memory_gib: float | None, problems: Problems
) -> tuple[EngineConfig, Hardware] | None:
    hardware = _choose_hardware(options, gpu_memory_gib, problems)
    try:
        folder = fetch_config(options.model, options.revision, options.download_dir)
        config = outline(options, folder, hardware, problems)
    except StartupError as error:  # an outage of the Hub too, since nothing tries again
        problems.add(str(error))
        return None
    return (config, hardware) if config else None


def _choose_hardware(options: Options, gpu_memory_gib: float | None, problems: Problems) -> Hardware:
    if gpu_memory_gib:
        if options.device == "cpu":
            problems.add("option gpu_memory_gib: device is 'cpu'. Remove one.")
        return Hardware.hopper(int(gpu_memory_gib * GIB))
    if options.device != "cpu" and torch.cuda.is_available():
        return Hardware.here("cuda")
    return Hardware.hopper(0) if options.device == "cuda" else Hardware.here("cpu")


def make_plan(options: Options, gpu_memory_gib: float | None, problems: Problems) -> Plan | None:
    if (outlined := outline_launch(options, gpu_memory_gib, problems)) is None:
        return None
    config, hardware = outlined
    plan = None
    with problems.recording():
        plan = Plan(config, hardware, MemoryEstimate(config, hardware))
    if plan is None or problems.dropped & _SIZING_OPTIONS:
        return plan
    if hardware.device == "cuda":
        _check_gpu_count(options, hardware.total_bytes > 0 and not gpu_memory_gib, problems)
    if not hardware.total_bytes:
        logger.warning("This machine has no GPU. Add --gpu-memory-gib to size the KV cache.")
        return plan
    try:
        if options.max_model_len == AUTO_LEN:
            plan.config = with_fitting_length(config, hardware)
            plan.forecast = MemoryEstimate(plan.config, hardware)
        plan.num_blocks = plan.forecast.num_blocks()
    except StartupError as error:
        # Launches for GPUs are checked on laptops too, whose memory says nothing about them.
        if hardware.device == "cpu" and options.device == "auto" and str(error).startswith("too little memory"):
            logger.warning(
                "It would not start on this machine's CPU: %s To plan for GPUs, add --gpu-memory-gib.", error
            )
        else:
            problems.add(str(error))
    return plan


def _check_gpu_count(options: Options, is_here: bool, problems: Problems) -> None:
    layout = options.at_largest.layout
    needed = layout.num_ranks * gpus_per_rank(options, True)
    if is_here and needed > (found := torch.cuda.device_count()):
        problems.add(
            f"{layout.size_options} needs {needed:g} GPUs, and this machine has {found}. "
            "Lower one of them, or plan for other machines with --gpu-memory-gib."
        )
        return
    if layout.tp_spans_hosts and not is_here:
        logger.warning("With %d GPUs on a host (gpus_per_host): %s", layout.gpus_per_host, TP_SPANS_HOSTS)
    if layout.num_ranks > layout.gpus_per_host:
        logger.warning("If its %d GPUs are on several hosts, start it with `serve run` on a Ray cluster.", needed)
