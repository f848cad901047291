"""Where the weights come from, and that all workers of a rollout get the same ones."""

import pytest
import yaml

from service_resources import service_resource
from simulated_cluster import SimulatedCluster, is_ready
from splitserve_operator.inspection.preview import preview
from splitserve_operator.local.render import render
from splitserve_operator.manifests import dig
from splitserve_operator.planning.actions import Create
from splitserve_operator.resource.errors import InvalidResource
from splitserve_operator.resource.validation import checked_spec
from splitserve_operator.settings import Settings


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


def with_draft(draft, model="hf://a/b", **sections):
    return service_resource(model={"uri": model, "draft": draft}, **sections)


def flags_of(pod):
    return dict(word.partition("=")[::2] for word in pod["spec"]["containers"][0]["args"])


def test_a_drafts_branch_is_pinned_apart_from_the_models():
    class TwoRepositories(SimulatedCluster):
        draft_head = "d" * 40

        def resolve(self, pod):
            head = self.branch_head
            if pod["spec"]["containers"][0]["args"][:2] == ["a/head", "stable"]:
                self.branch_head = self.draft_head
            super().resolve(pod)
            self.branch_head = head

    def pinned(cluster):
        flags = map(flags_of, cluster.pods())
        return [each["--revision"][0] + each["--speculative-draft-model-revision"][0] for each in flags]

    draft = {"uri": "hf://a/head", "revision": "stable"}
    cluster = TwoRepositories(with_draft(draft)).run_until_ready()
    cluster.draft_head = "e" * 40
    cluster.evict(cluster.pods()[0])
    cluster.edit(with_draft(draft, prefill={"options": {"max-sessions": 1}}))
    assert pinned(cluster.run(200)) == ["ad"] * 2
    cluster.draft_head = None
    cluster.edit(with_draft(draft, runtime={"image": "second"}))
    assert cluster.run(100).condition("Stalled")["message"].endswith("no hub")
    assert pinned(cluster) == ["ad"] * 2
    cluster.draft_head = "e" * 40
    assert pinned(cluster.run_until_ready()) == ["ae"] * 2
    assert {each["draftCommit"] for each in cluster.run(30).resource["status"]["revisions"]} == {"e" * 40}
    assert not cluster.pods("resolver")


@pytest.mark.parametrize(
    ("model", "draft", "path", "mounted"),
    [
        ("pvc://a/chat", "hf://a/head", "a/head", {"/model": "a"}),
        ("s3://a/chat", "s3://a/head", "s3://a/head", {}),
        ("pvc://a/chat", "pvc://a/head", "/model/head", {"/model": "a"}),
        ("pvc://a/chat", "pvc://b/head", "/draft/head", {"/model": "a", "/draft": "b"}),
        ("hf://a/b", "file:///data/head", "/draft", {"/draft": "/data/head"}),
    ],
)
def test_workers_of_both_roles_find_the_draft(model, draft, path, mounted):
    printed = render([with_draft({"uri": draft}, model)], Settings(allowed_host_paths=("/data",)))
    prefill, decode = (each for each in yaml.safe_load_all(printed) if each["kind"] == "Pod")
    for pod in (prefill, decode):
        assert flags_of(pod)["--speculative-draft-model-path"] == path
        sources = {
            each["name"]: dig(each, "persistentVolumeClaim", "claimName") or dig(each, "hostPath", "path")
            for each in pod["spec"]["volumes"]
        }
        mounts = [(each["mountPath"], sources[each["name"]]) for each in pod["spec"]["containers"][0]["volumeMounts"]]
        assert [mount for mount in mounts if mount[1]] == list(mounted.items())


@pytest.mark.parametrize(
    ("uri", "options", "expected"),
    [
        ("file:///etc", {}, "spec.model.draft.uri: /etc is not under an allowed host path"),
        ("hf://a/head", {"speculative-draft-model-path": "x"}, "use spec.model.draft.uri"),
        ("hf://a/head", {"speculative-algorithm": "NGRAM"}, "NGRAM takes no draft model"),
    ],
)
def test_a_draft_that_cannot_be_used_is_refused(uri, options, expected):
    with pytest.raises(InvalidResource, match=expected):
        checked_spec(with_draft({"uri": uri}, runtime={"options": options}), Settings())


def test_plan_says_that_a_draft_restarts_both_roles():
    tuned = with_draft({"uri": "hf://a/head"}, runtime={"options": {"speculative-num-steps": 2}})
    printed = preview([service_resource(model={"uri": "hf://a/b"})], [tuned], Settings())
    assert printed.count("restarts 1 pod, 1 at a time, for model.draft.uri, options.speculative_num_steps") == 2
