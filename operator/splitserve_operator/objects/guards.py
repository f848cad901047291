"""What protects a service's pods: budgets against evictions, and on request a network policy."""

from splitserve.protocol.service import ROLE_LABEL, SERVICE_LABEL
from splitserve_operator.manifests import Manifest
from splitserve_operator.objects.router import ROUTER
from splitserve_operator.objects.service import Service, part_name, selector_for
from splitserve_operator.resource.spec import WORKER_ROLES

WORKERS = "workers"


def workers_selector(service: Service) -> Manifest:
    return {
        "matchLabels": {SERVICE_LABEL: service.name},
        "matchExpressions": [{"key": ROLE_LABEL, "operator": "In", "values": list(WORKER_ROLES)}],
    }


def guard_objects(service: Service) -> list[Manifest]:
    """The workers share one budget, since either role can stand in for the other."""
    workers = workers_selector(service)
    routers = {"matchLabels": selector_for(service.name, ROUTER)}
    guards = [_budget(service, WORKERS, workers), _budget(service, ROUTER, routers)]
    if service.spec.network.isolate:
        # Policies add up, so a wider rule would let any author of a service open a namespace that denies by default.
        ingress = [{"from": [{"podSelector": {"matchLabels": {SERVICE_LABEL: service.name}}}]}]
        spec = {"podSelector": workers, "policyTypes": ["Ingress"], "ingress": ingress}
        guards.append(service.child("NetworkPolicy", part_name(service.name, WORKERS), spec=spec))
    return guards


def _budget(service: Service, part: str, selector: Manifest) -> Manifest:
    spec = {"selector": selector, "maxUnavailable": 1, "unhealthyPodEvictionPolicy": "AlwaysAllow"}
    return service.child("PodDisruptionBudget", part_name(service.name, part), spec=spec)
