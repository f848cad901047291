"""Keeps all that is around the workers as the spec has it: the Secret, the routers, guards and integrations."""

from splitserve_operator.manifests import KUEUE_GROUP, OPTIONAL_API_VERSIONS, dig, name_of
from splitserve_operator.objects.groups import GROUP_SIZE_LABEL, rendezvous_service, size_label
from splitserve_operator.objects.guards import guard_objects
from splitserve_operator.objects.integrations import integration_objects
from splitserve_operator.objects.router import ROUTER, router_objects
from splitserve_operator.objects.secret import cluster_secret
from splitserve_operator.objects.service import Service, part_name
from splitserve_operator.planning.actions import Action, Create, Delete
from splitserve_operator.planning.drift import converge
from splitserve_operator.planning.observed import Observed
from splitserve_operator.planning.problems import Problem

_ON_REQUEST = ("NetworkPolicy", *OPTIONAL_API_VERSIONS)


def surrounding_actions(service: Service, observed: Observed, secret_uid: str, *, is_vetted: bool) -> list[Action]:
    if not secret_uid:
        return [Create(cluster_secret(service, observed.entropy))]
    integrations = [each for each in integration_objects(service) if each["apiVersion"] not in observed.missing_apis]
    router_image = service.image if is_vetted else _serving_image(service, observed)
    desired = [*router_objects(service, secret_uid, router_image), *guard_objects(service), *integrations]
    if _has_groups(service, observed):
        desired.append(rendezvous_service(service))
    actions: list[Action] = []
    for manifest in desired:
        actions += converge(manifest, observed.child(service.resource, manifest["kind"], name_of(manifest)))
    wanted = {(manifest["kind"], name_of(manifest)) for manifest in desired}
    for kind in _ON_REQUEST:
        existing = observed.children(service.resource, kind)
        actions += [Delete(manifest) for manifest in existing if (kind, name_of(manifest)) not in wanted]
    return actions


def _has_groups(service: Service, observed: Observed) -> bool:
    return any(service.spec.shape_of(role).is_group for role in service.spec.roles) or any(
        size_label(revision, GROUP_SIZE_LABEL) > 1 for revision in observed.of_kind("ControllerRevision")
    )


def _serving_image(service: Service, observed: Observed) -> str:
    """The routers' present one, unless none of them works with it."""
    deployment = observed.child(service.resource, "Deployment", part_name(service.name, ROUTER))
    if not (deployment and dig(deployment, "status", "readyReplicas")):
        return service.image
    return str(deployment["spec"]["template"]["spec"]["containers"][0]["image"])


def missing_api(service: Service, observed: Observed) -> Problem | None:
    """The rest of the service is made all the same."""
    spec = service.spec
    wants_monitors = spec.monitoring and spec.monitoring.pod_monitor
    needs = {
        OPTIONAL_API_VERSIONS["HTTPRoute"]: spec.network.gateway_ref and "network.gatewayRef",
        OPTIONAL_API_VERSIONS["PodMonitor"]: wants_monitors and "monitoring.podMonitor",
        KUEUE_GROUP: spec.scheduling.queue and "scheduling.queue",
    }
    for api, field in needs.items():
        if field and api in observed.missing_apis:
            return Problem("ApiMissing", f"spec.{field} needs the API {api}, which this cluster lacks", patience_s=0)
    return None
