"""How roles are made, and how they share memory. Both hosts start an engine from this."""

from importlib import import_module

from ..models.errors import StartupError
from .config.resolved import EngineConfig
from .layout import COORDINATOR, DRAFT, SCHEDULER, TARGET, TRANSFER, VERIFIER
from .role import Footprint, Post, Role

# By name, so that a process imports only its own role's needs.
_ROLE_CLASSES = {
    VERIFIER: (".verification.verifier", "Verifier"),
    SCHEDULER: (".scheduling.scheduler", "Scheduler"),
    COORDINATOR: (".scheduling.coordinator", "Coordinator"),
    DRAFT: (".drafting.draft", "Draft"),
    TARGET: (".execution.target", "TargetRank"),
    TRANSFER: (".transfer.broker", "Broker"),
}
# For each model on a GPU: its CUDA context and graphs, which torch's allocator does not count. As much again for NCCL.
_GPU_RESERVE_BYTES = 2**30


def create_role(config: EngineConfig, post: Post) -> Role:
    module, class_name = _ROLE_CLASSES[post.seat.role]
    return getattr(import_module(module, __package__), class_name)(config, post)


def size_pool(config: EngineConfig, footprints: list[Footprint]) -> int:
    """The number of KV blocks, from the memory that is free once every model on one device is loaded."""
    options = config.options
    block_bytes = sum(each.block_bytes for each in footprints)
    free_bytes = min(each.free_bytes for each in footprints)
    if config.device == "cuda":
        reserve_bytes = _GPU_RESERVE_BYTES * len(footprints) * (1 + config.layout.has_collectives)
        free_bytes -= reserve_bytes
        share_bytes = footprints[0].total_bytes * (options.gpu_memory_utilization or 0.9)
        budget_bytes = min(free_bytes, share_bytes - reserve_bytes - sum(each.fixed_bytes for each in footprints))
    else:
        budget_bytes = free_bytes * (options.gpu_memory_utilization or 0.5)

    needed, chosen = config.blocks_for(config.max_model_len), options.num_gpu_blocks_override
    if chosen is not None:
        if chosen < needed:
            raise StartupError(
                f"num_gpu_blocks_override is {chosen}, but one request of {config.max_model_len} tokens needs "
                f"{needed} blocks. Raise it, or lower max_model_len."
            )
        if chosen * block_bytes > free_bytes:
            raise StartupError(
                f"too little memory: num_gpu_blocks_override asks for {gib(chosen * block_bytes)}, and "
                f"{gib(free_bytes)} is free. Lower it."
            )
        return chosen
    affordable = max(0, int(budget_bytes // block_bytes))
    if affordable < needed:
        lower = f"Lower max_model_len to {affordable * options.block_size}" if affordable else "Use a smaller model"
        raise StartupError(
            f"too little memory: one request of {config.max_model_len} tokens needs {gib(needed * block_bytes)} of "
            f"KV cache, and {gib(budget_bytes)} is left for it. {lower}, or raise gpu_memory_utilization."
        )
    # Twice what running requests can hold leaves as much again for cached prefixes.
    return min(affordable, 2 * needed * config.max_requests)


def gib(size_bytes: float) -> str:
    return f"{max(0, size_bytes) / 2**30:.3g} GiB"
