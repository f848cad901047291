"""The routes that tell about a server, under the names of both generations of SGLang."""

from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Any, Literal

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse

from splitserve.api.replies import json_response
from splitserve.api.status import probe_response
from splitserve.frontend.errors import BadRequestError
from splitserve.frontend.fields import read_fields
from splitserve.frontend.generation_probe import GenerationProbe
from splitserve.frontend.information import Information
from splitserve.version import __version__

# What `include` may name, and its key in a load. The last three select nothing beyond the core.
SECTIONS = {"memory": "memory", "disagg": "disaggregation", "queues": "queues", "core": "", "spec": "", "lora": ""}


class LoadsFields(msgspec.Struct):
    dp_rank: int | None = None
    include: str = "all"
    format: Literal["json", "prometheus"] = "json"


def information_routes(information: Information, probe: GenerationProbe, health: Callable[[], str | None]) -> APIRouter:
    routes = APIRouter()

    @routes.get("/model_info")
    @routes.get("/get_model_info")
    async def model_info() -> Response:
        return json_response(await information.model_info())

    @routes.get("/server_info")
    @routes.get("/get_server_info")
    async def server_info() -> Response:
        return json_response(await information.server_info())

    @routes.get("/get_load")
    async def get_load() -> Response:
        return json_response(await information.short_loads())

    @routes.get("/v1/loads")
    async def loads(request: Request) -> Response:
        fields = read_fields(request.query_params, LoadsFields)
        left_out = _left_out_keys(fields.include)
        chosen = [
            {key: value for key, value in load.items() if key not in left_out}
            for load in await information.loads()
            if fields.dp_rank in (None, load["dp_rank"])
        ]
        if not chosen:
            raise BadRequestError("dp_rank", "no engine has this rank")
        if fields.format == "prometheus":
            return PlainTextResponse("".join(sorted(line for load in chosen for line in _samples(load))))
        return json_response({"timestamp": datetime.now(UTC).isoformat(), "version": __version__, "loads": chosen})

    @routes.get("/health_generate")
    async def health_generate() -> Response:
        return probe_response(health() or await probe.problem())

    return routes


def _left_out_keys(include: str) -> set[str]:
    names = {name.strip() for name in (include or "all").split(",")}
    if not names <= {"all", *SECTIONS}:
        raise BadRequestError("include", f"expected some of all, {', '.join(SECTIONS)}")
    return set() if "all" in names else {key for name, key in SECTIONS.items() if name not in names}


def _samples(load: dict[str, Any]) -> Iterator[str]:
    values = {key: value for key, value in load.items() if key != "dp_rank"}
    for name, key in SECTIONS.items():
        values |= {f"{name}_{inner}": value for inner, value in load.get(key, {}).items()}
    labels = f'dp_rank="{load["dp_rank"]}",engine_type="{load["engine_type"]}"'
    return (f"sglang_{key}{{{labels}}} {value}\n" for key, value in values.items() if isinstance(value, int | float))
