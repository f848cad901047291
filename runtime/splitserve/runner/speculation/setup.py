"""Brings up speculation: loads the draft, refuses what does not fit, and warms up every shape of round."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from splitserve.distributed.ranks import Ranks
from splitserve.errors import StartupError
from splitserve.layers.attention import caching_layers
from splitserve.loading.checkpoint import Checkpoint
from splitserve.loading.drafts import Draft
from splitserve.models.decoder import Decoder
from splitserve.models.dividing import AbsentDraft, divide_draft
from splitserve.models.draft_heads import DraftHead
from splitserve.models.encoder_decoder import EncoderDecoder
from splitserve.models.vision import VisionDecoder
from splitserve.options import ModelOptions
from splitserve.options.compatibility import Feature, features_in
from splitserve.options.speculation import SpeculationOptions
from splitserve.runner import warm_up
from splitserve.runner.graphs import StepGraphs
from splitserve.runner.inspection import SLICE_TOKENS
from splitserve.runner.layout import StepSize
from splitserve.runner.model_runner import ModelRunner
from splitserve.runner.residence import Residence
from splitserve.runner.speculation.offers import asked_shape, offered_depths, offers_for
from splitserve.runner.speculation.proposers import (
    DistantProposer,
    HeadProposer,
    NgramProposer,
    Proposer,
    StandaloneProposer,
)
from splitserve.runner.speculation.rounds import Round, Verified
from splitserve.runner.speculation.runner import SpeculativeRunner
from splitserve.scheduler.step import DraftShape, RoundOffer
from splitserve_kernels.operands import Verdict

MAX_ROUND_TOKENS = SLICE_TOKENS  # the memory of a step allows for that many tokens' logits

Capture = Callable[[Round, Sequence[StepSize]], StepGraphs[Verified, Verdict]]


@dataclass(frozen=True)
class SpeculationPlan:
    """What is known before any weights are loaded."""

    options: SpeculationOptions
    draft: Draft | None
    shape: DraftShape
    ranks: Ranks

    @classmethod
    def of(
        cls, options: SpeculationOptions, model: ModelOptions, checkpoint: Checkpoint, ranks: Ranks
    ) -> "SpeculationPlan":
        draft = None
        if options.speculative_algorithm != "NGRAM":
            draft = Draft.fetch(options, model, checkpoint, features_in(ranks.shape) & {Feature.TP})
        context_length = checkpoint.config.context_length
        layers = caching_layers(checkpoint.outline(context_length))
        if draft:
            outline = draft.checkpoint.outline(context_length)
            if isinstance(outline, EncoderDecoder | VisionDecoder) or draft.checkpoint.config.pooling:
                raise StartupError(f"{draft.name} cannot be the draft model: that must be a decoder of text alone")
            layers += caching_layers(outline)
        # Earlier stages never learn which path was accepted, and only a chain's KV is in place already.
        prefers_trees = draft is not None and "EAGLE" in draft.algorithm and ranks.stages.size == 1
        shape = asked_shape(options, prefers_trees=prefers_trees)
        if windows := [layer.cache_kind.window for layer in layers if 0 < layer.cache_kind.window <= shape.depth]:
            raise StartupError(f"--speculative-num-steps must be below the model's sliding window of {windows[0]}")
        if draft and ranks.shape.divides_model:
            draft = draft.divided_by(partial(divide_draft, ranks=ranks))
        return cls(options, draft, shape, ranks)

    def load(self, target: Decoder, residence: Residence, num_rows: int) -> "Speculation":
        adapts = not self.options.disable_adaptive_speculation
        if not self.ranks.is_last_stage:
            return Speculation(self._distant_proposer(target), self.shape, adapts)
        if self.draft is None:
            return Speculation(NgramProposer(), self.shape, adapts)
        model, fingerprint = self.draft.load(target.embed_tokens.weight.device)
        residence.adopt(model)
        self.draft.attach(model, target)
        proposer = HeadProposer(model, num_rows) if isinstance(model, DraftHead) else StandaloneProposer(model)
        return Speculation(proposer, self.shape, adapts, (self.draft.algorithm, fingerprint))

    def _distant_proposer(self, target: Decoder) -> Proposer:
        if self.draft is None:
            return DistantProposer(None, ())
        checkpoint = self.draft.checkpoint
        outline = checkpoint.held_outline(checkpoint.config.context_length, target.embed_tokens.weight.device)
        return DistantProposer(AbsentDraft(outline), outline.tapped_layers if isinstance(outline, DraftHead) else ())


@dataclass(frozen=True)
class Speculation:
    proposer: Proposer
    shape: DraftShape
    adapts: bool
    kv_layout: tuple[str, ...] = ()  # pages hold the draft's KV too

    def graph_bytes(self, token_bytes: int) -> int:
        """The graphs of each shape have memory of their own."""
        return len(offered_depths(self.shape, adapts=self.adapts)) * MAX_ROUND_TOKENS * token_bytes

    def around(self, plain: ModelRunner, batch_sizes: Sequence[int], capture: Capture) -> SpeculativeRunner:
        """`batch_sizes` are those for which there are graphs."""
        limits, forward = plain.capacity, plain.forward
        max_tokens = min(limits.max_step_tokens, MAX_ROUND_TOKENS)
        offers: tuple[RoundOffer, ...] = ()
        if forward.ranks.is_last_stage:
            bounds = limits.num_rows, max_tokens
            offers = offers_for(self.shape, forward.model, self.proposer, *bounds, adapts=self.adapts)
        offers = forward.ranks.gather(offers, tuple[RoundOffer, ...])[0]
        rounds = {offer.shape: Round(forward, self.proposer, offer.shape) for offer in offers}
        no_graphs: StepGraphs[Verified, Verdict] = StepGraphs()
        capacity = dataclasses.replace(limits, rounds=offers)
        runner = SpeculativeRunner(capacity, plain, rounds, dict.fromkeys(rounds, no_graphs))
        warm_up.run_every_round(runner, forward.kernels.warm_up_sizes)
        graphs = {}
        for shape, costs in offers:
            sizes = sorted({min(size, len(costs)) for size in batch_sizes} - {0})
            graphs[shape] = capture(rounds[shape], [StepSize(size, size, size, 0) for size in sizes])
        return dataclasses.replace(runner, graphs=graphs)
