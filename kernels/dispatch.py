"""Picks between a Triton kernel and its torch twin."""

from collections.abc import Callable
from functools import cache
from typing import Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")


def runs_triton(tensor: Tensor) -> bool:
    return tensor.is_cuda


@cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


@cache
def count_sms(device: torch.device) -> int:
    """1 for Triton's interpreter."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


def by_device(
    kernel: Callable[Concatenate[Tensor, P], R], twin: Callable[Concatenate[Tensor, P], R]
) -> Callable[Concatenate[Tensor, P], R]:
    """One function that runs `kernel` or `twin`, by where its first argument lives."""

    def dispatch(first: Tensor, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return (kernel if runs_triton(first) else twin)(first, *args, **kwargs)

    return dispatch
