"""The decoder that every family shares."""

from collections.abc import Callable, Mapping
from functools import cache
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.activation import soft_cap
from ..kernels.attention.metadata import AttentionMetadata
from ..kernels.row_copies import store_sum
from .layers.block import Block, Caches, scaled
from .layers.gemma4_block import Gemma4Block
from .layers.norm import ResidualNorm
from .layers.per_layer_inputs import PER_LAYER_INPUTS, PerLayerEmbedding
from .layers.rotary import rope_tables
from .layers.vocabulary import Embedding, LMHead, load_vocab_shard, rounded
from .parallel.sharding import UNSHARDED, Shard
from .parallel.state import ParallelState
from .spec import ModelSpec
from .weights.checkpoint import Checkpoint, ShapeRecorder, Weights
from .weights.sources import holds, open_source

_LM_HEAD = "lm_head.weight"


class LastLayerRows(NamedTuple):
    """The only rows that go through the last layer, or through all that share KV, once all have written theirs."""

    rows: Tensor
    batch: AttentionMetadata  # of those rows


class Decoder:
    def __init__(self, spec: ModelSpec, weights: Weights, num_positions: int) -> None:
        self._spec = spec = spec.for_length(num_positions)
        self.parallel, shape = weights.parallel, (spec.vocab_size, spec.hidden_size)
        self.layers, self._is_last_stage = self.parallel.shard.layers(spec), self.parallel.shard.is_last_stage
        # The last stage has it too, for a tied LM head and for a draft head.
        if self.layers.start == 0 or self._is_last_stage:
            token_rows = load_vocab_shard(weights, f"{spec.embedding}.weight", *shape)
            self.embed = Embedding(self.parallel, token_rows, spec.vocab_size)
        self._embedding_scale = spec.embedding_scale
        if spec.rounds_embedding_scale:
            self._embedding_scale = rounded(spec.embedding_scale, weights.dtype)
        self._per_layer = PerLayerEmbedding(weights, spec) if spec.per_layer_width else None
        self.ropes = rope_tables(spec, num_positions, weights.device)
        block = Gemma4Block if spec.has_layer_scalars else Block
        self._blocks = [block(weights, spec.layers[number], spec, self.ropes) for number in self.layers]
        self._first_narrow = spec.first_narrow_layer
        if not self._is_last_stage:
            return
        self._norm = ResidualNorm(weights, spec.final_norm, spec)
        if not spec.tied_embeddings:
            token_rows = load_vocab_shard(weights, _LM_HEAD, *shape)
        elif holds(weights, _LM_HEAD):
            # Usually a second copy. One that differs wins over the config, as in vLLM and transformers.
            stored = load_vocab_shard(weights, _LM_HEAD, *shape)
            token_rows = token_rows if torch.equal(stored, token_rows) else stored
        self.lm_head = LMHead(self.parallel, token_rows, spec.vocab_size)

    def logits(self, hidden: Tensor, lm_head: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """A draft head may have its own copy of the `lm_head`."""
        logits, cap = (lm_head or self.lm_head)(scaled(hidden, self._spec.logits_scale)), self._spec.logits_soft_cap
        return soft_cap(logits, cap) if cap else logits

    def __call__(
        self,
        tokens: Tensor,
        caches: Caches,
        batch: AttentionMetadata,
        aux_states: Mapping[int, Tensor],
        last: LastLayerRows | None = None,
        incoming: Tensor | None = None,
    ) -> Tensor:
        """[rows] token ids to [rows, hidden] states, after the final norm. With `last`, only its rows are returned.

        Each buffer in `aux_states` gets the hidden states that enter its layer. The final norm counts as one more
        layer. A later pipeline stage starts from `incoming`, and an earlier one gives its result only in `aux_states`.
        """
        update = None
        if incoming is None:
            residual = scaled(self.embed(tokens), self._embedding_scale)
        else:
            residual = incoming.clone(memory_format=torch.contiguous_format)
        if 0 in aux_states and incoming is None:
            aux_states[0].copy_(residual)
        if self._per_layer:
            caches = caches | {PER_LAYER_INPUTS: iter(self._per_layer(tokens, residual).unbind(1))}
        for next_layer, block in enumerate(self._blocks, self.layers.start + 1):
            if last and next_layer - 1 == self._first_narrow:
                cache = next(caches["attention"])
                block.fill_cache(residual, cache, batch, update)
                inputs = (each[last.rows] for each in caches.get(PER_LAYER_INPUTS, ()))
                caches = {"attention": chain([cache], caches["attention"]), PER_LAYER_INPUTS: inputs}
                residual, update, batch = residual[last.rows], None, last.batch
                if not len(residual):
                    return residual
            update = block(residual, update, caches, batch)
            self.parallel.heartbeat()
            if next_layer in aux_states:
                store_sum(residual, update, aux_states[next_layer])
        return self._norm(residual, update) if self._is_last_stage else residual


@cache
def _record(spec: ModelSpec, shard: Shard) -> ShapeRecorder:
    recorder = ShapeRecorder(shard)
    Decoder(spec, recorder, num_positions=1)
    return recorder


def load_decoder(spec: ModelSpec, weights: Weights, num_positions: int) -> Decoder:
    with weights.reading_ahead(_record(spec, weights.parallel.shard).reads):
        return Decoder(spec, weights, num_positions)


def weight_shapes(spec: ModelSpec, shard: Shard = UNSHARDED) -> dict[str, tuple[int, ...]]:
    return _record(spec, shard).shapes


def weight_bytes(spec: ModelSpec, dtype: torch.dtype, device: torch.device, shard: Shard, keeps_fp8: bool) -> int:
    # A CPU keeps a tied embedding twice: plain for lookups, and packed for the logits.
    is_twice = spec.tied_embeddings and device.type == "cpu" and shard.is_last_stage
    packed_copy = shard.vocab_per_rank(spec.vocab_size) * spec.hidden_size if is_twice else 0
    return _record(spec, shard).size_bytes(spec, dtype, keeps_fp8, device) + packed_copy * dtype.itemsize


def open_weights(
    spec: ModelSpec, folder: Path | None, dtype: torch.dtype, device: torch.device, parallel: ParallelState
) -> Weights:
    """The checked checkpoint in `folder`, or random weights without one."""
    prefixes = (*spec.spare, *(layer.prefix for layer in spec.mtp_layers))

    def is_unused(name: str) -> bool:
        # Older checkpoints store their RoPE frequencies.
        return name.endswith("rotary_emb.inv_freq") or name.startswith(prefixes)

    def check(checkpoint: Checkpoint) -> None:
        head = {_LM_HEAD: (spec.vocab_size, spec.hidden_size)} if _LM_HEAD in checkpoint.names else {}
        checkpoint.check(weight_shapes(spec) | head, is_unused)

    return open_source(spec.quantization, folder, dtype, device, parallel, check)
