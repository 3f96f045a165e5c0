"""Adds a low-rank bias to logits in place. A usual GEMM's tiles are too deep for so few inputs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import pdl
from ..dispatch import by_device

_BLOCK_TOKENS = 64


def add_token_bias_torch(logits: Tensor, token_rows: Tensor, vectors: Tensor, picks: Tensor | None = None) -> Tensor:
    """logits += vectors @ token_rows.T. With `picks`, a row of logits takes the vector of that number."""
    return logits.addmm_(vectors if picks is None else vectors.index_select(0, picks), token_rows.T)


@triton.jit(do_not_specialize=["num_rows"])
def _add_token_bias(
    logits: tl.tensor,
    token_rows: tl.tensor,
    vectors: tl.tensor,
    picks: tl.tensor,
    num_rows: tl.tensor,
    VOCAB: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
) -> None:
    pdl.wait_and_launch_next()
    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    tokens = tl.program_id(1) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[None, :]
    picked = rows if picks is None else tl.load(picks + rows, rows < num_rows, 0)
    places, is_inside = logits + rows.to(tl.int64) * VOCAB + tokens, (rows < num_rows) & (tokens < VOCAB)
    total = tl.load(places, is_inside, 0.0).to(tl.float32)
    for start in tl.static_range(0, RANK, BLOCK_RANK):
        inputs = start + tl.arange(0, BLOCK_RANK)
        own = tl.load(vectors + picked * RANK + inputs[None, :], (rows < num_rows) & (inputs[None, :] < RANK), 0.0)
        theirs = tl.load(token_rows + tokens * RANK + inputs[:, None], (tokens < VOCAB) & (inputs[:, None] < RANK), 0.0)
        total = tl.dot(own, theirs, total, input_precision="ieee")
    tl.store(places, total.to(logits.dtype.element_ty), is_inside)


def add_token_bias_triton(logits: Tensor, token_rows: Tensor, vectors: Tensor, picks: Tensor | None = None) -> Tensor:
    (rows, vocab_size), rank, is_wide = logits.shape, token_rows.shape[1], logits.dtype == torch.float32
    block_rows = 16 if rows <= 16 or is_wide else 64
    block_rank = max(16, min(triton.next_power_of_2(rank), 32 if is_wide else 256))
    grid = (triton.cdiv(rows, block_rows), triton.cdiv(vocab_size, _BLOCK_TOKENS))
    sizes = (vocab_size, rank, block_rows, _BLOCK_TOKENS, block_rank)
    _add_token_bias[grid](logits, token_rows, vectors, picks, rows, *sizes, launch_pdl=pdl.has_pdl(logits.device))
    return logits


add_token_bias = by_device(add_token_bias_triton, add_token_bias_torch)
