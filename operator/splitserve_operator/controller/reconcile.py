"""One look at one service: observe, plan, act, report."""

import logging
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

import msgspec

from splitserve.protocol.service import REVISION_LABEL, SERVICE_LABEL
from splitserve_operator.controller.api import Api, ApiError
from splitserve_operator.controller.lease import Lease
from splitserve_operator.controller.observe import has_pod_starting, read_parts
from splitserve_operator.controller.polling import report_urls
from splitserve_operator.controller.queue import Key
from splitserve_operator.manifests import Manifest, condition_of, dig, label_of, name_of
from splitserve_operator.planning.actions import Action, Apply, Create, Delete, Scale, SetStatus
from splitserve_operator.planning.events import event_for
from splitserve_operator.planning.observed import Observed, Refused
from splitserve_operator.planning.plan import Plan, plan
from splitserve_operator.planning.reports import Reports
from splitserve_operator.settings import Settings

logger = logging.getLogger(__name__)

MAX_NEW_PODS = 20  # in one look, after which other services get their turn; the pods' events bring the next
_STALE_STATUSES = (404, 409)
_LASTING_FAULTS = ("failed to create typed patch object", "failed calling webhook")  # though their status is 500


class Refusal(Exception):
    """An action failed in a way that trying again will not mend."""


@dataclass(frozen=True)
class Outcome:
    state: str  # Ready, Reconciling or Stalled
    report_urls: list[str]
    needs_reports: bool

    @classmethod
    def of(cls, step: Plan, objects: list[Manifest]) -> "Outcome":
        states = (each for each in ("Stalled", "Reconciling") if condition_of({"status": step.status}, each))
        return cls(next(states, "Ready"), report_urls(objects), step.needs_reports)


class Reconciler:
    def __init__(self, api: Api, lease: Lease, settings: Settings) -> None:
        self.missing_apis: frozenset[str] = frozenset()
        self._api = api
        self._lease = lease
        self._settings = settings
        self._last_seen: dict[Key, bytes] = {}  # as JSON, which takes a tenth of the memory

    def reconcile(self, key: Key, reports: Reports, *, has_changed: bool) -> Outcome | None:
        """None for a service that is gone.

        When only time has passed, the last look may show that there is nothing to do. All that is done rests on a new
        one, which is no older than this operator's last write, so a plan always sees what the one before it did.
        """
        if (last_seen := self._last_seen.pop(key, None)) and not has_changed:
            resource, *objects = msgspec.json.decode(last_seen)
            step = self._plan(resource, objects, reports)
            if not step.actions and step.status == resource.get("status"):
                self._last_seen[key] = last_seen
                return Outcome.of(step, objects)
        if (resource := self._api.get("InferenceService", key.namespace, key.name)) is None:
            return None
        objects = read_parts(self._api, *key, self.missing_apis)
        step = self._plan(resource, objects, reports)
        if not (step.actions or has_pod_starting(objects)):  # Events explain such a pod, and they are not watched
            self._last_seen[key] = msgspec.json.encode([resource, *objects])
        try:
            if refused := self._perform_all(key, step.actions):
                # Nothing in the cluster records a refusal, so only now can a plan report it and work around it.
                step = self._plan(resource, read_parts(self._api, *key, self.missing_apis), reports, refused)
                self._perform_all(key, step.actions, refused)
        finally:  # an action that keeps failing must not leave a dead service Ready
            if step.status != resource.get("status") and self._perform(key, SetStatus(resource, step.status)):
                self._announce(key, resource, step.status)
        return Outcome.of(step, objects)

    def _plan(
        self, resource: Manifest, objects: list[Manifest], reports: Reports, refused: Sequence[Refused] = ()
    ) -> Plan:
        observed = Observed(objects, datetime.now(UTC), secrets.token_bytes(32), refused, reports, self.missing_apis)
        return plan(resource, observed, self._settings)

    def _announce(self, key: Key, resource: Manifest, status: Manifest) -> None:
        if event := event_for(resource, status, datetime.now(UTC)):
            try:
                self._api.create(event)
            except ApiError as error:  # the status has it too
                logger.warning("%s: cannot record an event: %s", key, error)

    def _perform_all(self, key: Key, actions: list[Action], earlier: Sequence[Refused] = ()) -> list[Refused]:
        refused, num_new_pods = list(earlier), 0
        for action in actions:
            if any(_is_alike(action, each.manifest) for each in refused):
                continue
            num_new_pods += _is_new_pod(action)
            if num_new_pods > MAX_NEW_PODS and _is_new_pod(action):
                continue
            try:
                self._perform(key, action)
            except Refusal as refusal:
                refused.append(Refused(action.manifest, str(refusal)))
        return refused

    def _perform(self, key: Key, action: Action) -> bool:
        """False if the action has been overtaken."""
        what = f"{action.manifest['kind']} {name_of(action.manifest)}"
        is_new = isinstance(action, Create) or (isinstance(action, Apply) and action.cause == "missing")
        if is_new and not self._is_name_free(key, action.manifest):
            return False
        if not self._lease.is_held:
            raise ApiError(0, "this operator no longer holds the Lease")
        try:
            self._send(action)
        except ApiError as error:
            if error.status in _STALE_STATUSES:
                logger.debug("%s: %s changed meanwhile, and its event brings another look", key, what)
                return False
            if error.status in (400, 403, 422) or any(words in str(error) for words in _LASTING_FAULTS):
                raise Refusal(f"Kubernetes refused {what}: {error}") from None
            raise
        logger.info("%s: %s %s", key, type(action).__name__, what)
        return True

    def _is_name_free(self, key: Key, manifest: Manifest) -> bool:
        """False while the garbage collector has yet to remove what an earlier owner of the same name left."""
        existing = self._api.get(manifest["kind"], key.namespace, name_of(manifest))
        if existing and not (
            label_of(existing, SERVICE_LABEL) == key.name and dig(existing, "metadata", "ownerReferences")
        ):
            raise Refusal(
                f"{manifest['kind']} {name_of(manifest)} already exists and is not part of this service; "
                "delete it, or give the service another name"
            )
        return existing is None

    def _send(self, action: Action) -> None:
        match action:
            case Create(manifest):
                self._api.create(manifest)
            case Apply(manifest):
                self._api.apply(manifest)
            case Delete(manifest):
                self._api.delete(manifest)
            case Scale(manifest, replicas):
                self._api.scale(manifest, replicas)
            case SetStatus(manifest, status):
                self._api.replace(manifest | {"status": status}, "status")


def _is_new_pod(action: Action) -> bool:
    return isinstance(action, Create) and action.manifest["kind"] == "Pod"


def _is_alike(action: Action, refused: Manifest) -> bool:
    """What refuses one pod of a revision refuses the others too."""
    if _is_new_pod(action) and refused["kind"] == "Pod":
        return label_of(action.manifest, REVISION_LABEL) == label_of(refused, REVISION_LABEL)
    return action.manifest == refused
