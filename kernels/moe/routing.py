"""The MoE router: picks each row's top-k experts, and lists each expert's rows, with no host sync."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..activation import sigmoid_torch
from ..dispatch import by_device


class RoutingRule(NamedTuple):
    top_k: int
    uses_sigmoid: bool  # or a softmax
    num_groups: int  # grouped top-k: a group scores its two best experts, and `kept_groups` are kept
    kept_groups: int
    normalises: bool  # the chosen weights sum to 1, before `scale`
    scale: float


class Routing(NamedTuple):
    """A pair is one row with one of its experts, numbered row * experts_per_row + choice."""

    weights: Tensor  # float32 [rows, experts_per_row]
    counts: Tensor  # int32 [experts]
    pairs: Tensor  # int32 [experts, rows]: each expert's `counts` pairs, in any order
    topk_ids: Tensor  # int32 [rows, experts_per_row]


def list_pairs_torch(topk_ids: Tensor, weights: Tensor, first_expert: int, num_experts: int) -> Routing:
    """The routes to a range of experts, numbered from its start. Pairs of other experts are left out."""
    experts = torch.arange(first_expert, first_expert + num_experts, device=topk_ids.device)
    is_listed = topk_ids[None] == experts[:, None, None]
    has_row, choices = is_listed.max(2)
    order = has_row.argsort(dim=1, descending=True, stable=True)
    pairs = order * topk_ids.shape[1] + choices.gather(1, order)
    return Routing(weights, has_row.sum(1).int(), pairs.int(), topk_ids)


def route_torch(logits: Tensor, bias: Tensor | None, rule: RoutingRule) -> Routing:
    """`bias` is the score correction bias. It changes which experts are picked, and not their weights."""
    rows, num_experts = logits.shape
    scores = sigmoid_torch(logits) if rule.uses_sigmoid else logits.softmax(1)
    choice_scores = (scores if bias is None else scores + bias).nan_to_num(0)
    if rule.kept_groups < rule.num_groups:
        grouped = choice_scores.view(rows, rule.num_groups, -1)
        dropped = grouped.topk(2).values.sum(2).argsort(descending=True, stable=True)[:, rule.kept_groups :]
        grouped[torch.arange(rows, device=logits.device)[:, None], dropped] = -torch.inf
    topk_ids = choice_scores.argsort(descending=True, stable=True)[:, : rule.top_k]
    weights = scores.gather(1, topk_ids)
    if rule.normalises:
        weights /= weights.sum(1, keepdim=True) + 1e-20
    return list_pairs_torch(topk_ids.int(), weights * rule.scale, 0, num_experts)


@triton.jit
def _keep_best_groups(
    choice_scores: tl.tensor, groups: tl.tensor, NUM_GROUPS: tl.constexpr, KEPT: tl.constexpr
) -> tl.tensor:
    BLOCK: tl.constexpr = triton.next_power_of_2(NUM_GROUPS)
    numbers = tl.arange(0, BLOCK)
    is_member = groups[None, :] == numbers[:, None]
    members = tl.where(is_member, choice_scores[None, :], float("-inf"))
    best, place = tl.max(members, 1, return_indices=True)
    is_best = tl.arange(0, choice_scores.shape[0])[None, :] == place[:, None]
    group_scores = best + tl.max(tl.where(is_best, float("-inf"), members), 1)
    is_tied_ahead = (group_scores[None, :] == group_scores[:, None]) & (numbers[None, :] < numbers[:, None])
    rank = tl.sum(((group_scores[None, :] > group_scores[:, None]) | is_tied_ahead).to(tl.int32), 1)
    return tl.max(tl.where(rank[:, None] < KEPT, members, float("-inf")), 0)


@triton.jit(do_not_specialize=["num_rows"])
def _route(
    logits: tl.tensor,
    bias: tl.tensor,
    out: Routing,
    num_rows: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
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
    choice_scores = scores
    if bias is not None:
        choice_scores += tl.load(bias + experts, mask=experts < EXPERTS, other=0.0)
    # A row of NaN must still name real experts. Its weights carry the NaN on.
    choice_scores = tl.where(
        experts < EXPERTS, tl.where(choice_scores == choice_scores, choice_scores, 0.0), float("-inf")
    )
    if KEPT_GROUPS < NUM_GROUPS:
        choice_scores = _keep_best_groups(choice_scores, experts // (EXPERTS // NUM_GROUPS), NUM_GROUPS, KEPT_GROUPS)
    choices = tl.full(experts.shape, -1, tl.int32)
    for choice in tl.static_range(TOP_K):
        is_next = experts == tl.argmax(choice_scores, 0)
        choices = tl.where(is_next, choice, choices)
        choice_scores = tl.where(is_next, float("-inf"), choice_scores)
    is_chosen = choices >= 0
    if NORMALISE:
        scores /= tl.sum(tl.where(is_chosen, scores, 0.0), 0) + 1e-20
    pairs = row * TOP_K + choices
    tl.store(out.weights + pairs, scores * SCALE, mask=is_chosen)
    tl.store(out.topk_ids + pairs, experts, mask=is_chosen)
    places = tl.atomic_add(out.counts + experts, 1, mask=is_chosen, sem="relaxed")
    tl.store(out.pairs + experts * num_rows + places, pairs, mask=is_chosen)


def route_triton(logits: Tensor, bias: Tensor | None, rule: RoutingRule) -> Routing:
    rows, num_experts = logits.shape
    counts = logits.new_zeros(num_experts, dtype=torch.int32)
    shape = (rows, rule.top_k)
    routing = Routing(logits.new_empty(shape), counts, counts.new_empty(num_experts, rows), counts.new_empty(shape))
    _route[(rows,)](logits, bias, routing, rows, num_experts, *rule, num_warps=1)
    return routing


@triton.jit(do_not_specialize=["num_rows", "first_expert"])
def _list_pairs(
    out: Routing, num_rows: tl.tensor, first_expert: tl.tensor, EXPERTS: tl.constexpr, TOP_K: tl.constexpr
) -> None:
    pairs = tl.program_id(0) * 128 + tl.arange(0, 128)
    experts = tl.load(out.topk_ids + pairs, mask=pairs < num_rows * TOP_K, other=-1) - first_expert
    is_listed = (experts >= 0) & (experts < EXPERTS)
    places = tl.atomic_add(out.counts + experts, 1, mask=is_listed, sem="relaxed")
    # After a failed all-to-all the ids can be garbage, and a list must still not overflow.
    is_over = is_listed & (places >= num_rows)
    tl.atomic_add(out.counts + experts, -1, mask=is_over, sem="relaxed")
    tl.store(out.pairs + experts * num_rows + places, pairs, mask=is_listed & ~is_over)


def list_pairs_triton(topk_ids: Tensor, weights: Tensor, first_expert: int, num_experts: int) -> Routing:
    rows, top_k = topk_ids.shape
    routing = Routing(weights, topk_ids.new_zeros(num_experts), topk_ids.new_empty(num_experts, rows), topk_ids)
    _list_pairs[(triton.cdiv(rows * top_k, 128),)](routing, rows, first_expert, num_experts, top_k)
    return routing


route = by_device(route_triton, route_torch)
list_pairs = by_device(list_pairs_triton, list_pairs_torch)
