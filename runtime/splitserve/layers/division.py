"""Tensor parallelism, as a change to a model that has no weights yet.

A module with heads or an inner width has a `divide` method, which says what its layers keep. Afterwards it runs as it
did before, and the model's `Share` tells the loader what to put into it.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import nn

from splitserve.cache.groups import FullAttention
from splitserve.distributed.peers import Peers
from splitserve.distributed.ranks import Ranks
from splitserve.errors import StartupError
from splitserve.layers.attention import CachingLayer
from splitserve.layers.cuts import INPUTS, OUTPUTS, Cut, Share
from splitserve.layers.joints import Gathered, Summed
from splitserve.layers.weights import Embedding, Projection, TransposedLinear
from splitserve.options.parallel import MAX_RANKS
from splitserve_kernels.quantized import RUN_CHANNELS

MAX_NAMED_SIZES = 16


class Section(NamedTuple):
    """Neighbouring channels that mean one thing, such as the keys among a layer's outputs."""

    width: int
    held: range


class Heads(NamedTuple):
    total: int
    held: range

    def channels(self, per_head: int) -> Section:
        return Section(self.total * per_head, range(self.held.start * per_head, self.held.stop * per_head))


class Division:
    def __init__(self, model: nn.Module, ranks: Ranks) -> None:
        self.ranks = ranks
        self.share = Share()
        self._paths = {module: path for path, module in model.named_modules()}
        self._demands: dict[str, Callable[[int], bool]] = {}  # on --tp-size, by what is to be divided

    def demand(self, subject: str, allows: Callable[[int], bool], peers: Peers) -> None:
        """`allows` takes a number of `peers`."""
        shape = self.ranks.shape
        num_teams = shape.tp_size // peers.size
        self._demands.setdefault(subject, lambda size: size % num_teams == 0 and allows(size // num_teams))

    def check(self) -> None:
        shape = self.ranks.shape
        for subject, allows in self._demands.items():
            if not allows(shape.tp_size):
                sizes = [size for size in range(1, MAX_RANKS + 1) if all(each(size) for each in self._demands.values())]
                within = f", in {shape.dp_size} engines," if shape.engines_share_experts else ""
                raise StartupError(
                    f"--tp-size {shape.tp_size}{within} does not divide this model's {subject}; "
                    f"these sizes do: {', '.join(map(str, sizes[:MAX_NAMED_SIZES])) or 'none'}"
                )

    def heads(self, num_heads: int, num_kv_heads: int) -> tuple[Heads, Heads]:
        """With fewer KV heads than ranks, several ranks hold the same one."""
        parts = self.ranks.parts
        self.demand(
            f"{num_heads} attention heads" + f" and {num_kv_heads} KV heads" * (1 < num_kv_heads < num_heads),
            lambda size: num_heads % size == 0 and (num_kv_heads % size == 0 or size % num_kv_heads == 0),
            parts,
        )
        first_kv_head, num_held = parts.span_of(num_kv_heads).start, max(num_kv_heads // parts.size, 1)
        held_kv_heads = range(first_kv_head, first_kv_head + num_held)
        return Heads(num_heads, parts.span_of(num_heads)), Heads(num_kv_heads, held_kv_heads)

    def inner(self, width: int, peers: Peers | None = None) -> Section:
        """Of an MLP. The shares may differ, so that each begins where a quantized matrix can be cut."""
        peers = peers or self.ranks.parts
        self.demand(f"MLP of width {width}", lambda size: size <= width, peers)
        has_runs = width % RUN_CHANNELS == 0 and width >= RUN_CHANNELS * peers.size
        return Section(width, peers.span_of(width, RUN_CHANNELS if has_runs else 1))

    def cut_outputs(self, layer: Projection, *sections: Section) -> None:
        """A layer with parts takes a section for each."""
        if layer.parts:
            spans: list[tuple[range, ...]] = [(each.held,) for each in sections]
        else:
            starts = accumulate((each.width for each in sections), initial=0)
            shifted = zip(starts, (each.held for each in sections), strict=False)
            spans = [tuple(range(start + held.start, start + held.stop) for start, held in shifted)]
        for (name, shape), held in zip(layer.stored_shapes(self._paths[layer]).items(), spans, strict=True):
            self.share.cuts[f"{name}.weight"] = Cut(shape, OUTPUTS, held, isinstance(layer, TransposedLinear))
            if layer.bias is not None:
                self.share.cuts[f"{name}.bias"] = Cut(shape[:1], OUTPUTS, held)
        layer.parts = {part: len(each.held) for part, each in zip(layer.parts, sections, strict=False)}
        _resize(layer, layer.num_inputs, sum(len(each.held) for each in sections))

    def cut_inputs(self, layer: Projection, section: Section, *, sums: bool = True) -> None:
        for name, shape in layer.stored_shapes(self._paths[layer]).items():
            self.share.cuts[f"{name}.weight"] = Cut(shape, INPUTS, (section.held,), isinstance(layer, TransposedLinear))
            if self.ranks.parts.index and layer.bias is not None:  # it is added once
                self.share.lacked.add(f"{name}.bias")
                layer.bias = None
        _resize(layer, len(section.held), layer.num_outputs)
        layer.joint = Summed(self.ranks.parts, section.held, section.width) if sums else None

    def cut_mlp(self, first: Projection, last: Projection) -> None:
        inner = self.inner(last.num_inputs)
        self.cut_outputs(first, *[inner] * (first.num_outputs // inner.width))
        self.cut_inputs(last, inner)

    def cut_attention(self, qkv: Projection, output: Projection, heads: Heads, kv_heads: Heads) -> None:
        head_dim = output.num_inputs // heads.total
        self.cut_outputs(qkv, heads.channels(head_dim), *[kv_heads.channels(head_dim)] * 2)
        self.cut_inputs(output, heads.channels(head_dim))

    def cut_cache(self, layer: CachingLayer, kv_heads: Heads) -> None:
        assert isinstance(layer.cache_kind, FullAttention)
        layer.undivided_kind, layer.first_head = layer.cache_kind, kv_heads.held.start
        layer.cache_kind = replace(layer.cache_kind, num_kv_heads=len(kv_heads.held))

    def cut_weight(self, module: nn.Module, axis: int, span: range) -> None:
        """Of a module that is no projection."""
        shape = list(module.get_parameter("weight").shape)
        self.share.cuts[f"{self._paths[module]}.weight"] = Cut(tuple(shape), axis, (span,))
        shape[axis] = len(span)
        _reshape(module.get_parameter("weight"), shape)

    def cut_vocabulary(self, layer: nn.Module) -> None:
        """Of an embedding or an output layer. Any other kind stays whole."""
        parts = self.ranks.parts
        if isinstance(layer, Embedding):
            layer.joint = Summed(parts, parts.span_of(len(layer.weight)), len(layer.weight))
            self.cut_weight(layer, OUTPUTS, layer.joint.span)
        elif isinstance(layer, Projection):
            layer.joint = Gathered(parts, parts.span_of(layer.num_outputs), layer.num_outputs)
            self.cut_outputs(layer, Section(layer.num_outputs, layer.joint.span))

    def keep_parts(self, layer: Projection, is_kept: Callable[[str], bool]) -> None:
        parent = self._paths[layer].rpartition(".")[0]
        self.share.lacked.update(f"{parent}.{part}" for part in layer.parts if not is_kept(part))
        layer.parts = {part: width for part, width in layer.parts.items() if is_kept(part)}
        _resize(layer, layer.num_inputs, sum(layer.parts.values()))


def _resize(layer: Projection, num_inputs: int, num_outputs: int) -> None:
    layer.num_inputs, layer.num_outputs = num_inputs, num_outputs
    _reshape(layer.get_parameter("weight"), (num_outputs, num_inputs))
    if layer.bias is not None:
        _reshape(layer.bias, (num_outputs,))


def _reshape(parameter: torch.Tensor, shape: Sequence[int]) -> None:
    """It stays the same object, since layers share some."""
    parameter.data = parameter.new_empty(shape)
