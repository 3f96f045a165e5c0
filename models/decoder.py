"""The decoder that every family shares."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from ..kernels.paged import PagedBatch
from .block import Block, Caches, scaled
from .fp8 import holds, open_source
from .layers import ResidualNorm, rope_table
from .peers import Peers
from .sharding import WHOLE, Shard
from .spec import ModelSpec
from .vocabulary import Embedding, Logits, take_token_rows
from .weights import Checkpoint, ShapeRecorder, Weights

_LM_HEAD = "lm_head.weight"


class Decoder:
    def __init__(self, spec: ModelSpec, weights: Weights, num_positions: int) -> None:
        self._spec = spec
        self.peers, shape = weights.peers, (spec.vocab_size, spec.hidden_size)
        token_rows = take_token_rows(weights, f"{spec.embedding}.weight", *shape)
        self.embed = Embedding(self.peers, token_rows, spec.vocab_size)
        cos_sin = rope_table(spec.rope, spec.head_dim, num_positions, weights.device)
        self._blocks = [Block(weights, layer, spec, cos_sin) for layer in spec.layers]
        self._norm = ResidualNorm(weights, spec.final_norm, spec)
        if not spec.tied_embeddings:
            token_rows = take_token_rows(weights, _LM_HEAD, *shape)
        elif holds(weights, _LM_HEAD):
            # Usually a second copy. One that differs wins over the config, as in vLLM and transformers.
            stored = take_token_rows(weights, _LM_HEAD, *shape)
            token_rows = token_rows if torch.equal(stored, token_rows) else stored
        self._head = Logits(self.peers, token_rows, spec.vocab_size)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(scaled(hidden, self._spec.logits_scale))

    def __call__(self, tokens: Tensor, caches: Caches, batch: PagedBatch, taps: Mapping[int, Tensor]) -> Tensor:
        """[rows] token ids to [rows, hidden] states, after the final norm.

        Each of `taps` gets the states that enter its layer. The final norm counts as one more layer.
        """
        residual, update = scaled(self.embed(tokens), self._spec.embedding_scale), None
        if 0 in taps:
            taps[0].copy_(residual)
        for next_layer, block in enumerate(self._blocks, 1):
            update = block(residual, update, caches, batch)
            self.peers.pulse()
            if next_layer in taps:
                torch.add(residual, update, out=taps[next_layer])
        return self._norm(residual, update)


@cache
def _record(spec: ModelSpec, shard: Shard) -> ShapeRecorder:
    recorder = ShapeRecorder(shard)
    Decoder(spec, recorder, num_positions=1)
    return recorder


def weight_shapes(spec: ModelSpec, shard: Shard = WHOLE) -> dict[str, tuple[int, ...]]:
    return _record(spec, shard).shapes


def weight_bytes(spec: ModelSpec, dtype: torch.dtype, device: torch.device, shard: Shard, keeps_fp8: bool) -> int:
    # A CPU keeps a tied embedding twice: plain for look-ups, packed for the logits.
    is_twice = spec.tied_embeddings and device.type == "cpu"
    packed_copy = shard.tokens_each(spec.vocab_size) * spec.hidden_size if is_twice else 0
    return _record(spec, shard).size_bytes(spec, dtype, keeps_fp8) + packed_copy * dtype.itemsize


def open_weights(
    spec: ModelSpec, folder: Path | None, dtype: torch.dtype, device: torch.device, peers: Peers
) -> Weights:
    """The checked checkpoint in `folder`, or random weights without one."""
    prefixes = (*spec.spare, *(layer.prefix for layer in spec.mtp_layers))

    def is_spare(name: str) -> bool:
        # Older checkpoints store their RoPE frequencies.
        return name.endswith("rotary_emb.inv_freq") or name.startswith(prefixes)

    def check(checkpoint: Checkpoint) -> None:
        head = {_LM_HEAD: (spec.vocab_size, spec.hidden_size)} if _LM_HEAD in checkpoint.names else {}
        checkpoint.check(weight_shapes(spec) | head, is_spare)

    return open_source(spec.fp8, folder, dtype, device, peers, check)
