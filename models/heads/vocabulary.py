"""A draft head's own embedding and LM head, and the target's ids for a reduced vocabulary."""

import torch
from torch import Tensor

from ..errors import StartupError
from ..layers.vocabulary import Embedding, LMHead, load_vocab_shard
from .head import HeadContext


def load_embedding(context: HeadContext) -> Embedding:
    rows = load_vocab_shard(context.weights, "embed_tokens.weight", context.vocab_size, context.hidden_size)
    return Embedding(context.weights.parallel, rows, context.vocab_size)


def load_lm_head(context: HeadContext) -> LMHead:
    rows = load_vocab_shard(context.weights, "lm_head.weight", context.spec.vocab_size, context.hidden_size)
    lm_head, scheme = LMHead(context.weights.parallel, rows, context.spec.vocab_size), context.spec.lm_head_scheme
    return lm_head.quantized(scheme, context.weights) if scheme and not rows.is_meta else lm_head


def load_target_ids(context: HeadContext) -> Tensor | None:
    """None for a head with the target's whole vocabulary."""
    if (size := context.spec.vocab_size) == context.vocab_size:
        return None
    ids = context.weights.take("d2t", size, dtype=torch.int64) + torch.arange(size, device=context.weights.device)
    if not ids.is_meta and (ids.min() < 0 or ids.max() >= context.vocab_size or len(ids.unique()) < len(ids)):
        raise StartupError(
            "the head's weight d2t does not lead to distinct tokens of the target. It must hold offsets: "
            "target id = id + d2t[id]."
        )
    return ids
