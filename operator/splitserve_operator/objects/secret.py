"""The Secret that a service's pods prove to each other, and that guards the workers' own HTTP routes."""

import hashlib

from splitserve_operator.manifests import GROUP, Manifest
from splitserve_operator.objects.service import Service, secret_name

CLUSTER_SECRET_KEY = "cluster-secret"
WORKER_API_KEY = "worker-api-key"
# On each pod. A process reads the Secret once, so pods from before a new Secret cannot talk to pods from after it.
SECRET_UID_ANNOTATION = f"{GROUP}/secret-uid"


def cluster_secret(service: Service, entropy: bytes) -> Manifest:
    values = {key: hashlib.sha256(key.encode() + entropy).hexdigest() for key in (CLUSTER_SECRET_KEY, WORKER_API_KEY)}
    return service.child("Secret", secret_name(service.name), immutable=True, stringData=values)
