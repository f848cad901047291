"""The work queue, the Lease, and an API server and routers that misbehave. e2e/ has the real ones."""

import asyncio
import contextlib
import copy
import itertools
import random
import types

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from service_resources import service_resource
from simulated_cluster import SimulatedCluster, image_of, role_of
from splitserve_operator.controller import lease as lease_module
from splitserve_operator.controller import polling as polling_module
from splitserve_operator.controller import reconcile as reconcile_module
from splitserve_operator.controller.api import REQUEST_TIMEOUT_S, ApiError
from splitserve_operator.controller.lease import DURATION_S, Lease
from splitserve_operator.controller.polling import Poller
from splitserve_operator.controller.queue import Cause, Key, WorkQueue
from splitserve_operator.controller.reconcile import Reconciler
from splitserve_operator.planning.actions import Apply, Create, Delete, SetStatus

A, B = Key("default", "a"), Key("default", "b")


def run_queue(handle, scenario):
    async def main():
        queue = WorkQueue(handle)
        workers = [asyncio.create_task(queue.work()) for _ in range(3)]
        await asyncio.wait_for(scenario(queue), timeout=60)
        for worker in workers:
            worker.cancel()

    asyncio.run(main())


def test_events_during_a_run_make_one_more_run_and_never_a_parallel_one():
    started, finish = asyncio.Queue(), asyncio.Event()

    async def handle(key, cause):
        started.put_nowait(key)
        await finish.wait()

    async def scenario(queue):
        queue.add(A, Cause.CHANGE)
        assert await started.get() == A
        for key in (A, A, A, B):
            queue.add(key, Cause.CHANGE)
        assert await started.get() == B
        finish.set()
        assert await started.get() == A
        queue.add(B, Cause.CHANGE)
        assert await started.get() == B

    run_queue(handle, scenario)


def test_a_failure_is_retried_and_a_recheck_is_kept():
    outcomes, done = [ApiError(500, "etcd is away"), KeyError("a bug"), 0.01], asyncio.Event()

    async def handle(key, cause):
        if not outcomes:
            return done.set()
        if isinstance(outcome := outcomes.pop(0), Exception):
            raise outcome
        return outcome

    async def scenario(queue):
        queue.add(A, Cause.CHANGE)
        await done.wait()

    run_queue(handle, scenario)


def test_an_edit_overtakes_a_backlog_and_a_failed_look_is_repeated_from_fresh_objects():
    seen, done = [], asyncio.Event()

    async def handle(key, cause):
        seen.append((key.name, cause))
        if seen[-1] == ("0", Cause.TIME):
            raise ApiError(429, "slow down")
        if len(seen) == 12:
            done.set()

    async def scenario(queue):
        for number in range(10):
            queue.add(Key("default", str(number)), Cause.TIME)
        queue.add(B, Cause.EDIT)
        await done.wait()

    run_queue(handle, scenario)
    assert (seen[0], seen[-1]) == (("b", Cause.EDIT), ("0", Cause.DOUBT))


def test_only_an_edit_cuts_a_backoff_short():
    seen = asyncio.Queue()

    async def handle(key, cause):
        seen.put_nowait((key, cause))
        if key == A:
            raise ApiError(429, "slow down", retry_after_s=3600)

    async def scenario(queue):
        queue.add(A, Cause.CHANGE)
        await seen.get()
        queue.add(A, Cause.CHANGE)
        queue.add(B, Cause.TIME)
        assert await seen.get() == (B, Cause.TIME)
        queue.add(A, Cause.EDIT)
        assert await seen.get() == (A, Cause.EDIT)

    run_queue(handle, scenario)


class UnreliableApi:
    """In front of a simulated cluster. A write may fail before it is made, or after."""

    def __init__(self, cluster, failure_rate):
        self.cluster, self.failure_rate, self.num_calls = cluster, failure_rate, 0
        self._random = random.Random(0)

    def _risk(self, *statuses):
        self.num_calls += 1
        if self._random.random() < self.failure_rate:
            raise ApiError(self._random.choice([0, 429, 500, *statuses]), "not now")

    def _write(self, action):
        for _ in range(3):
            self._risk(409)
        self.cluster.perform(action, self.cluster.now)
        self._risk()

    def get(self, kind, namespace, name):
        self._risk()
        return copy.deepcopy(
            self.cluster.resource if kind == "InferenceService" else self.cluster.objects.get((kind, name))
        )

    def list(self, kind, namespace, **selectors):
        self._risk()
        return copy.deepcopy(self.cluster.of_kind(kind))

    def create(self, manifest):
        if manifest["kind"] != "Event":
            self._write(Create(manifest))

    def apply(self, manifest):
        self._write(Apply(manifest, "outdated"))

    def delete(self, manifest):
        self._write(Delete(self.cluster.objects[manifest["kind"], manifest["metadata"]["name"]]))

    def replace(self, manifest, subresource):
        if manifest["kind"] == "InferenceService":
            self._risk(409)
            self.cluster.resource["status"] = manifest["status"]
        else:
            self._write(SetStatus(manifest, manifest["status"]))


