"""Chooses how a pass's attention is tiled."""

from collections.abc import Sequence

from torch import Tensor

from ...kernels import dispatch
from ...kernels.attention import choose_latent_tiling, choose_tiling, invariant_tile_rows, made_invariant
from ...kernels.paged import Tiling
from ...models.spec import ModelSpec
from ..config.resolved import MAX_GRAPH_RUN_ROWS
from .staging import Feed

_CPU_TILE_ROWS = 512


def run_row_choices(most_run_rows: int) -> list[int]:
    """The rows a request that attention is tiled for. Tiles for deep drafts would slow a step without any by 12%."""
    return sorted({1, min(2, most_run_rows), most_run_rows})


def nearest_run_rows(mean_rows: float, most_run_rows: int) -> int:
    return next((rows for rows in run_row_choices(most_run_rows) if mean_rows <= 1.25 * rows), most_run_rows)


def tiling_for(
    spec: ModelSpec, like: Tensor, num_rows: int, run_rows: int, feeds: Sequence[Feed], is_invariant: bool = False
) -> Tiling:
    """`like` has the pass's device and dtype. `run_rows` is how many rows a decoding request usually has."""
    if not dispatch.runs_triton(like):
        return Tiling(1 if is_invariant else _CPU_TILE_ROWS, 1)
    if spec.latent:
        tiling = choose_latent_tiling(num_rows, spec.num_heads, like.dtype)
        return made_invariant(tiling, tiling.tile_rows) if is_invariant else tiling
    is_decode = all(len(feed.token_ids) <= MAX_GRAPH_RUN_ROWS for feed in feeds)
    group = spec.num_heads // spec.num_kv_heads
    tiling = choose_tiling(num_rows, run_rows if is_decode else None, group, spec.num_kv_heads, like.dtype)
    return made_invariant(tiling, invariant_tile_rows(group, like.dtype)) if is_invariant else tiling
