"""Makes a runner for a loaded model: sizes the KV pool, warms up every kernel and captures the graphs."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Sequence

import torch
from torch import nn

from splitserve.distributed.ranks import Ranks
from splitserve.errors import StartupError
from splitserve.layers.adapters import SlotMemory
from splitserve.layers.experts import Experts
from splitserve.layers.quantized import held_bytes
from splitserve.layers.weights import num_projection_weights
from splitserve.loading.pooling import Pooling
from splitserve.models.bert import Encoder
from splitserve.models.decoder import Decoder
from splitserve.models.encoder_decoder import EncoderDecoder
from splitserve.models.vision import TileDecoder, VisionDecoder
from splitserve.options import RunnerOptions, SchedulerOptions
from splitserve.runner import graphs, warm_up
from splitserve.runner.adapted_runner import AdaptedRunner, with_adapters
from splitserve.runner.extra_rows import ExtraRows
from splitserve.runner.forward import Forward
from splitserve.runner.inspection import SLICE_TOKENS
from splitserve.runner.kv_pool import FP8_TYPES, KvPool
from splitserve.runner.layout import StepSize
from splitserve.runner.memory import GIB, Memory, device_memory, pool_bytes
from splitserve.runner.model_runner import ModelRunner
from splitserve.runner.pool_sizes import PoolSizes
from splitserve.runner.pooling import EncoderRunner, PoolingRunner
from splitserve.runner.prompt_encoding import EncodingRunner
from splitserve.runner.residence import Residence
from splitserve.runner.rows import DeviceRows
from splitserve.runner.speculation.setup import Speculation
from splitserve.runner.tile_runner import TileRunner
from splitserve.runner.tiles import RowTiles
from splitserve.runner.two_batches import TwoBatches
from splitserve.runner.vision import Vision, vision_of
from splitserve.scheduler.step import Capacity, Runner
from splitserve_kernels.operands import Batch, Rows
from splitserve_kernels.suite import Kernels

logger = logging.getLogger(__name__)

MIN_POOL_PAGES = 2
EVEN_ENOUGH = 0.9


class RunnerBuilder:
    def __init__(
        self,
        model: Decoder,
        kernels: Kernels,
        context_length: int,
        options: RunnerOptions,
        limits: SchedulerOptions,
        slots: SlotMemory | None = None,
        pooling: Pooling | None = None,
        residence: Residence | None = None,
        speculation: Speculation | None = None,
        ranks: Ranks | None = None,
    ) -> None:
        self._ranks = ranks = ranks or Ranks()
        self._residence = residence or Residence(RunnerOptions(), model.embed_tokens.weight.device)
        self._residence.adopt(vars(slots) if slots else {})
        self._speculation = speculation
        self._proposer = speculation.proposer if speculation else None
        self._models = nn.ModuleList(filter(None, [model, self._proposer.model if self._proposer else None]))
        self.weight_bytes = held_bytes(self._models) + (slots.nbytes if slots else 0) - self._residence.offloaded_bytes
        self._slots = slots
        self._pooling = pooling
        self.graph_bytes = 0  # what it has set aside for graphs
        self._model = model
        self._kernels = kernels if ranks.is_last_stage else dataclasses.replace(kernels, sample=_draw_nothing)
        self._options = options
        self._dtype, self._device = model.embed_tokens.weight.dtype, model.embed_tokens.weight.device
        self._kv_dtype = FP8_TYPES.get(options.kv_cache_dtype, self._dtype)
        budget = context_length if limits.chunked_prefill_size == -1 else limits.chunked_prefill_size
        self._limits = Capacity(limits.max_running_requests, budget, context_length, options.page_size, groups=())
        self._limits = dataclasses.replace(self._limits, vision=vision_of(model, options), num_stages=ranks.stages.size)
        self._vision = Vision(model, self._limits) if isinstance(model, VisionDecoder) else None

    @functools.cached_property
    def _sizes(self) -> PoolSizes:
        return PoolSizes.of(self._models, self._options, self._limits.context_length, self._kv_dtype)

    def build(self) -> ModelRunner:
        if self._pooling and isinstance(self._model, Encoder):
            self._residence.leave_room(self._estimated_step_bytes())
            return self._warmed_up(
                EncoderRunner.without_kv(self._model, self._kernels, self._limits, self._pooling, self._ranks)
            )
        return self._warmed_up(self._runner_with(self._agreed_pages(), self._residence.empty_kv))

    def complete(self, plain: ModelRunner) -> Runner:
        """`plain` itself, unless there are adapters or drafts."""
        whole = self._speculating(plain)
        if self._slots is None:
            return whole
        adapted = self._warmed_up(with_adapters(plain, self._slots))
        assert adapted.forward.adapters is not None
        return AdaptedRunner.of(whole, self._speculating(adapted), adapted.forward.adapters, self._slots)

    def _speculating(self, plain: ModelRunner) -> Runner:
        if self._speculation is None:
            return plain
        batch_sizes = [size.num_entries for size in self._graph_sizes() if not size.num_prefills]
        return self._speculation.around(plain, batch_sizes, self._capture)

    def _warmed_up(self, runner: ModelRunner) -> ModelRunner:
        warm_up.run_every_kernel(runner, self._kernels.warm_up_sizes)
        if experts := next((each for each in self._model.modules() if isinstance(each, Experts)), None):
            experts.warm_up(self._kernels)
        return dataclasses.replace(runner, graphs=self._capture(runner.forward, self._graph_sizes()))

    def _capture(
        self, halves: graphs.Halves[graphs.Midway, graphs.Outcome], sizes: Sequence[StepSize]
    ) -> graphs.StepGraphs[graphs.Midway, graphs.Outcome]:
        if not sizes:
            return graphs.StepGraphs()
        free_bytes = device_memory(self._device).free_bytes
        captured = graphs.StepGraphs.capture(halves, sizes)
        self.graph_bytes += max(free_bytes - device_memory(self._device).free_bytes, 0)
        return captured

    def _runner_with(self, num_pages: int, empty: Callable[..., torch.Tensor] = torch.empty) -> ModelRunner:
        limits = self._limits
        num_sliding_pages = self._sizes.sliding_pages_for(num_pages)
        pool = KvPool(self._models, num_pages, limits.page_size, self._kv_dtype, self._device, num_sliding_pages, empty)
        rows = DeviceRows(limits.num_rows, limits.context_length, len(pool.groups), limits.page_size, self._device)
        forward = Forward(
            self._model,
            self._kernels,
            rows.columns,
            pool,
            grids=self._vision.grids if self._vision else None,
            follower=self._proposer,
            detects_nan=self._options.enable_nan_detection,
            ranks=self._ranks,
        )
        if (shape := self._ranks.shape).enable_two_batch_overlap:
            two_batches = TwoBatches(self._ranks.experts, shape.tbo_token_distribution_threshold)
            forward = dataclasses.replace(forward, two_batches=two_batches)
        capacity = dataclasses.replace(limits, groups=pool.whole_groups)
        if isinstance(self._model, TileDecoder):
            forward = dataclasses.replace(forward, tiles=RowTiles(self._model, pool, limits))
        if self._pooling:
            return PoolingRunner.of(capacity, rows, forward, self._pooling)
        return _runner_type(self._model)(capacity, rows, ExtraRows(), forward, graphs.StepGraphs(), self._vision)

    def _agreed_pages(self) -> int:
        """The scheduler has one pool, so every rank gets that of the rank with the least room."""
        ranks = self._ranks
        counts = ranks.gather(self._num_pages(), int)
        if ranks.member and not ranks.member.rank and min(counts) < EVEN_ENOUGH * max(counts):
            least, most = min(counts), max(counts)
            logger.warning(
                "The ranks differ in free memory: all get the pool of %d tokens that fits %s, though %d would fit %s",
                *(least * self._limits.page_size, ranks.shape.name_of(counts.index(least))),
                *(most * self._limits.page_size, ranks.shape.name_of(counts.index(most))),
            )
        return min(counts)

    def _num_pages(self) -> int:
        options, limits = self._options, self._limits
        step_bytes = self._step_bytes()
        encoder_bytes = self._vision.peak_bytes() if self._vision and not self._pooling else 0
        self._residence.leave_room(step_bytes + encoder_bytes)
        self._ranks.gather(None, None)  # all have their weights by then, so those that share a device see the same
        memory = Memory(*(num_bytes // self._ranks.num_sharers for num_bytes in device_memory(self._device)))
        memory = memory._replace(free_bytes=memory.free_bytes - encoder_bytes - self._round_graph_bytes())
        weight_bytes = self.weight_bytes
        budget_bytes = pool_bytes(
            memory, self._device.type == "cuda", options.mem_fraction_static, weight_bytes, step_bytes
        )
        num_pages = self._sizes.full_pages_within(budget_bytes)
        if num_pages < MIN_POOL_PAGES:
            raise StartupError(
                f"no memory is left for KV on {self._device}: of {memory.total_bytes / GIB:.2f} GiB, "
                f"{memory.free_bytes / GIB:.2f} are free, the weights hold {weight_bytes / GIB:.2f} and a step needs "
                f"{step_bytes / GIB:.2f}; raise --mem-fraction-static or the memory, or lower --chunked-prefill-size"
                + (f". Another {encoder_bytes / GIB:.2f} GiB are set aside for images" if encoder_bytes else "")
            )
        # A tiny model would otherwise get more pages than is worth the scheduler's bookkeeping.
        max_tokens = options.max_total_tokens or limits.num_rows * limits.context_length
        return min(num_pages, math.ceil(max_tokens / limits.page_size))

    def _step_bytes(self) -> int:
        """The memory that the largest step needs besides weights and KV: measured on a GPU, else estimated."""
        if self._device.type != "cuda":
            return self._estimated_step_bytes()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        resting_bytes = torch.cuda.memory_reserved()
        runner = self._runner_with(num_pages=1)
        warm_up.run_largest_step(with_adapters(runner, self._slots) if self._slots else runner)
        return torch.cuda.max_memory_reserved() - resting_bytes

    def _estimated_step_bytes(self) -> int:
        limits, vocab_size = self._limits, self._model.shape.vocab_size
        return limits.max_step_tokens * self._token_bytes() + max(limits.num_rows, SLICE_TOKENS) * vocab_size * 16

    def _round_graph_bytes(self) -> int:
        """An estimate, as they are captured after the pool is made. Steps with adapters have graphs of their own."""
        if self._speculation is None or not self._graph_sizes():
            return 0
        logit_bytes = self._model.shape.vocab_size * (self._dtype.itemsize + torch.float32.itemsize)
        return (2 if self._slots else 1) * self._speculation.graph_bytes(self._token_bytes() + logit_bytes)

    def _token_bytes(self) -> int:
        """Of one token's activations in a layer."""
        shape = self._model.shape
        return (3 * shape.mlp_width + 4 * shape.width) * self._dtype.itemsize

    def _graph_sizes(self) -> list[StepSize]:
        options, limits = self._options, self._limits
        can_replay = self._device.type == "cuda" and self._kernels.graphs_decode
        can_replay = can_replay and all(model.replays_graphs for model in self._models)
        # A graph pads its step, so all ranks must have the same ones.
        notes = self._ranks.gather((can_replay, num_projection_weights(self._model.layers[0])), tuple[bool, int])
        if options.disable_cuda_graph or not all(each for each, _ in notes):
            return []
        largest = min(limits.num_rows, limits.max_step_tokens, options.cuda_graph_max_bs or limits.num_rows)
        batch_sizes = sorted(
            {min(size, largest) for size in options.cuda_graph_bs or graphs.decode_batch_sizes(largest)}
        )
        num_layer_weights = max(count for _, count in notes)
        max_mixed_tokens = min(limits.max_step_tokens, int(graphs.LAUNCH_BOUND_WORK / num_layer_weights))
        return graphs.graph_sizes(batch_sizes, max_mixed_tokens if self._kernels.graphs_prefill else 0)


def _runner_type(model: Decoder) -> type[ModelRunner]:
    if isinstance(model, TileDecoder):
        return TileRunner
    return EncodingRunner if isinstance(model, EncoderDecoder) else ModelRunner


def _draw_nothing(logits: torch.Tensor, batch: Batch, rows: Rows) -> torch.Tensor:
    return torch.zeros_like(batch.lengths)
