"""What ties the pods of one worker into a group: labels, the leader's name in DNS, and where they may run.

Node 0 is the leader, and is named as a lone pod would be. The others follow it, and answer only probes.
"""

from splitserve.protocol.service import FOLLOWER_LABEL, SERVICE_LABEL
from splitserve_operator.manifests import GROUP, KUEUE_GROUP, Manifest, dig, label_of, name_of
from splitserve_operator.objects.service import Service, part_name
from splitserve_operator.resource.pods import REQUIRED_TERMS

GROUP_LABEL = f"{GROUP}/group"  # the leader's name
GROUP_SIZE_LABEL = f"{GROUP}/group-size"
NODE_RANK_LABEL = f"{GROUP}/node-rank"
DP_SIZE_LABEL = f"{GROUP}/dp-size"
QUEUE_LABEL = f"{KUEUE_GROUP}/queue-name"
IS_LEADER = {"key": FOLLOWER_LABEL, "operator": "DoesNotExist"}
RENDEZVOUS_PORT = 30002
_RENDEZVOUS = "rendezvous"


def size_label(manifest: Manifest | None, label: str) -> int:
    """Of a pod, or of a revision's template. A size of 1 is not written."""
    text = label_of(dig(manifest, "data", "template", default=manifest or {}), label)
    return max(int(text), 1) if text.isdecimal() else 1


def rendezvous_service(service: Service) -> Manifest:
    """It gives each leader a name in DNS. A leader is not ready until its followers have found it by that."""
    spec = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {SERVICE_LABEL: service.name}}
    return service.child("Service", part_name(service.name, _RENDEZVOUS), spec=spec)


def rendezvous_host(pod: Manifest) -> str:
    subdomain = part_name(label_of(pod, SERVICE_LABEL), _RENDEZVOUS)
    return f"{label_of(pod, GROUP_LABEL)}.{subdomain}.{pod['metadata']['namespace']}.svc"


def join_group(pod: Manifest, leader_name: str, topology_key: str | None) -> None:
    metadata, spec = pod["metadata"], pod["spec"]
    metadata["labels"][GROUP_LABEL] = leader_name
    if name_of(pod) == leader_name:
        spec |= {"hostname": leader_name, "subdomain": part_name(label_of(pod, SERVICE_LABEL), _RENDEZVOUS)}
    else:
        metadata["labels"][FOLLOWER_LABEL] = "true"
    if topology_key:
        term = {"topologyKey": topology_key, "labelSelector": {"matchLabels": {GROUP_LABEL: leader_name}}}
        theirs = dig(spec, "affinity", "podAffinity", default={})
        terms = [*dig(theirs, REQUIRED_TERMS, default=[]), term]
        spec.setdefault("affinity", {})["podAffinity"] = theirs | {REQUIRED_TERMS: terms}
    if label_of(pod, QUEUE_LABEL):
        metadata["labels"][f"{KUEUE_GROUP}/pod-group-name"] = leader_name
        metadata["annotations"] |= {
            f"{KUEUE_GROUP}/pod-group-total-count": label_of(pod, GROUP_SIZE_LABEL),
            # Or Kueue would hold the quota of a deleted group, and its pods, for replacements that never come.
            f"{KUEUE_GROUP}/retriable-in-group": "false",
        }


def topology_key_of(pod: Manifest) -> str | None:
    terms = dig(pod, "spec", "affinity", "podAffinity", REQUIRED_TERMS, default=[])
    return next((term["topologyKey"] for term in terms if _is_own_term(term)), None)


def users_affinity(pod: Manifest) -> Manifest:
    """Without the term that keeps its group together, in a form that is good only for comparing."""
    affinity = dig(pod, "spec", "affinity", default={})
    terms = [term for term in dig(affinity, "podAffinity", REQUIRED_TERMS, default=[]) if not _is_own_term(term)]
    return dict(affinity, podAffinity=dig(affinity, "podAffinity", default={}) | {REQUIRED_TERMS: terms})


def _is_own_term(term: Manifest) -> bool:
    return dig(term, "labelSelector", "matchLabels", GROUP_LABEL) is not None
