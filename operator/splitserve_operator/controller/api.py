"""The few blocking calls that the operator makes to the API server, on plain JSON and each with a deadline."""

import functools
import json
import re
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import quote

from kubernetes import client, config, dynamic
from kubernetes.client.exceptions import ApiException
from urllib3.exceptions import HTTPError

from splitserve.errors import StartupError
from splitserve_operator.controller.metrics import API_REQUESTS
from splitserve_operator.manifests import API_VERSION, API_VERSIONS, CONTAINER, OPTIONAL_API_VERSIONS, Manifest, name_of

FIELD_MANAGER = "splitserve"
REQUEST_TIMEOUT_S = 10
_PAGE_SIZE = 500
_CACHE_IS_BEHIND = 504
_KINDS = (
    API_VERSIONS
    | OPTIONAL_API_VERSIONS
    | {"InferenceService": API_VERSION, "Event": "v1", "Lease": "coordination.k8s.io/v1"}
)


class ApiError(StartupError):
    def __init__(self, status: int, message: str, retry_after_s: float = 0.0) -> None:
        super().__init__(message)
        self.status = status  # 0 if no answer came
        self.retry_after_s = retry_after_s  # that a server which throttles has asked for


class Api:
    def __init__(self) -> None:
        """Connect with the pod's service account or else the kubeconfig."""
        self._newest: Counter[str] = Counter()  # by kind, the highest resourceVersion that was seen
        self._cached_kinds: set[str] = set()
        self._lock = threading.Lock()
        try:
            self._client = dynamic.DynamicClient(_load_credentials())
        except (config.ConfigException, ApiException, HTTPError) as error:
            raise StartupError(f"cannot reach a Kubernetes cluster: {str(error).splitlines()[0]}") from None
        if not self.has_api(API_VERSION):
            raise StartupError("the cluster lacks Splitserve's CRDs; install the chart splitserve-crds")

    def has_api(self, group_or_version: str, kind: str | None = None) -> bool:
        """A group's kinds are installed one by one, so it may have some and lack `kind`."""
        found = self._find(f"/apis/{group_or_version}")
        return found is not None and (kind is None or any(each["kind"] == kind for each in found["resources"]))

    def get(self, kind: str, namespace: str, name: str) -> Manifest | None:
        return self._find(f"{_collection(kind, namespace)}/{quote(name, safe='')}")

    def list(self, kind: str, namespace: str | None = None, **selectors: str) -> list[Manifest]:
        """It shows at least all that this client has written or heard of."""
        header = {"apiVersion": _KINDS[kind], "kind": kind}
        if kind in self._cached_kinds:
            query = [("resourceVersion", self._newest[kind]), ("resourceVersionMatch", "NotOlderThan")]
            try:
                page = self._request("get", _collection(kind, namespace), query_params=query, **selectors)
                return [header | item for item in page["items"]]
            except ApiError as error:
                if error.status != _CACHE_IS_BEHIND:
                    raise
        return [header | item for item in self._read_through(kind, namespace, selectors)]

    def use_cache(self, kind: str, namespaces: Sequence[str | None], **selectors: str) -> None:
        """From now on, list this kind from the API server's cache. Otherwise, it may decode a whole namespace for each.

        The objects' versions are taken and not the list's, which a quiet kind's cache might never reach.
        """
        for item in (each for namespace in namespaces for each in self._read_through(kind, namespace, selectors)):
            self.hear_of(kind, item["metadata"])
        self._cached_kinds.add(kind)

    def hear_of(self, kind: str, metadata: Mapping[str, Any]) -> None:
        with self._lock:
            self._newest[kind] = max(self._newest[kind], int(metadata.get("resourceVersion") or 0))

    def create(self, manifest: Manifest) -> Manifest:
        return self._write("post", _collection(manifest["kind"], manifest["metadata"]["namespace"]), manifest)

    def apply(self, manifest: Manifest) -> Manifest:
        content_type = "application/apply-patch+yaml"
        return self._write("patch", self._path(manifest), manifest, content_type=content_type, force_conflicts=True)

    def replace(self, manifest: Manifest, subresource: str = "") -> Manifest:
        """Fails with 409 if the object has changed since `manifest` was read."""
        return self._write("put", f"{self._path(manifest)}/{subresource}".rstrip("/"), manifest)

    def scale(self, manifest: Manifest, replicas: int) -> None:
        """Fails with 409 if the object has changed since `manifest` was read."""
        metadata = {field: manifest["metadata"][field] for field in ("name", "namespace", "resourceVersion")}
        scale = {"apiVersion": "autoscaling/v1", "kind": "Scale", "metadata": metadata, "spec": {"replicas": replicas}}
        self.hear_of(manifest["kind"], self._write("put", f"{self._path(manifest)}/scale", scale)["metadata"])

    def delete(self, manifest: Manifest) -> None:
        options = {"preconditions": {"uid": manifest["metadata"]["uid"]}, "propagationPolicy": "Background"}
        self.hear_of(manifest["kind"], self._request("delete", self._path(manifest), body=options)["metadata"])

    def read_log(self, pod: Manifest, max_lines: int, *, is_previous: bool) -> str:
        query = [("container", CONTAINER), ("tailLines", max_lines), ("previous", str(is_previous).lower())]
        log = self._send("get", f"{self._path(pod)}/log", query_params=query, header_params={"Accept": "*/*"})
        return log.decode(errors="replace")

    def _path(self, manifest: Manifest) -> str:
        return f"{_collection(manifest['kind'], manifest['metadata']['namespace'])}/{name_of(manifest)}"

    def _read_through(self, kind: str, namespace: str | None, selectors: Mapping[str, str]) -> Iterator[Manifest]:
        token = None
        while True:
            page = self._request("get", _collection(kind, namespace), limit=_PAGE_SIZE, _continue=token, **selectors)
            yield from page["items"]
            if not (token := page["metadata"].get("continue")):
                return

    def _find(self, path: str) -> Manifest | None:
        try:
            return self._request("get", path)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    def _write(self, method: str, path: str, body: Manifest, **parameters: Any) -> Manifest:
        # Strict, or a misspelt field in a user's toleration or volume would be dropped without a word.
        query = [("fieldValidation", "Strict"), ("fieldManager", FIELD_MANAGER)]
        stored = self._request(method, path, body=body, query_params=query, **parameters)
        self.hear_of(body["kind"], stored["metadata"])
        return stored

    def _request(self, method: str, path: str, **parameters: Any) -> Manifest:
        return dict(json.loads(self._send(method, path, **parameters)))

    def _send(self, method: str, path: str, **parameters: Any) -> bytes:
        count = functools.partial(API_REQUESTS.labels, method, _resource_in(path))
        try:
            response = self._client.request(
                method, path, serialize=False, _request_timeout=REQUEST_TIMEOUT_S, **parameters
            )
            data = bytes(response.data)
        except ApiException as error:
            count(error.status or 0).inc()
            raise ApiError(error.status or 0, _message_of(error), _retry_after_s(error)) from None
        except HTTPError as error:
            count(0).inc()
            raise ApiError(0, f"no answer from the API server: {error}") from None
        count(response.status).inc()
        return data


