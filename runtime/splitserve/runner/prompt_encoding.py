"""The `Runner` of an encoder-decoder. It encodes the prompts of new rows into their cross-attention pages."""

from collections.abc import Sequence

import numpy as np
import torch

from splitserve.models.encoder_decoder import EncoderDecoder
from splitserve.runner.forward import Forward
from splitserve.runner.model_runner import ModelRunner
from splitserve.runner.staging import upload
from splitserve.scheduler.step import PendingStep, RowSetup, StepPlan


class EncodingRunner(ModelRunner):
    def _step(self, plan: StepPlan) -> PendingStep:
        assert isinstance(self.forward.model, EncoderDecoder)
        _encode_prompts(self.forward.model, self.forward, plan.setups, self.capacity.max_step_tokens)
        return super()._step(plan)


@torch.inference_mode()
def _encode_prompts(model: EncoderDecoder, forward: Forward, setups: Sequence[RowSetup], max_tokens: int) -> None:
    """It reads each prompt whole, but writes only to pages that are not cached.

    A step's budget counts no cached token, so its prompts can have far more than `max_tokens`. They then take turns.
    """
    turns: list[list[RowSetup]] = []
    num_free_tokens = 0
    for setup in (each for each in setups if each.num_computed_tokens < each.num_prompt_tokens):
        if setup.num_prompt_tokens > num_free_tokens:
            turns.append([])
            num_free_tokens = max_tokens
        turns[-1].append(setup)
        num_free_tokens -= setup.num_prompt_tokens
    for turn in turns:
        _encode(model, forward, turn)


def _encode(model: EncoderDecoder, forward: Forward, setups: Sequence[RowSetup]) -> None:
    lengths = [setup.num_prompt_tokens for setup in setups]
    device, page_size = forward.pool.device, forward.pool.page_size
    rows, num_cached = np.repeat([(setup.row, setup.num_computed_tokens) for setup in setups], lengths, axis=0).T
    positions = np.concatenate([np.arange(length) for length in lengths])
    token_rows = upload(rows, device)
    token_ids = forward.rows.tokens[token_rows, upload(positions, device)]
    (new,) = np.nonzero(positions >= num_cached)
    new_tokens, new_rows, new_positions = upload(np.stack([new, rows[new], positions[new]]), device)

    for layer, keys_and_values in model.encode(token_ids, lengths, forward.encoder_context(token_rows)):
        group, pages = forward.pool.caches[layer]
        page_ids = forward.rows.page_tables[group, new_rows, new_positions // page_size].long()
        layer.store(keys_and_values[new_tokens], pages, page_ids * page_size + new_positions % page_size)
