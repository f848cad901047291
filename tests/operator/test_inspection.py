"""`status` and `report` over the simulated cluster. e2e/ runs them against a real API server."""

import json

import pytest
import yaml

from service_resources import service_resource
from simulated_cluster import BROKEN_IMAGE, SimulatedCluster
from splitserve.errors import StartupError
from splitserve_operator.controller.api import ApiError
from splitserve_operator.inspection.report import collect, write_report
from splitserve_operator.inspection.status import find_services, read_status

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


def test_a_report_leaves_out_logs_of_requests_and_overwrites_nothing(tmp_path):
    cluster = SimulatedCluster(service_resource(prefill=None)).run_until_ready()
    cluster.pods()[0]["spec"]["containers"][0]["args"].append("--log-requests")
    assert "a prompt" not in "".join(collect(Reader(cluster, "a prompt"), cluster.resource).values())
    write_report(Reader(cluster), cluster.resource, tmp_path / "report")
    with pytest.raises(StartupError, match="File exists"):
        write_report(Reader(cluster), cluster.resource, tmp_path / "report")
