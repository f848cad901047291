"""Chooses the channels of double sparsity before a model's weights load, and then gives them to the loaded model."""

import logging
from dataclasses import dataclass

import torch

from splitserve.errors import StartupError
from splitserve.layers.attention import Attention
from splitserve.layers.sparse_attention import Budget, make_sparse
from splitserve.loading.channels import ChannelFile
from splitserve.loading.checkpoint import Checkpoint
from splitserve.models.decoder import Decoder
from splitserve.options import RunnerOptions

logger = logging.getLogger(__name__)


def attention_layers(model: Decoder) -> list[Attention]:
    return [module for module in model.modules() if isinstance(module, Attention)]


@dataclass(frozen=True)
class Sparsity:
    channels: dict[int, torch.Tensor]  # by layer, [KV head, label channel]
    budget: Budget

    @classmethod
    def of(cls, options: RunnerOptions, checkpoint: Checkpoint) -> "Sparsity | None":
        """`Checkpoint.fetch` has refused any model that cannot have it."""
        if options.ds_channel_config_path is None:
            return None
        config = checkpoint.config
        model, count = checkpoint.outline(config.context_length), options.ds_heavy_channel_num
        rankings = ChannelFile.read(options.ds_channel_config_path).rankings(model.shape, options.ds_heavy_channel_type)
        if count > model.shape.head_dim:
            raise StartupError(f"--ds-heavy-channel-num: {count} is more than a head's {model.shape.head_dim} channels")
        # A sequence that fits the budget loses no token, and the dense kernel is the quicker way to the same result.
        num_tokens = min(options.ds_heavy_token_num, config.context_length)
        budget = Budget(num_tokens, min(max(options.ds_sparse_decode_threshold, num_tokens + 1), config.context_length))
        if budget.min_length == config.context_length:
            logger.warning(
                "No request will attend sparsely in a context of %d tokens; lower --ds-sparse-decode-threshold or "
                "--ds-heavy-token-num",
                config.context_length,
            )
        if (options.decode_attention_backend or options.attention_backend) in ("flashinfer", "fa3"):
            logger.warning("Double sparsity decodes with its own kernels, so FlashInfer at most prefills")
        full = [index for index, layer in enumerate(attention_layers(model)) if not layer.cache_kind.window]
        return cls({index: rankings[index][:, :count].sort().values for index in full}, budget)

    @property
    def kv_layout(self) -> str:
        """For the KV fingerprint. The labels depend on the channels, and an answer's KV also on the budget."""
        return f"sparse {tuple(self.budget)} {[channels.tolist() for channels in self.channels.values()]}"

    def add_to(self, model: Decoder) -> None:
        layers = attention_layers(model)
        for index, channels in self.channels.items():
            make_sparse(layers[index], channels.to(model.embed_tokens.weight.device), self.budget)
