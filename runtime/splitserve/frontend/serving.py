"""The top-level fields that say how and where a prompt is served. Every API spells them the same way."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from splitserve.frontend.errors import BadRequestError
from splitserve.frontend.fields import check_text, per_prompt, read_fields

MAX_SALT_CHARS = 1024
MAX_PROCESSOR_NAME_CHARS = 256

Salt = Annotated[str, Meta(max_length=MAX_SALT_CHARS)]
Rank = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Host = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_.:%\[\]-]{1,255}\Z")]
Port = Annotated[int, Meta(ge=1, le=65535)]
Room = Annotated[int, Meta(ge=0, le=2**63 - 1)]
SessionId = Annotated[str, Meta(min_length=1, max_length=256)]


class SessionParams(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    id: SessionId | None = None
    rid: Annotated[str, Meta(max_length=1024)] | None = None
    offset: Annotated[int, Meta(ge=-(2**31), le=2**31)] | None = None
    replace: bool | None = None
    drop_previous_output: bool | None = None


class ServingFields(msgspec.Struct, kw_only=True):
    priority: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] = 0
    cache_salt: Salt | list[Salt | None] | None = None
    extra_key: Salt | list[Salt | None] | None = None
    custom_logit_processor: str | list[str | None] | None = None
    lora_path: str | list[str | None] | None = None
    routed_dp_rank: Rank | None = None
    data_parallel_rank: Rank | None = None
    disagg_prefill_dp_rank: Rank | None = None
    bootstrap_host: Host | list[Host | None] | None = None
    bootstrap_port: Port | list[Port | None] | None = None
    bootstrap_room: Room | list[Room | None] | None = None
    session_params: SessionParams | None = None
    log_metrics: bool = True
    no_logs: bool = False


@dataclass(frozen=True)
class Bootstrap:
    """Where another router wants this worker to meet its peer."""

    host: str | None
    port: int | None
    room: int | None


@dataclass(frozen=True)
class Pin:
    field: str
    rank: int


@dataclass(frozen=True, kw_only=True)
class Serving:
    """What `ServingFields` say of one prompt."""

    priority: int = 0
    cache_salt: str = ""
    processor: str | None = None
    model: str = ""  # as the client calls it, which may name an adapter
    adapter_name: str | None = None
    adapter_digest: str = ""  # once the name has been looked up
    pin: Pin | None = None
    prefill_pin: Pin | None = None
    bootstrap: Bootstrap | None = None
    session: SessionParams | None = None
    log_metrics: bool = True
    no_logs: bool = False


def read_serving(values: Mapping[str, Any], num_prompts: int = 1, num_answers: int = 1) -> list[Serving]:
    """One for each prompt of the request whose body is `values`."""
    fields = read_fields(values, ServingFields)
    pin = _pin(fields, "routed_dp_rank") or _pin(fields, "data_parallel_rank")
    prefill_pin = _pin(fields, "disagg_prefill_dp_rank")
    model = values.get("model")
    return [
        Serving(
            priority=fields.priority,
            cache_salt=_joined_salt(salt, key),
            processor=_processor_name(processor),
            model=model if isinstance(model, str) else "",
            adapter_name=adapter or None,
            pin=pin,
            prefill_pin=prefill_pin,
            bootstrap=bootstrap,
            session=_session(fields.session_params),
            log_metrics=fields.log_metrics,
            no_logs=fields.no_logs,
        )
        for salt, key, processor, adapter, bootstrap in zip(
            per_prompt("cache_salt", fields.cache_salt, num_prompts),
            per_prompt("extra_key", fields.extra_key, num_prompts),
            per_prompt("custom_logit_processor", fields.custom_logit_processor, num_prompts),
            per_prompt("lora_path", fields.lora_path, num_prompts),
            _bootstraps(fields, num_prompts, num_answers),
            strict=True,
        )
    ]


def _pin(fields: ServingFields, field: str) -> Pin | None:
    rank = getattr(fields, field)
    return None if rank is None else Pin(field, rank)


def _session(params: SessionParams | None) -> SessionParams | None:
    if params is not None and params.id is None and params.rid is not None:
        raise BadRequestError("session_params.id", "required with session_params.rid")
    return params if params is not None and params.id is not None else None


def _joined_salt(salt: str | None, key: str | None) -> str:
    check_text("cache_salt", salt or "")
    check_text("extra_key", key or "")
    return msgspec.json.encode([salt or "", key or ""]).decode() if salt or key else ""


def _processor_name(value: str | None) -> str | None:
    if value and value.lstrip().startswith("{") and '"callable"' in value:
        raise BadRequestError(
            "custom_logit_processor",
            "a pickled processor is never loaded, since that would run the caller's code. Install its class on the "
            "server as an entry point of the group splitserve.logit_processors, pass --enable-custom-logit-processor, "
            "and send the entry point's name",
        )
    if value and len(value) > MAX_PROCESSOR_NAME_CHARS:
        raise BadRequestError("custom_logit_processor", f"a name has at most {MAX_PROCESSOR_NAME_CHARS} characters")
    return value or None


def _bootstraps(fields: ServingFields, num_prompts: int, num_answers: int) -> list[Bootstrap | None]:
    def spread(field: str) -> list[Any]:
        value = getattr(fields, field)
        # A prompt's samples share their peer, and all their rooms follow from the first.
        if isinstance(value, list) and len(value) == num_answers and num_answers % num_prompts == 0:
            return value[:: num_answers // num_prompts]
        return per_prompt(field, value, num_prompts)

    hosts, ports, rooms = spread("bootstrap_host"), spread("bootstrap_port"), spread("bootstrap_room")
    if isinstance(fields.bootstrap_room, int):
        rooms = [fields.bootstrap_room + index for index in range(num_prompts)]
    return [
        None if place == (None, None, None) else Bootstrap(*place) for place in zip(hosts, ports, rooms, strict=True)
    ]
