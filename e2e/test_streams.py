"""Long streams outlast their workers and their routers."""

import httpx
import pytest

from kube import label, name_of, uids, wait_for


@pytest.fixture(scope="module")
def service(tiny):
    return tiny("streams", prefill=None, decode={"replicas": 2})


def worker_in(namespace, slot):
    return next(pod for pod in namespace.pods("streams") if label(pod, "slot") == str(slot))


def test_a_stream_outlasts_an_eviction_a_scale_in_and_a_rollout(namespace, service):
    namespace.wait_for_workers("streams", 2)
    with service.stream_held_on(evicted := worker_in(namespace, 0)):
        wait_for("an eviction to be allowed", lambda: namespace.evict(evicted).returncode == 0)
    namespace.wait_for_workers("streams", 2, other_than=uids([evicted]))
    with service.stream_held_on(worker_in(namespace, 1)):
        service.apply(decode={"replicas": 1})
    (old,) = namespace.wait_for_workers("streams", 1)
    with service.stream_held_on(old):
        service.apply(decode={"replicas": 1, "options": {"max-running-requests": 64}})
    namespace.wait_for_workers("streams", 1, other_than=uids([old]))


def test_a_stream_and_kept_connections_outlast_a_rollout_of_the_routers(namespace, service):
    def is_draining():
        return "Shutting down" in namespace.kubectl("logs", name_of(router)).stdout

    service.apply(decode={"replicas": 1, "options": {"max-running-requests": 64}})
    (worker,), (router,) = namespace.wait_for_workers("streams", 1), namespace.pods("streams", "router")
    with httpx.Client() as client, service.stream_held_on(worker) as go_on:
        service.apply(decode={"replicas": 1, "options": {"max-running-requests": 64}}, router={"policy": "least-load"})

        def ask():
            """On a kept connection and on a new one. The worker is paused, so only the router can answer."""
            assert [each.get(f"{service.url}/ready", timeout=60).status_code for each in (client, httpx)] == [200] * 2

        wait_for("the old router to drain", lambda: ask() or is_draining())
        ask()
        go_on()
    wait_for("the old router to go", lambda: not uids([router]) & uids(namespace.list("pods")))
    service.check_answer()
