"""DSpark, for many anchors at once."""

import torch
from torch import Tensor
from torch.nn import functional

from ..spec import BlockHeadSpec
from .head import Drafted, Tensors, TrainableHead, Windows, at


class TrainableDSpark(TrainableHead):
    spec: BlockHeadSpec

    @property
    def is_causal(self) -> bool:
        return all(mask.is_causal for mask in self.spec.masks)

    def __call__(self, weights: Tensors, windows: Windows, anchors: Tensor, depth: int) -> Drafted:
        spec, rows = self.spec, self.spec.rows_per_request - self.depth + depth
        offsets = torch.arange(rows, device=anchors.device)
        positions = (anchors[..., None] + 1 + offsets).flatten(1)
        true_tokens = at(windows.next_tokens, anchors[..., None] + offsets)
        tokens = torch.where(offsets == 0, true_tokens, spec.mask_token_id).flatten(1)
        residual = self._embedding[tokens] * spec.blocks.embedding_scale
        context = self._norm(weights, "hidden_norm", self._linear(weights, "fc", windows.aux_states))
        for number, (own, mask) in enumerate(zip(spec.blocks.sublayers("attention"), spec.masks, strict=True)):
            layer = f"layers.{number}"
            hidden = self._norm(weights, f"{layer}.input_layernorm", residual)
            queries, keys, values = (self._project(weights, layer, kind, hidden, positions) for kind in "qkv")
            old_keys, old_values = (self._project(weights, layer, kind, context, self._rows) for kind in "kv")
            keys, values = torch.cat([old_keys, keys], 1), torch.cat([old_values, values], 1)
            visible = self._block_mask(windows, anchors, rows, own.window, mask.is_causal)
            residual = residual + self._attend(weights, layer, queries, keys, values, visible)
            residual = residual + self._mlp(weights, layer, residual)
        states = self._norm(weights, "norm", residual).unflatten(1, (-1, rows))[:, :, -depth:].contiguous()
        return self._chain(weights, states, true_tokens[..., :depth])

    def _block_mask(self, windows: Windows, anchors: Tensor, rows: int, window: int | None, is_causal: bool) -> Tensor:
        places = torch.arange(anchors.shape[1] * rows, device=anchors.device)
        in_block = places[:, None] // rows == places // rows
        if is_causal:
            in_block &= places[:, None] >= places
        in_context = self._visible(windows, anchors, window).repeat_interleave(rows, 1)
        return torch.cat([in_context, in_block.expand(len(anchors), -1, -1)], 2)

    def _chain(self, weights: Tensors, states: Tensor, previous: Tensor) -> Drafted:
        vectors, features = None, states
        if self.spec.markov:
            embedded = functional.embedding(previous, weights["markov_head.markov_w1.weight"])
            vectors = self._markov_vectors(weights, self.spec.markov.kind, states, embedded)
            if self.spec.confidence_inputs == "states and markov":
                features = torch.cat([states, embedded], -1)
        if not self.spec.confidence_inputs:
            return Drafted(states, vectors)
        return Drafted(states, vectors, self._linear(weights, "confidence_head.proj", features.detach())[..., 0])

    def _markov_vectors(self, weights: Tensors, kind: str, states: Tensor, embedded: Tensor) -> Tensor:
        if kind == "vanilla":
            return embedded
        if kind == "gated":
            return (
                embedded * self._linear(weights, "markov_head.gate_proj", torch.cat([states, embedded], -1)).sigmoid()
            )
        memory, vectors = torch.zeros_like(embedded[:, :, 0]), []
        for state, own in zip(states.unbind(2), embedded.unbind(2), strict=True):
            joint = self._linear(weights, "markov_head.joint_proj", torch.cat([memory, own, state], -1))
            gate, candidate, output = joint.chunk(3, -1)
            memory = torch.lerp(candidate.tanh(), memory, gate.sigmoid())
            vectors.append(output.tanh())
        return torch.stack(vectors, 2)
