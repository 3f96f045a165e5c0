"""Each request's progress, kept on the device so that the host can plan a step before the last one ends."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..attention.metadata import PAD_SLOT_ID
from ..dispatch import by_device

# As `forced_accepts`: accept the drafts that equal the sampled tokens.
BY_MATCH = -1
# The token of a row after its request's first rejected draft.
REJECTED = -1
# As a run's length: this row of logits is padding.
PADDING = -1
# The ring buffer holds the deepest drafts, the step before them, and the longest marker or bad word before that.
RECENT_TOKENS = tl.constexpr(256)
_PAD_SLOT_ID = tl.constexpr(PAD_SLOT_ID)


class Progress(NamedTuple):
    """int32, by request index."""

    last_token: Tensor  # the last accepted token, which has no KV yet
    next_position: Tensor  # that token's position
    final_position: Tensor  # rows beyond it are dead: they write no KV and sample nothing
    counted: Tensor  # tokens before this position are in the sampling state
    first_uncached: Tensor  # rows before it are recomputed for a head, and must not write to shared blocks
    drafts: Tensor  # from a head: their number, and then each of them
    recent: Tensor  # ring buffer: position p is at p mod RECENT_TOKENS; rejected drafts are overwritten


class PlannedRows(NamedTuple):
    """The host's description of a pass: one int32 for each row."""

    request_indices: Tensor
    starts: Tensor  # the position of the request's first row, or ON_DEVICE
    offsets: Tensor  # the row's offset among its request's rows
    tokens: Tensor  # or ON_DEVICE for the last accepted token and a head's drafts


class ModelInputs(NamedTuple):
    tokens: Tensor
    positions: Tensor
    slot_mapping: Tensor  # PAD_SLOT_ID marks a dead row


class Runs(NamedTuple):
    """One int32 for each row of logits. A run is a request's last token followed by its drafts."""

    rows: Tensor  # the row of the pass that the logits come from
    lengths: Tensor  # at a run's first row, its length; elsewhere 0, or PADDING
    forced_accepts: Tensor  # at a run's first row: BY_MATCH, or a count for synthetic acceptance
    is_committed: Tensor  # at a run's first row: 0 if its token is itself a draft, as in a drafter's later passes


@triton.jit
def recent_token(line: tl.tensor, position: tl.tensor) -> tl.tensor:
    return tl.load(line + (tl.cast(position, tl.int32) & (RECENT_TOKENS - 1)))


def prepare_inputs_torch(
    block_table: Tensor, block_size: int, planned: PlannedRows, progress: Progress, out: ModelInputs
) -> None:
    """Fills `out` with each planned row's token, position and KV slot."""
    request_indices = planned.request_indices
    starts = torch.where(planned.starts < 0, progress.next_position[request_indices], planned.starts)
    wanted, final, num_drafts = (
        starts + planned.offsets,
        progress.final_position[request_indices],
        progress.drafts[request_indices, 0],
    )
    # The plan has a row for each draft that it asked the head for. Rows of drafts that were not made are dead.
    final = torch.where(planned.tokens < 0, torch.minimum(final, starts + num_drafts), final)
    places = torch.minimum(planned.offsets, num_drafts)
    on_device = torch.where(places > 0, progress.drafts[request_indices, places], progress.last_token[request_indices])
    positions = torch.minimum(wanted, final).clamp(min=0)
    slot_mapping = block_table[request_indices, positions // block_size] * block_size + positions % block_size
    out.tokens.copy_(torch.where(planned.tokens < 0, on_device, planned.tokens))
    out.positions.copy_(positions)
    out.slot_mapping.copy_(
        torch.where(
            (wanted <= final) & (positions >= progress.first_uncached[request_indices]), slot_mapping, PAD_SLOT_ID
        )
    )
    is_new = (wanted <= final) & (positions >= progress.counted[request_indices])
    progress.recent[request_indices[is_new], positions[is_new] % RECENT_TOKENS.value] = out.tokens[is_new]


@triton.jit(do_not_specialize=["num_rows"])
def _prepare_inputs(
    block_table: tl.tensor,
    planned: PlannedRows,
    progress: Progress,
    out: ModelInputs,
    num_rows: tl.tensor,
    TABLE_WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    DRAFTS_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # Out-of-range lanes repeat the last row, so the loads need no mask.
    rows = tl.minimum(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), num_rows - 1)
    request_index = tl.load(planned.request_indices + rows)
    start = tl.load(planned.starts + rows)
    token = tl.load(planned.tokens + rows)
    offset = tl.load(planned.offsets + rows)
    start = tl.where(start < 0, tl.load(progress.next_position + request_index), start)
    wanted = start + offset
    final = tl.load(progress.final_position + request_index)
    drafts = progress.drafts + request_index * DRAFTS_WIDTH
    num_drafts = tl.load(drafts)
    final = tl.where(token < 0, tl.minimum(final, start + num_drafts), final)
    place = tl.minimum(offset, num_drafts)
    token = tl.where(
        token < 0, tl.where(place > 0, tl.load(drafts + place), tl.load(progress.last_token + request_index)), token
    )
    position = tl.maximum(tl.minimum(wanted, final), 0)
    block = tl.load(block_table + request_index.to(tl.int64) * TABLE_WIDTH + position // BLOCK_SIZE)
    tl.store(out.tokens + rows, token)
    tl.store(out.positions + rows, position)
    writes = (wanted <= final) & (position >= tl.load(progress.first_uncached + request_index))
    tl.store(out.slot_mapping + rows, tl.where(writes, block * BLOCK_SIZE + position % BLOCK_SIZE, _PAD_SLOT_ID))
    is_new = (wanted <= final) & (position >= tl.load(progress.counted + request_index))
    tl.store(progress.recent + request_index * RECENT_TOKENS + position % RECENT_TOKENS, token, mask=is_new)


def prepare_inputs_triton(
    block_table: Tensor, block_size: int, planned: PlannedRows, progress: Progress, out: ModelInputs
) -> None:
    rows, block = len(planned.request_indices), 128
    sizes = (block_table.shape[1], block_size, progress.drafts.shape[1], block)
    _prepare_inputs[(triton.cdiv(rows, block),)](block_table, planned, progress, out, rows, *sizes)


prepare_inputs = by_device(prepare_inputs_triton, prepare_inputs_torch)
