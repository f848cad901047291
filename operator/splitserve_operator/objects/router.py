"""The router's Deployment and Service, and what it needs to find workers while the operator is down."""

import msgspec

from splitserve.options import HttpOptions, RouterOptions, to_argv
from splitserve.protocol.service import HTTP_PORT_NAME, SERVICE_STATE_KEY, ServiceState
from splitserve_operator.manifests import Manifest, dig, name_of
from splitserve_operator.objects.secret import CLUSTER_SECRET_KEY, SECRET_UID_ANNOTATION
from splitserve_operator.objects.service import Service, labels_for, owned_object, part_name, selector_for
from splitserve_operator.objects.template import HTTP_PORT, SECRET_FOLDER, Mount, Workload, pod_template
from splitserve_operator.resource.options import router_options

ROUTER = "router"
_API_KEY_FOLDER = "/var/run/splitserve/api"
_TLS_FOLDER = "/var/run/splitserve/tls"
_SHUTDOWN_DELAY_S = 5  # connections keep arriving until every node has seen the endpoint go


def service_url(service: Manifest) -> str:
    """Of the routers' Service."""
    return f"{service['spec']['ports'][0]['name']}://{name_of(service)}.{service['metadata']['namespace']}.svc"


def service_port(service: Service) -> Manifest:
    name, port = ("https", 443) if service.spec.router.tls_secret_ref else ("http", 80)
    return {"name": name, "port": port, "targetPort": HTTP_PORT_NAME}


def state_map(resource: Manifest, state: ServiceState) -> Manifest:
    data = {SERVICE_STATE_KEY: msgspec.json.encode(state).decode()}
    return owned_object(resource, "ConfigMap", name_of(resource), labels_for(name_of(resource), ROUTER), data=data)


def state_in(config_map: Manifest | None) -> ServiceState:
    try:
        return msgspec.json.decode(dig(config_map, "data", SERVICE_STATE_KEY, default="{}"), type=ServiceState)
    except msgspec.DecodeError:
        return ServiceState()


def router_objects(service: Service, secret_uid: str, image: str) -> list[Manifest]:
    name = part_name(service.name, ROUTER)
    rules = [
        {"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch"]},
        {"apiGroups": [""], "resources": ["configmaps"], "resourceNames": [service.name], "verbs": ["list", "watch"]},
    ]
    role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": name}
    account = {"kind": "ServiceAccount", "name": _account_name(service), "namespace": service.namespace}
    deployment = {
        "replicas": service.spec.router.replicas,
        "revisionHistoryLimit": 1,
        "selector": {"matchLabels": selector_for(service.name, ROUTER)},
        "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}},
        "template": _router_template(service, secret_uid, image),
    }
    endpoint = {
        "selector": selector_for(service.name, ROUTER),
        "ports": [service_port(service)],
    }
    return [
        service.child("ServiceAccount", name, ROUTER),
        service.child("Role", name, ROUTER, rules=rules),
        service.child("RoleBinding", name, ROUTER, roleRef=role, subjects=[account]),
        service.child("Deployment", name, ROUTER, spec=deployment),
        service.child("Service", service.name, ROUTER, spec=endpoint),
    ]


def _account_name(service: Service) -> str:
    return service.spec.router.pod.service_account_name or part_name(service.name, ROUTER)


def _router_template(service: Service, secret_uid: str, image: str) -> Manifest:
    argv = [
        "router",
        "--host=0.0.0.0",
        f"--port={HTTP_PORT}",
        f"--cluster-secret-file={SECRET_FOLDER}/{CLUSTER_SECRET_KEY}",
        f"--kubernetes-service={service.name}",
        f"--kubernetes-namespace={service.namespace}",
        f"--shutdown-delay={_SHUTDOWN_DELAY_S}",
        *to_argv(RouterOptions, router_options(service.spec)),
    ]
    mounts = []
    if key := service.spec.router.api_key_secret_ref:
        source = {"secret": {"secretName": key.name, "items": [{"key": key.key, "path": "key"}]}}
        mounts.append(Mount("api-key", _API_KEY_FOLDER, source))
        argv.append(f"--api-key-file={_API_KEY_FOLDER}/key")
    if tls := service.spec.router.tls_secret_ref:
        items = [{"key": key, "path": key} for key in ("tls.crt", "tls.key")]
        mounts.append(Mount("tls", _TLS_FOLDER, {"secret": {"secretName": tls.name, "items": items}}))
        argv += [f"--ssl-certfile={_TLS_FOLDER}/tls.crt", f"--ssl-keyfile={_TLS_FOLDER}/tls.key"]
    workload = Workload(
        role=ROUTER,
        argv=argv,
        drain_timeout_s=HttpOptions().drain_timeout + _SHUTDOWN_DELAY_S,
        mounts=mounts,
        # With none, a full node would starve and evict it first.
        usual_requests={"cpu": "100m", "memory": "256Mi"},
        has_tls=tls is not None,
        container_fields={"image": image},
        pod_fields={"serviceAccountName": _account_name(service), "automountServiceAccountToken": True},
    )
    template = pod_template(service, workload, service.spec.router.pod)
    template["metadata"]["annotations"][SECRET_UID_ANNOTATION] = secret_uid
    return template
