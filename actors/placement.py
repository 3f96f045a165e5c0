"""What an engine books from Ray, and which GPU each of its processes then uses."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from ..engine.config.options import Options
from ..engine.layout import DRAFT, TARGET, Layout, Seat

# Control processes mostly sleep, and the model's threads take the host's cores whatever Ray books.
PROCESS_CPUS = 0.05
# The group's owner, the watchdog, and a reader of boards for each other host, which books nothing.
_EXTRA_PROCESSES = 2
# For tests on a machine with one GPU. NCCL then talks over sockets, and nothing about its speed carries over.
SHARE_GPU_VARIABLE = "OUTRIDER_RANKS_SHARE_GPU"


class Device(NamedTuple):
    visible: str  # for CUDA_VISIBLE_DEVICES
    position: int  # of the process's own GPU among those


def gpus_per_rank(layout: Layout, use_gpu: bool) -> float:
    if use_gpu and os.environ.get(SHARE_GPU_VARIABLE):
        return 100 // layout.num_ranks / 100
    return int(use_gpu)


def resource_bundles(options: Options, use_gpu: bool) -> list[dict[str, float]]:
    """One for each data-parallel group, which keeps its ranks and roles on one host."""
    layout = options.layout
    seats = options.seats
    gpus = {"GPU": gpus_per_rank(layout, use_gpu) * layout.tensor_size} if use_gpu else {}
    sizes = [sum(seat.group == group for seat in seats) for group in range(layout.num_groups)]
    sizes[0] += _EXTRA_PROCESSES
    return [{"CPU": round(size * PROCESS_CPUS, 2), **gpus} for size in sizes]


def assign_devices(booked: Mapping[Seat, tuple[str, list[str]]]) -> dict[Seat, Device]:
    """Takes each process's node, and the GPUs that Ray gave it. A draft actor uses that of its leading rank.

    Ray shows an actor only its own GPU, but NCCL needs to see its peers'. So each sees all of the engine's on its node.
    """
    ranks = {seat: (node, gpus[0]) for seat, (node, gpus) in booked.items() if seat.role == TARGET and gpus}
    devices = {}
    for seat in booked:
        if owned := ranks.get(seat._replace(role=TARGET) if seat.role == DRAFT else seat):
            # By length first, so that 10 follows 9. An id can also be a UUID.
            visible = sorted({gpu for node, gpu in ranks.values() if node == owned[0]}, key=lambda gpu: (len(gpu), gpu))
            devices[seat] = Device(",".join(visible), visible.index(owned[1]))
    return devices
