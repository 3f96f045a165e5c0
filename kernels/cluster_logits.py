"""Logits for only the tokens of some clusters of the vocabulary. The other tokens' rows are never read."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .dispatch import by_device

_BLOCK_TOKENS = 16


def cluster_logits_torch(hidden: Tensor, token_rows: Tensor, clusters: Tensor, chosen: Tensor) -> Tensor:
    """[rows, vocab], with -inf outside each row's `chosen` clusters. `clusters` is [clusters, size], of token ids."""
    out = hidden.new_full((len(hidden), len(token_rows)), -torch.inf)
    for line, state, tokens in zip(out, hidden, clusters[chosen].flatten(1), strict=True):
        line[tokens] = (token_rows[tokens].float() * state).sum(1).to(out.dtype)
    return out


@triton.jit
def _cluster_logits(
    hidden: tl.tensor,
    token_rows: tl.tensor,
    clusters: tl.tensor,
    chosen: tl.tensor,
    out: tl.tensor,
    KEPT: tl.constexpr,
    SIZE: tl.constexpr,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    # Out-of-range lanes repeat the last token, so the loads need no mask.
    places = tl.minimum(tl.program_id(1) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS), KEPT * SIZE - 1)
    tokens = tl.load(clusters + tl.load(chosen + row * KEPT + places // SIZE) * SIZE + places % SIZE)
    total = tl.zeros([BLOCK_TOKENS, BLOCK_WIDTH], tl.float32)
    for start in tl.static_range(0, WIDTH, BLOCK_WIDTH):
        dims = start + tl.arange(0, BLOCK_WIDTH)[None, :]
        weights = tl.load(token_rows + tokens[:, None] * WIDTH + dims, mask=dims < WIDTH, other=0.0).to(tl.float32)
        total += weights * tl.load(hidden + row * WIDTH + dims, mask=dims < WIDTH, other=0.0).to(tl.float32)
    tl.store(out + row * VOCAB + tokens, tl.sum(total, 1).to(out.dtype.element_ty))


def cluster_logits_triton(hidden: Tensor, token_rows: Tensor, clusters: Tensor, chosen: Tensor) -> Tensor:
    (rows, kept), size, (vocab_size, width) = chosen.shape, clusters.shape[1], token_rows.shape
    out, block_width = hidden.new_full((rows, vocab_size), -torch.inf), min(256, triton.next_power_of_2(width))
    _cluster_logits[(rows, triton.cdiv(kept * size, _BLOCK_TOKENS))](
        hidden, token_rows, clusters, chosen, out, kept, size, vocab_size, width, _BLOCK_TOKENS, block_width
    )
    return out


cluster_logits = by_device(cluster_logits_triton, cluster_logits_torch)
