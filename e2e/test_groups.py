"""A decode worker that spans two nodes, behind two prefill workers of two engines each."""

import httpx
import pytest

from kube import PATIENCE_S, label, metric, name_of, uids, wait_for
from tiny_models import distinct_ids, reference_greedy
from tiny_service import NUM_TOKENS, request_for

NUM_PODS = 4
APART = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {}, "matchLabelKeys": ["splitserve.dev/group"]}


@pytest.fixture(scope="module")
def service(namespace, tiny):
    if len(namespace.nodes()) < 2:
        pytest.skip("needs two nodes")
    affinity = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [APART]}}
    return tiny(
        "groups",
        prefill={"replicas": 2, "parallelism": {"data": 2}},
        decode={"parallelism": {"tensor": 2}, "gpusPerPod": 1, "pod": {"affinity": affinity}},
        router={"policy": "round-robin"},
        scheduling={"groupTopologyKey": "kubernetes.io/os"},
    )


@pytest.fixture(autouse=True)
def _healthy_service(namespace, service):
    def engines():
        rows = httpx.get(f"{service.url}/workers", timeout=60).json()["workers"]
        return sorted((row["role"], row["dp_rank"], row["state"]) for row in rows)

    namespace.wait_for_workers("groups", NUM_PODS)
    expected = [("decode", 0, "ready"), *(("prefill", rank, "ready") for rank in range(4))]
    wait_for("the router to list each rank once", lambda: engines() == expected)


def decode_pods(namespace):
    return sorted(namespace.pods("groups", "decode"), key=lambda pod: label(pod, "node-rank"))


def count_requests(worker, dp_rank):
    text = worker.get("/metrics").text
    return metric(text, "sglang:queue_time_seconds_count", lambda labels: labels["dp_rank"] == str(dp_rank))


def test_a_group_on_two_nodes_says_what_transformers_does_with_kv_from_every_prefill_rank(namespace, service, weights):
    leader, follower = decode_pods(namespace)
    assert leader["spec"]["nodeName"] != follower["spec"]["nodeName"]
    status = namespace.get("podset", "groups-decode")["status"]
    assert (status["readyReplicas"], uids(namespace.list("pods", status["selector"]))) == (1, uids([leader]))

    prefills = sorted(namespace.pods("groups", "prefill"), key=lambda pod: label(pod, "dp-rank"))
    assert [label(pod, "dp-rank") for pod in prefills] == ["0", "2"]
    with service.worker(prefills[0]) as first, service.worker(prefills[1]) as second:
        owners = [first, first, second, second]
        before = [count_requests(owner, rank) for rank, owner in enumerate(owners)]
        for start in range(1, 9):
            prompt_ids = distinct_ids(40, start)
            request = request_for(NUM_TOKENS, input_ids=prompt_ids)
            answer = httpx.post(f"{service.url}/generate", json=request, timeout=PATIENCE_S).raise_for_status().json()
            assert answer["output_ids"] == reference_greedy(weights / "tiny", prompt_ids, NUM_TOKENS)
            assert answer["meta_info"]["cached_tokens_details"]["peer"] == len(prompt_ids)
        wait_for(
            "each rank to count its share",
            lambda: all(count_requests(owner, rank) >= before[rank] + 2 for rank, owner in enumerate(owners)),
            patience_s=60,
        )


def test_evicting_a_follower_drains_and_replaces_its_whole_group_and_holds_other_evictions_back(namespace, service):
    (leader, follower), prefills = decode_pods(namespace), namespace.pods("groups", "prefill")
    with service.stream_held_on(leader):
        wait_for("an eviction to be allowed", lambda: namespace.evict(follower).returncode == 0)
        assert "disruption budget" in namespace.evict(prefills[0]).stderr
    assert uids(prefills) < uids(namespace.wait_for_workers("groups", NUM_PODS, other_than=uids([leader, follower])))
    assert {label(pod, "revision") for pod in decode_pods(namespace)} == {label(leader, "revision")}


def test_a_group_that_loses_a_pod_in_mid_rollout_returns_whole_with_no_failed_request(namespace, service):
    old = decode_pods(namespace)
    with service.traffic(pause_s=2):
        service.apply(decode={"options": {"max-running-requests": 64}})
        wait_for("the new group", lambda: len(decode_pods(namespace)) == 4)
        first = [pod for pod in decode_pods(namespace) if not uids([pod]) & uids(old)]
        namespace.kubectl("delete", "pod", name_of(first[0]), "--wait=false")
        namespace.wait_for_workers("groups", NUM_PODS, other_than=uids(old + first))
    assert [label(pod, "revision") for pod in decode_pods(namespace)] == [label(first[0], "revision")] * 2
    wait_for("KV to reach it", lambda: service.check_answer()["cached_tokens_details"]["peer"])
