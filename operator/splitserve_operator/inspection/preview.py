"""`splitserve plan`: what an edit will restart, and how many GPUs that takes. It needs no cluster."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from kubernetes.utils import parse_quantity

from splitserve_operator.manifests import Manifest, dig, name_of
from splitserve_operator.objects.pod_sets import intent_of
from splitserve_operator.objects.router import router_objects
from splitserve_operator.objects.service import Service
from splitserve_operator.objects.worker_template import GPU_RESOURCE, worker_template
from splitserve_operator.resource.spec import WORKER_ROLES, WorkerRole
from splitserve_operator.resource.validation import checked_spec
from splitserve_operator.settings import Settings


class Gpus(NamedTuple):
    before: int = 0
    peak: int = 0  # if there is room
    after: int = 0


_WITHOUT_RESTART: dict[str, Any] = {
    **dict.fromkeys(("rollout", "idle", "monitoring", "paused"), True),
    **{role: {"autoscaling"} for role in WORKER_ROLES},
    "model": {"adapters"},
    "network": {"isolate", "gateway_ref"},
}


def preview(old: list[Manifest], new: list[Manifest], settings: Settings) -> str:
    before, after = ({_key(each): _service(each, settings) for each in resources} for resources in (old, new))
    lines: list[str] = []
    total = Gpus()
    for key in after | before:
        changes, gpus = _compare(before.get(key), after.get(key))
        total = _sum(total, gpus)
        lines += [f"{key}:", *(f"  {line}" for line in changes), f"  {_describe(gpus)}"]
    if len(after | before) > 1:
        lines.append(f"In all, {_describe(total)}")
    return "\n".join(lines) + "\n"


def _compare(old: Service | None, new: Service | None) -> tuple[list[str], Gpus]:
    if new and new.spec.paused:
        _, gpus = _compare_roles(old, old)
        return ["is paused, so nothing is applied"], gpus
    lines, gpus = _compare_roles(old, new)
    if old and new:
        return [*lines, *_canary(old, new), _router_change(old, new), *_other_changes(old, new)], gpus
    return ["is created" if new else "is deleted", *lines], gpus


def _compare_roles(old: Service | None, new: Service | None) -> tuple[list[str], Gpus]:
    lines, total = [], Gpus()
    for role in WORKER_ROLES:
        if any(each and role in each.spec.roles for each in (old, new)):
            line, gpus = _compare_role(role, old, new)
            lines.append(f"{role}: {line}")
            total = _sum(total, gpus)
    return lines, total


def _compare_role(role: WorkerRole, old: Service | None, new: Service | None) -> tuple[str, Gpus]:
    old, new = (each if each and role in each.spec.roles else None for each in (old, new))
    num_before = _count(role, old, default=1)
    num_after = _count(role, new, default=num_before if old else 1)
    old_size, new_size = _gpus_per_worker(role, old), _gpus_per_worker(role, new)
    old_noun, new_noun = ("group" if each and each.spec.shape_of(role).is_group else "pod" for each in (old, new))
    before, after, num_kept = num_before * old_size, num_after * new_size, min(num_before, num_after)
    verb, noun = ("adds", new_noun) if num_after > num_before else ("removes", old_noun)
    parts = [f"{verb} {_counted(abs(num_after - num_before), noun)}"] if num_after != num_before else []
    peak = max(before, after)
    if old and new and num_kept and (fields := list(_differences(intent_of(old, role), intent_of(new, role)))):
        surge = min(new.spec.rollout.max_surge, num_kept)
        parts.insert(0, f"restarts {_counted(num_kept, old_noun)}, {surge} at a time, for {', '.join(fields)}")
        max_pods = num_after + new.spec.rollout.max_surge
        mixes = ((min(num_before, max_pods - num_new), num_new) for num_new in range(num_after + 1))
        peak = max(peak, *(num_old * old_size + num_new * new_size for num_old, num_new in mixes))
    line = "; ".join(parts) or "unchanged"
    if new and _ceiling(role, new):
        line += " (at the autoscaler's max)"
    elif old and old.spec.roles[role].replicas is None and not _ceiling(role, old):
        line += " (the file gives no count, so 1 is assumed)"
    return line, Gpus(before, peak, after)


def _canary(old: Service, new: Service) -> list[str]:
    restarts = any(intent_of(old, role) != intent_of(new, role) for role in old.spec.roles if role in new.spec.roles)
    steps = ", ".join(f"{step.traffic}% for {step.hold}" for step in new.spec.rollout.steps)
    return [f"canary: {steps}"] if restarts and steps else []


def _router_change(old: Service, new: Service) -> str:
    before, after = (
        next(each["spec"] for each in router_objects(service, "", service.image) if each["kind"] == "Deployment")
        for service in (old, new)
    )
    parts = ["restarts, with no stream cut"] if before["template"] != after["template"] else []
    if before["replicas"] != after["replicas"]:
        parts.append(f"goes from {before['replicas']} to {_counted(after['replicas'], 'pod')}")
    return f"router: {'; '.join(parts) or 'unchanged'}"


def _other_changes(old: Service, new: Service) -> list[str]:
    before, after = (each.spec.model_dump(by_alias=True, include=_WITHOUT_RESTART) for each in (old, new))
    return [f"also changes {', '.join(fields)}"] if (fields := list(_differences(before, after))) else []


def _differences(before: Any, after: Any, path: str = "") -> Iterator[str]:
    """Names alone, since a value may be a secret and this goes into a pull request."""
    if isinstance(before or {}, dict) and isinstance(after or {}, dict) and (before or after):
        for key in sorted({*(before or ()), *(after or ())}):
            yield from _differences(dig(before, key), dig(after, key), f"{path}.{key}".lstrip("."))
    elif before != after:
        yield path


def _count(role: WorkerRole, service: Service | None, *, default: int) -> int:
    replicas = service.spec.roles[role].replicas if service else 0
    return (service and _ceiling(role, service)) or (default if replicas is None else replicas)


def _ceiling(role: WorkerRole, service: Service) -> int | None:
    scaling = service.spec.roles[role].autoscaling
    return scaling.max if scaling else None


def _gpus_per_worker(role: WorkerRole, service: Service | None) -> int:
    if service is None:
        return 0
    container = worker_template(service, role)["spec"]["containers"][0]
    per_pod = int(parse_quantity(dig(container, "resources", "limits", GPU_RESOURCE, default=0)))
    return per_pod * service.spec.shape_of(role).num_pods


def _describe(gpus: Gpus) -> str:
    line = f"GPUs: {gpus.before} before, {gpus.peak} at the peak, {gpus.after} after"
    return line + (". With none to spare, old pods go first" if gpus.peak > max(gpus.before, gpus.after) else "")


def _sum(first: Gpus, second: Gpus) -> Gpus:
    return Gpus(*(one + other for one, other in zip(first, second, strict=True)))


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _key(resource: Manifest) -> str:
    namespace = dig(resource, "metadata", "namespace")
    return f"{namespace}/{name_of(resource)}" if namespace else name_of(resource)


def _service(resource: Manifest, settings: Settings) -> Service:
    metadata = {"name": name_of(resource), "namespace": "", "uid": ""}
    return Service(resource | {"metadata": metadata}, checked_spec(resource, settings), settings)
