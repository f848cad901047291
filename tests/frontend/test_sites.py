"""Rules of workers and routers that need no open port to check."""

import asyncio
from types import SimpleNamespace

import httpx
import pytest

from scripted_engine import ScriptedWorker
from splitserve.api.access import AccessRules
from splitserve.api.app import build_app
from splitserve.launch.credentials import open_keys
from splitserve.launch.sites import RouterSite, WorkerSite
from splitserve.options import RouterOptions, ServeOptions, from_mapping
from splitserve.routing.discovery import fixed_workers
from splitserve.routing.worker import Listing, WorkerSpec


def client_of(site, listener):
    keys = [open_keys("--api-key", each, None) for each in (listener.api_key, listener.admin_key)]
    rules = AccessRules(*keys, site.allows_control, listener.is_loopback)
    transport = httpx.ASGITransport(build_app(site.frontend, site.probes, rules, site.routes, None))
    return httpx.AsyncClient(transport=transport, base_url="http://in-process")


async def status_of(site, listener, path, key=None):
    async with client_of(site, listener) as client:
        method, body = ("POST", {"rid": "a"}) if path == "/abort_request" else ("GET", None)
        response = await client.request(method, path, json=body, headers={"authorization": f"Bearer {key}"})
        return response.status_code


@pytest.mark.parametrize(
    ("is_loopback", "api_key", "admin_key", "sent", "status"),
    [
        (True, None, None, None, 200),
        (True, "user", None, None, 401),
        (True, "user", None, "user", 200),
        (False, None, None, None, 403),
        (False, "user", None, "user", 403),
        (False, "user", "root", "user", 401),
        (False, None, "root", "root", 200),
    ],
)
def test_a_router_beyond_loopback_has_control_routes_only_with_an_admin_key(
    is_loopback, api_key, admin_key, sent, status
):
    async def check():
        listener = SimpleNamespace(url="http://here:1", is_loopback=is_loopback, api_key=api_key, admin_key=admin_key)
        site = RouterSite(listener, from_mapping(RouterOptions, {}), fixed_workers([]), {})
        assert await status_of(site, listener, "/abort_request", sent) == status
        assert await status_of(site, listener, "/flush_cache", sent) == (400 if status == 200 else status)  # no engine
        await site.close()

    asyncio.run(check())


@pytest.mark.parametrize(
    ("is_loopback", "key", "address", "is_refused"),
    [
        (True, None, "::1", False),
        (True, None, "trainer.invalid", True),
        (False, None, "127.0.0.1", True),
        (False, "root", "trainer.invalid", False),
    ],
)
def test_a_worker_without_a_key_joins_trainers_only_within_loopback(is_loopback, key, address, is_refused):
    async def check():
        listener = SimpleNamespace(url="http://here:1", is_loopback=is_loopback, api_key=None, admin_key=key)
        site = WorkerSite(listener, None, from_mapping(ServeOptions, {"model": "m", "skip_tokenizer_init": True}))
        async with client_of(site, listener) as client:  # with no port and no engine, nothing can connect
            body, headers = {"master_address": address}, {"authorization": f"Bearer {key}"}
            reply = await client.post("/init_weights_update_group", json=body, headers=headers)
        assert ("--admin-api-key" if is_refused else "master_port: required") in reply.json()["message"]
        await site.frontend.close()

    asyncio.run(check())


def test_health_tells_a_long_step_from_a_stuck_one():
    async def check(engine):
        async def list_engines():
            return Listing(0, (engine.endpoint,))

        options = from_mapping(ServeOptions, {"model": "m", "watchdog_timeout": 50, "skip_tokenizer_init": True})
        listener = SimpleNamespace(url=engine.url, is_loopback=True, api_key=None, admin_key=None)
        site = WorkerSite(listener, None, options)
        await site.frontend.pool.add_now(WorkerSpec(engine.url, list_engines))
        site.frontend.refusal = None
        for stalled_s, status in [(49.0, 200), (51.0, 503), (0.0, 200)]:
            engine.status = {"stalled_s": stalled_s}
            while (await site.frontend.pool.links[0].fetch_status()).stalled_s != stalled_s:
                pass
            assert await status_of(site, listener, "/health") == status
        await site.frontend.close()

    with ScriptedWorker() as engine:
        asyncio.run(check(engine))
