"""Which key each route takes. The servers here have no port and no engine, so a route that is let in can do nothing."""

import asyncio
import contextlib
from types import SimpleNamespace

import httpx
import pytest
from fastapi.openapi.utils import get_openapi

from splitserve.api.access import AccessRules
from splitserve.api.app import build_app
from splitserve.launch.sites import RouterSite, WorkerSite
from splitserve.options import RouterOptions, ServeOptions, from_mapping
from splitserve.routing.discovery import fixed_workers

OPEN = {"/", "/ui", "/health", "/health_generate", "/ready", "/metrics"}
ADMIN = {
    *("/abort_request", "/pause_generation", "/continue_generation", "/slow_down", "/set_internal_state"),
    *("/flush_cache", "/clear_hicache_storage_backend", "/hicache/storage-backend/clear"),
    *("/release_memory_occupation", "/resume_memory_occupation", "/start_profile", "/stop_profile"),
    *("/update_weights_from_disk", "/update_weights_from_tensor", "/update_weight_version", "/get_weights_by_name"),
    *("/init_weights_update_group", "/update_weights_from_distributed", "/destroy_weights_update_group"),
    *("/load_lora_adapter", "/unload_lora_adapter", "/configure_logging"),
}


@contextlib.asynccontextmanager
async def locked(kind):
    """A client of a server with both keys, and the methods of each of its paths."""
    listener = SimpleNamespace(url="http://here:1", is_loopback=True, admin_key=None)
    if kind == "router":
        site = RouterSite(listener, from_mapping(RouterOptions, {}), fixed_workers([]), {})
    else:
        site = WorkerSite(listener, None, from_mapping(ServeOptions, {"model": "m", "skip_tokenizer_init": True}))
    rules = AccessRules(lambda: [b"user"], lambda: [b"root"], allows_control=True)
    app = build_app(site.frontend, site.probes, rules, site.routes, None)
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://in-process") as client:
        yield client, get_openapi(title="-", version="-", routes=app.routes)["paths"]
    await site.frontend.close()


@pytest.mark.parametrize(("kind", "own_open_path"), [("worker", "/engines"), ("router", "/report")])
def test_every_route_but_the_probes_asks_for_its_key(kind, own_open_path, recwarn):
    async def paths_opened_by(key, candidates=None):
        async with locked(kind) as (client, paths):
            return {
                path
                for path in candidates or paths
                for method in paths[path]
                if (await client.request(method, path, headers={"x-api-key": key})).status_code != 401
            }

    assert asyncio.run(paths_opened_by("wrong")) == {*OPEN, own_open_path}
    assert asyncio.run(paths_opened_by("root")) == {*OPEN, own_open_path, *ADMIN}
    assert asyncio.run(paths_opened_by("user", ADMIN)) == set()


def test_a_page_of_any_origin_may_call_but_needs_the_key_too(recwarn):
    async def check():
        async with locked("router") as (client, _):
            for key, status in [("wrong", 401), ("user", 200)]:
                reply = await client.get("/workers", headers={"origin": "http://page.invalid", "x-api-key": key})
                assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (status, "*")

    asyncio.run(check())
