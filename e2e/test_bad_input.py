"""An invalid resource is refused at apply time, or Stalled with its cause."""

import pytest
import yaml

from kube import NODE_FOLDER, NOWHERE, ROOT, wait_for
from service_resources import AGAINST_THE_SCHEMA, service_resource

UNFETCHED = {"uri": "hf://acme/chat", "revision": "0" * 40}  # a commit, so that no pod asks a hub for one


@pytest.fixture
def apply(namespace):
    yield lambda name, **sections: namespace.apply(
        service_resource(name, prefill=None, **{"model": UNFETCHED} | sections)
    )
    namespace.kubectl("delete", "ssvc", "--all")


@pytest.mark.parametrize(("resource", "field"), AGAINST_THE_SCHEMA.values(), ids=AGAINST_THE_SCHEMA)
def test_the_api_server_refuses(namespace, resource, field):
    result = namespace.apply(resource, check=False)
    assert result.returncode != 0
    assert field in result.stderr


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.yaml")), ids=lambda path: path.name)
def test_the_api_server_takes_the_example_and_does_not_call_it_healthy_yet(namespace, path):
    stored = namespace.kubectl("create", "--dry-run=server", "-f", str(path), "-o", "yaml").stdout
    assert yaml.safe_load(stored)["spec"] == yaml.safe_load(path.read_text())["spec"]
    assert yaml.safe_load(stored)["status"] == {"observedGeneration": -1}


@pytest.mark.parametrize("overlay", ["staging", "production"])
def test_the_api_server_takes_the_overlay(namespace, overlay):
    resource = yaml.safe_load(namespace.kubectl("kustomize", f"examples/kustomize/{overlay}").stdout)
    assert resource["metadata"].pop("namespace") == overlay
    assert ("prefill" in resource["spec"]) == (overlay == "production")
    namespace.apply(resource, "--dry-run=server")


def test_a_misspelt_option_stalls_with_a_suggestion_and_makes_nothing(namespace, apply):
    apply("typo", runtime={"options": {"context-lenght": 1024}})
    message = namespace.wait_for_stall("typo", "InvalidSpec")
    assert "spec.runtime.options.context-lenght" in message
    assert "did you mean 'context-length'?" in message
    assert not namespace.list("podsets,deployments,secrets", "splitserve.dev/service=typo")


def test_a_host_path_outside_the_allow_list_stalls(namespace, apply):
    apply("outside", model={"uri": f"file://{NODE_FOLDER}-other/model"})
    assert "allowedHostPaths" in namespace.wait_for_stall("outside", "InvalidSpec")


def test_a_pod_that_kubernetes_refuses_stalls_with_its_words(namespace, apply):
    apply("refused", decode={"pod": {"tolerations": [{"kye": "a", "operator": "Exists"}]}}, router=NOWHERE)
    assert 'unknown field "spec.tolerations[0].kye"' in namespace.wait_for_stall("refused", "Refused")


def test_an_object_of_the_same_name_is_not_taken_over(namespace, apply):
    namespace.kubectl("create", "configmap", "taken", "--from-literal=mine=yes")
    theirs = namespace.get("configmap", "taken")
    apply("taken", decode=NOWHERE, router=NOWHERE)
    assert "ConfigMap taken already exists" in namespace.wait_for_stall("taken", "Refused")
    assert namespace.get("configmap", "taken") == theirs

    namespace.kubectl("delete", "configmap", "taken")
    wait_for("the service's own ConfigMap", lambda: namespace.list("configmaps", "splitserve.dev/service=taken"))


def test_pods_that_cannot_run_stall_each_with_its_cause(namespace, apply):
    """Together, since the operator waits half a minute before it gives up on the first two."""
    huge = {"pod": {"resources": {"requests": {"memory": "1000Ti"}}}}
    apply("huge", decode=huge, router=huge)
    unmountable = {"pod": {"volumes": [{"name": "tmp", "secret": {"secretName": "absent-volume"}}]}}
    apply("unmounted", decode=unmountable, router={"apiKeySecretRef": {"name": "absent-key"}})
    apply("tokenless", model=UNFETCHED | {"secretRef": {"name": "absent-token"}}, router=NOWHERE)
    offline = {"pod": {"env": [{"name": "HF_HUB_OFFLINE", "value": "1"}]}}
    apply("misnamed", model={"uri": "hf://acme/no-such-model"}, decode=offline, router=NOWHERE)
    starved = {"pod": offline["pod"] | {"resources": {"limits": {"memory": "24Mi"}}}}
    apply("starved", decode=starved, router=NOWHERE)

    assert "raise pod.resources.limits.memory" in namespace.wait_for_stall("starved", "OutOfMemory")
    assert "Insufficient memory" in namespace.wait_for_stall("huge", "Unschedulable")
    assert 'secret "absent-' in namespace.wait_for_stall("unmounted", "MountFailed")
    assert 'secret "absent-token" not found' in namespace.wait_for_stall("tokenless", "ContainerNotStarted")
    message = namespace.wait_for_stall("misnamed", "Crashed")
    assert "cannot download acme/no-such-model from the hub" in message
    assert "\n" not in message
