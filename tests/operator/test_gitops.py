"""What pull requests, Argo CD and `kubectl describe` are told, against what the simulated cluster then does."""

import copy
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from lupa.lua51 import LuaRuntime  # the version that Argo CD embeds

from service_resources import service_resource
from simulated_cluster import BROKEN_IMAGE, GPU, SimulatedCluster
from splitserve_operator.inspection.preview import preview
from splitserve_operator.planning.events import event_for
from splitserve_operator.settings import Settings

ARGO_PATCH = Path(__file__).parents[2] / "examples/argocd/argocd-cm.yaml"

roles = st.fixed_dictionaries(
    {
        "replicas": st.integers(0, 3),
        "options": st.sampled_from([{}, {"max-sessions": 32}, {"max_sessions": "32"}]),
        "pod": st.sampled_from([{}, {}, {"resources": {"limits": {GPU: 2}}}]),
    }
)
resources = st.builds(
    service_resource, prefill=st.none() | roles, decode=roles, rollout=st.sampled_from([{}, {"maxSurge": 2}])
)


def count_gpus(cluster):
    return sum(pod["spec"]["containers"][0]["resources"]["limits"].get(GPU, 0) for pod in cluster.of_kind("Pod"))


def predicted_gpus(text):
    return tuple(map(int, re.search(r"(\d+) before, (\d+) at the peak, (\d+) after", text).groups()))


def apply(old, new):
    """The GPUs before, at the peak and after, and by role how many pods have gone."""
    cluster = SimulatedCluster(old).run_until_ready()
    names, counts = {role: set(cluster.names(role)) for role in ("prefill", "decode")}, [count_gpus(cluster)]
    cluster.after_each_action = lambda action: counts.append(count_gpus(cluster))
    cluster.edit(new)
    cluster.run_until_ready().run(30)
    num_gone = {role: len(before - set(cluster.names(role))) for role, before in names.items()}
    return (counts[0], max(counts), count_gpus(cluster)), num_gone


@settings(max_examples=60, deadline=None, derandomize=True)
@given(resources, resources)
def test_the_plan_names_every_pod_that_goes_and_never_understates_the_peak(old, new):
    text = preview([old], [new], Settings())
    (before, peak, after), num_gone = apply(old, new)
    predicted = predicted_gpus(text)
    assert (predicted[0], predicted[2]) == (before, after)
    assert predicted[1] >= peak
    for role, count in num_gone.items():
        line = "".join(re.findall(f"{role}: .*", text))
        assert sum(map(int, re.findall(r"(?:restarts|removes) (\d+)", line))) == count


def test_the_plan_of_an_edit_to_one_role_is_exact_and_shows_no_value(tmp_path):
    old = service_resource(decode={"replicas": 3})
    new = service_resource(decode={"replicas": 4, "pod": {"env": [{"name": "TOKEN", "value": "sesame"}]}})
    new["spec"] |= {"router": {"policy": "least-load"}, "network": {"isolate": True}}
    (tmp_path / "old.json").write_text(json.dumps(old))
    command = [sys.executable, "-m", "splitserve_operator", "plan", "-f", "-", "--from", tmp_path / "old.json"]
    text = subprocess.check_output(command, input=yaml.safe_dump(new), text=True, timeout=120)
    assert text.splitlines() == [
        "chat:",
        "  prefill: unchanged",
        "  decode: restarts 3 pods, 1 at a time, for pod.env; adds 1 pod",
        "  router: restarts, with no stream cut",
        "  also changes network.isolate",
        "  GPUs: 4 before, 6 at the peak, 5 after. With none to spare, old pods go first",
    ]
    assert apply(old, new)[0] == predicted_gpus(text)


def test_the_plan_counts_groups_and_all_their_gpus():
    old = service_resource(decode={"replicas": 2, "parallelism": {"tensor": 4}, "gpusPerPod": 2})
    new = service_resource(decode={"replicas": 2, "parallelism": {"tensor": 4, "pipeline": 2}, "gpusPerPod": 4})
    text = preview([old], [new], Settings())
    assert "decode: restarts 2 groups, 1 at a time, for gpusPerPod, parallelism.pipeline\n" in text
    assert predicted_gpus(text) == apply(old, new)[0] == (9, 21, 17)


def test_the_plan_tells_of_services_that_come_go_and_are_paused():
    old = [service_resource("gone"), service_resource("held")]
    new = [service_resource("new", prefill=None), service_resource("held", decode={"replicas": 9}, paused=True)]
    text = preview(old, new, Settings())
    assert re.findall(r"(\w+):\n  (is \w+)", text) == [
        ("new", "is created"),
        ("held", "is paused"),
        ("gone", "is deleted"),
    ]
    assert text.endswith("In all, GPUs: 4 before, 5 at the peak, 3 after. With none to spare, old pods go first\n")


def argo_health(resource):
    """With no library but the base one, as in Argo CD's sandbox."""
    lua = LuaRuntime()
    lua.execute("string, table, math, os, io = nil")
    lua.globals().obj = lua.table_from(resource, recursive=True)
    return dict(lua.execute(yaml.safe_load(ARGO_PATCH.read_text())["data"].popitem()[1]))


def test_argo_cd_sees_each_state_of_a_service():
    cluster = SimulatedCluster(service_resource())
    assert argo_health(service_resource())["status"] == argo_health(cluster.run(0).resource)["status"] == "Progressing"
    assert argo_health(cluster.run_until_ready().resource)["status"] == "Healthy"
    cluster.edit(service_resource(runtime={"image": BROKEN_IMAGE}, paused=True))
    assert argo_health(cluster.resource)["status"] == "Progressing"  # its status is still about the edit before
    assert argo_health(cluster.run(10).resource)["status"] == "Suspended"
    cluster.edit(service_resource(runtime={"image": BROKEN_IMAGE}))
    health = argo_health(cluster.run(30).resource)
    assert (health["status"], "cannot pull broken" in health["message"]) == ("Degraded", True)


def test_each_turn_of_events_is_recorded_once(monkeypatch):
    cluster, events = SimulatedCluster(service_resource()), []
    step = cluster.step

    def step_and_record(now):
        before, actions = copy.deepcopy(cluster.resource), step(now)
        if event := event_for(before, cluster.resource["status"], now):
            events.append((event["type"], event["reason"]))
        return actions

    monkeypatch.setattr(cluster, "step", step_and_record)
    cluster.run(100).edit(service_resource(runtime={"image": BROKEN_IMAGE}))
    cluster.run(100)
    assert events == [
        ("Normal", "Starting"),
        ("Normal", "Testing"),
        ("Normal", "Complete"),
        ("Normal", "RollingOut"),
        ("Warning", "ImagePullFailed"),
    ]


@pytest.mark.parametrize("then", [{"isolate": False}, None])
def test_the_network_policy_comes_and_goes_with_its_field_and_restarts_nothing(then):
    cluster = SimulatedCluster(service_resource(network={"isolate": True})).run_until_ready()
    names, num_policies = cluster.names(), len(cluster.of_kind("NetworkPolicy"))
    cluster.edit(service_resource(network=then))
    assert (num_policies, cluster.run(30).of_kind("NetworkPolicy"), cluster.names()) == (1, [], names)
