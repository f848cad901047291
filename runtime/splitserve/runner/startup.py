"""Brings up a runner: loads the model, has the runner built, and describes both."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from splitserve.distributed.member import Member
from splitserve.distributed.ranks import Ranks
from splitserve.errors import StartupError
from splitserve.loading.checkpoint import Checkpoint
from splitserve.loading.config import ModelConfig
from splitserve.loading.fingerprint import fingerprint
from splitserve.models.decoder import Decoder
from splitserve.models.dividing import divide_target
from splitserve.models.encoder_decoder import EncoderDecoder
from splitserve.options import ModelOptions, RunnerOptions, SchedulerOptions, TierOptions
from splitserve.options.adapters import AdapterOptions
from splitserve.options.compatibility import features_in
from splitserve.options.moot import device_warnings
from splitserve.options.speculation import SpeculationOptions
from splitserve.protocol.calls import MemoryUsage
from splitserve.protocol.info import ModelInfo
from splitserve.runner.adapters import AdapterReader
from splitserve.runner.builder import RunnerBuilder
from splitserve.runner.device import select_device, select_kernels
from splitserve.runner.kv_pool import FP8_TYPES, PAGE_LAYOUT_VERSION
from splitserve.runner.live_weights import LiveWeights
from splitserve.runner.memory import device_memory
from splitserve.runner.memory_saver import MemorySaver
from splitserve.runner.model_runner import ModelRunner
from splitserve.runner.profiler import TorchProfiler
from splitserve.runner.residence import Residence
from splitserve.runner.sparsity import Sparsity
from splitserve.runner.speculation.setup import Speculation, SpeculationPlan
from splitserve.runner.summary import memory_summary
from splitserve.scheduler.step import Capacity, Runner
from splitserve.transfer.memory import PageMemory

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StartedRunner:
    runner: Runner
    page_memory: PageMemory
    model: ModelInfo
    tokenizer_files: Mapping[str, Path]  # by bare file name; config.json is among them
    weights: LiveWeights
    profiler: TorchProfiler
    memory: MemoryUsage
    adapters: AdapterReader | None
    saver: MemorySaver | None
    plain: ModelRunner


def start_runner(
    model: ModelOptions,
    options: RunnerOptions,
    limits: SchedulerOptions,
    adapters: AdapterOptions | None = None,
    drafts: SpeculationOptions | None = None,
    member: Member | None = None,
    tiers: TierOptions | None = None,
) -> StartedRunner:
    """Raises `StartupError` if the model cannot be found, is not supported or does not fit."""
    device = select_device(options)
    ranks = Ranks() if member is None else Ranks.connect(member, device)
    checkpoint = Checkpoint.fetch(model, features_in(model, options, adapters, drafts, tiers, ranks.shape))
    config = checkpoint.config
    sparsity = Sparsity.of(options, checkpoint)
    planned = SpeculationPlan.of(drafts, model, checkpoint, ranks) if drafts and drafts.is_enabled else None
    if ranks.shape.divides_model:
        divide = partial(divide_target, ranks=ranks, lends_embedding=bool(planned and planned.draft))
        checkpoint = replace(checkpoint, divide=divide)
    memory_before = device_memory(device)
    residence = Residence(options, device)
    residence.check_room(checkpoint.weight_bytes())
    try:
        decoder, model_fingerprint = residence.load(checkpoint)
        _check_alike(ranks, "weights or tokenizer files", model_fingerprint)
        speculation = planned.load(decoder, residence, limits.max_running_requests) if planned else None
        kernels = select_kernels(options, device, decoder, speculation.proposer.model if speculation else None)
        if sparsity:
            sparsity.add_to(decoder)
        reader = None
        if adapters and adapters.is_enabled:
            outline = checkpoint.outline() if ranks.shape.divides_model else None
            reader = AdapterReader(decoder, adapters, model.download_dir, outline)
            _check_alike(ranks, "adapters", " ".join(each.digest for each in reader.initial.values()))
        slots = None if reader is None else reader.allocate_slots()
        builder = RunnerBuilder(
            decoder,
            kernels,
            config.context_length,
            options,
            limits,
            slots,
            config.pooling,
            residence,
            speculation,
            ranks,
        )
        with ranks.working():
            runner = builder.build()
            whole = builder.complete(runner)
    except torch.OutOfMemoryError:
        raise StartupError(
            f"{device} ran out of memory; lower --mem-fraction-static, --chunked-prefill-size or --max-running-requests"
        ) from None
    layout = _kv_layout(runner.capacity, options, sparsity, speculation)
    info = _model_info(model, config, decoder, runner.capacity, model_fingerprint, layout)
    if device.type == "cuda" and ranks.shape.divides_model and not decoder.replays_graphs:
        logger.info("Steps replay no CUDA graph, as none can hold gloo, or the travel of tokens to experts")
    if member is None or member.rank == 0:
        for warning in device_warnings(options, ranks.shape, device.type, runner.graphs.batch_sizes):
            logger.warning("%s", warning)
    if speculation and ranks.stages.size > 1 and ranks.is_last_stage:
        logger.warning("With --pp-size, drafts are used only while one request runs alone")
    if config.pooling:
        logger.info("Each prompt gives %d values, by: %s", config.pooling.info.size, config.pooling.description)
    weights = LiveWeights(decoder, checkpoint, model, layout, residence.locate)
    kv_bytes = sum(group.num_pages * group.page_bytes for group in runner.forward.pool.groups)
    memory = MemoryUsage(weight_bytes=builder.weight_bytes, kv_bytes=kv_bytes, graph_bytes=builder.graph_bytes)
    logger.info("%s", memory_summary(str(device), memory_before, memory, runner.capacity))
    profiler = TorchProfiler(device)
    return StartedRunner(
        whole,
        runner.forward.pool,
        info,
        checkpoint.tokenizer_files,
        weights,
        profiler,
        memory,
        reader,
        residence.saver,
        runner,
    )


def _kv_layout(
    capacity: Capacity, options: RunnerOptions, sparsity: Sparsity | None, speculation: Speculation | None
) -> list[str]:
    """What the KV's fingerprint has besides the model's. Pages move only between engines that agree on all of it."""
    sizes = (PAGE_LAYOUT_VERSION, options.page_size, *(group.page_bytes for group in capacity.groups))
    layout = [str(size) for size in sizes]
    if options.kv_cache_dtype in FP8_TYPES:  # the two have pages of one size
        layout.append(options.kv_cache_dtype)
    if capacity.groups[-1].slides:  # a handoff then has only the last window's pages
        layout.append("sliding")
    if sparsity:
        layout.append(sparsity.kv_layout)
    layout += speculation.kv_layout if speculation else ()
    return layout


def _model_info(
    options: ModelOptions,
    config: ModelConfig,
    decoder: Decoder,
    capacity: Capacity,
    model_fingerprint: str,
    kv_layout: list[str],
) -> ModelInfo:
    return ModelInfo(
        model_path=options.model_path,
        model_type=config.transformers.model_type,
        architectures=list(config.transformers.architectures or ()),
        vocab_size=decoder.shape.vocab_size,
        hidden_size=decoder.shape.width,
        context_length=config.context_length,
        eos_token_ids=config.eos_token_ids,
        model_fingerprint=model_fingerprint,
        kv_fingerprint=fingerprint([model_fingerprint, *kv_layout]),
        weight_version=options.weight_version,
        is_encoder_decoder=isinstance(decoder, EncoderDecoder),
        pooling=config.pooling.info if config.pooling else None,
        vision=capacity.vision,
    )


def _check_alike(ranks: Ranks, subject: str, digest: str) -> None:
    digests = ranks.gather(digest, str)
    if others := [rank for rank, each in enumerate(digests) if each != digests[0]]:
        raise StartupError(f"{ranks.shape.name_of(others[0])} has other {subject} than rank 0")
