"""The MoE router: picks each row's top-k experts, and lists each expert's rows, with no host sync."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import pdl
from ..activation import sigmoid_torch
from ..dispatch import by_device


class RoutingRule(NamedTuple):
    top_k: int
    uses_sigmoid: bool  # or a softmax
    num_groups: int  # grouped top-k: a group scores its two best experts, and `kept_groups` are kept
    kept_groups: int
    normalises: bool  # the chosen weights sum to 1, before `scale`
    scale: float


# The expert id of a padding row.
NO_EXPERT = -1
_NO_EXPERT = tl.constexpr(NO_EXPERT)


class Routing(NamedTuple):
    """A pair is one row with one of its experts, numbered row * top_k + choice. Only local experts have lists."""

    weights: Tensor  # float32 [rows, top_k]
    counts: Tensor  # int32 [local experts]
    pairs: Tensor  # int32 [local experts, rows]: each expert's `counts` pairs, in any order
    topk_ids: Tensor  # int32 [rows, top_k], among all experts


def list_pairs_torch(topk_ids: Tensor, weights: Tensor, local: range) -> Routing:
    """Lists the pairs of the `local` experts. Both tensors may be columns of a wider one."""
    experts = torch.arange(local.start, local.stop, device=topk_ids.device)
    is_listed = topk_ids[None] == experts[:, None, None]
    has_row, choices = is_listed.max(2)
    order = has_row.argsort(dim=1, descending=True, stable=True)
    pairs = order * topk_ids.shape[1] + choices.gather(1, order)
    return Routing(weights.contiguous(), has_row.sum(1).int(), pairs.int(), topk_ids)


def route_torch(
    logits: Tensor, bias: Tensor | None, rule: RoutingRule, is_live: Tensor, local: range, scales: Tensor | None = None
) -> Routing:
    """`bias` is the score correction bias. It changes which experts are picked, and not their weights.

    `scales` has a last factor for each expert's weight.
    A row that is not live goes to no expert. Padding rows are all alike, so they would all go to the same ones.
    """
    rows = len(logits)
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
    if scales is not None:
        weights *= scales[topk_ids]
    topk_ids = torch.where(is_live[:, None] != 0, topk_ids.int(), NO_EXPERT)
    return list_pairs_torch(topk_ids, weights * rule.scale, local)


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


@triton.jit(do_not_specialize=["num_rows", "first_local"])
def _route(
    logits: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    is_live: tl.tensor,
    out: Routing,
    num_rows: tl.tensor,
    first_local: tl.tensor,
    LOCAL: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    NORMALISE: tl.constexpr,
    SCALE: tl.constexpr,
) -> None:
    pdl.wait_and_launch_next()
    row = tl.program_id(0)
    is_routed = tl.load(is_live + row) != 0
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
    # Integers that sort as the scores do, since a warp reduces those in one instruction.
    bits = choice_scores.to(tl.int32, bitcast=True)
    keys = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    for choice in tl.static_range(TOP_K):
        is_next = experts == tl.min(tl.where(keys == tl.max(keys, 0), experts, EXPERTS), 0)
        choices = tl.where(is_next, choice, choices)
        keys = tl.where(is_next, -0x7FFFFFFF, keys)
    is_chosen = choices >= 0
    if NORMALISE:
        scores /= tl.sum(tl.where(is_chosen, scores, 0.0), 0) + 1e-20
    if scales is not None:
        scores *= tl.load(scales + experts, mask=experts < EXPERTS, other=0.0)
    pairs = row * TOP_K + choices
    tl.store(out.weights + pairs, scores * SCALE, mask=is_chosen)
    tl.store(out.topk_ids + pairs, tl.where(is_routed, experts, _NO_EXPERT), mask=is_chosen)
    if LOCAL > 0:
        local = experts - first_local
        is_listed = is_chosen & is_routed & (local >= 0) & (local < LOCAL)
        places = tl.atomic_add(out.counts + local, 1, mask=is_listed, sem="relaxed")
        tl.store(out.pairs + local * num_rows + places, pairs, mask=is_listed)


@triton.jit
def _zero(counts: tl.tensor, COUNT: tl.constexpr) -> None:
    pdl.wait_and_launch_next()
    places = tl.arange(0, triton.next_power_of_2(COUNT))
    tl.store(counts + places, 0, mask=places < COUNT)


def _zeros(count: int, device: torch.device) -> Tensor:
    """torch's own fill would end the overlap of the kernels around it."""
    counts = torch.empty(count, dtype=torch.int32, device=device)
    if count:
        _zero[(1,)](counts, count, launch_pdl=pdl.has_pdl(device))
    return counts


def route_triton(
    logits: Tensor, bias: Tensor | None, rule: RoutingRule, is_live: Tensor, local: range, scales: Tensor | None = None
) -> Routing:
    rows, num_experts = logits.shape
    counts, shape = _zeros(len(local), logits.device), (rows, rule.top_k)
    routing = Routing(logits.new_empty(shape), counts, counts.new_empty(len(local), rows), counts.new_empty(shape))
    _route[(rows,)](
        logits,
        bias,
        scales,
        is_live,
        routing,
        rows,
        local.start,
        len(local),
        num_experts,
        *rule,
        num_warps=1,
        launch_pdl=pdl.has_pdl(logits.device),
    )
    return routing


@triton.jit(do_not_specialize=["num_rows", "first_local"])
def _list_pairs(
    weights: tl.tensor,
    out: Routing,
    num_rows: tl.tensor,
    first_local: tl.tensor,
    LOCAL: tl.constexpr,
    TOP_K: tl.constexpr,
    STRIDE: tl.constexpr,
) -> None:
    pairs = tl.program_id(0) * 128 + tl.arange(0, 128)
    sources = pairs // TOP_K * STRIDE + pairs % TOP_K
    local = tl.load(out.topk_ids + sources, mask=pairs < num_rows * TOP_K, other=_NO_EXPERT) - first_local
    is_listed = (local >= 0) & (local < LOCAL)
    tl.store(out.weights + pairs, tl.load(weights + sources, mask=is_listed), mask=is_listed)
    places = tl.atomic_add(out.counts + local, 1, mask=is_listed, sem="relaxed")
    # After a failed dispatch the ids can be garbage, and a list must still not overflow.
    is_over = is_listed & (places >= num_rows)
    tl.atomic_add(out.counts + local, -1, mask=is_over, sem="relaxed")
    tl.store(out.pairs + local * num_rows + places, pairs, mask=is_listed & ~is_over)


def list_pairs_triton(topk_ids: Tensor, weights: Tensor, local: range) -> Routing:
    rows, top_k = topk_ids.shape
    counts, pairs = topk_ids.new_zeros(len(local)), topk_ids.new_empty(len(local), rows)
    routing = Routing(weights.new_empty(rows, top_k), counts, pairs, topk_ids)
    grid = (triton.cdiv(rows * top_k, 128),)
    _list_pairs[grid](weights, routing, rows, local.start, len(local), top_k, topk_ids.stride(0))
    return routing


route = by_device(route_triton, route_torch)
list_pairs = by_device(list_pairs_triton, list_pairs_torch)
