"""Installs the real charts on the cluster of KUBECONFIG, which should be one that you can throw away.

E2E_LOAD_IMAGE is a command that copies the image named by its last argument to the nodes.
"""

import os
import secrets
import shlex
import subprocess

import pytest

from kube import NODE_FOLDER, OPERATOR_IMAGE, RUNTIME_IMAGE, SYSTEM, Namespace, install_operator, operator_log, run
from weights import stage


@pytest.fixture(scope="session", autouse=True)
def operator():
    if not (load_image := os.environ.get("E2E_LOAD_IMAGE")):
        pytest.exit("run `make e2e`, or set E2E_LOAD_IMAGE as docs/kubernetes.md describes", returncode=2)
    Namespace.create(SYSTEM.name)
    # First, since the garbage collector takes half a minute to notice new kinds.
    SYSTEM.helm("upgrade", "--install", "--wait", "splitserve-crds", "charts/splitserve-crds")
    for image in (OPERATOR_IMAGE, RUNTIME_IMAGE):
        run(*shlex.split(load_image), image)
    install_operator()


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    """A local folder of models, of which every node has a copy in NODE_FOLDER."""
    folder = tmp_path_factory.mktemp("weights")
    stage(folder)
    archive = tmp_path_factory.mktemp("archive") / "weights.tar"
    run("tar", "-cf", str(archive), "--mode=a+rX", "-C", str(folder), ".")
    namespace = Namespace.create(f"e2e-weights-{secrets.token_hex(2)}", pod_security="privileged")
    for index, node in enumerate(namespace.list("nodes")):
        namespace.run_pod(
            f"copy-{index}",
            ["sleep", "infinity"],
            nodeName=node["metadata"]["name"],
            securityContext={"runAsUser": 0},
            volumes=[{"name": "node", "hostPath": {"path": NODE_FOLDER, "type": "DirectoryOrCreate"}}],
            container={"volumeMounts": [{"name": "node", "mountPath": "/node"}]},
        )
        unpack = ["kubectl", "-n", namespace.name, "exec", "-i", f"copy-{index}", "--", "tar", "-xo", "-C", "/node"]
        with archive.open("rb") as stream:
            subprocess.run(unpack, stdin=stream, check=True, timeout=300)
    namespace.delete()
    return folder


@pytest.fixture(scope="module")
def namespace(request):
    """One for each module. It enforces the `restricted` level, unless the module sets POD_SECURITY."""
    topic = request.path.stem.removeprefix("test_").replace("_", "-")
    level = getattr(request.module, "POD_SECURITY", "restricted")
    namespace = Namespace.create(f"e2e-{topic}-{secrets.token_hex(2)}", level)
    yield namespace
    namespace.delete()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and (namespace := item.funcargs.get("namespace")):
        report.sections.append(("the namespace", namespace.describe()))
        report.sections.append(("the operator", "\n".join(operator_log().splitlines()[-40:])))
    return report
