"""Times kernel choices inside real steps, since a kernel's neighbours decide how much of it is hidden."""

import dataclasses
import functools
import math
import multiprocessing
import os
import statistics
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch
import triton
from transformers import AutoConfig

from splitserve.bench.shapes import SHAPES
from splitserve.bench.workloads import throughput_lengths
from splitserve.loading.weights import fill_dummy
from splitserve.models.decoder import Decoder
from splitserve.models.families import build_model
from splitserve.protocol.requests import Sampling
from splitserve.runner.forward import Forward
from splitserve.runner.graphs import capturing
from splitserve.runner.kv_pool import FP8_TYPES, KvPool
from splitserve.runner.layout import StepLayout
from splitserve.runner.rows import DeviceRows
from splitserve.scheduler.step import PageGrant, RowSetup, StepPlan
from splitserve_kernels.decode_attention import DecodeAttention, DecodeTiles
from splitserve_kernels.linear import linear_with_tiles
from splitserve_kernels.linear_tiles import LinearShape, Tiles, choose_tiles
from splitserve_kernels.operands import Entries, Norm
from splitserve_kernels.prefill_attention import PrefillAttention, PrefillTiles
from splitserve_kernels.suite import Kernels, triton_suite

DEVICE = torch.device("cuda")
PAGE_SIZE, NUM_PAGES, NUM_ROWS, CONTEXT_LENGTH = 16, 20_000, 256, 32_768
COMPILER_GPU_BYTES = 7 << 30
MIN_LAYER_WEIGHTS = 2e8  # in all layers together: several times the L2 cache


@dataclass(frozen=True)
class Trial:
    """A step, and the choices that differ from the defaults. `model` is a name from `SHAPES`, or a model's path."""

    model: str
    spans: tuple[tuple[int, int], ...]  # per entry, its cached and its new tokens
    linear: Mapping[LinearShape, Tiles] = field(default_factory=dict)
    decode: DecodeTiles | None = None
    prefill: PrefillTiles | None = None
    sampling: Sampling = field(default_factory=Sampling)
    kv_cache_dtype: str = "auto"


@functools.cache
def lengths_when_left(num_requests: int) -> list[int]:
    """The sequences of the throughput workload, at the last step that has so many of them."""
    requests = sorted(throughput_lengths(), key=lambda request: -request.output)[:num_requests]
    return [request.prompt + requests[-1].output for request in requests]


@functools.lru_cache(maxsize=1)
def short_model(name: str, kv_cache_dtype: str) -> tuple[Decoder, KvPool, DeviceRows]:
    """The model with only a few of its layers, and random KV."""
    torch.set_num_threads(1)
    config = AutoConfig.for_model(**SHAPES[name]) if name in SHAPES else AutoConfig.from_pretrained(name)
    layer_weights = 5 * config.hidden_size * config.intermediate_size
    config.num_hidden_layers = min(max(4, math.ceil(MIN_LAYER_WEIGHTS / layer_weights)), config.num_hidden_layers)
    model = build_model(config, CONTEXT_LENGTH, torch.bfloat16, DEVICE)
    fill_dummy(model)
    is_timing = multiprocessing.parent_process() is None
    kv_dtype = FP8_TYPES.get(kv_cache_dtype, torch.bfloat16)
    pool = KvPool(model, NUM_PAGES if is_timing else 1, PAGE_SIZE, kv_dtype, DEVICE)
    for cache in pool.caches.values():
        cache.pages.copy_(torch.randn_like(cache.pages, dtype=torch.bfloat16))
    return model, pool, DeviceRows(NUM_ROWS, CONTEXT_LENGTH, 1, PAGE_SIZE, DEVICE)


