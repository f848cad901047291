"""The short-lived pod that asks the hub which commit a branch or tag stands for.

The operator does not ask by itself, since it would then call any address that a user's Secret names.
"""

from splitserve_operator.manifests import KUEUE_GROUP, Manifest, digest
from splitserve_operator.objects.pod_sets import revision_of
from splitserve_operator.objects.service import Service, labels_for, part_name
from splitserve_operator.objects.worker_template import worker_template
from splitserve_operator.resource.spec import Located

RESOLVER = "resolver"
_RESOURCES = {"requests": {"cpu": "50m", "memory": "128Mi"}, "limits": {"cpu": "1", "memory": "512Mi"}}
_WORKERS_OWN_FIELDS = ("ports", "startupProbe", "readinessProbe", "livenessProbe", "lifecycle")


def resolver_pod(service: Service, weights: Located) -> Manifest:
    """It has a decode worker's image, variables, volumes and nodes, so it sees the hub as that will."""
    template = worker_template(service, "decode")
    words = [weights.location, weights.revision or "main", "/dev/termination-log"]
    if folder := service.options["decode"].get("download_dir"):
        words = [f"--download-dir={folder}", "--", *words]
    container = {
        key: value for key, value in template["spec"]["containers"][0].items() if key not in _WORKERS_OWN_FIELDS
    }
    container |= {
        "command": ["python", "-m", "splitserve.loading.resolve"],
        "args": [word.replace("$", "$$") for word in words],
        "resources": _RESOURCES,
    }
    spec = template["spec"] | {"containers": [container], "restartPolicy": "OnFailure"}
    spec["terminationGracePeriodSeconds"] = 0
    spec.pop("resourceClaims", None)
    # Named after all that it is for, so that an earlier rollout's answer is never taken for this one's.
    purpose = digest([spec, [revision_of(service, role) for role in service.spec.roles]])
    pod = service.child("Pod", f"{part_name(service.name, RESOLVER)}-{purpose}", RESOLVER, spec=spec)
    overrides = service.spec.decode.pod
    labels = {key: value for key, value in overrides.labels.items() if not key.startswith(KUEUE_GROUP)}
    pod["metadata"] |= {"labels": labels | labels_for(service.name, RESOLVER), "annotations": overrides.annotations}
    return pod
