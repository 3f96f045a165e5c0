"""Programmatic dependent launch (PDL): from Hopper on, a kernel can start while the one before it still runs.

A kernel that is launched with `launch_pdl` must call `wait` in every program, before it writes anything and before it
reads anything but weights. So a kernel that has ended has outlasted all those before it.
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
def launch_next_and_wait() -> None:
    launch_next()
    wait()
