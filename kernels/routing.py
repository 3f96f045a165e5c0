"""Chooses each row's experts, and lists each expert's rows, without the host."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .activation import sigmoid_torch
from .dispatch import by_device


class RoutingRule(NamedTuple):
    experts_per_row: int
    uses_sigmoid: bool  # or a softmax
    num_groups: int  # a group is worth its two best experts, and only the best `kept_groups` are chosen from
    kept_groups: int
    normalises: bool  # the chosen weights sum to 1, before `scale`
    scale: float


class Routes(NamedTuple):
    """A pair is one row with one of its experts, numbered row * experts_per_row + choice."""

    weights: Tensor  # float32 [rows, experts_per_row]
    counts: Tensor  # int32 [experts]
    pairs: Tensor  # int32 [experts, rows]: each expert's pairs, in any order, and then anything
    chosen: Tensor  # int32 [rows, experts_per_row]


def list_pairs_torch(chosen: Tensor, weights: Tensor, first_expert: int, num_experts: int) -> Routes:
    """The routes to a range of experts, numbered from its start. Other pairs are in no list."""
    experts = torch.arange(first_expert, first_expert + num_experts, device=chosen.device)
    is_listed = chosen[None] == experts[:, None, None]
    has_row, choices = is_listed.max(2)
    order = has_row.argsort(dim=1, descending=True, stable=True)
    pairs = order * chosen.shape[1] + choices.gather(1, order)
    return Routes(weights, has_row.sum(1).int(), pairs.int(), chosen)


def route_torch(logits: Tensor, bias: Tensor | None, rule: RoutingRule) -> Routes:
    """`bias` sways the choice of experts, and not their weights."""
    rows, num_experts = logits.shape
    scores = sigmoid_torch(logits) if rule.uses_sigmoid else logits.softmax(1)
    merits = (scores if bias is None else scores + bias).nan_to_num(0)
    if rule.kept_groups < rule.num_groups:
        grouped = merits.view(rows, rule.num_groups, -1)
        dropped = grouped.topk(2).values.sum(2).argsort(descending=True, stable=True)[:, rule.kept_groups :]
        grouped[torch.arange(rows, device=logits.device)[:, None], dropped] = -torch.inf
    chosen = merits.argsort(descending=True, stable=True)[:, : rule.experts_per_row]
    weights = scores.gather(1, chosen)
    if rule.normalises:
        weights /= weights.sum(1, keepdim=True) + 1e-20
    return list_pairs_torch(chosen.int(), weights * rule.scale, 0, num_experts)


@triton.jit
def _keep_best_groups(merits: tl.tensor, groups: tl.tensor, NUM_GROUPS: tl.constexpr, KEPT: tl.constexpr) -> tl.tensor:
    BLOCK: tl.constexpr = triton.next_power_of_2(NUM_GROUPS)
    numbers = tl.arange(0, BLOCK)
    is_member = groups[None, :] == numbers[:, None]
    members = tl.where(is_member, merits[None, :], float("-inf"))
    best, place = tl.max(members, 1, return_indices=True)
    is_best = tl.arange(0, merits.shape[0])[None, :] == place[:, None]
    worth = best + tl.max(tl.where(is_best, float("-inf"), members), 1)
    is_tied_ahead = (worth[None, :] == worth[:, None]) & (numbers[None, :] < numbers[:, None])
    rank = tl.sum(((worth[None, :] > worth[:, None]) | is_tied_ahead).to(tl.int32), 1)
    return tl.max(tl.where(rank[:, None] < KEPT, members, float("-inf")), 0)


@triton.jit(do_not_specialize=["num_rows"])
def _route(
    logits: tl.tensor,
    bias: tl.tensor,
    out: Routes,
    num_rows: tl.tensor,
    EXPERTS: tl.constexpr,
    PER_ROW: tl.constexpr,
    SIGMOID: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    NORMALISE: tl.constexpr,
    SCALE: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    x = tl.load(logits + row * EXPERTS + experts, mask=experts < EXPERTS, other=float("-inf"))
    scores = tl.sigmoid(x) if SIGMOID else tl.softmax(x, 0)
    merits = scores
    if bias is not None:
        merits += tl.load(bias + experts, mask=experts < EXPERTS, other=0.0)
    # A row of NaN must still name real experts. Its weights carry the NaN on.
    merits = tl.where(experts < EXPERTS, tl.where(merits == merits, merits, 0.0), float("-inf"))
    if KEPT_GROUPS < NUM_GROUPS:
        merits = _keep_best_groups(merits, experts // (EXPERTS // NUM_GROUPS), NUM_GROUPS, KEPT_GROUPS)
    choices = tl.full(experts.shape, -1, tl.int32)
    for choice in tl.static_range(PER_ROW):
        is_next = experts == tl.argmax(merits, 0)
        choices = tl.where(is_next, choice, choices)
        merits = tl.where(is_next, float("-inf"), merits)
    is_chosen = choices >= 0
    if NORMALISE:
        scores /= tl.sum(tl.where(is_chosen, scores, 0.0), 0) + 1e-20
    pairs = row * PER_ROW + choices
    tl.store(out.weights + pairs, scores * SCALE, mask=is_chosen)
    tl.store(out.chosen + pairs, experts, mask=is_chosen)
    places = tl.atomic_add(out.counts + experts, 1, mask=is_chosen, sem="relaxed")
    tl.store(out.pairs + experts * num_rows + places, pairs, mask=is_chosen)


def route_triton(logits: Tensor, bias: Tensor | None, rule: RoutingRule) -> Routes:
    rows, num_experts = logits.shape
    counts = logits.new_zeros(num_experts, dtype=torch.int32)
    shape = (rows, rule.experts_per_row)
    routes = Routes(logits.new_empty(shape), counts, counts.new_empty(num_experts, rows), counts.new_empty(shape))
    _route[(rows,)](logits, bias, routes, rows, num_experts, *rule, num_warps=1)
    return routes


@triton.jit(do_not_specialize=["num_rows", "first_expert"])
def _list_pairs(
    out: Routes, num_rows: tl.tensor, first_expert: tl.tensor, EXPERTS: tl.constexpr, PER_ROW: tl.constexpr
) -> None:
    pairs = tl.program_id(0) * 128 + tl.arange(0, 128)
    experts = tl.load(out.chosen + pairs, mask=pairs < num_rows * PER_ROW, other=-1) - first_expert
    is_listed = (experts >= 0) & (experts < EXPERTS)
    places = tl.atomic_add(out.counts + experts, 1, mask=is_listed, sem="relaxed")
    # After a failed exchange the ids can be anything. No list may overflow then.
    is_over = is_listed & (places >= num_rows)
    tl.atomic_add(out.counts + experts, -1, mask=is_over, sem="relaxed")
    tl.store(out.pairs + experts * num_rows + places, pairs, mask=is_listed & ~is_over)


def list_pairs_triton(chosen: Tensor, weights: Tensor, first_expert: int, num_experts: int) -> Routes:
    rows, per_row = chosen.shape
    routes = Routes(weights, chosen.new_zeros(num_experts), chosen.new_empty(num_experts, rows), chosen)
    _list_pairs[(triton.cdiv(rows * per_row, 128),)](routes, rows, first_expert, num_experts, per_row)
    return routes


route = by_device(route_triton, route_torch)
list_pairs = by_device(list_pairs_triton, list_pairs_torch)
