"""The grouped GEMMs' epilogues: the activation after the first, and the router's weights after the second."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..activation import gate_sigmoid, sigmoid_torch

# With this slope, x * sigmoid(slope * x) is close to GELU.
_SLOPE = tl.constexpr(1.702)


class BiasedSwiGLU(NamedTuple):
    """gpt-oss's activation, with the biases of a rank's experts in float32."""

    up_biases: Tensor  # [experts, 2 * width]: the gate's first
    down_biases: Tensor  # [experts, hidden]
    limit: float

    def activate(self, gate_up: Tensor, expert: int) -> Tensor:
        gate, up = (gate_up + self.up_biases[expert]).clamp_(max=self.limit).chunk(2, dim=1)
        return (gate * sigmoid_torch(_SLOPE.value * gate) * (up.clamp(min=-self.limit) + 1)).to(gate_up.dtype)


@triton.jit
def finish_tile(
    total: tl.tensor,
    up: tl.tensor,
    pair_weights: tl.tensor,
    biases: tl.tensor,
    outputs: tl.tensor,
    UP_OFFSET: tl.constexpr,
    IS_FIRST: tl.constexpr,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    GELU: tl.constexpr,
) -> tl.tensor:
    """`outputs` count through all experts' matrices. If GATED, `total` is the gate."""
    if biases is not None:
        total += tl.load(biases + outputs)
    if LIMIT is not None:
        gate = tl.where(total > LIMIT, LIMIT, total)
        up = tl.clamp(up + tl.load(biases + outputs + UP_OFFSET), -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL)
        total = gate * tl.sigmoid(gate * _SLOPE) * (up + 1)
    elif GATED:
        total *= gate_sigmoid(total, GELU) * up
    elif IS_FIRST:
        total = tl.where(total < 0, 0.0, total * total)
    else:
        total *= tl.load(pair_weights)
    return total
