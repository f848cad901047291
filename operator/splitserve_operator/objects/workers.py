"""The pods of one worker, made from a revision's frozen template."""

import copy

from splitserve.options import ServeOptions, to_argv
from splitserve.protocol.service import DP_RANK_LABEL, HTTP_PORT_NAME, REVISION_LABEL
from splitserve_operator.manifests import GROUP, Manifest, digest, label_of, name_of
from splitserve_operator.objects.groups import (
    DP_SIZE_LABEL,
    GROUP_SIZE_LABEL,
    NODE_RANK_LABEL,
    join_group,
    rendezvous_host,
    size_label,
)
from splitserve_operator.objects.pod_sets import TOPOLOGY_KEY
from splitserve_operator.objects.secret import SECRET_UID_ANNOTATION
from splitserve_operator.objects.service import owned_object
from splitserve_operator.objects.worker_template import (
    BOOTSTRAP_PORT_ANNOTATION,
    BOOTSTRAP_PORT_LABEL,
    publish_bootstrap_port,
)

SLOT_LABEL = f"{GROUP}/slot"
INCARNATION_LABEL = f"{GROUP}/incarnation"
# On a node's own network: below the ports that Kubernetes and Linux hand out.
_HOST_PORTS = range(20000, 29997, 3)
_PORT_FLAGS = {
    "http": "port",
    "engine": "engine-port",
    "bootstrap": "disaggregation-bootstrap-port",
    "move": "move-port",
}


def worker_pods(owner: Manifest, revision: Manifest, *, slot: int, incarnation: int, secret_uid: str) -> list[Manifest]:
    """One worker's, by node rank: the frozen template, plus all that differs from one pod to the next."""
    name = f"{name_of(revision)}-{slot}-{incarnation}"
    labels = {
        REVISION_LABEL: label_of(revision, REVISION_LABEL),
        SLOT_LABEL: str(slot),
        DP_RANK_LABEL: str(slot * size_label(revision, DP_SIZE_LABEL)),
        INCARNATION_LABEL: str(incarnation),
    }
    pods = []
    for node_rank in range(size_label(revision, GROUP_SIZE_LABEL)):
        template = copy.deepcopy(revision["data"]["template"])
        own_labels = template["metadata"]["labels"] | labels | {NODE_RANK_LABEL: str(node_rank)}
        pod = owned_object(
            owner, "Pod", f"{name}-{node_rank}" if node_rank else name, own_labels, spec=template["spec"]
        )
        pod["metadata"]["annotations"] = template["metadata"]["annotations"] | {SECRET_UID_ANNOTATION: secret_uid}
        pod["spec"]["containers"][0]["args"] += to_argv(ServeOptions, {"replica_slot": slot})
        if node_rank:
            _keep_only_http_port(pod)
        if pod["spec"].get("hostNetwork"):
            _take_host_ports(pod)
        pods.append(pod)
    if len(pods) > 1:
        _connect(pods, revision["data"].get(TOPOLOGY_KEY))
    return pods


def _connect(pods: list[Manifest], topology_key: str | None) -> None:
    ports = {port["name"]: port["containerPort"] for port in pods[0]["spec"]["containers"][0]["ports"]}
    for node_rank, pod in enumerate(pods):
        join_group(pod, name_of(pods[0]), topology_key)
        options = {"node_rank": node_rank, "dist_init_addr": f"{rendezvous_host(pod)}:{ports['rendezvous']}"}
        pod["spec"]["containers"][0]["args"] += to_argv(ServeOptions, options)


def _keep_only_http_port(follower: Manifest) -> None:
    container = follower["spec"]["containers"][0]
    container["ports"] = [port for port in container["ports"] if port["name"] == HTTP_PORT_NAME]
    follower["metadata"]["labels"].pop(BOOTSTRAP_PORT_LABEL, None)
    follower["metadata"]["annotations"].pop(BOOTSTRAP_PORT_ANNOTATION, None)


def _take_host_ports(pod: Manifest) -> None:
    """Each pod draws its own. The scheduler sees them, and a worker whose draw is taken is replaced by another."""
    container, draw = pod["spec"]["containers"][0], int(digest([pod["metadata"]["namespace"], name_of(pod)]), 16)
    for number, port in enumerate(container["ports"], start=_HOST_PORTS[draw % len(_HOST_PORTS)]):
        port["containerPort"] = port["hostPort"] = number
        if port["name"] in _PORT_FLAGS:
            flag = f"--{_PORT_FLAGS[port['name']]}="
            container["args"] = [f"{flag}{number}" if word.startswith(flag) else word for word in container["args"]]
        if port["name"] == "bootstrap":
            publish_bootstrap_port(pod, number)
