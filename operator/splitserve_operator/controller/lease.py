"""A Lease that lets one operator act at a time, even while an upgrade or an eviction overlaps two."""

import time
from datetime import UTC, datetime

from splitserve_operator.controller.api import REQUEST_TIMEOUT_S, Api
from splitserve_operator.manifests import Manifest, dig

LEASE_NAME = "splitserve-operator"
DURATION_S = 30
RENEW_PERIOD_S = 3
# The holder stops this long after it last renewed, so that its final request has ended before another takes over.
_TENURE_S = DURATION_S - REQUEST_TIMEOUT_S


class Lease:
    """Only durations on this machine's clock count, so the clocks of two nodes need not agree."""

    def __init__(self, api: Api, namespace: str, identity: str) -> None:
        self._api = api
        self._namespace = namespace
        self._identity = identity
        self._held_until_s = 0.0
        self._seen_version = ""
        self._seen_since_s = 0.0

    @property
    def is_held(self) -> bool:
        return time.monotonic() < self._held_until_s

    def claim(self) -> None:
        """Renew the Lease, or take it if it is free or its holder has gone quiet."""
        started_s = time.monotonic()
        lease = self._api.get("Lease", self._namespace, LEASE_NAME)
        if lease is None:
            metadata = {"name": LEASE_NAME, "namespace": self._namespace}
            header = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata}
            self._api.create(header | {"spec": self._spec()})
        elif self._is_free(lease):
            self._api.replace(lease | {"spec": self._spec()})
        else:
            self._held_until_s = 0.0
            return
        self._held_until_s = started_s + _TENURE_S

    def release(self) -> None:
        """Spare the successor the wait."""
        self._held_until_s = 0.0
        lease = self._api.get("Lease", self._namespace, LEASE_NAME)
        if lease and dig(lease, "spec", "holderIdentity") == self._identity:
            self._api.replace(lease | {"spec": {}})

    def _is_free(self, lease: Manifest) -> bool:
        if lease["metadata"]["resourceVersion"] != self._seen_version:
            self._seen_version, self._seen_since_s = lease["metadata"]["resourceVersion"], time.monotonic()
        has_lapsed = time.monotonic() - self._seen_since_s > DURATION_S
        return has_lapsed or dig(lease, "spec", "holderIdentity", default="") in ("", self._identity)

    def _spec(self) -> Manifest:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        return {"holderIdentity": self._identity, "leaseDurationSeconds": DURATION_S, "renewTime": now}
