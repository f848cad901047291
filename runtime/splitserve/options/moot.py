"""Flags that are valid, and that another flag, the model or the device leaves with nothing to do.

SGLang starts with such command lines, so each flag gets one warning and no refusal. A flag at its default asks for
nothing, and passes in silence. So must every value that the operator or `up` chooses by itself.
"""

import dataclasses
import ipaddress
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from splitserve.options.groups import RunnerOptions
from splitserve.options.media import image_settings, max_images
from splitserve.options.parallel import ParallelOptions
from splitserve.options.telemetry import RequestLogOptions
from splitserve.options.values import flag_of

if TYPE_CHECKING:
    from splitserve.options.roots import RouterOptions, ServeOptions

_ADAPTERS = "max_lora_rank lora_target_modules max_loras_per_batch max_loaded_loras"
_ANSWERS = """
    stream_interval incremental_streaming_output preferred_sampling_params random_seed enable_custom_logit_processor
"""
_GRAMMARS = "grammar_compile_timeout constrained_json_whitespace_pattern constrained_json_disable_any_whitespace"
_GRAPHS = "cuda_graph_max_bs cuda_graph_bs"
_MEDIA = """
    allowed_media_hosts allowed_local_media_path max_image_bytes max_image_pixels image_fetch_timeout mm_process_config
    limit_mm_data_per_request
"""
_PARSERS = "tool_call_parser reasoning_parser"

_NO_IMAGE = "it says nothing of images, the only media here"
_NOT_HYBRID = "it is for a model with both sliding and full layers"


class Rule(NamedTuple):
    holds: object
    names: str  # of the options that are moot if it does
    reason: str


class ModelTraits(NamedTuple):
    """What is known only once the model is loaded, with its draft."""

    generates: bool
    takes_images: bool
    keeps_kv: bool
    is_hybrid: bool  # it has sliding layers beside full ones


def worker_warnings(options: "ServeOptions") -> list[str]:
    return _lines(_moot(vars(options).values(), _worker_rules(options)))


def router_warnings(options: "RouterOptions") -> list[str]:
    return _lines(_moot([options.request_log], _request_log_rules(options.request_log)))


def model_warnings(options: "ServeOptions", model: ModelTraits) -> list[str]:
    """Without the flags that `worker_warnings` has named."""
    rules = [
        Rule(not model.is_hybrid, "swa_full_tokens_ratio disable_hybrid_swa_memory", _NOT_HYBRID),
        Rule(not model.takes_images, _MEDIA, "the model takes no images"),
        Rule(not model.generates, f"{_ANSWERS} {_PARSERS} {_grammar_names(options)}", "the model generates no text"),
        Rule(not model.keeps_kv, "max_total_tokens", "the model keeps no KV"),
    ]
    groups = vars(options).values()
    named = _moot(groups, _worker_rules(options))
    return _lines({name: reason for name, reason in _moot(groups, rules).items() if name not in named})


def device_warnings(
    options: RunnerOptions, shape: ParallelOptions, device_type: str, graph_batch_sizes: Sequence[int]
) -> list[str]:
    """`graph_batch_sizes` are those that have been captured."""
    is_cpu, lacks_graphs = device_type == "cpu", not (graph_batch_sizes or options.disable_cuda_graph)
    rules = [
        Rule(is_cpu, "base_gpu_id", "the device is the CPU"),
        Rule(is_cpu and shape.gpu_id_step and shape.num_ranks > shape.nnodes, "gpu_id_step", "the device is the CPU"),
        Rule(lacks_graphs and device_type != "cuda", _GRAPHS, f"the device {device_type} has no CUDA graphs"),
        Rule(lacks_graphs, _GRAPHS, "no CUDA graph can hold this model's steps, with these kernels and ranks"),
    ]
    lines = _lines(_moot([options, shape], rules))
    largest = max(graph_batch_sizes, default=0)
    if largest and (above := sorted({size for size in options.cuda_graph_bs or () if size > largest})):
        lines.append(
            f"--cuda-graph-bs: {' '.join(map(str, above))} is taken as {largest}, the most that --cuda-graph-max-bs, "
            "--max-running-requests and --chunked-prefill-size allow"
        )
    return lines


