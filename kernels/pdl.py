"""Programmatic dependent launch (PDL): from Hopper on, a kernel can start while the one before it still runs.

A kernel with `launch_pdl` must `wait` before it writes, and before it reads what the kernels just before it wrote. At
least one of its programs must wait, so that a kernel that has ended has outlasted all those before it.

Before the wait it may read what was written before the last ordinary launch, such as the embedding's. That covers the
weights and the pass's metadata.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@cache
def has_pdl(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 9


@triton.jit
def launch_next() -> None:
    """The next kernel may start once all programs have called this, or have ended."""
    if tl.target_info.cuda_capability_geq(9, 0):
        gdc_launch_dependents()


@triton.jit
def wait() -> None:
    """Until the kernel before this one has ended, and its writes are visible."""
    if tl.target_info.cuda_capability_geq(9, 0):
        gdc_wait()


@triton.jit
def wait_and_launch_next() -> None:
    """A GEMM that starts sooner is spread unevenly over busy SMs. Only a single row's GEMV gains from that."""
    if tl.num_programs(0) == 1:
        launch_next()
    wait()
    launch_next()


@triton.jit
def _nothing() -> None:
    pass


def fence(device: torch.device) -> None:
    """An ordinary launch, so that later kernels may read all earlier results before their wait."""
    if has_pdl(device):
        _nothing[(1,)](num_warps=1)
