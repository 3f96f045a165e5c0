"""Reserves an engine's resources: on a private Ray, or on the caller's."""

import logging
import math
import os
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ...actors.placement import PROCESS_CPUS, resource_bundles
from ...actors.supervision.owner import OutriderOwner
from ...actors.supervision.watchdog import answer_within
from ...engine.config.timeouts import ready_timeout_s
from ...engine.offline.calls import Launch
from ...models.errors import StartupError

logger = logging.getLogger(__name__)

_QUIET_WAIT_S = 30.0


def book_bundles(launch: Launch) -> PlacementGroup:
    """Call it from the main thread: Ray's processes end with the thread that started them."""
    bundles = resource_bundles(launch.options, launch.options.device == "cuda")
    cpus, gpus = (round(sum(bundle.get(name, 0) for bundle in bundles), 2) for name in ("CPU", "GPU"))
    if launch.ray_address:
        ray.init(launch.ray_address, runtime_env=launch.runtime_env, logging_level=logging.WARNING)
        return placement_group(bundles)
    # Ray's CPUs are only reservations, and on a small machine the processes outnumber the cores.
    num_cpus = math.ceil(cpus) if cpus > len(os.sched_getaffinity(0)) else None
    ray.init("local", include_dashboard=False, logging_level=logging.WARNING, num_cpus=num_cpus)
    if gpus > (found := ray.cluster_resources().get("GPU", 0)):
        raise StartupError(
            f"{launch.options.layout.size_options} needs {gpus:g} GPUs, and this machine has {found:g}. "
            "Lower one of them."
        )
    return placement_group(bundles)


async def place_owner(bundles: PlacementGroup) -> Any:
    """A cluster may yet grow, or free what is needed."""
    ready: Any = bundles.ready()
    timeout_s = ready_timeout_s()
    if not await answer_within(min(_QUIET_WAIT_S, timeout_s), ready):
        logger.warning("Waiting for Ray to have room for %s.", bundles.bundle_specs)
        if not await answer_within(max(0.0, timeout_s - _QUIET_WAIT_S), ready):
            raise StartupError(
                f"Ray had no room within {timeout_s:g} s for {bundles.bundle_specs}, each on one node. "
                "Free that, or lower the parallel sizes."
            )
    owner: Any = ray.remote(OutriderOwner)
    strategy = PlacementGroupSchedulingStrategy(bundles, 0)
    return owner.options(num_cpus=PROCESS_CPUS, scheduling_strategy=strategy).remote()
