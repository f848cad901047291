"""The router's Deployment and Service, and what it needs to find workers while the operator is down."""

import msgspec

from splitserve.options import HttpOptions, RouterOptions, to_argv
from splitserve.protocol.service import HTTP_PORT_NAME, SERVICE_STATE_KEY, ServiceState
from splitserve_operator.manifests import Manifest, name_of
from splitserve_operator.objects.secret import CLUSTER_SECRET_KEY, SECRET_UID_ANNOTATION
from splitserve_operator.objects.service import Service, part_name, selector_for
from splitserve_operator.objects.template import HTTP_PORT, SECRET_FOLDER, Mount, Workload, pod_template
from splitserve_operator.resource.options import router_options

ROUTER = "router"
_API_KEY_FOLDER = "/var/run/splitserve/api"


def service_url(resource: Manifest) -> str:
    return f"http://{name_of(resource)}.{resource['metadata']['namespace']}.svc"


def router_objects(service: Service, secret_uid: str) -> list[Manifest]:
    name = part_name(service.name, ROUTER)
    state = msgspec.json.encode(ServiceState(served_model_name=service.served_model_name)).decode()
    rules = [
        {"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch"]},
        {"apiGroups": [""], "resources": ["configmaps"], "resourceNames": [service.name], "verbs": ["list", "watch"]},
    ]
    role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": name}
    account = {"kind": "ServiceAccount", "name": name, "namespace": service.resource["metadata"]["namespace"]}
    deployment = {
        "replicas": service.spec.router.replicas,
        "revisionHistoryLimit": 1,
        "selector": {"matchLabels": selector_for(service.name, ROUTER)},
        "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}},
        "template": _router_template(service, secret_uid),
    }
    endpoint = {
        "selector": selector_for(service.name, ROUTER),
        "ports": [{"name": HTTP_PORT_NAME, "port": 80, "targetPort": HTTP_PORT_NAME}],
    }
    return [
        service.child("ConfigMap", service.name, ROUTER, data={SERVICE_STATE_KEY: state}),
        service.child("ServiceAccount", name, ROUTER),
        service.child("Role", name, ROUTER, rules=rules),
        service.child("RoleBinding", name, ROUTER, roleRef=role, subjects=[account]),
        service.child("Deployment", name, ROUTER, spec=deployment),
        service.child("Service", service.name, ROUTER, spec=endpoint),
    ]


def _router_template(service: Service, secret_uid: str) -> Manifest:
    argv = [
        "router",
        "--host=0.0.0.0",
        f"--port={HTTP_PORT}",
        f"--cluster-secret-file={SECRET_FOLDER}/{CLUSTER_SECRET_KEY}",
        f"--kubernetes-service={service.name}",
        f"--kubernetes-namespace={service.resource['metadata']['namespace']}",
        *to_argv(RouterOptions, router_options(service.spec)),
    ]
    mounts = []
    if key := service.spec.router.api_key_secret_ref:
        source = {"secret": {"secretName": key.name, "items": [{"key": key.key, "path": "key"}]}}
        mounts.append(Mount("api-key", _API_KEY_FOLDER, source))
        argv.append(f"--api-key-file={_API_KEY_FOLDER}/key")
    workload = Workload(
        role=ROUTER,
        argv=argv,
        drain_timeout_s=HttpOptions().drain_timeout,
        mounts=mounts,
        # Connections keep arriving until every node has seen the endpoint go.
        container_fields={"lifecycle": {"preStop": {"exec": {"command": ["sleep", "5"]}}}},
        pod_fields={"serviceAccountName": part_name(service.name, ROUTER)},
    )
    template = pod_template(service, workload, service.spec.router.pod)
    template["metadata"]["annotations"][SECRET_UID_ANNOTATION] = secret_uid
    return template
