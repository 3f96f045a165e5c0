"""The dense MLP."""

from torch import Tensor

from ...kernels.activation import activate, gelu_mul
from ...kernels.linear.layer import Linear, LinearLayer
from ...kernels.moe.expert_gemv import SharedExpert
from ..spec import ModelSpec
from ..weights.checkpoint import Weights
from .linear import MergedProjections, load_column_parallel, load_row_parallel


class Mlp:
    def __init__(self, weights: Weights, prefix: str, spec: ModelSpec, width: int) -> None:
        self._parallel, columns, outer = weights.parallel, weights.parallel.shard.columns(width), spec.hidden_size
        self._activation = spec.gate_activation if spec.gates_mlp else "relu2"
        if spec.has_fused_projections:
            halves = (columns, slice(width + columns.start, width + columns.stop))
            pieces = [(f"{prefix}.gate_up_proj", 2 * width, half) for half in halves]
            self._up = MergedProjections(weights, pieces, outer, spec.mlp_bias).linear()
        else:
            outputs = {"gate_proj": width, "up_proj": width} if spec.gates_mlp else {"up_proj": width}
            self._up = load_column_parallel(weights, prefix, outputs, outer, spec.mlp_bias, columns)
        self._down = load_row_parallel(weights, f"{prefix}.down_proj", (outer, width), columns, spec.mlp_bias)

    def as_shared_expert(self, gate: LinearLayer | None) -> SharedExpert | None:
        """None if a matrix is in FP8, or has a bias."""
        up, down, gate_weight = (
            each.plain_weight if isinstance(each, Linear) else None for each in (self._up, self._down, gate)
        )
        if up is None or down is None or (gate and gate_weight is None):
            return None
        return SharedExpert(up, down, gate_weight)

    def partial(self, hidden: Tensor) -> Tensor:
        inner = self._up(hidden)
        if self._activation == "silu":
            return self._down.after_silu_mul(inner)
        return self._down(gelu_mul(inner) if self._activation == "gelu_tanh" else activate(inner, False))

    def __call__(self, hidden: Tensor) -> Tensor:
        return self._parallel.sum(self.partial(hidden))
