"""What the runner knows of a model whose prompt goes to an encoder."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from splitserve.layers.answer_attention import PromptAttention
from splitserve.layers.context import StepContext
from splitserve.models.decoder import Decoder


class EncoderDecoder(Decoder):
    def encode(
        self, token_ids: Tensor, lengths: Sequence[int], context: StepContext
    ) -> Iterator[tuple[PromptAttention, Tensor]]:
        """From packed prompts to each cross-attention layer's [token, keys + values]."""
        raise NotImplementedError
