"""The runners of models that answer a prompt with one vector."""

import math
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from splitserve.cache.groups import CacheGroup, FullAttention
from splitserve.distributed.ranks import Ranks
from splitserve.layers.context import StepContext
from splitserve.layers.pooling import Pooler
from splitserve.loading.pooling import Pooling
from splitserve.models.bert import Encoder
from splitserve.runner.extra_rows import ExtraRows
from splitserve.runner.forward import Forward
from splitserve.runner.graphs import StepGraphs
from splitserve.runner.kv_pool import KvPool
from splitserve.runner.layout import StepLayout
from splitserve.runner.model_runner import ModelRunner
from splitserve.runner.rows import DeviceRows
from splitserve.runner.staging import PendingTokens, download, upload
from splitserve.scheduler.step import Capacity, PendingStep, StepPlan, StepResult
from splitserve_kernels.operands import Batch
from splitserve_kernels.suite import Kernels


@dataclass(frozen=True)
class PendingVectors:
    tokens: PendingTokens
    vectors: Tensor  # [entry, channel]

    def result(self) -> StepResult:
        result = self.tokens.result()  # first, as it waits for both
        by_item = self.vectors.numpy()[self.tokens.entry_of_item]
        return replace(result, vectors={item: vector.tobytes() for item, vector in enumerate(by_item)})


@dataclass(frozen=True)
class PoolingRunner(ModelRunner):
    """A prompt is computed as for generation, in chunks and after any cached prefix. It has no images."""

    pooler: Pooler = field(kw_only=True)

    @classmethod
    def of(cls, capacity: Capacity, rows: DeviceRows, forward: Forward, pooling: Pooling) -> Self:
        model = forward.model
        head = getattr(model, "score", nn.Sequential(*pooling.steps))
        pooler = Pooler(pooling.modes, head, capacity.num_rows, model.shape.width, forward.pool.device)
        # The cache has a prefix's KV, but not its hidden states.
        skips_prefixes = capacity.skips_prefixes and not pooler.needs_every_token
        capacity = replace(capacity, pools=True, skips_prefixes=skips_prefixes, vision=None)
        return cls(capacity, rows, ExtraRows(), forward, StepGraphs(), pooler=pooler)

    @torch.inference_mode()
    def submit(self, plan: StepPlan) -> PendingStep:
        self.rows.update(plan.setups, plan.grants)
        layout = StepLayout.of(plan)
        hidden, batch = self._hidden_states(plan, layout)
        vectors = download(self.pooler(hidden, batch))
        no_tokens = torch.zeros_like(batch.lengths)
        self.forward.kernels.advance_rows(batch, no_tokens, self.forward.rows)
        return PendingVectors(PendingTokens.download(no_tokens, layout.entry_of_item, used_graph=False), vectors)

    def _hidden_states(self, plan: StepPlan, layout: StepLayout) -> tuple[Tensor, Batch]:
        forward = self.forward
        computed = forward.compute(layout.upload(forward.pool.device), every_token=self.pooler.needs_every_token)
        return forward.model.norm(computed.hidden), computed.context.batch


@dataclass(frozen=True)
class EncoderRunner(PoolingRunner):
    """Each entry is a whole prompt, since the scheduler cuts none that fits a step."""

    @classmethod
    def without_kv(cls, model: Encoder, kernels: Kernels, limits: Capacity, pooling: Pooling, ranks: Ranks) -> Self:
        """Its pages hold nothing. The scheduler counts them all the same, and has enough for two steps."""
        dtype, device, page_size = model.embed_tokens.weight.dtype, model.embed_tokens.weight.device, limits.page_size
        max_step_tokens = max(limits.max_step_tokens, limits.context_length)
        num_pages = 2 * math.ceil(max_step_tokens / page_size) + limits.num_rows
        groups = (CacheGroup(FullAttention(0, 0), num_layers=0, num_pages=num_pages, page_bytes=0),)
        capacity = replace(limits, max_step_tokens=max_step_tokens, groups=groups, skips_prefixes=False)
        rows = DeviceRows(limits.num_rows, limits.context_length, len(groups), page_size, device)
        forward = Forward(model, kernels, rows.columns, KvPool(model, 0, page_size, dtype, device), ranks=ranks)
        return cls.of(capacity, rows, forward, pooling)

    def _hidden_states(self, plan: StepPlan, layout: StepLayout) -> tuple[Tensor, Batch]:
        model, kernels, device = self.forward.model, self.forward.kernels, self.forward.pool.device
        assert isinstance(model, Encoder)
        batch = kernels.prepare_batch(layout.upload(device), self.forward.rows)
        segments = np.zeros(layout.size.num_tokens, np.int32)
        ends = dict(zip(layout.rows.tolist(), layout.token_ends.tolist(), strict=True))
        for setup in plan.setups:
            if setup.extras is not None:
                segments[ends[setup.row] - setup.extras.num_second_tokens : ends[setup.row]] = 1
        context = StepContext(kernels, batch, (), {})
        hidden = model.encode(upload(segments, device), context)
        return hidden if self.pooler.needs_every_token else context.keep_last_tokens(hidden), batch
