"""Matrix products. The only place that uses torch's private oneDNN calls."""

import logging
from functools import cache

import torch
from torch import Tensor

from .narrow_linear import NarrowProduct

logger = logging.getLogger(__name__)

# The row count that oneDNN lays weights out for. At 1 it keeps the plain layout, which is slower for more rows.
_PACKED_FOR_ROWS = 8


def _pack(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, _PACKED_FOR_ROWS)


def _packed_product(x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
    # oneDNN compiles a kernel for each shape, and keeps a thousand of them at over 0.5 MiB each.
    rows = len(x)
    if spare := -rows % (1 if rows <= 8 else 8 if rows <= 64 else 32):
        x = torch.nn.functional.pad(x, (0, 0, 0, spare))
    return torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")[:rows]


@cache
def can_pack(dtype: torch.dtype) -> bool:
    """Whether this torch and this CPU have a packed product for `dtype` that gives the right answer."""
    weight = (torch.arange(32 * 16).view(32, 16) % 7).to(dtype)
    try:
        works = torch.equal(_packed_product(weight[:3], _pack(weight), None), weight[:3] @ weight.T)
    except (AttributeError, RuntimeError):
        works = False
    if not works:
        logger.warning("No packed matrix product for %s on this CPU; speculation will gain less.", dtype)
    return works


class Linear:
    """x @ weight.T + bias. On a CPU the weight is packed, so that a few rows cost about as much as one."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self._bias = bias
        self._narrow = NarrowProduct.if_exact(weight) if weight.is_cpu else None
        self.is_packed = weight.is_cpu and (self._narrow is not None or can_pack(weight.dtype))
        if self._narrow is None:
            self._weight = _pack(weight) if self.is_packed else weight

    def __call__(self, x: Tensor) -> Tensor:
        if self._narrow is not None:
            product = self._narrow(x)
            return product if self._bias is None else product.add_(self._bias)
        if self.is_packed:
            return _packed_product(x, self._weight, self._bias)
        return torch.nn.functional.linear(x, self._weight, self._bias)
