"""Picks each token's experts from its router's logits."""

import torch
import triton
import triton.language as tl

from splitserve_kernels.chaining import chained, let_next_start, wait_for_inputs
from splitserve_kernels.operands import Choices, Routing


@triton.jit
def _without_losing_groups(keys: tl.tensor, NUM_CHOSEN_GROUPS: tl.constexpr, BY_BEST_TWO: tl.constexpr) -> tl.tensor:
    """`keys` is [group, member]."""
    merits = tl.max(keys, 1)
    if BY_BEST_TWO:
        members = tl.arange(0, keys.shape[1])[None, :]
        best = tl.min(tl.where(keys == merits[:, None], members, keys.shape[1]), 1)
        merits += tl.max(tl.where(members == best[:, None], float("-inf"), keys), 1)
    groups = tl.arange(0, keys.shape[0])
    is_tied = (merits[None, :] == merits[:, None]) & (groups[None, :] < groups[:, None])
    num_ahead = tl.sum(((merits[None, :] > merits[:, None]) | is_tied).to(tl.int32), 1)
    return tl.where(num_ahead[:, None] < NUM_CHOSEN_GROUPS, keys, float("-inf"))


@triton.jit
def _route(
    logits: tl.tensor,
    bias: tl.tensor,
    chosen_experts: tl.tensor,
    chosen_weights: tl.tensor,
    scale: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    NUM_CHOSEN: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    NUM_CHOSEN_GROUPS: tl.constexpr,
    IS_SIGMOID: tl.constexpr,
    IS_NORMALISED: tl.constexpr,
    BLOCK_CHOSEN: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_MEMBERS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    let_next_start(CHAINED)
    NUM_MEMBERS: tl.constexpr = NUM_EXPERTS // NUM_GROUPS
    token, groups, members = tl.program_id(0), tl.arange(0, BLOCK_GROUPS)[:, None], tl.arange(0, BLOCK_MEMBERS)[None, :]
    experts, inside = groups * NUM_MEMBERS + members, (groups < NUM_GROUPS) & (members < NUM_MEMBERS)
    wait_for_inputs(CHAINED)
    values = tl.load(logits + token * NUM_EXPERTS + experts, inside, other=float("-inf")).to(tl.float32)
    if IS_SIGMOID:
        scores = tl.sigmoid(values)
    else:
        scores = tl.exp(values - tl.max(values))
        scores /= tl.sum(scores)
    keys = scores
    if bias is not None:
        keys += tl.load(bias + experts, inside, other=0.0).to(tl.float32)
    keys = tl.where(inside, keys, float("-inf"))
    if NUM_CHOSEN_GROUPS < NUM_GROUPS:
        keys = _without_losing_groups(keys, NUM_CHOSEN_GROUPS, IS_SIGMOID)

    places = tl.arange(0, BLOCK_CHOSEN)
    picks, weights = tl.zeros((BLOCK_CHOSEN,), tl.int32), tl.zeros((BLOCK_CHOSEN,), tl.float32)
    for place in tl.static_range(NUM_CHOSEN):
        # A padding token's logits may be NaN, and it still gets an expert that exists.
        pick = tl.min(tl.where(inside & (keys == tl.max(keys)), experts, NUM_EXPERTS - 1))
        is_pick = inside & (experts == pick)
        picks = tl.where(places == place, pick, picks)
        weights = tl.where(places == place, tl.sum(tl.where(is_pick, scores, 0.0)), weights)
        keys = tl.where(is_pick, float("-inf"), keys)
    if IS_NORMALISED:
        weights /= tl.sum(weights) + 1e-20
    tl.store(chosen_experts + token * NUM_CHOSEN + places, picks, places < NUM_CHOSEN)
    tl.store(chosen_weights + token * NUM_CHOSEN + places, weights * scale, places < NUM_CHOSEN)


def route(logits: torch.Tensor, bias: torch.Tensor | None, routing: Routing) -> Choices:
    """`logits` is contiguous, [token, expert]. `bias`, [expert], sways the choice but not the weights."""
    experts = logits.new_empty(len(logits), routing.num_chosen, dtype=torch.int32)
    weights = torch.empty_like(experts, dtype=torch.float32)
    _route[(len(logits),)](
        logits,
        bias,
        experts,
        weights,
        float(routing.scale),
        NUM_EXPERTS=routing.num_experts,
        NUM_CHOSEN=routing.num_chosen,
        NUM_GROUPS=routing.num_groups,
        NUM_CHOSEN_GROUPS=routing.num_chosen_groups,
        IS_SIGMOID=routing.is_sigmoid,
        IS_NORMALISED=routing.is_normalised,
        BLOCK_CHOSEN=triton.next_power_of_2(routing.num_chosen),
        BLOCK_GROUPS=triton.next_power_of_2(routing.num_groups),
        BLOCK_MEMBERS=triton.next_power_of_2(routing.num_experts // routing.num_groups),
        num_warps=1,
        **chained(),
    )
    return Choices(experts, weights, routing.num_experts)
