"""`splitserve render`: the objects that the operator would create, without what only a cluster can fill in."""

import re
from datetime import UTC, datetime

import yaml

from splitserve_operator.local.cluster import MemoryCluster
from splitserve_operator.manifests import API_VERSIONS, OPTIONAL_API_VERSIONS, Manifest, dig
from splitserve_operator.objects.secret import SECRET_UID_ANNOTATION
from splitserve_operator.planning.drift import APPLIED_HASH_ANNOTATION
from splitserve_operator.settings import Settings

_CLUSTER_ANNOTATIONS = (SECRET_UID_ANNOTATION, APPLIED_HASH_ANNOTATION)
_PLACEHOLDER = "generated"  # too short for a worker to accept as a secret


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


# kubectl reads hashes such as 08123456 and 123456e7 as numbers. PyYAML does not, and would leave them unquoted.
_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"), list("-+.0123456789")
)
_Dumper.add_implicit_resolver("tag:yaml.org,2002:bool", re.compile("[yYnN]$"), list("yYnN"))


def render(resources: list[Manifest], settings: Settings) -> str:
    manifests = []
    for resource in resources:
        cluster = MemoryCluster(resource, settings, entropy=b"")
        cluster.settle(datetime.now(UTC))
        manifests += [
            _portable(manifest) for kind in API_VERSIONS | OPTIONAL_API_VERSIONS for manifest in cluster.of_kind(kind)
        ]
    return yaml.dump_all(manifests, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)


def _portable(manifest: Manifest) -> Manifest:
    del manifest["status"]
    for metadata in (manifest["metadata"], dig(manifest, "spec", "template", "metadata", default={})):
        for field in ("uid", "resourceVersion", "generation", "creationTimestamp", "ownerReferences"):
            metadata.pop(field, None)
        annotations = metadata.pop("annotations", {})
        if kept := {key: annotations[key] for key in annotations if key not in _CLUSTER_ANNOTATIONS}:
            metadata["annotations"] = kept
    if manifest["kind"] == "Secret":
        manifest["stringData"] = dict.fromkeys(manifest["stringData"], _PLACEHOLDER)
    return manifest
