"""Installs the real charts on the cluster of KUBECONFIG, which should be one that you can throw away.

E2E_LOAD_IMAGE is a command that copies the image named by its last argument to the nodes. E2E_CLUSTER is
cluster.sh, for the tests that freeze a node or restart the API server; without it they are skipped.
"""

import contextlib
import fcntl
import os
import secrets
import shlex
import subprocess

import pytest

from kube import NODE_FOLDER, OPERATOR_IMAGE, RUNTIME_IMAGE, SYSTEM, Namespace, install_operator, operator_log, run
from tiny_service import TinyService
from weights import stage


@pytest.fixture(scope="session", autouse=True)
def weights(tmp_path_factory, worker_id):
    """Installs everything, once for all of pytest's processes. Gives a folder of models that every node has too."""
    if not (load_image := os.environ.get("E2E_LOAD_IMAGE")):
        pytest.exit("run `make e2e`, or set E2E_LOAD_IMAGE as docs/kubernetes.md describes", returncode=2)
    base = tmp_path_factory.getbasetemp()
    shared = base if worker_id == "master" else base.parent
    with (shared / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (shared / "installed").exists():
            install(load_image)
            stage(shared / "weights")
            copy_to_nodes(shared / "weights", shared / "weights.tar")
            (shared / "installed").touch()
    return shared / "weights"


def install(load_image):
    Namespace.create(SYSTEM.name)
    # First, since the garbage collector takes half a minute to notice new kinds.
    SYSTEM.helm("upgrade", "--install", "--wait", "splitserve-crds", "charts/splitserve-crds")
    for image in (OPERATOR_IMAGE, RUNTIME_IMAGE):
        run(*shlex.split(load_image), image)
    install_operator()


def copy_to_nodes(folder, archive):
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
        unpack = ["kubectl", "-n", namespace.name, "exec", "-i", f"copy-{index}", "--", "tar", "-xpo", "-C", "/node"]
        with archive.open("rb") as stream:
            subprocess.run(unpack, stdin=stream, check=True, timeout=300)
    namespace.delete()


@pytest.fixture(scope="module")
def namespace(request):
    """One for each module. It enforces the `restricted` level, unless the module sets POD_SECURITY."""
    topic = request.path.stem.removeprefix("test_").replace("_", "-")
    level = getattr(request.module, "POD_SECURITY", "restricted")
    namespace = Namespace.create(f"e2e-{topic}-{secrets.token_hex(2)}", level)
    yield namespace
    namespace.delete()


@pytest.fixture(scope="module")
def tiny(namespace, weights):
    """Makes services of the tiny model, and deletes them when the module ends."""
    namespace.claim_weights()
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(TinyService(namespace, weights, *arguments, **options))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and (namespace := item.funcargs.get("namespace")):
        report.sections.append(("the namespace", namespace.describe()))
        report.sections.append(("the operator", "\n".join(operator_log().splitlines()[-40:])))
    return report
