"""`splitserve status`: how services are doing, and why."""

from collections.abc import Sequence

from splitserve.errors import StartupError
from splitserve.protocol.service import DP_RANK_LABEL, REVISION_LABEL, ROLE_LABEL
from splitserve_operator.controller.api import Api
from splitserve_operator.controller.observe import events_that_explain, list_parts
from splitserve_operator.manifests import Manifest, condition_of, dig, has_condition, is_terminating, label_of, name_of
from splitserve_operator.objects.groups import DP_SIZE_LABEL, GROUP_SIZE_LABEL, NODE_RANK_LABEL, size_label
from splitserve_operator.planning.problems import diagnose
from splitserve_operator.planning.workers import number_label


def find_services(api: Api, namespace: str, name: str | None) -> list[Manifest]:
    resources = api.list("InferenceService", namespace)
    if found := [resource for resource in resources if name in (None, name_of(resource))]:
        return found
    others = f"; it has {', '.join(map(name_of, resources))}" if resources else ""
    raise StartupError(f"the namespace {namespace} has no InferenceService{f' named {name}' if name else ''}{others}")


def is_current(resource: Manifest) -> bool:
    return bool(dig(resource, "status", "observedGeneration") == resource["metadata"]["generation"])


def is_ready(resource: Manifest) -> bool:
    return is_current(resource) and has_condition(resource, "Ready")


def read_status(api: Api, resource: Manifest) -> str:
    namespace = resource["metadata"]["namespace"]
    pods = list_parts(api, "Pod", namespace, name_of(resource))
    return describe_service(resource, pods, events_that_explain(api, namespace, pods))


def describe_service(resource: Manifest, pods: Sequence[Manifest], events: Sequence[Manifest]) -> str:
    ready, available = condition_of(resource, "Ready"), condition_of(resource, "Available")
    state = "Ready" if is_ready(resource) else "Stalled" if condition_of(resource, "Stalled") else "Reconciling"
    headline = f"{state} ({ready.get('reason')}): {ready.get('message')}"
    lines = [f"{name_of(resource)}: {headline if is_current(resource) else 'no operator has seen its latest edit'}"]
    if available:
        is_available = available["status"] == "True"
        lines.append(f"Serving at {resource['status'].get('url')}" if is_available else f"Down: {available['message']}")
    revisions = dig(resource, "status", "revisions", default=[])
    if len(revisions) > len({each["role"] for each in revisions}):
        lines += [
            "{role} {revision}: {phase}, with {trafficPercent}% of the requests".format_map(each) for each in revisions
        ]
    lines += [
        "KV moves by {name}: {reason}".format_map(each) for each in dig(resource, "status", "transports", default=[])
    ]
    rows = [("POD", "ROLE", "RANK", "REVISION", "NODE", "STATE"), *sorted(_row(pod, events) for pod in pods)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows] if pods else []
    # A message can quote what a pod logged, and that must not steer the reader's terminal.
    return "".join("".join(char if char.isprintable() else " " for char in line) + "\n" for line in lines)


def _row(pod: Manifest, events: Sequence[Manifest]) -> tuple[str, ...]:
    if is_terminating(pod):
        state = "draining"
    elif problem := diagnose(pod, events):
        state = f"{problem.reason}: {problem.message.removeprefix(f'pod {name_of(pod)} ')}"
    else:
        state = "ready" if has_condition(pod, "Ready") else "starting"
    role, rank, revision = (label_of(pod, label) or "-" for label in (ROLE_LABEL, DP_RANK_LABEL, REVISION_LABEL))
    if (dp_size := size_label(pod, DP_SIZE_LABEL)) > 1:
        rank += f"-{number_label(pod, DP_RANK_LABEL) + dp_size - 1}"
    if size_label(pod, GROUP_SIZE_LABEL) > 1:
        role += "/follower" if number_label(pod, NODE_RANK_LABEL) else "/leader"
    return name_of(pod), role, rank, revision, dig(pod, "spec", "nodeName", default="-"), state