def _worker_rules(options: "ServeOptions") -> Iterator[Rule]:
    runner, frontend, cluster, handoff = options.runner, options.frontend, options.cluster, options.handoff
    yield Rule(options.model.context_length is None, "allow_longer_context", "no --context-length is given")
    yield Rule(runner.disable_cuda_graph, _GRAPHS, "--disable-cuda-graph is given")
    yield Rule(runner.disable_hybrid_swa_memory, "swa_full_tokens_ratio", "--disable-hybrid-swa-memory is given")
    yield Rule(
        runner.prefill_attention_backend and runner.decode_attention_backend,
        "attention_backend",
        "--prefill-attention-backend and --decode-attention-backend both replace it",
    )
    yield from _parallel_rules(options.parallel)
    yield Rule(
        options.scheduler.disable_radix_cache and options.scheduler.schedule_policy in ("lpm", "dfs-weight"),
        "schedule_policy",
        "it orders requests by their cached prefixes, and --disable-radix-cache is given",
    )
    yield Rule(options.guidance.grammar_backend == "none", _GRAMMARS, "--grammar-backend is none")
    yield Rule(not options.adapters.is_enabled, _ADAPTERS, "it needs --enable-lora")
    yield Rule(
        handoff.role == "unified" and handoff.disaggregation_bootstrap_port,  # `up` gives every worker a 0
        "disaggregation_bootstrap_port",
        "it needs a --disaggregation-mode",
    )
    yield Rule(options.tiers.hicache_size, "hicache_ratio", "--hicache-size replaces it")
    yield Rule(cluster.cluster_secret_file, "allow_unauthenticated_peers", "peers must prove --cluster-secret-file")
    yield Rule(
        options.parallel.nnodes == 1 and _is_loopback(options.http.host),
        "allow_unauthenticated_peers",
        "--host is on loopback",
    )
    yield Rule(
        frontend.skip_tokenizer_init,
        f"chat_template {_PARSERS} {_grammar_names(options)}",
        "it needs a tokenizer, and --skip-tokenizer-init is given",
    )
    yield Rule(not image_settings(frontend.mm_process_config), "mm_process_config", _NO_IMAGE)
    yield Rule(max_images(frontend.limit_mm_data_per_request) is None, "limit_mm_data_per_request", _NO_IMAGE)
    yield from _request_log_rules(options.request_log)


def _parallel_rules(shape: ParallelOptions) -> Iterator[Rule]:
    yield Rule(shape.dp_size == 1, "enable_dp_attention load_balance_method", "it needs a --dp-size above 1")
    yield Rule(shape.pp_size == 1, "pp_layer_partition", "it needs a --pp-size above 1")
    yield Rule(shape.nnodes == 1, "dist_init_addr", "it needs --nnodes above 1")
    yield Rule(shape.num_ranks == 1, "dist_timeout gpu_id_step", "the worker has one rank")
    # A step of 0 also chooses gloo, for nodes that share one machine's GPU.
    yield Rule(shape.num_ranks == shape.nnodes and shape.gpu_id_step, "gpu_id_step", "each node has one rank")


def _request_log_rules(log: RequestLogOptions) -> Iterator[Rule]:
    yield Rule(not log.log_requests, "log_requests_level", "it needs --log-requests, or /configure_logging")
    yield Rule(
        log.dump_requests_folder is None,
        "dump_requests_threshold",
        "it needs --dump-requests-folder, or /configure_logging",
    )


def _grammar_names(options: "ServeOptions") -> str:
    """`none` is honoured where there can be no grammar, and `outlines` has a warning of its own."""
    return _GRAMMARS + (" grammar_backend" if options.guidance.grammar_backend == "xgrammar" else "")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _moot(groups: Iterable[Any], rules: Iterable[Rule]) -> dict[str, str]:
    """The first reason for each option that is set in vain."""
    is_set = {
        field.name: getattr(group, field.name) != field.default
        for group in groups
        for field in dataclasses.fields(group)
    }
    reasons: dict[str, str] = {}
    for holds, names, reason in rules:
        for name in names.split():
            if is_set[name] and holds:
                reasons.setdefault(name, reason)
    return reasons


def _lines(reasons: dict[str, str]) -> list[str]:
    return [f"{flag_of(name)} has no effect: {reason}" for name, reason in reasons.items()]
