"""Where the weights come from, and that all workers of a rollout get the same ones."""

import pytest

from service_resources import service_resource
from simulated_cluster import SimulatedCluster, is_ready
from splitserve_operator.planning.actions import Create


def commits(cluster):
    words = (word for pod in cluster.pods() for word in pod["spec"]["containers"][0]["args"])
    return [word.removeprefix("--revision=")[0] for word in words if word.startswith("--revision=")]


def test_a_branch_that_moves_is_followed_only_by_an_edit_that_replaces_every_role():
    cluster = SimulatedCluster(service_resource()).run_until_ready()
    cluster.branch_head = "b" * 40
    cluster.evict(cluster.pods()[0])
    cluster.scale("decode", 2)
    cluster.edit(service_resource(prefill={"options": {"max-sessions": 1}}))
    assert commits(cluster.run(200)) == ["a"] * 3
    cluster.edit(service_resource(runtime={"image": "second"}))
    assert commits(cluster.run_until_ready()) == ["b"] * 3
    assert {each["commit"] for each in cluster.run(30).resource["status"]["revisions"]} == {"b" * 40}
    assert not cluster.pods("resolver")


def test_reverting_one_role_after_the_branch_has_moved_stalls_until_a_commit_is_named():
    changed = {"options": {"max-sessions": 1}}
    cluster = SimulatedCluster(service_resource()).run_until_ready()
    cluster.branch_head = "b" * 40
    cluster.edit(service_resource(prefill=changed, decode=changed))
    cluster.run(10).edit(service_resource(prefill=changed))
    assert cluster.run(200).condition("Stalled")["reason"] == "CommitsDiffer"
    cluster.edit(service_resource(prefill=changed, model={"uri": "hf://a/b", "revision": "b" * 40}))
    assert commits(cluster.run_until_ready()) == ["b"] * 2


def test_while_the_hub_is_away_an_edit_stalls_and_lost_pods_come_back():
    cluster = SimulatedCluster(service_resource()).run_until_ready()
    cluster.branch_head = None
    cluster.edit(service_resource(runtime={"image": "second"}))
    cluster.evict(cluster.pods()[0])
    assert [is_ready(pod) for pod in cluster.run(100).pods()] == [True] * 2
    assert cluster.condition("Stalled")["message"].endswith("no hub")
    cluster.branch_head = "b" * 40
    assert commits(cluster.run_until_ready()) == ["b"] * 2


@pytest.mark.parametrize(
    "model", [{"uri": "hf://a/b", "revision": "c" * 40}, {"uri": "s3://a/b"}, {"uri": "pvc://a/b"}]
)
def test_only_a_branch_or_tag_needs_a_resolver(model):
    cluster = SimulatedCluster(service_resource(model=model)).run_until_ready()
    assert sum(isinstance(each, Create) and each.manifest["kind"] == "Pod" for each in cluster.actions) == 2


def test_the_resolver_has_the_workers_secrets_and_cache_but_no_gpu_and_no_queue():
    model = {"uri": "hf://a/b", "secretRef": {"name": "hub"}, "cache": {"claimName": "weights"}}
    cluster = SimulatedCluster(service_resource(model=model, scheduling={"queue": "gpus"})).run(0)
    resolver, worker, _ = (
        each.manifest for each in cluster.actions if isinstance(each, Create) and each.manifest["kind"] == "Pod"
    )
    own, theirs = (pod["spec"]["containers"][0] for pod in (resolver, worker))
    assert all(own[field] == theirs[field] for field in ("image", "env", "envFrom", "volumeMounts", "securityContext"))
    assert {"name": "cache", "persistentVolumeClaim": {"claimName": "weights"}} in resolver["spec"]["volumes"]
    assert "nvidia.com/gpu" not in own["resources"]["limits"]
    assert [pod["metadata"]["labels"].get("kueue.x-k8s.io/queue-name") for pod in (resolver, worker)] == [None, "gpus"]
