"""Makes one rank's share of a model that has no weights yet."""

from dataclasses import replace
from itertools import accumulate

from torch import nn

from splitserve.distributed.ranks import Ranks
from splitserve.errors import StartupError
from splitserve.layers.division import Division
from splitserve.layers.experts import Experts
from splitserve.layers.stages import Blank, Elsewhere, Inlet, Outlet
from splitserve.layers.weights import Projection
from splitserve.models.decoder import Decoder
from splitserve.options import ParallelOptions


def has_experts(model: nn.Module) -> bool:
    return any(isinstance(module, Experts) for module in model.modules())


def divide_target(model: Decoder, ranks: Ranks, *, lends_embedding: bool = False) -> None:
    """With `lends_embedding`, the last stage keeps that for a draft."""
    _divide_layers(model, ranks)
    if ranks.stages.size > 1:
        _keep_stage(model, ranks, lends_embedding)


def divide_draft(model: Decoder, ranks: Ranks) -> None:
    """It lives in the last stage. Engines draft at their own times, so its experts stay within each."""
    _divide_layers(model, replace(ranks, experts=ranks.parts, shape=ParallelOptions(tp_size=ranks.parts.size)))


class AbsentDraft(Decoder):
    """What an earlier stage knows of a draft model."""

    def __init__(self, outline: Decoder) -> None:
        nn.Module.__init__(self)
        self.shape, self.replays_graphs = outline.shape, outline.replays_graphs
        self.layers = nn.ModuleList(map(Elsewhere, outline.layers))


def layer_counts(num_layers: int, shape: ParallelOptions) -> list[int]:
    """Of each stage. The last has the output layer too, so it is the last to get a spare one."""
    if shape.pp_size > num_layers:
        raise StartupError(f"--pp-size {shape.pp_size} is more than this model's layers; sizes up to {num_layers} do")
    if shape.pp_layer_partition is None:
        return [(num_layers + shape.pp_size - 1 - stage) // shape.pp_size for stage in range(shape.pp_size)]
    if (total := sum(shape.pp_layer_partition)) != num_layers:
        raise StartupError(f"--pp-layer-partition adds up to {total}, and this model has {num_layers} layers")
    return list(shape.pp_layer_partition)


def _divide_layers(model: Decoder, ranks: Ranks) -> None:
    division = Division(model, ranks)
    for module in model.modules():
        num_holders = ranks.experts.size if isinstance(module, Experts) else ranks.parts.size
        if num_holders > 1 and callable(divide := getattr(module, "divide", None)):
            divide(division)
    division.check()
    model.share = division.share
    is_beyond_graphs = ranks.shape.exchanges_tokens and has_experts(model)
    if is_beyond_graphs or (max(ranks.parts.size, ranks.stages.size) > 1 and not ranks.uses_nccl):
        model.replays_graphs = False


def _keep_stage(model: Decoder, ranks: Ranks, lends_embedding: bool) -> None:
    shape, stages, dtype = model.shape, ranks.stages, model.embed_tokens.weight.dtype
    first, end = list(accumulate(layer_counts(shape.num_layers, ranks.shape), initial=0))[stages.index :][:2]
    for index, layer in enumerate(list(model.layers)):
        if index == first - 1:
            model.layers[index] = Inlet(layer, stages, first)
        elif index == end:
            model.layers[index] = Outlet(layer, stages, end)
        elif not first <= index < end:
            model.layers[index] = Elsewhere(layer)
        else:
            continue
        model.share.lacked.add(f"layers.{index}")
    if first and not (ranks.is_last_stage and (shape.tied_head or lends_embedding)):
        model.set_submodule("embed_tokens", Blank(shape.width, dtype))
        model.share.lacked.add("embed_tokens")
    if not ranks.is_last_stage and isinstance(model.lm_head, Projection):
        model.set_submodule("lm_head", Blank(shape.vocab_size, dtype))
        model.share.lacked.add("lm_head")
    model.keep_stage(stages)
