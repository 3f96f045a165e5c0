"""Gives a head the weights of another, at the addresses that its CUDA graphs have captured."""

from typing import Any

from torch import Tensor

from ....models.heads.head import HeadContext


def overwrite(live: Any, new: Any) -> None:
    """Both were built from one spec, so they have one structure. What they borrow from the target is one object."""
    if live is new or isinstance(live, HeadContext):
        return
    if isinstance(live, Tensor):
        live.copy_(new)
    elif isinstance(live, list | tuple):
        for pair in zip(live, new, strict=True):
            overwrite(*pair)
    elif hasattr(live, "__dict__"):
        for name, part in vars(live).items():
            overwrite(part, vars(new)[name])
