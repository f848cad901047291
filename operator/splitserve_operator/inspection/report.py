"""`splitserve report`: a service's objects, events and logs as one archive, for someone who is asked to help.

No Secret is read. What else can hold one is left out: the values of variables, annotations and headers, other
containers' commands, and passwords in URLs.
"""

import io
import re
import tarfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from splitserve.credentials import HIDDEN, hide_credentials
from splitserve.errors import StartupError
from splitserve.version import __version__
from splitserve_operator.controller.api import Api, ApiError
from splitserve_operator.controller.observe import WATCHED_KINDS, list_parts
from splitserve_operator.inspection.status import describe_service
from splitserve_operator.manifests import CONTAINER, GROUP, Manifest, dig, name_of

MAX_LOG_LINES = 5000
_MIN_SECRET_CHARS = 6  # shorter values are counts and switches, and hiding those everywhere would garble the rest
_SECRET_OPTION = re.compile("(key|secret|password|config)$")


def write_report(api: Api, resource: Manifest, path: Path) -> None:
    files = collect(api, resource)
    try:
        with tarfile.open(path, "x:gz") as archive:
            for name, text in files.items():
                member = tarfile.TarInfo(f"{name_of(resource)}/{name}")
                member.size, member.mtime = len(data := text.encode()), int(time.time())
                archive.addfile(member, io.BytesIO(data))
    except OSError as error:
        raise StartupError(f"cannot write {path}: {error.strerror}") from None


def collect(api: Api, resource: Manifest) -> dict[str, str]:
    """By file name. What the user may not read is noted, and the rest is still collected."""
    namespace, notes = resource["metadata"]["namespace"], [f"Made by splitserve {__version__}."]

    def attempt(what: str, read: Callable[[], Any]) -> Any:
        try:
            return read()
        except ApiError as error:
            notes.append(f"Could not read {what}: {error}")
            return None

    objects = [resource]
    for kind in WATCHED_KINDS:
        objects += attempt(kind, partial(list_parts, api, kind, namespace, name_of(resource))) or []
    uids, pods = {each["metadata"]["uid"] for each in objects}, [each for each in objects if each["kind"] == "Pod"]
    events = attempt("Event", partial(api.list, "Event", namespace)) or []
    events = [event for event in events if dig(event, "involvedObject", "uid") in uids]
    files = {"status.txt": describe_service(resource, pods, events)}
    for pod in pods:
        if any(word.startswith("--log-requests") for word in pod["spec"]["containers"][0].get("args", [])):
            notes.append(f"Left out the log of {name_of(pod)}, which holds its clients' requests.")
            continue
        has_restarted = any(each.get("restartCount") for each in dig(pod, "status", "containerStatuses", default=[]))
        for suffix, is_previous in [("", False), *[(".previous", True)] * has_restarted]:
            name = f"logs/{name_of(pod)}{suffix}.log"
            files[name] = attempt(name, partial(api.read_log, pod, MAX_LOG_LINES, is_previous=is_previous)) or ""
    files["notes.txt"] = "\n".join(notes) + "\n"

    scrub = partial(_scrub, secrets=sorted(set(_variable_values(objects)), key=len, reverse=True))
    files = {name: scrub(text) for name, text in files.items()}
    for name, manifests in (("objects.yaml", objects), ("events.yaml", events)):
        files[name] = yaml.safe_dump_all(_cleaned(manifests, scrub), sort_keys=False, allow_unicode=True)
    return files


def _variable_values(value: Any) -> Iterator[str]:
    """Not the operator's own HOME, which is a part of many paths."""
    if isinstance(value, dict):
        variables = value["env"] if isinstance(value.get("env"), list) else []
        values = (str(each.get("value", "")) for each in variables if each.get("name") != "HOME")
        yield from (text for text in values if len(text) >= _MIN_SECRET_CHARS)
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from _variable_values(item)


def _scrub(text: str, secrets: list[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, HIDDEN)
    return hide_credentials(text)


def _cleaned(value: Any, scrub: Callable[[str], str], field: str = "") -> Any:
    if isinstance(value, list):
        return [_cleaned(item, scrub, field) for item in value]
    if not isinstance(value, dict):
        return scrub(value) if isinstance(value, str) else value

    def is_hidden(key: str) -> bool:
        match field:
            case "annotations":
                return not key.startswith(f"{GROUP}/")
            case "options":
                return bool(_SECRET_OPTION.search(key))
            case "env" | "httpHeaders":
                return key == "value"
            case "containers" | "initContainers":
                return key in ("command", "args") and value.get("name") != CONTAINER
        return field == "volumeAttributes"

    kept = ((key, item) for key, item in value.items() if key != "managedFields")
    return {key: HIDDEN if is_hidden(key) else _cleaned(item, scrub, key) for key, item in kept}
