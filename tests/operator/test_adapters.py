"""`spec.model.adapters` on the simulated cluster."""

import pytest

from service_resources import service_resource
from simulated_cluster import SimulatedCluster, revision_of
from splitserve.options.adapters import AdapterSource
from splitserve_operator.resource.errors import InvalidResource
from splitserve_operator.resource.validation import checked_spec
from splitserve_operator.settings import Settings

TONE = {"name": "tone", "uri": "hf://acme/tone", "revision": "v2", "pinned": True}
LOCAL = {"name": "local", "uri": "pvc://models/adapters/local"}


def with_adapters(*adapters, uri="pvc://models/chat", **sections):
    return service_resource(model={"uri": uri, "adapters": list(adapters)}, **sections)


def names_by_pod(cluster):
    return [[source.lora_name for source in cluster.state.adapters[revision_of(pod)]] for pod in cluster.pods()]


def test_adapters_come_and_go_with_no_pod_replaced():
    cluster = SimulatedCluster(with_adapters()).run_until_ready()
    pods = [pod["metadata"]["uid"] for pod in cluster.pods()]
    assert all("--enable-lora" in pod["spec"]["containers"][0]["args"] for pod in cluster.pods())
    cluster.edit(with_adapters(TONE, LOCAL))
    sources = (AdapterSource("tone", "acme/tone", True, "v2"), AdapterSource("local", "/model/adapters/local"))
    assert list(cluster.run(30).state.adapters.values()) == [sources] * 2
    cluster.edit(with_adapters(LOCAL))
    assert names_by_pod(cluster.run(30)) == [["local"]] * 2
    assert [pod["metadata"]["uid"] for pod in cluster.pods()] == pods


def test_workers_of_the_old_model_keep_their_adapters_until_they_are_gone():
    cluster = SimulatedCluster(with_adapters(TONE)).run_until_ready()
    cluster.edit(with_adapters(LOCAL, uri="pvc://models/other"))
    assert sorted(names_by_pod(cluster.run(5))) == [["local"]] * 2 + [["tone"]] * 2
    assert names_by_pod(cluster.run_until_ready().run(60)) == [["local"]] * 2


@pytest.mark.parametrize("edit", [{"paused": True}, {"runtime": {"options": {"typo": 1}}}])
def test_a_paused_or_invalid_spec_changes_no_adapter(edit):
    cluster = SimulatedCluster(with_adapters(TONE)).run_until_ready()
    cluster.edit(with_adapters(LOCAL, **edit))
    assert names_by_pod(cluster.run(30)) == [["tone"]] * 2


def test_an_adapter_that_workers_cannot_load_stalls_the_service():
    cluster = SimulatedCluster(with_adapters(TONE)).run_until_ready()
    cluster.adapter_problems = {revision_of(cluster.pods()[0]): "its rank is too high"}
    stalled = cluster.run(60).condition("Stalled")
    assert (stalled["reason"], stalled["message"]) == ("AdapterFailed", "its rank is too high")
    assert cluster.condition("Available")["status"] == "True"
    cluster.adapter_problems = {}
    assert cluster.run(30).condition("Ready")["status"] == "True"


@pytest.mark.parametrize(
    ("resource", "problem"),
    [
        (with_adapters(TONE, TONE), "two adapters are named 'tone'"),
        (with_adapters(LOCAL, uri="hf://acme/chat"), "'local' is on a volume that the workers do not mount"),
        (with_adapters(LOCAL | {"uri": "pvc://other/a"}), "do not mount"),
        (with_adapters(LOCAL | {"uri": "file:///models/chat2"}, uri="file:///models/chat"), "do not mount"),
        (with_adapters(LOCAL | {"uri": "pvc://models/../a"}), r"adapters\[0\].uri"),
        (with_adapters(LOCAL | {"revision": "main"}), "revision applies only"),
        (with_adapters(TONE | {"name": "two words"}), r"adapters\[0\].name"),
        (with_adapters(TONE, runtime={"options": {"max-loras-per-batch": 1}}), "leave no slot"),
        (with_adapters(TONE, LOCAL, runtime={"options": {"max-loaded-loras": 1}}), "max-loaded-loras is 1"),
        (service_resource(runtime={"options": {"lora-paths": ["a=b"]}}), "use spec.model.adapters"),
    ],
)
def test_a_mistake_in_the_adapters_is_refused(resource, problem):
    with pytest.raises(InvalidResource, match=problem):
        checked_spec(resource, Settings(allowed_host_paths=("/",)))
