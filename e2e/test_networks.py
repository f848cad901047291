"""A node's own network, and the objects of other controllers."""

from kube import NOWHERE, label, wait_for
from service_resources import service_resource

POD_SECURITY = "privileged"  # no lower level admits the host's network


def test_two_services_with_two_prefills_each_share_one_nodes_network(namespace, tiny):
    pod = {"hostNetwork": True, "nodeSelector": {"kubernetes.io/hostname": namespace.nodes()[0]}}
    services = [tiny(name, prefill={"replicas": 2, "pod": pod}, decode={"pod": pod}) for name in ("left", "right")]
    pods = [pod for service in services for pod in namespace.wait_for_workers(service.name, 3)]
    assert len({pod["status"]["podIP"] for pod in pods}) == 1
    assert len({label(pod, "bootstrap-port") for pod in pods if label(pod, "role") == "prefill"}) == 4
    for service in services:
        wait_for("KV to move", lambda: service.check_answer()["cached_tokens_details"]["peer"])  # noqa: B023
        service.delete()


def install_kind(namespace, group, kind):
    """Only the name. tests/operator holds these objects to their real schemas."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": group,
        "scope": "Namespaced",
        "names": {"kind": kind, "plural": f"{kind.lower()}s"},
        "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
    }
    metadata = {"name": f"{kind.lower()}s.{group}", "annotations": {"api-approved.kubernetes.io": "unapproved"}}
    namespace.apply(
        {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": metadata,
            "spec": spec,
        }
    )
    namespace.kubectl("wait", "--for=condition=Established", f"crd/{metadata['name']}")
    return metadata["name"]


def test_optional_objects_are_made_once_their_api_is_installed_and_go_with_their_fields(namespace):
    def apply(**sections):
        model = {"uri": "pvc://weights/tiny"}
        namespace.apply(
            service_resource("open", model=model, prefill=None, decode={"replicas": 0}, router=NOWHERE, **sections)
        )

    apply(network={"gatewayRef": {"name": "public", "namespace": "gateways"}}, monitoring={"podMonitor": True})
    assert "gateway.networking.k8s.io/v1" in namespace.wait_for_stall("open", "ApiMissing")
    kinds = [
        install_kind(namespace, *each)
        for each in (("gateway.networking.k8s.io", "HTTPRoute"), ("monitoring.coreos.com", "PodMonitor"))
    ]
    try:
        wait_for("a route and two monitors", lambda: len(namespace.list(",".join(kinds))) == 3)
        apply()
        wait_for("them to go", lambda: not namespace.list(",".join(kinds)))
    finally:
        namespace.kubectl("delete", "crd", *kinds)