def _kernels(trial: Trial) -> Kernels:
    num_step_tokens = sum(new for _, new in trial.spans)

    def linear(
        inputs: torch.Tensor, weight: torch.Tensor, bias: Any, norm: Norm | None, gated: bool, residual: Any
    ) -> torch.Tensor:
        shape = LinearShape(weight.shape[0], weight.shape[1], gated)
        is_tried = shape in trial.linear and len(inputs) == num_step_tokens
        tiles = trial.linear[shape] if is_tried else choose_tiles(shape, len(inputs), inputs.element_size())
        return linear_with_tiles(tiles, inputs, weight, bias, norm, gated, residual)

    kernels = triton_suite("cudnn")
    return dataclasses.replace(
        kernels,
        linear=linear,
        plan_decode=functools.partial(DecodeAttention, tiles=trial.decode),
        plan_prefill=functools.partial(PrefillAttention, tiles=trial.prefill)
        if trial.prefill
        else kernels.plan_prefill,
        advance_rows=lambda *_: None,  # so that the same step can run again
    )


@functools.lru_cache(maxsize=1)
def _set_up(name: str, kv_cache_dtype: str, spans: tuple[tuple[int, int], ...], sampling: Sampling) -> Entries:
    _, pool, rows = short_model(name, kv_cache_dtype)
    lengths = [cached + new for cached, new in spans]
    page_counts = [math.ceil(length / PAGE_SIZE) for length in lengths]
    page_ids = (torch.randperm(sum(page_counts)) % pool.groups[0].num_pages).split(page_counts)
    plan = StepPlan(
        setups=[
            RowSetup(row, torch.randint(1000, (cached + new,)).tolist(), cached, sampling)
            for row, (cached, new) in enumerate(spans)
        ],
        grants=[PageGrant(0, row, 0, ids.tolist()) for row, ids in enumerate(page_ids)],
        rows=range(len(spans)),
        num_new_tokens=[new for _, new in spans],
        max_lengths=lengths,
    )
    rows.update(plan.setups, plan.grants)
    return StepLayout.of(plan).upload(DEVICE)


def run_step(trial: Trial) -> bool:
    """False if the trial's kernels do not fit the GPU."""
    model, pool, rows = short_model(trial.model, trial.kv_cache_dtype)
    entries = _set_up(trial.model, trial.kv_cache_dtype, trial.spans, trial.sampling)
    try:
        Forward(model, _kernels(trial), rows.columns, pool)(entries)
    except triton.OutOfResources:
        return False
    return True


def compile_in_parallel(trials: Sequence[Trial]) -> None:
    """Fills Triton's cache on disk, from several processes."""
    torch.cuda.empty_cache()
    num_processes = max(1, min(os.cpu_count() or 1, torch.cuda.mem_get_info()[0] // COMPILER_GPU_BYTES))
    with ProcessPoolExecutor(num_processes, multiprocessing.get_context("spawn")) as processes:
        list(processes.map(run_step, trials))


def microseconds(trials: Sequence[Trial], num_rounds: int = 7) -> list[float]:
    """Of trials of one step, replayed as graphs in turn, so that a drifting clock favours none."""
    graphs: dict[int, torch.cuda.CUDAGraph] = {}
    memory_pool = torch.cuda.graph_pool_handle()
    with torch.cuda.stream(_stream()):
        for index, trial in enumerate(trials):
            if run_step(trial):
                graphs[index] = torch.cuda.CUDAGraph()
                with capturing(graphs[index], memory_pool):
                    run_step(trial)
        laps: dict[int, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {index: [] for index in graphs}
        for _ in range(num_rounds):
            for index, graph in graphs.items():
                start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
                graph.replay()  # the timed replay is queued while this one runs
                start.record()
                graph.replay()
                end.record()
                laps[index].append((start, end))
    torch.cuda.synchronize()
    medians = {index: statistics.median(start.elapsed_time(end) for start, end in each) for index, each in laps.items()}
    return [medians.get(index, math.inf) * 1000 for index in range(len(trials))]


@functools.cache
def _stream() -> torch.cuda.Stream:
    torch.cuda.synchronize()
    return torch.cuda.Stream()
