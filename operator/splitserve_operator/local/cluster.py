"""As much of an API server as a plan needs, in memory, for one service."""

import copy
import itertools
from datetime import datetime

from splitserve.protocol.service import ROLE_LABEL
from splitserve_operator.manifests import CONTAINER, Manifest, dig, is_owned_by, label_of, name_of, timestamp
from splitserve_operator.objects.resolver import RESOLVER
from splitserve_operator.planning.actions import Action, Apply, Create, Delete, Scale, SetStatus
from splitserve_operator.planning.observed import Observed
from splitserve_operator.planning.plan import plan
from splitserve_operator.settings import Settings

_MAX_STEPS = 30


class MemoryCluster:
    def __init__(self, resource: Manifest, settings: Settings, entropy: bytes) -> None:
        self.settings = settings
        self._entropy = entropy
        self._serial_numbers = itertools.count(1)
        namespace = dig(resource, "metadata", "namespace", default="default")
        metadata = {"name": name_of(resource), "namespace": namespace, "uid": "0", "generation": 1}
        self.resource = resource | {"metadata": metadata, "status": {}}
        self.resource["spec"] = resource["spec"] | {"paused": False}  # there is nothing yet that a pause could keep
        self.objects: dict[tuple[str, str], Manifest] = {}

    def of_kind(self, kind: str) -> list[Manifest]:
        return [manifest for manifest in self.objects.values() if manifest["kind"] == kind]

    def settle(self, now: datetime) -> None:
        """Run the plan until it has nothing more to do."""
        for _ in range(_MAX_STEPS):
            status = self.resource["status"]
            if not self.step(now) and self.resource["status"] == status:
                return
        raise RuntimeError(f"the plan still had actions after {_MAX_STEPS} steps")

    def observe(self, now: datetime) -> Observed:
        return Observed(list(self.objects.values()), now, self._entropy)

    def step(self, now: datetime) -> list[Action]:
        step = plan(self.resource, self.observe(now), self.settings)
        for action in step.actions:
            self.perform(action, now)
        self.resource["status"] = step.status
        return step.actions

    def perform(self, action: Action, now: datetime) -> None:
        key = action.manifest["kind"], name_of(action.manifest)
        match action:
            case Create(manifest) | Apply(manifest):
                self.objects[key] = self._stored(manifest, self.objects.get(key), now)
                if label_of(manifest, ROLE_LABEL) == RESOLVER:
                    self.resolve(self.objects[key])
            case Scale(manifest, replicas):
                self.objects[key] = self._stored(
                    manifest | {"spec": manifest["spec"] | {"replicas": replicas}}, manifest, now
                )
            case SetStatus(_, status):
                self.objects[key]["status"] = status
            case Delete(manifest):
                del self.objects[key]
                for child in [each for each in self.objects.values() if is_owned_by(each, manifest)]:
                    self.perform(Delete(child), now)

    def resolve(self, pod: Manifest) -> None:
        """With no hub to ask, a branch stands for itself."""
        *_, revision, _ = pod["spec"]["containers"][0]["args"]
        state = {"terminated": {"exitCode": 0, "message": revision.replace("$$", "$")}}
        pod["status"] = {"phase": "Succeeded", "containerStatuses": [{"name": CONTAINER, "state": state}]}

    def _stored(self, manifest: Manifest, existing: Manifest | None, now: datetime) -> Manifest:
        stored, number = copy.deepcopy(manifest), str(next(self._serial_numbers))
        previous = existing or {"metadata": {"uid": number, "creationTimestamp": timestamp(now), "generation": 0}}
        stored["metadata"] |= {
            "uid": previous["metadata"]["uid"],
            "creationTimestamp": previous["metadata"]["creationTimestamp"],
            "generation": previous["metadata"]["generation"] + 1,
            "resourceVersion": number,
        }
        return stored | {"status": previous.get("status", {})}
