"""Checks a resource's `options` against the runtime's own option model."""

import functools
import json
from dataclasses import fields
from typing import Any

from splitserve.errors import OptionError
from splitserve.options import MetricsOptions, RequestLogOptions, ServeOptions, TraceOptions, from_mapping, to_argv
from splitserve.options.adapters import AdapterOptions
from splitserve.options.parsing import canonical_name, checked_value
from splitserve_operator.resource.errors import InvalidResource
from splitserve_operator.resource.schema import seconds_of
from splitserve_operator.resource.spec import AdapterSpec, Part, ServiceSpec, WorkerRole

_ABOUT_CLIENTS = {field.name for group in (RequestLogOptions, MetricsOptions, TraceOptions) for field in fields(group)}
_ABOUT_CLIENTS.add("sse_keep_alive_interval")
_ALSO_FOR_ROUTERS = {"log_format"}
PATH_OPTIONS: dict[Part, str] = {"model": "model_path", "model.draft": "speculative_draft_model_path"}
REVISION_OPTIONS: dict[Part, str] = {"model": "revision", "model.draft": "speculative_draft_model_revision"}
_WIRED = "the operator connects the pods itself"
_WORKER_KEY = "the workers' key is in the service's Secret"
_GIVEN_GPUS = "each pod is given its GPUs"
_OWNED_BY_OPERATOR = {
    "model_path": "use spec.model.uri",
    "revision": "use spec.model.revision",
    "disable_weight_updates": "a pod's weights are always those of spec.model",
    "speculative_draft_model_path": "use spec.model.draft.uri",
    "speculative_draft_model_revision": "use spec.model.draft.revision",
    "lora_paths": "use spec.model.adapters",
    "served_model_name": "use spec.model.name",
    "device": "use spec.runtime.accelerator",
    "base_gpu_id": _GIVEN_GPUS,
    "gpu_id_step": _GIVEN_GPUS,
    "tp_size": "use the role's parallelism.tensor",
    "pp_size": "use the role's parallelism.pipeline",
    "dp_size": "use the role's parallelism.data",
    "enable_dp_attention": "use the role's parallelism.attention",
    "ep_size": "use the role's parallelism.experts",
    "nnodes": "use the role's gpusPerPod",
    "node_rank": _WIRED,
    "dist_init_addr": _WIRED,
    "api_key": "use spec.router.apiKeySecretRef",
    "api_key_file": "use spec.router.apiKeySecretRef",
    "admin_api_key": _WORKER_KEY,
    "admin_api_key_file": _WORKER_KEY,
    "ssl_certfile": "use spec.router.tlsSecretRef",
    "ssl_keyfile": "use spec.router.tlsSecretRef",
    "disaggregation_mode": "use spec.prefill and spec.decode",
    "disaggregation_bootstrap_port": _WIRED,
    "shutdown_delay": _WIRED,
    "host": _WIRED,
    "port": _WIRED,
    "engine_port": _WIRED,
    "move_port": _WIRED,
    "replica_slot": _WIRED,
    "cluster_secret_file": _WIRED,
    "allow_unauthenticated_peers": _WIRED,
}


def role_options(spec: ServiceSpec, role: WorkerRole) -> dict[str, Any]:
    """The options that the user set for `role`, with one spelling for each name and each value."""
    given = _by_canonical_name(spec.runtime.options, "runtime") | _by_canonical_name(spec.roles[role].options, role)
    if spec.rollout.drain_timeout is not None:
        if "drain_timeout" in given:
            raise InvalidResource(("spec", "rollout", "drainTimeout"), "is also set as the option drain-timeout")
        given["drain_timeout"] = seconds_of(spec.rollout.drain_timeout)
    if spec.model.adapters is not None:
        given["enable_lora"] = True
    paths = {PATH_OPTIONS[part]: weights.uri for part, weights in spec.model.parts.items()}
    sizes = spec.shape_of(role).sizes
    try:
        values = {name: checked_value(ServeOptions, name, given[name]) for name in sorted(given)}
        options = _serve_options(json.dumps(values | paths | sizes))
    except OptionError as error:
        section = role if spec.roles[role].options else "runtime"
        raise InvalidResource(("spec", section, "options"), str(error)) from None
    _check_room(spec.model.adapters or [], options.adapters)
    return {name: value for name, value in values.items() if name not in _ABOUT_CLIENTS}


def router_options(spec: ServiceSpec) -> dict[str, Any]:
    """The router's own, and those of the whole service that concern its clients' requests."""
    given = _by_canonical_name(spec.runtime.options, "runtime")
    own = spec.router.model_dump(include={"policy", "min_remote_prefill_tokens"}, exclude_defaults=True)
    if spec.idle:
        own["worker_wait_timeout"] = seconds_of(spec.idle.wake_timeout)
    return own | {name: given[name] for name in sorted(given) if name in _ABOUT_CLIENTS | _ALSO_FOR_ROUTERS}


@functools.lru_cache(maxsize=1024)
def _serve_options(values_json: str) -> ServeOptions:
    """Checking them together is slow, every plan does it, and they seldom change."""
    return from_mapping(ServeOptions, json.loads(values_json))


def _check_room(adapters: list[AdapterSpec], options: AdapterOptions) -> None:
    path = ("spec", "model", "adapters")
    if len(adapters) > options.max_loaded_loras:
        raise InvalidResource(path, f"there are {len(adapters)}, and max-loaded-loras is {options.max_loaded_loras}")
    if sum(adapter.pinned for adapter in adapters) >= (num_slots := options.max_loras_per_batch):
        raise InvalidResource(path, f"the pinned ones leave no slot for others, as max-loras-per-batch is {num_slots}")


def _by_canonical_name(options: dict[str, Any], section: str) -> dict[str, Any]:
    checked: dict[str, Any] = {}
    for spelling, value in options.items():
        try:
            name = canonical_name(ServeOptions, spelling)
            if name in _OWNED_BY_OPERATOR:
                raise OptionError(f"cannot be set here: {_OWNED_BY_OPERATOR[name]}")
            if name in _ABOUT_CLIENTS and section != "runtime":
                raise OptionError("cannot be set here: it concerns the router, so use spec.runtime.options")
            if name in checked:
                raise OptionError("is set twice, under two spellings")
            to_argv(ServeOptions, {name: value})
        except OptionError as error:
            raise InvalidResource(("spec", section, "options", spelling), str(error)) from None
        checked[name] = value
    return checked
