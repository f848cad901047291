"""The router's view of a cluster, against an API server that fails in the ways that real ones do."""

import asyncio
import contextlib
import json

from aiohttp import web
from aiohttp.test_utils import TestServer
from kubernetes.aio import client

from splitserve.routing import kubernetes


def pod(name, address):
    containers = [{"ports": [{"name": "http", "containerPort": 1}]}]
    return {
        "metadata": {"name": name},
        "spec": {"containers": containers},
        "status": {"phase": "Running", "podIP": address},
    }


class FlakyApiServer:
    def __init__(self):
        self.pods, self.events, self.num_refusals = [pod("a", "10.0.0.1")], asyncio.Queue(), 1

    async def handle(self, request):
        is_pods = request.path.endswith("/pods")
        assert not is_pods or request.query["labelSelector"].endswith(",!splitserve.dev/follower")
        if is_pods and self.num_refusals:
            self.num_refusals -= 1
            return web.Response(status=503)
        if "watch" not in request.query:
            return web.json_response({"metadata": {"resourceVersion": "1"}, "items": self.pods if is_pods else []})
        response = web.StreamResponse()
        await response.prepare(request)
        while event := await (self.events if is_pods else asyncio.Queue()).get():
            await response.write(json.dumps(event).encode() + b"\n")
            if event["type"] == "ERROR":
                return response
        request.transport.abort()
        return response


def test_the_state_follows_the_pods_through_refusals_expiry_and_a_cut_connection(monkeypatch):
    async def main():
        api, app = FlakyApiServer(), web.Application()
        app.router.add_get("/api/v1/namespaces/team/{kind}", api.handle)

        async def credentials():
            return client.Configuration(host=str(server.make_url("")))

        async def expect(*addresses):
            while [worker.url for worker in (await anext(states)).workers] != [
                f"http://{each}:1" for each in addresses
            ]:
                pass

        monkeypatch.setattr(kubernetes, "_credentials", credentials)
        async with TestServer(app) as server, contextlib.aclosing(kubernetes.watch_service("team", "chat")) as states:
            await expect("10.0.0.1")
            api.events.put_nowait({"type": "ADDED", "object": pod("b", "10.0.0.2")})
            await expect("10.0.0.1", "10.0.0.2")
            api.events.put_nowait({"type": "DELETED", "object": pod("a", "10.0.0.1")})
            await expect("10.0.0.2")
            api.pods = [pod("c", "10.0.0.3")]
            api.events.put_nowait({"type": "ERROR", "object": {"code": 410}})
            await expect("10.0.0.3")
            api.pods = []
            api.events.put_nowait(None)
            await expect()

    asyncio.run(asyncio.wait_for(main(), timeout=60))