def _collection(kind: str, namespace: str | None) -> str:
    root = "/api/v1" if _KINDS[kind] == "v1" else f"/apis/{_KINDS[kind]}"
    scope = f"/namespaces/{quote(namespace, safe='')}" if namespace else ""
    return f"{root}{scope}/{re.sub('y$', 'ie', kind.lower())}s"


def _resource_in(path: str) -> str:
    found = re.match("/(?:api|apis/[^/]+)/[^/]+(?:/namespaces/[^/]+)?/([^/]+)", path)
    return found[1] if found else "discovery"


def _retry_after_s(error: ApiException) -> float:
    text = str((error.headers or {}).get("Retry-After", ""))
    return float(text) if text.isdecimal() else 0.0


def current_namespace() -> str:
    """That of the kubeconfig's context."""
    try:
        return str(config.list_kube_config_contexts()[1]["context"].get("namespace") or "default")
    except config.ConfigException:
        return "default"


def _load_credentials() -> Any:
    configuration = client.Configuration()
    try:
        config.load_incluster_config(configuration)
    except config.ConfigException:
        config.load_kube_config(client_configuration=configuration)
    configuration.retries = 0  # the work queue retries, and a call must end by its deadline
    return client.ApiClient(configuration)


def _message_of(error: ApiException) -> str:
    try:
        return str(json.loads(error.body)["message"])
    except (TypeError, ValueError, KeyError):
        return f"{error.status} {error.reason}"