def test_a_canary_rolls_out_through_conflicts_throttling_and_lost_answers_and_then_needs_no_call(monkeypatch):
    def resource(image):
        return service_resource(runtime={"image": image}, rollout={"steps": [{"traffic": 50, "hold": "20s"}]})

    def look(has_changed=True):
        with contextlib.suppress(ApiError):
            return reconciler.reconcile(
                Key("default", "chat"), cluster.observe(cluster.now).reports, has_changed=has_changed
            )

    cluster = SimulatedCluster(resource("first")).run_until_ready()
    api = UnreliableApi(cluster, failure_rate=0.05)
    reconciler = Reconciler(api, types.SimpleNamespace(is_held=True), cluster.settings)
    monkeypatch.setattr(reconcile_module, "datetime", types.SimpleNamespace(now=lambda _: cluster.now))
    cluster.edit(resource("second"))
    for _ in range(150):
        look()
        assert {role_of(pod) for pod in cluster.serving_pods()} == {"prefill", "decode"}
        cluster.tick()
    assert [image_of(pod) for pod in cluster.pods()] == ["second"] * 2
    api.failure_rate = 0
    assert look().state == "Ready"
    num_calls = api.num_calls
    assert (look(has_changed=False).state, api.num_calls) == ("Ready", num_calls)


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (ApiError(403, "exceeded quota"), "Refused"),
        (ApiError(500, "failed calling webhook"), "Refused"),
        (ApiError(500, "etcd is full"), "Starting"),
    ],
)
def test_pods_that_cannot_be_made_cost_one_try_for_each_role_and_show_in_the_status(error, reason):
    def refuse(manifest):
        if manifest["kind"] == "Pod":
            attempts.append(manifest)
            raise error

    cluster, attempts = SimulatedCluster(service_resource(decode={"replicas": 30})).run_until_ready(), []
    for pod in cluster.pods():
        del cluster.objects["Pod", pod["metadata"]["name"]]
    api = UnreliableApi(cluster, failure_rate=0)
    api.create = refuse
    reconciler = Reconciler(api, types.SimpleNamespace(is_held=True), cluster.settings)
    with contextlib.suppress(ApiError):
        reconciler.reconcile(Key("default", "chat"), cluster.observe(cluster.now).reports, has_changed=True)
    assert (cluster.condition("Available")["status"], cluster.condition("Ready")["reason"]) == ("False", reason)
    assert len(attempts) <= 2


def test_routers_that_hang_or_talk_nonsense_hide_no_other_routers_report(monkeypatch):
    async def answer(request):
        match request.match_info["kind"]:
            case "hanging":
                await asyncio.Event().wait()
            case "huge":
                return web.json_response({"round": "x" * 2**20})
            case "nonsense":
                return web.json_response({"uptime_s": -1})
            case "redirecting":
                raise web.HTTPFound("/sound")
        return web.json_response({"uptime_s": 7, "a later field": True})

    async def main():
        app, news = web.Application(), asyncio.Queue()
        app.router.add_get("/{kind}", answer)
        async with TestServer(app) as server, aiohttp.ClientSession() as session:
            poller = Poller(session, news.put_nowait, resting_period_s=60)
            urls = [
                str(server.make_url(f"/{kind}")) for kind in ("hanging", "huge", "nonsense", "redirecting", "sound")
            ]
            poller.follow(A, urls, closely=True)
            assert await asyncio.wait_for(news.get(), 60) == A
            reports = poller.reports(A)
            poller.close()
        assert ([each.uptime_s for each in reports.latest], reports.failure) == ([7], f"{urls[0]} does not answer")

    monkeypatch.setattr(polling_module, "TIMEOUT_S", 3)
    asyncio.run(main())


class OneObjectApi:
    def __init__(self):
        self.stored, self.versions = None, itertools.count()

    def get(self, *_):
        return copy.deepcopy(self.stored)

    def create(self, manifest):
        self.stored = manifest | {"metadata": {"resourceVersion": str(next(self.versions))}}

    replace = create


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now_s=1000.0)
    monkeypatch.setattr(lease_module, "time", types.SimpleNamespace(monotonic=lambda: clock.now_s))
    return clock


def test_a_silent_holder_stops_a_whole_request_before_another_takes_over(clock):
    api = OneObjectApi()
    first, second = Lease(api, "system", "first"), Lease(api, "system", "second")
    holders = []
    for second_count in range(4 * DURATION_S):
        if second_count < 2 * DURATION_S:
            first.claim()
        second.claim()
        holders.append("first" * first.is_held + "second" * second.is_held)
        clock.now_s += 1
    assert [holder for holder, _ in itertools.groupby(holders)] == ["first", "", "second"]
    assert holders.count("") >= REQUEST_TIMEOUT_S


def test_a_released_lease_is_free_at_once(clock):
    api = OneObjectApi()
    first, second = Lease(api, "system", "first"), Lease(api, "system", "second")
    first.claim()
    second.release()
    second.claim()
    assert (first.is_held, second.is_held) == (True, False)
    first.release()
    second.claim()
    assert (first.is_held, second.is_held) == (False, True)
