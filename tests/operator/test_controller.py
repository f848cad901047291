"""The work queue and the Lease. e2e/ runs the rest of the controller against a real API server."""

import asyncio
import copy
import itertools
import types

import pytest

from splitserve_operator.controller import lease as lease_module
from splitserve_operator.controller.api import REQUEST_TIMEOUT_S, ApiError
from splitserve_operator.controller.lease import DURATION_S, Lease
from splitserve_operator.controller.queue import Cause, Key, WorkQueue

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
