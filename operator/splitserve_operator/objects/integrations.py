"""Objects for controllers that a cluster may or may not have: a gateway's and Prometheus's."""

from splitserve.protocol.service import HTTP_PORT_NAME, REVISION_LABEL, ROLE_LABEL, SERVICE_LABEL
from splitserve_operator.manifests import Manifest
from splitserve_operator.objects.groups import IS_LEADER
from splitserve_operator.objects.guards import WORKERS, workers_selector
from splitserve_operator.objects.router import ROUTER, service_port
from splitserve_operator.objects.service import Service, part_name, selector_for
from splitserve_operator.resource.spec import GatewayRef


def integration_objects(service: Service) -> list[Manifest]:
    gateway, monitoring = service.spec.network.gateway_ref, service.spec.monitoring
    objects = [_route(service, gateway)] if gateway else []
    if monitoring and monitoring.pod_monitor:
        # Prometheus dials a pod's address, which no certificate names. It sends no secret.
        tls = {"scheme": "https", "tlsConfig": {"insecureSkipVerify": True}}
        routers = {"matchLabels": selector_for(service.name, ROUTER)}
        objects += [
            _monitor(service, WORKERS, workers_selector(service.name, IS_LEADER), {}, monitoring.labels),
            _monitor(service, ROUTER, routers, tls if service.spec.router.tls_secret_ref else {}, monitoring.labels),
        ]
    return objects


def _route(service: Service, gateway: GatewayRef) -> Manifest:
    parent = gateway.to_json()
    hosts = {"hostnames": parent.pop("hostnames")} if gateway.hostnames else {}
    rule = {
        "backendRefs": [{"name": service.name, "port": service_port(service)["port"]}],
        "timeouts": {"request": "0s"},  # none, where a gateway's own default would cut long streams
    }
    return service.child("HTTPRoute", service.name, spec={"parentRefs": [parent], **hosts, "rules": [rule]})


def _monitor(service: Service, part: str, selector: Manifest, endpoint: Manifest, labels: dict[str, str]) -> Manifest:
    spec = {
        "selector": selector,
        "podTargetLabels": [SERVICE_LABEL, ROLE_LABEL, REVISION_LABEL],
        "podMetricsEndpoints": [{"port": HTTP_PORT_NAME, "path": "/metrics", **endpoint}],
    }
    monitor = service.child("PodMonitor", part_name(service.name, part), spec=spec)
    monitor["metadata"]["labels"] = labels | monitor["metadata"]["labels"]
    return monitor
