"""The resources that an engine reserves in Ray, and the GPU that each of its processes uses."""

import os
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from ..engine.config.options import Options
from ..engine.config.parallel import COORDINATOR, DRAFT, SCHEDULER, TARGET, TRANSFER, ActorId, ParallelLayout

# Control processes mostly sleep, and the model's threads take the host's cores whatever Ray books.
PROCESS_CPUS = 0.05
# The supervisor and the watchdog. The probes on other hosts reserve nothing.
_EXTRA_PROCESSES = 2
# For tests on a machine with one GPU. NCCL then talks over sockets, and nothing about its speed carries over.
SHARE_GPU_VARIABLE = "OUTRIDER_RANKS_SHARE_GPU"
TP_SPANS_HOSTS = (
    "A TP group spans hosts, so every layer waits twice for an all-reduce over the network. "
    "It is usually faster to keep tensor_parallel_size within a host, and to raise pipeline_parallel_size."
)


class Device(NamedTuple):
    visible: str  # for CUDA_VISIBLE_DEVICES
    position: int  # the index of its own GPU among those


def gpus_per_rank(options: Options, use_gpu: bool) -> float:
    if use_gpu and os.environ.get(SHARE_GPU_VARIABLE):
        return 100 // options.at_largest.layout.num_ranks / 100
    return int(use_gpu)


def bundle_of(layout: ParallelLayout, actor_id: ActorId) -> int:
    """A DP group's other roles are beside its last stage's leader."""
    part = actor_id.tp_rank // layout.gpus_per_host
    return (part * layout.pp_size + actor_id.later_stages) * layout.dp_size + actor_id.dp_rank


def hears_other_hosts(layout: ParallelLayout, actor_id: ActorId) -> bool:
    """Only such an actor listens on the network."""
    is_spread = layout.pp_size > 1 or layout.tp_spans_hosts
    return actor_id.role in (SCHEDULER, COORDINATOR) or (is_spread and actor_id.role in (TARGET, TRANSFER))


def resource_bundles(options: Options, use_gpu: bool) -> list[dict[str, float]]:
    """One bundle for each TP group, or for each host's part of it. A bundle's ranks and roles are on one host."""
    layout = options.layout
    sizes = Counter(bundle_of(layout, each) for each in options.actor_ids)
    sizes[0] += _EXTRA_PROCESSES + (options.training is not None)
    bundles = [{"CPU": round(sizes[index] * PROCESS_CPUS, 2)} for index in range(len(sizes))]
    if use_gpu:
        num_ranks = Counter(bundle_of(layout, each) for each in options.actor_ids if each.role == TARGET)
        for index, count in num_ranks.items():
            bundles[index]["GPU"] = gpus_per_rank(options, use_gpu) * count
    if use_gpu and options.training and options.training.dedicated_gpu:
        bundles[0]["GPU"] += 1
    return bundles


def assign_devices(
    booked: Mapping[ActorId, tuple[str, list[str]]], gpus_by_node: dict[str, list[str]]
) -> dict[ActorId, Device]:
    """Takes each process's node and the GPUs that Ray gave it. A draft actor uses the GPU of TP rank 0.

    Ray shows an actor only its own GPU, so all would be device 0, which torch's symmetric memory refuses. So each sees
    the engine's GPUs on its node. A later GPU goes at the end of `gpus_by_node`, since running ranks keep their index.
    """
    ranks = {actor_id: (node, gpus[0]) for actor_id, (node, gpus) in booked.items() if actor_id.role == TARGET and gpus}
    # By length first, so that 10 follows 9. An id can also be a UUID.
    for node, gpu in sorted(ranks.values(), key=lambda owned: (len(owned[1]), owned[1])):
        if gpu not in gpus_by_node.setdefault(node, []):
            gpus_by_node[node].append(gpu)
    devices = {}
    for actor_id in booked:
        if owned := ranks.get(actor_id._replace(role=TARGET) if actor_id.role == DRAFT else actor_id):
            visible = gpus_by_node[owned[0]]
            devices[actor_id] = Device(",".join(visible), visible.index(owned[1]))
    return devices
