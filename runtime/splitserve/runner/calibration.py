"""Ranks the channels of each KV head for double sparsity, by running prompts through the model."""

from collections.abc import Sequence

import torch
from torch import Tensor

from splitserve.errors import StartupError
from splitserve.layers.attention import Attention
from splitserve.layers.context import StepContext
from splitserve.progress import tracked
from splitserve.protocol.requests import Sampling
from splitserve.runner.model_runner import ModelRunner
from splitserve.runner.sparsity import attention_layers
from splitserve.scheduler.step import PageGrant, RowSetup, StepPlan
from splitserve_kernels.rope_twin import rotate


class ChannelMoments:
    """Of one layer's queries and keys, as attention multiplies them."""

    def __init__(self) -> None:
        self._sums = torch.zeros((), dtype=torch.float64)  # grows to [moment, KV head, channel]
        self._num_tokens = 0

    def observe(self, layer: Attention, arguments: tuple[Tensor, StepContext, bool], outputs: Tensor) -> None:
        (qkv, context, _), kind = arguments, layer.cache_kind
        heads = qkv.view(len(qkv), -1, kind.head_dim).float()
        queries, keys, *_ = rotate(heads, layer.rotary, context.batch.positions, kind.num_kv_heads)
        squared_queries = queries.square().unflatten(1, (kind.num_kv_heads, -1)).sum(2)
        sums = torch.stack([squared_queries, keys, keys.square()]).cpu().double().sum(1)
        self._sums = self._sums + (
            sums if layer.channel_order is None else sums[..., layer.channel_order.argsort().cpu()]
        )
        self._num_tokens += len(qkv)

    def rankings(self) -> dict[str, Tensor]:
        """Leaving a channel out shifts all of a query's scores alike, but for the key's distance from its mean."""
        if not self._sums.isfinite().all():
            raise StartupError("the model's queries or keys are not finite; try another --dtype")
        queries, key_means, keys = self._sums / self._num_tokens
        weights = {"qk": queries * (keys - key_means.square()), "q": queries, "k": keys}
        return {name: weight.argsort(dim=1, descending=True, stable=True) for name, weight in weights.items()}


def rank_channels(runner: ModelRunner, prompts: Sequence[Sequence[int]]) -> list[dict[str, Tensor]]:
    """Per layer and type, [KV head, place]. The runner must replay no graph, and fit each prompt in one step."""
    capacity, moments = runner.capacity, {layer: ChannelMoments() for layer in attention_layers(runner.forward.model)}
    page_ids = range(-(-max(map(len, prompts)) // capacity.page_size))
    if len(page_ids) > capacity.groups[0].num_pages:
        raise StartupError("the memory has no room for the KV of one piece; lower --piece-tokens")
    grants = [PageGrant(group, 0, 0, page_ids) for group in range(len(capacity.groups))]
    hooks = [layer.register_forward_hook(each.observe) for layer, each in moments.items()]
    for prompt in tracked("Calibrating", prompts):
        setup = RowSetup(0, prompt, 0, Sampling(), num_prompt_tokens=len(prompt))
        runner.submit(StepPlan([setup], grants, [0], [len(prompt)], [len(prompt)])).result()
    for hook in hooks:
        hook.remove()
    return [each.rankings() for each in moments.values()]
