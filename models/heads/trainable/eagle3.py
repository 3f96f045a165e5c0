"""EAGLE3 of one layer, for many anchors at once. Each draft takes the state that the head itself fed back."""

import torch
from torch import Tensor

from ..spec import EagleSpec
from .head import Drafted, Tensors, TrainableHead, Windows, at

_LAYER = "layers.0"


class TrainableEagle3(TrainableHead):
    def __call__(self, weights: Tensors, windows: Windows, anchors: Tensor, depth: int) -> Drafted:
        own, [attention] = self.spec.eagle, self._blocks.sublayers("attention")
        assert own is not None
        context = self._read_target(weights, own, windows.aux_states)
        _, joined = self._inputs(weights, own, windows.next_tokens, context)
        keys, values = ([self._project(weights, _LAYER, kind, joined, self._rows)] for kind in "kv")
        is_own = torch.eye(anchors.shape[1], dtype=torch.bool, device=anchors.device).expand(len(anchors), -1, -1)
        states, outputs = at(context, anchors), []
        for level in range(depth):
            positions = anchors + level
            residual, joined = self._inputs(weights, own, at(windows.next_tokens, positions), states)
            # The first draft's row is the context's last.
            if level:
                keys.append(self._project(weights, _LAYER, "k", joined, positions))
                values.append(self._project(weights, _LAYER, "v", joined, positions))
            in_context = self._visible(windows, anchors, attention.window and attention.window - level)
            queries, mask = (
                self._project(weights, _LAYER, "q", joined, positions),
                torch.cat([in_context, *[is_own] * level], 2),
            )
            residual = residual + self._attend(weights, _LAYER, queries, torch.cat(keys, 1), torch.cat(values, 1), mask)
            residual = residual + self._mlp(weights, _LAYER, residual)
            outputs.append(self._norm(weights, "norm", residual))
            states = outputs[-1] if own.norm_output else residual
        return Drafted(torch.stack(outputs, 2))

    def _read_target(self, weights: Tensors, own: EagleSpec, states: Tensor) -> Tensor:
        if own.norm_before_fc:
            states = self._norm(weights, "input_norm", states)
        elif own.fc_norm:
            parts = enumerate(states.chunk(len(self.spec.aux_layers), -1))
            states = torch.cat([self._norm(weights, f"fc_norm.{number}", part) for number, part in parts], -1)
        return self._linear(weights, "fc", states)

    def _inputs(self, weights: Tensors, own: EagleSpec, tokens: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """The residual, and the attention's input."""
        normed = self._norm(weights, f"{_LAYER}.hidden_norm", states)
        joined = torch.cat([self._norm(weights, f"{_LAYER}.input_layernorm", self._embedding[tokens]), normed], -1)
        return normed if own.norm_before_residual else states, joined
