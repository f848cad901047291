"""The cluster as a user drives it: kubectl and helm."""

import contextlib
import functools
import json
import os
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from splitserve_operator.controller.api import Api

ROOT = Path(__file__).parents[2]
OPERATOR_IMAGE = "localhost/splitserve-operator:e2e"
RUNTIME_IMAGE = "localhost/splitserve:e2e"
NODE_FOLDER = "/var/lib/splitserve-e2e"
PATIENCE_S = 500
# For pods that a test has no use for, which would only take its cores.
NOWHERE = {"pod": {"nodeSelector": {"splitserve.dev/no-such-node": "true"}}}


# These are read without kubectl, which would take a tenth of a second of the workers' cores each time.
POLLED_KINDS = {"pod": "Pod", "pods": "Pod", "ssvc": "InferenceService", "podset": "PodSet", "lease": "Lease"}
api = functools.cache(Api)


def run(*command, stdin=None, check=True):
    result = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=PATIENCE_S + 30, cwd=ROOT)
    assert not check or result.returncode == 0, f"{' '.join(command)}\n{result.stdout}{result.stderr}"
    return result


def wait_for(what, probe, patience_s=PATIENCE_S):
    """Poll until `probe` returns something true, and return that."""
    deadline_s = time.monotonic() + patience_s
    while not (value := probe()):
        assert time.monotonic() < deadline_s, f"timed out waiting for {what}"
        time.sleep(1)
    return value


def condition(manifest, condition_type):
    conditions = manifest.get("status", {}).get("conditions", [])
    return next((each for each in conditions if each["type"] == condition_type and each["status"] == "True"), None)


def uids(manifests):
    return {manifest["metadata"]["uid"] for manifest in manifests}


def name_of(manifest):
    return manifest["metadata"]["name"]


def label(pod, name):
    return pod["metadata"]["labels"][f"splitserve.dev/{name}"]


