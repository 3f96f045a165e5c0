"""What the trainable heads share: their input, and layers whose rows attend to a context and to their own block."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ...layers.rotary import rope_tables
from ..spec import HeadSpec

Tensors = Mapping[str, Tensor]


class Windows(NamedTuple):
    """[windows, rows, ...] of consecutive rows. A row has the target's states at a position, and the next token."""

    aux_states: Tensor  # joined, as `fc` takes them
    final_states: Tensor  # after the final norm
    next_tokens: Tensor
    temperatures: Tensor  # of the next token's sample; negative in a prompt
    runs: Tensor  # equal for the rows of one request

    def in_dtype(self, dtype: torch.dtype) -> "Windows":
        return self._replace(aux_states=self.aux_states.to(dtype), final_states=self.final_states.to(dtype))


class Drafted(NamedTuple):
    """[windows, anchors, drafts, ...]. Each draft follows the true tokens before it."""

    states: Tensor  # for the LM head
    markov_vectors: Tensor | None = None
    confidences: Tensor | None = None


def at(values: Tensor, rows: Tensor) -> Tensor:
    """Each window's own `rows` of `values`. A row beyond the window gives its last."""
    windows = torch.arange(len(values), device=values.device).view(-1, *[1] * (rows.dim() - 1))
    return values[windows, rows.clamp(max=values.shape[1] - 1)]


class TrainableHead(ABC):
    """It holds no weights. An anchor is a row whose next token is the last committed one."""

    def __init__(self, spec: HeadSpec, depth: int, embedding: Tensor, window_rows: int) -> None:
        self.spec, self.depth, self._embedding, self._blocks = spec, depth, embedding, spec.blocks
        self._rope = rope_tables(spec.blocks, window_rows + depth + 2, embedding.device)[spec.blocks.rope]
        self._rows = torch.arange(window_rows, device=embedding.device)

    @property
    def is_causal(self) -> bool:
        """If so, a lower depth gives the same first drafts."""
        return True

    @abstractmethod
    def __call__(self, weights: Tensors, windows: Windows, anchors: Tensor, depth: int) -> Drafted:
        """`anchors` are [windows, anchors]."""

    def _linear(self, weights: Tensors, name: str, inputs: Tensor) -> Tensor:
        return functional.linear(inputs, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    def _norm(self, weights: Tensors, name: str, inputs: Tensor) -> Tensor:
        return functional.rms_norm(inputs, inputs.shape[-1:], weights[f"{name}.weight"], self._blocks.norm_eps)

    def _project(self, weights: Tensors, layer: str, kind: str, inputs: Tensor, positions: Tensor) -> Tensor:
        """[windows, rows, heads, head_dim] queries, keys or values."""
        heads = self._linear(weights, f"{layer}.self_attn.{kind}_proj", inputs).unflatten(
            -1, (-1, self._blocks.head_dim)
        )
        if kind == "v":
            return heads
        if self._blocks.qk_norm:
            heads = self._norm(weights, f"{layer}.self_attn.{kind}_norm", heads)
        (low, high), (cos, sin) = heads.chunk(2, -1), self._rope[positions][..., None, :].to(heads.dtype).chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

    def _visible(self, windows: Windows, anchors: Tensor, window: int | None) -> Tensor:
        """[windows, anchors, rows]: the request's own rows up to the anchor, and at most `window` of them."""
        distances = anchors[..., None] - self._rows
        is_own = (windows.runs[:, None] == at(windows.runs, anchors)[..., None]) & (distances >= 0)
        return is_own & (distances < window) if window is not None else is_own

    def _attend(
        self, weights: Tensors, layer: str, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor
    ) -> Tensor:
        # The fused kernels that take a mask have no GQA.
        keys, values = (each.repeat_interleave(queries.shape[2] // keys.shape[2], 2) for each in (keys, values))
        queries, keys, values = (each.transpose(1, 2) for each in (queries, keys, values))
        attended = functional.scaled_dot_product_attention(
            queries, keys, values, mask[:, None], scale=self._blocks.attention_scale
        )
        return self._linear(weights, f"{layer}.self_attn.o_proj", attended.transpose(1, 2).flatten(2))

    def _mlp(self, weights: Tensors, layer: str, residual: Tensor) -> Tensor:
        hidden = self._norm(weights, f"{layer}.post_attention_layernorm", residual)
        gate, up = (self._linear(weights, f"{layer}.mlp.{name}_proj", hidden) for name in ("gate", "up"))
        return self._linear(weights, f"{layer}.mlp.down_proj", functional.silu(gate) * up)
