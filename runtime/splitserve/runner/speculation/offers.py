"""The shapes of rounds that a runner offers, and what each is expected to cost."""

import logging
import math
from dataclasses import dataclass
from typing import NamedTuple

from splitserve.errors import StartupError
from splitserve.layers.experts import Experts
from splitserve.layers.quantized import held_bytes
from splitserve.layers.weights import num_projection_weights
from splitserve.models.decoder import Decoder
from splitserve.options.speculation import MAX_DRAFT_SLOTS, SpeculationOptions
from splitserve.runner.speculation.proposers import Proposer, StandaloneProposer
from splitserve.scheduler.speculation import expected_tokens
from splitserve.scheduler.step import DraftShape, RoundOffer

logger = logging.getLogger(__name__)

EAGLE_SHAPE = DraftShape(depth=5, num_branches=4, num_nodes=8)
CHAIN_DEPTH = 3
BEST_ACCEPTANCE = 0.95  # a round that would not pay even then is not offered


class Machine(NamedTuple):
    """Times are in bytes of weights that could be read meanwhile."""

    per_product: float  # of one weight with one token
    per_layer: float  # however small it is


GPU = Machine(per_product=2 / 300, per_layer=60e6)
CPU = Machine(per_product=2 / 6, per_layer=4e6)


def asked_shape(options: SpeculationOptions, *, prefers_trees: bool) -> DraftShape:
    depth, width, num_nodes = (
        options.speculative_num_steps,
        options.speculative_eagle_topk,
        options.speculative_num_draft_tokens,
    )
    width = width or (EAGLE_SHAPE.num_branches if prefers_trees and not depth else 1)
    if width == 1:
        depth = depth or (num_nodes - 1 if num_nodes else CHAIN_DEPTH)
        if num_nodes not in (None, depth + 1):
            logger.warning("--speculative-num-draft-tokens is taken as %d, which a chain of %d has", depth + 1, depth)
        return DraftShape(depth, 1, depth + 1)
    shape = _tree(depth or EAGLE_SHAPE.depth, width, num_nodes or EAGLE_SHAPE.num_nodes)
    if width * (shape.depth - 1) > MAX_DRAFT_SLOTS:
        raise StartupError(f"--speculative-eagle-topk x (--speculative-num-steps - 1) may be at most {MAX_DRAFT_SLOTS}")
    return shape


def offered_depths(largest: DraftShape, *, adapts: bool) -> list[int]:
    return sorted({1, math.ceil(largest.depth / 2), largest.depth}) if adapts else [largest.depth]


def offers_for(
    largest: DraftShape, target: Decoder, proposer: Proposer, max_entries: int, max_tokens: int, *, adapts: bool
) -> tuple[RoundOffer, ...]:
    if _width(largest) > max_tokens:
        raise StartupError(f"a round of {_width(largest)} tokens is more than --chunked-prefill-size {max_tokens}")
    if not adapts:
        return (RoundOffer(largest, [1.0] * min(max_entries, max_tokens // _width(largest))),)
    machine = GPU if target.embed_tokens.weight.is_cuda else CPU
    costs, offers = RoundCosts(target, proposer, machine), []
    for depth in offered_depths(largest, adapts=True):
        num_nodes = 1 + math.ceil((largest.num_nodes - 1) * depth / largest.depth)
        shape = _tree(depth, min(largest.num_branches, num_nodes - 1), num_nodes)
        by_entries = [costs.of(shape, 1 + index) for index in range(min(max_entries, max_tokens // _width(shape)))]
        while by_entries and by_entries[-1] > expected_tokens(BEST_ACCEPTANCE, depth):
            by_entries.pop()
        offers.append(RoundOffer(shape, by_entries))
    if not any(offer.costs for offer in offers):
        logger.warning("The draft is too costly to speed this model up here, so it will not be used")
    return tuple(offers)


def _tree(depth: int, width: int, num_nodes: int) -> DraftShape:
    """Cut down to what the others allow."""
    depth = min(depth, num_nodes - 1)
    return DraftShape(depth, width, min(num_nodes, 1 + width + (depth - 1) * width**2))


def _width(shape: DraftShape) -> int:
    return max(shape.num_nodes, shape.num_branches)


@dataclass(frozen=True)
class PassCost:
    """Of one pass through some layers. More tokens touch more of their experts."""

    fixed: float
    per_token: float
    expert_bytes: int = 0
    expert_share: float = 0.0  # of one token

    @classmethod
    def of_layers(cls, model: Decoder, machine: Machine) -> "PassCost":
        mixtures = [layer for layer in model.layers.modules() if isinstance(layer, Experts)]
        routed = [projection for each in mixtures for projection in (each.gate_up_proj, each.down_proj)]
        share = mixtures[0].routing.num_chosen / mixtures[0].routing.num_experts if mixtures else 0.0
        expert_bytes = sum(map(held_bytes, routed))
        num_products = num_projection_weights(model.layers) - (1 - share) * sum(map(num_projection_weights, routed))
        fixed = held_bytes(model.layers) - expert_bytes + len(model.layers) * machine.per_layer
        return cls(fixed, num_products * machine.per_product, expert_bytes, share)

    @classmethod
    def of_head(cls, model: Decoder, machine: Machine) -> "PassCost":
        return cls(held_bytes(model.lm_head), num_projection_weights(model.lm_head) * machine.per_product)

    def __call__(self, num_tokens: int) -> float:
        touched = 1 - (1 - self.expert_share) ** num_tokens
        return self.fixed + num_tokens * self.per_token + touched * self.expert_bytes


class RoundCosts:
    """It leaves attention out, which makes a round seem dearer than it is: all its tokens share one read of the KV."""

    def __init__(self, target: Decoder, proposer: Proposer, machine: Machine) -> None:
        draft, free = proposer.model, PassCost(0, 0)
        self._target = PassCost.of_layers(target, machine), PassCost.of_head(target, machine)
        self._draft = PassCost.of_layers(draft, machine) if draft else free
        self._draft_head = PassCost.of_head(draft, machine) if draft else free
        self._runs_root = isinstance(proposer, StandaloneProposer)

    def of(self, shape: DraftShape, num_entries: int) -> float:
        """In plain steps."""
        first = self._draft_head(num_entries) + self._runs_root * self._draft(num_entries)
        later = self._draft_head(num_entries * shape.num_branches) + self._draft(num_entries * shape.num_branches)
        whole = first + (shape.depth - 1) * later + self._step(num_entries * shape.num_nodes)
        return whole / self._step(num_entries)

    def _step(self, num_tokens: int) -> float:
        return sum(cost(num_tokens) for cost in (*self._target, self._draft))