class Namespace:
    def __init__(self, name):
        self.name = name

    @classmethod
    def create(cls, name, pod_security="restricted"):
        labels = {"pod-security.kubernetes.io/enforce": pod_security}
        namespace = cls(name)
        namespace.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
        wait_for("the default service account", lambda: namespace.list("serviceaccounts"))
        return namespace

    def kubectl(self, *arguments, **options):
        return run("kubectl", "--namespace", self.name, *arguments, **options)

    def helm(self, *arguments):
        return run("helm", "--namespace", self.name, *arguments)

    def apply(self, manifest, *flags, check=True):
        return self.kubectl("apply", "-f", "-", *flags, stdin=json.dumps(manifest), check=check)

    def get(self, kind, name):
        if kind in POLLED_KINDS:
            return api().get(POLLED_KINDS[kind], self.name, name)
        return json.loads(self.kubectl("get", kind, name, "-o", "json").stdout)

    def list(self, kinds, selector=""):
        if kinds in POLLED_KINDS:
            return api().list(POLLED_KINDS[kinds], self.name, label_selector=selector)
        return json.loads(self.kubectl("get", kinds, "-l", selector, "-o", "json").stdout)["items"]

    def nodes(self):
        """The names of those that take pods."""
        nodes = self.list("nodes")
        return [node["metadata"]["name"] for node in nodes if "control-plane" not in str(node["spec"].get("taints"))]

    def pods(self, service, role="prefill,decode"):
        """Those that are not on their way out."""
        pods = self.list("pods", f"splitserve.dev/service={service},splitserve.dev/role in ({role})")
        return [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]

    def wait_for_condition(self, service, condition_type, reason=None):
        """Wait until the condition is true of the latest spec, and return the resource."""

        def probe():
            resource = self.get("ssvc", service)
            found = condition(resource, condition_type)
            is_current = resource["status"]["observedGeneration"] == resource["metadata"]["generation"]
            return resource if is_current and found and reason in (None, found["reason"]) else None

        return wait_for(f"{service} to be {condition_type} {reason or ''}", probe)

    def wait_for_stall(self, service, reason):
        """Wait until the service is Stalled for that reason, and return the message."""
        resource = self.wait_for_condition(service, "Stalled", reason)
        assert not condition(resource, "Ready")
        assert not condition(resource, "Reconciling")
        return condition(resource, "Stalled")["message"]

    def wait_for_workers(self, service, count, *, other_than=frozenset(), patience_s=PATIENCE_S):
        """Wait until exactly `count` workers exist, all Ready and none with a UID in `other_than`."""

        def probe():
            pods = self.pods(service)
            is_done = len(pods) == count and all(condition(pod, "Ready") for pod in pods)
            return pods if is_done and not uids(pods) & other_than else None

        pods = wait_for(f"{count} workers of {service}", probe, patience_s)
        self.wait_for_condition(service, "Ready")
        return pods

    @contextlib.contextmanager
    def forward(self, pod, port):
        """A local URL for a pod's port."""
        command = ["kubectl", "--namespace", self.name, "port-forward", "--address=127.0.0.1", pod, f":{port}"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                address = re.search(r"127\.0\.0\.1:\d+", process.stdout.readline())[0]
                # kubectl prints a line for each connection, and would block on a full pipe.
                threading.Thread(target=process.stdout.read, daemon=True).start()
                yield f"http://{address}"
            finally:
                process.terminate()

    def run_pod(self, name, command, **spec):
        """A helper pod from the operator's image, which has Python and tar."""
        container = {
            "name": "main",
            "image": OPERATOR_IMAGE,
            "command": command,
            "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        } | spec.pop("container", {})
        defaults = {
            "containers": [container],
            "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
            "terminationGracePeriodSeconds": 0,
        }
        self.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": defaults | spec})
        wait_for(f"pod {name}", lambda: condition(self.get("pod", name), "Ready"))

    @contextlib.contextmanager
    def connect(self, service):
        """A local URL for the service's own URL. A relay pod makes each connection go through DNS and the ClusterIP."""
        url = wait_for("the URL", lambda: self.get("ssvc", service)["status"].get("url"))
        probe = {"readinessProbe": {"tcpSocket": {"port": 8000}, "periodSeconds": 1}}
        relay = Path(__file__).with_name("relay.py").read_text()
        node = self.nodes()[0]  # the one that no test freezes
        self.run_pod(f"{service}-relay", ["python", "-c", relay, url], container=probe, nodeName=node)
        with self.forward(f"{service}-relay", 8000) as local_url:
            yield local_url.replace("http", url.partition(":")[0])

    def claim_weights(self):
        """Make the claim `weights`, for the folder that the `weights` fixture fills."""
        self.claim("weights", NODE_FOLDER, "ReadOnlyMany")

    def claim(self, name, node_folder, access_mode):
        storage = {"accessModes": [access_mode], "storageClassName": ""}
        volume = storage | {"capacity": {"storage": "1Gi"}, "hostPath": {"path": node_folder}}
        volume["claimRef"] = {"namespace": self.name, "name": name}
        claim = storage | {"resources": {"requests": {"storage": "1Gi"}}, "volumeName": f"{self.name}-{name}"}
        metadata = {"name": f"{self.name}-{name}", "labels": {"namespace": self.name}}
        self.apply({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": volume})
        self.apply({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": claim})

    def evict(self, pod):
        eviction = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name_of(pod)}})
        path = f"/api/v1/namespaces/{self.name}/pods/{name_of(pod)}/eviction"
        return self.kubectl("create", "--raw", path, "-f", "-", stdin=eviction, check=False)

    def delete(self):
        self.kubectl("delete", "ssvc", "--all")
        self.kubectl("delete", "namespace", self.name, "--wait=false")
        self.kubectl("delete", "persistentvolume", "-l", f"namespace={self.name}", "--wait=false")

    def describe(self):
        """What to look at when a test has failed."""
        report = [self.kubectl("get", "ssvc,podsets,pods", "-o", "wide", check=False).stdout]
        report.append(self.kubectl("get", "ssvc", "-o", "jsonpath={..status}", check=False).stdout)
        for pod in self.list("pods"):
            name = pod["metadata"]["name"]
            report.append(f"--- {name}\n{self.kubectl('logs', name, '--tail=30', check=False).stdout}")
        return "\n".join(report)


SYSTEM = Namespace("splitserve-system")


def install_operator(*settings):
    """Install or upgrade the operator's chart; each of `settings` is a further --set."""
    values = [
        f"image={OPERATOR_IMAGE}",
        f"runtime.image={RUNTIME_IMAGE}",
        "runtime.accelerator=cpu",
        f"allowedHostPaths={{{NODE_FOLDER}}}",
        "allow={host-network,gateway=gateways/public}",
        "resyncSeconds=10",
        *settings,
    ]
    flags = [f"--set={value}" for value in values]
    SYSTEM.helm("upgrade", "--install", "--wait", "splitserve-operator", "charts/splitserve-operator", *flags)


def control_cluster(*arguments):
    if not (script := os.environ.get("E2E_CLUSTER")):
        pytest.skip("needs the cluster of `make e2e`")
    run(script, *arguments)


def metric(text, name, keep=lambda labels: True):
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    return sum(sample.value for sample in samples if sample.name == name and keep(sample.labels))


def operator_log():
    """Of all its replicas."""
    return SYSTEM.kubectl("logs", "-l", "app.kubernetes.io/name=splitserve-operator", "--tail=-1").stdout


def splitserve(*arguments):
    """As a plugin of kubectl."""
    path = f"PATH={Path(sys.executable).parent}:{os.environ['PATH']}"
    return run("env", path, "kubectl", "splitserve", *arguments, check=False)
