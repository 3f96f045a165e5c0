"""Rotary position embeddings (RoPE): the cos/sin table, and the order of dimensions that the kernels expect."""

import torch
from torch import Tensor

from ..spec import ModelSpec, RopeSpec

RopeTables = dict[RopeSpec, Tensor]


def rotary_order(rope: RopeSpec, head_dim: int) -> list[int]:
    """The kernels rotate dimension i with i + head_dim / 2 (NeoX style). Queries and keys are loaded in this order."""
    rotated = 2 * len(rope.inverse_frequencies)
    low, high = (
        (range(0, rotated, 2), range(1, rotated, 2))
        if rope.is_interleaved
        else (range(rotated // 2), range(rotated // 2, rotated))
    )
    return [*low, *range(rotated, head_dim, 2), *high, *range(rotated + 1, head_dim, 2)]


def _rope_table(rope: RopeSpec, head_dim: int, num_positions: int, device: torch.device) -> Tensor:
    if device.type == "meta":
        return torch.empty(num_positions, head_dim, device=device)
    angles = torch.outer(torch.arange(num_positions, dtype=torch.float32), torch.tensor(rope.inverse_frequencies))
    unrotated = torch.ones(num_positions, head_dim // 2 - angles.shape[1])
    return torch.cat([angles.cos() * rope.amplitude, unrotated, angles.sin() * rope.amplitude, unrotated * 0], 1).to(
        device
    )


def rope_tables(
    spec: ModelSpec, num_positions: int, device: torch.device, known: RopeTables | None = None
) -> RopeTables:
    """One table for each RoPE that the model's attention layers use, unless `known` has it."""
    tables = dict(known or {})
    for layer in spec.sublayers("attention"):
        if (rope := spec.rope_of(layer)) not in tables:
            tables[rope] = _rope_table(rope, spec.for_attention(layer).head_dim, num_positions, device)
    return tables
