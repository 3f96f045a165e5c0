"""Chooses how a pass's attention is tiled."""

from torch import Tensor

from ....kernels import dispatch
from ....kernels.attention.metadata import Tiling
from ....kernels.attention.paged_attention import choose_mla_tiling, choose_tiling, invariant_tile_rows, made_invariant
from ....models.spec import ModelSpec

_CPU_TILE_ROWS = 512


def query_len_choices(max_query_len: int) -> list[int]:
    """The query lengths that attention has tilings for. Tiles for deep drafts would slow a plain step by 12%."""
    return sorted({1, min(2, max_query_len), max_query_len})


def tiling_for(
    spec: ModelSpec, like: Tensor, num_rows: int, query_len: int | None, is_invariant: bool = False
) -> Tiling:
    """`like` has the pass's device and dtype. `query_len` is a decoding request's usual rows, or None for prefill."""
    if not dispatch.runs_triton(like):
        return Tiling(1 if is_invariant else _CPU_TILE_ROWS, 1)
    if spec.latent:
        tiling = choose_mla_tiling(num_rows, spec.num_heads, like.dtype)
        return made_invariant(tiling, tiling.tile_rows) if is_invariant else tiling
    group = spec.num_heads // spec.num_kv_heads
    tiling = choose_tiling(num_rows, query_len, group, spec.num_kv_heads, like.dtype)
    return made_invariant(tiling, invariant_tile_rows(group, like.dtype)) if is_invariant else tiling
