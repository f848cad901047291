"""What a server says about its model, its options and its load, in SGLang's shapes."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from splitserve.frontend.engine_metrics import mean, num_paused, token_usage, utilization
from splitserve.frontend.errors import UnavailableError
from splitserve.frontend.service import Frontend
from splitserve.protocol.calls import DescribeEngine, EngineDescription
from splitserve.routing.answers import problems_of
from splitserve.routing.link import EngineLink
from splitserve.version import __version__

GIB = 2**30


@dataclass(frozen=True)
class _Engine:
    link: EngineLink
    description: EngineDescription
    dp_rank: int

    @property
    def mode(self) -> str:
        return "null" if self.link.info.role == "unified" else self.link.info.role

    @property
    def num_total_tokens(self) -> int:
        return self.description.status.num_used_tokens + self.description.status.num_queued_tokens

    @property
    def memory_gb(self) -> tuple[float, ...]:
        memory = self.description.memory
        return tuple(size / GIB for size in (memory.weight_bytes, memory.kv_bytes, memory.graph_bytes))


class Information:
    """Engines are asked anew each time. One that does not answer is left out, unless it is the only one."""

    def __init__(self, frontend: Frontend, own_options: Mapping[str, Any], *, is_router: bool) -> None:
        """A router shows the options of a worker that answers requests, under `own_options`."""
        self._frontend = frontend
        self._own_options = own_options
        self._is_router = is_router

    async def model_info(self) -> dict[str, Any]:
        return self._model_info(self._leading(await self._engines()))

    async def server_info(self) -> dict[str, Any]:
        engines = await self._engines()
        leader = self._leading(engines)
        info, model_info = leader.link.info, self._model_info(leader)
        return {
            **leader.description.options,
            **self._own_options,
            **vars(self._frontend.request_log.options),
            **{name: model_info[name] for name in model_info.keys() & leader.description.options.keys()},
            "disaggregation_mode": "null" if self._is_router else leader.mode,
            "context_length": info.model.context_length,
            **{name: leader.description.options.get(name, 1) for name in ("tp_size", "pp_size", "dp_size", "ep_size")},
            "status": "ready",
            "max_total_num_tokens": info.max_total_num_tokens,
            "max_req_input_len": leader.link.max_tokens - (info.model.pooling is None),
            "version": __version__,
            "internal_states": [_internal_state(engine) for engine in engines],
        }

    async def short_loads(self) -> list[dict[str, Any]]:
        return [_short_load(engine) for engine in await self._engines()]

    async def loads(self) -> list[dict[str, Any]]:
        return [_load(engine) for engine in await self._engines()]

    async def _engines(self) -> list[_Engine]:
        answers = await self._frontend.pool.call_all(DescribeEngine())
        engines = [
            # A worker's own routes know its engines by their local ranks.
            _Engine(answer.link, answer.value, answer.link.info.dp_rank if self._is_router else index)
            for index, answer in enumerate(answers)
            if answer.value is not None
        ]
        if not engines:
            reason = "; ".join(problems_of(answers)) or self._frontend.refusal or "no engine is connected"
            raise UnavailableError(reason)
        # Clients read the first one alone, and mean an engine that generates.
        return sorted(engines, key=lambda engine: (engine.link.info.role == "prefill", engine.dp_rank))

    def _leading(self, engines: list[_Engine]) -> _Engine:
        return next((engine for engine in engines if engine.link in self._frontend.pool.ready_links), engines[0])

    def _model_info(self, engine: _Engine) -> dict[str, Any]:
        model, options = engine.link.info.model, engine.description.options
        preferences = options.get("preferred_sampling_params")
        return {
            "model_path": model.model_path,
            "tokenizer_path": options["tokenizer_path"] or options["model_path"],
            "served_model_name": self._frontend.served_model_name or self._frontend.catalog.model_of(engine.link).name,
            "is_generation": model.pooling is None,
            "labels": model.pooling.labels if model.pooling else [],
            "preferred_sampling_params": json.loads(preferences) if preferences else None,
            "weight_version": model.weight_version,
            "model_type": model.model_type,
            "architectures": model.architectures,
            "has_image_understanding": model.vision is not None,
            "has_audio_understanding": False,
        }


def _internal_state(engine: _Engine) -> dict[str, Any]:
    info, status = engine.link.info, engine.description.status
    memory = dict(zip(("weight", "kvcache", "graph"), engine.memory_gb, strict=True))
    return {
        "dp_rank": engine.dp_rank,
        "disaggregation_mode": engine.mode,
        "weight_version": info.model.weight_version,
        "is_paused": status.is_paused,
        "released_memory": list(info.released_memory),
        "last_gen_throughput": status.last_tokens_per_s,
        **({"avg_spec_accept_length": status.drafts.accept_length} if status.drafts else {}),
        "load": engine.num_total_tokens,
        "memory_usage": {**memory, "token_capacity": info.max_total_num_tokens},
        **dict.fromkeys(
            ("effective_max_running_requests_per_dp", "max_micro_batch_size", "pp_max_micro_batch_size"),
            status.max_running,
        ),
    }


def _short_load(engine: _Engine) -> dict[str, Any]:
    status = engine.description.status
    return {
        "dp_rank": engine.dp_rank,
        "num_reqs": status.num_running + status.num_queued,
        "num_waiting_reqs": status.num_queued,
        "num_tokens": engine.num_total_tokens,
        "num_pending_tokens": status.num_queued_tokens,
    }


def _load(engine: _Engine) -> dict[str, Any]:
    info, status = engine.link.info, engine.description.status
    memory = dict(zip(("weight_gb", "kv_cache_gb", "graph_gb"), engine.memory_gb, strict=True))
    handoffs = status.handoffs
    return {
        "dp_rank": engine.dp_rank,
        "engine_type": info.role,
        "num_running_reqs": status.num_running,
        "num_waiting_reqs": status.num_queued,
        "num_used_tokens": status.num_used_tokens,
        "num_total_tokens": engine.num_total_tokens,
        "max_total_num_tokens": info.max_total_num_tokens,
        "max_running_requests": status.max_running,
        "token_usage": token_usage(info, status),
        "gen_throughput": status.tokens_per_s,
        "cache_hit_rate": status.cache_hit_rate,
        "utilization": utilization(info, status),
        "memory": {**memory, "token_capacity": info.max_total_num_tokens},
        "disaggregation": {
            "mode": engine.mode,
            "prefill_bootstrap_queue_reqs": handoffs.sending.num_waiting,
            "prefill_inflight_queue_reqs": handoffs.sending.num_moving,
            "decode_prealloc_queue_reqs": handoffs.receiving.num_waiting,
            "decode_transfer_queue_reqs": handoffs.receiving.num_moving,
            "kv_transfer_speed_gb_s": mean(handoffs.speed_gb_s),
            "kv_transfer_latency_ms": mean(handoffs.latency_ms),
        },
        "queues": {
            "waiting": status.num_queued,
            "grammar": status.grammars.num_queued,
            "paused": num_paused(info, status),
            "retracted": status.num_queued_again,
        },
    }
