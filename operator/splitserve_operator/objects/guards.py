"""What protects a service's pods: budgets against evictions, and on request a network policy."""

from splitserve.protocol.service import ROLE_LABEL, SERVICE_LABEL
from splitserve_operator.manifests import Manifest, name_of
from splitserve_operator.objects.router import ROUTER
from splitserve_operator.objects.service import Service, labels_for, owned_object, part_name, selector_for
from splitserve_operator.resource.spec import WORKER_ROLES

WORKERS = "workers"
_ONE_AT_A_TIME = {"maxUnavailable": 1}


def workers_selector(service_name: str, *further_terms: Manifest) -> Manifest:
    return {
        "matchLabels": {SERVICE_LABEL: service_name},
        "matchExpressions": [{"key": ROLE_LABEL, "operator": "In", "values": list(WORKER_ROLES)}, *further_terms],
    }


def guard_objects(service: Service) -> list[Manifest]:
    guards = [_budget(service.resource, ROUTER, {"matchLabels": selector_for(service.name, ROUTER)}, _ONE_AT_A_TIME)]
    if service.spec.network.isolate:
        # Policies add up, so a wider rule would let any author of a service open a namespace that denies by default.
        ingress = [{"from": [{"podSelector": {"matchLabels": {SERVICE_LABEL: service.name}}}]}]
        spec = {"podSelector": workers_selector(service.name), "policyTypes": ["Ingress"], "ingress": ingress}
        guards.append(service.child("NetworkPolicy", part_name(service.name, WORKERS), spec=spec))
    return guards


def workers_budget(resource: Manifest, sizes: list[int]) -> Manifest:
    """One for both roles, since either can stand in for the other. `sizes` has the pods of each worker.

    Kubernetes would take maxUnavailable from the PodSets' counts, which are of groups, and compare that with pods.
    """
    limit = {"minAvailable": sum(sizes) - 1} if max(sizes, default=1) > 1 else _ONE_AT_A_TIME
    return _budget(resource, WORKERS, workers_selector(name_of(resource)), limit)


def _budget(resource: Manifest, part: str, selector: Manifest, limit: Manifest) -> Manifest:
    spec = {"selector": selector, **limit, "unhealthyPodEvictionPolicy": "AlwaysAllow"}
    name, labels = part_name(name_of(resource), part), labels_for(name_of(resource), None)
    return owned_object(resource, "PodDisruptionBudget", name, labels, spec=spec)
