"""`status` and `report` over the simulated cluster. e2e/ runs them against a real API server."""

import json

import pytest
import yaml

from service_resources import service_resource
from simulated_cluster import BROKEN_IMAGE, SimulatedCluster
from splitserve.errors import StartupError
from splitserve.loading.snapshot import UnreachableError
from splitserve_operator.controller.api import ApiError
from splitserve_operator.inspection.report import collect, write_report
from splitserve_operator.inspection.status import find_services, read_status
from splitserve_operator.planning.problems import diagnose

SECRETS = ("open sesame, " * 20, "pw", "hunter2", "hf_" + "a" * 30, "in-an-annotation")


class Reader:
    def __init__(self, cluster, log="", forbidden=()):
        self._cluster, self._log, self._forbidden = cluster, log, ("Secret", *forbidden)

    def list(self, kind, namespace, **selectors):
        if kind in self._forbidden:
            raise ApiError(403, f"{kind} is forbidden")
        return [self._cluster.resource] if kind == "InferenceService" else self._cluster.of_kind(kind)

    def read_log(self, pod, max_lines, *, is_previous):
        return self._log


def test_status_says_which_pod_is_in_trouble_and_that_the_others_serve():
    cluster = SimulatedCluster(service_resource(prefill=None)).run_until_ready()
    cluster.edit(service_resource(prefill=None, runtime={"image": BROKEN_IMAGE}))
    assert "no operator has seen its latest edit" in read_status(Reader(cluster), cluster.resource)
    headline, serving, first, second, _, *rows = read_status(Reader(cluster.run(30)), cluster.resource).splitlines()
    assert headline.startswith("chat: Stalled (ImagePullFailed): pod chat-decode-")
    assert serving == "Serving at http://chat.default.svc"
    shares = sorted(line.partition(": ")[2] for line in (first, second))
    assert shares == ["Accepted, with 100% of the requests", "Untested, with 0% of the requests"]
    assert sorted(row.split()[5] for row in rows) == ["ImagePullFailed:", "ready"]
    with pytest.raises(StartupError, match="no InferenceService named chta; it has chat"):
        find_services(Reader(cluster), "default", "chta")


def test_a_report_holds_no_secret_wherever_one_was_put():
    long, short, password, token, annotation = SECRETS
    env = [{"name": "LONG", "value": long}, {"name": "SHORT", "value": short}]
    resource = service_resource(decode={"pod": {"env": env, "annotations": {"vault": annotation}}})
    cluster = SimulatedCluster(resource).run_until_ready()
    cluster.resource["metadata"]["annotations"] = {
        "kubectl.kubernetes.io/last-applied-configuration": json.dumps(resource)
    }
    log = f"loading with {long}\nGET https://me:{password}@mirror/model failed for {token}\nready\n"
    cluster.record_event(cluster.pods()[0], "Failed", log)
    files = collect(Reader(cluster, log, forbidden=["Role"]), cluster.resource)
    everything = " ".join(" ".join(files.values()).split())
    assert [secret for secret in ("open sesame", f": {short}", *SECRETS[2:]) if secret in everything] == []
    assert not any(value in everything for value in cluster.of_kind("Secret")[0]["stringData"].values())
    kinds = {each["kind"] for each in yaml.safe_load_all(files["objects.yaml"])}
    assert {"InferenceService", "PodSet", "Pod", "Deployment"} <= kinds
    assert sum(text.endswith("@mirror/model failed for (hidden)\nready\n") for text in files.values()) == 2
    assert "reason: Failed" in files["events.yaml"]
    assert "Could not read Role: Role is forbidden" in files["notes.txt"]


def test_a_report_hides_keys_among_options_and_what_a_patch_gives_to_commands_and_probes():
    probe = {"httpGet": {"port": 1, "httpHeaders": [{"name": "X-Key", "value": "sesame"}]}}
    patch = {"containers": [{"name": "logs", "image": "shipper", "args": ["sesame"], "livenessProbe": probe}]}
    cluster = SimulatedCluster(service_resource(decode={"pod": {"patch": patch}})).run_until_ready()
    cluster.edit(service_resource(runtime={"options": {"api-key": "sesame", "page-size": 32}}))
    everything = "".join(collect(Reader(cluster.run(0)), cluster.resource).values())
    assert ("sesame" in everything, "page-size: 32" in everything, "--port=" in everything) == (False, True, True)


@pytest.mark.parametrize("words", ["cannot reach http://me:sesame@mirror", "Invalid header value b'sesame\\n'"])
def test_credentials_reach_neither_a_workers_log_nor_the_status(words):
    ended = {"terminated": {"exitCode": 1, "message": words}}
    pod = {
        "metadata": {"name": "a"},
        "spec": {},
        "status": {"containerStatuses": [{"name": "splitserve", "state": ended}]},
    }
    for text in (diagnose(pod, []).message, str(UnreachableError(words))):
        assert ("sesame" in text, "(hidden)" in text) == (False, True)


def test_a_report_leaves_out_logs_of_requests_and_overwrites_nothing(tmp_path):
    cluster = SimulatedCluster(service_resource(prefill=None)).run_until_ready()
    cluster.pods()[0]["spec"]["containers"][0]["args"].append("--log-requests")
    assert "a prompt" not in "".join(collect(Reader(cluster, "a prompt"), cluster.resource).values())
    write_report(Reader(cluster), cluster.resource, tmp_path / "report")
    with pytest.raises(StartupError, match="File exists"):
        write_report(Reader(cluster), cluster.resource, tmp_path / "report")
