"""A barrier among ranks that map each other's memory.

torch's own barrier can end a wait only by a trap, which destroys the CUDA context and so the rank's weights. This one
returns once the host sets a flag.
"""

import time
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..dispatch import by_device

# The flag is in host memory, so each look at it crosses PCIe.
_SPINS_BETWEEN_LOOKS = tl.constexpr(256)
_CPU_POLL_S = 1e-4


class Signals(NamedTuple):
    arrivals: tuple[Tensor, ...]  # for each rank, int64 [ranks]: how many barriers it has seen each rank enter
    is_aborted: Tensor  # int32 [1], in pinned host memory


def barrier_torch(own: Tensor, signals: Signals, rank: int) -> None:
    """Returns once every rank has entered as many barriers as this one. `own` is this rank's arrivals."""
    count = int(own[rank]) + 1
    for arrivals in signals.arrivals:
        arrivals[rank] = count
    while int(own.min()) < count and not signals.is_aborted:
        time.sleep(_CPU_POLL_S)


@triton.jit(do_not_specialize=["rank"])
def _barrier(own: tl.tensor, signals: Signals, rank: tl.tensor, RANKS: tl.constexpr) -> None:
    count = tl.load(own + rank) + 1
    tl.debug_barrier()
    # One fence covers all the signals, and the earlier kernels' writes.
    tl.atomic_xchg(own + rank, count, sem="acq_rel", scope="sys")
    for peer in tl.static_range(RANKS):
        tl.atomic_xchg(signals.arrivals[peer] + rank, count, sem="relaxed", scope="sys")
    ranks = tl.minimum(tl.arange(0, triton.next_power_of_2(RANKS)), RANKS - 1)
    spins, is_over = tl.zeros([], tl.int32), tl.zeros([], tl.int1)
    while not is_over:
        spins += 1
        is_over = tl.min(tl.atomic_add(own + ranks, 0, sem="acquire", scope="sys"), 0) >= count
        if spins % _SPINS_BETWEEN_LOOKS == 0:
            is_over |= tl.load(signals.is_aborted, volatile=True) != 0


def barrier_triton(own: Tensor, signals: Signals, rank: int) -> None:
    _barrier[(1,)](own, signals, rank, len(signals.arrivals), num_warps=1)


barrier = by_device(barrier_triton, barrier_torch)
