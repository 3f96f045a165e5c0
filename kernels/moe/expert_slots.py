"""Under EPLB: counts each expert's rows, and sends each row to one of the expert's copies."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import pdl
from ..dispatch import by_device
from .routing import NO_EXPERT

_NO_EXPERT = tl.constexpr(NO_EXPERT)
_BLOCK = 128


class SlotTable(NamedTuple):
    """Of one layer. Slots are numbered through all ranks."""

    slots: Tensor  # int32: those of the first expert, then those of the second, and so on
    starts: Tensor  # int32 [experts + 1]: where each expert's begin among those
    loads: Tensor  # int64 [experts]: the rows that it has got from this rank


def to_slots_torch(topk_ids: Tensor, table: SlotTable, first_turn: int) -> Tensor:
    """Rows take turns among the copies. An id that is no real expert's gives NO_EXPERT."""
    is_real = (topk_ids >= 0) & (topk_ids < len(table.loads))
    experts, turns = topk_ids * is_real, first_turn + torch.arange(len(topk_ids), device=topk_ids.device)[:, None]
    table.loads.index_add_(0, experts.flatten(), is_real.flatten().long())
    starts = table.starts[experts]
    return torch.where(is_real, table.slots[starts + turns % (table.starts[experts + 1] - starts)], NO_EXPERT)


@triton.jit(do_not_specialize=["first_turn", "num_pairs"])
def _to_slots(
    topk_ids: tl.tensor,
    table: SlotTable,
    out: tl.tensor,
    first_turn: tl.tensor,
    num_pairs: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pdl.wait_and_launch_next()
    pairs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    experts = tl.load(topk_ids + pairs, pairs < num_pairs, _NO_EXPERT)
    is_real = (experts >= 0) & (experts < EXPERTS)
    experts = tl.where(is_real, experts, 0)
    tl.atomic_add(table.loads + experts, is_real.to(tl.int64), mask=is_real, sem="relaxed")
    starts, ends = tl.load(table.starts + experts), tl.load(table.starts + experts + 1)
    slots = tl.load(table.slots + starts + (first_turn + pairs // TOP_K) % (ends - starts))
    tl.store(out + pairs, tl.where(is_real, slots, _NO_EXPERT), pairs < num_pairs)


def to_slots_triton(topk_ids: Tensor, table: SlotTable, first_turn: int) -> Tensor:
    out, count, has_pdl = torch.empty_like(topk_ids), topk_ids.numel(), pdl.has_pdl(topk_ids.device)
    sizes = (len(table.loads), topk_ids.shape[1], _BLOCK)
    _to_slots[(triton.cdiv(count, _BLOCK),)](topk_ids, table, out, first_turn, count, *sizes, launch_pdl=has_pdl)
    return out


to_slots = by_device(to_slots_triton, to_slots_torch)
