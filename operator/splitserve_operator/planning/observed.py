"""All that a plan knows about the world."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from splitserve_operator.manifests import Manifest, is_owned_by, name_of
from splitserve_operator.planning.reports import Reports


@dataclass(frozen=True)
class Refused:
    """An object that the API server would not take, and why."""

    manifest: Manifest
    message: str


@dataclass(frozen=True)
class Observed:
    objects: Sequence[Manifest]  # those with the service's label, and the Events that explain a pending pod
    now: datetime
    entropy: bytes = field(repr=False)  # for a new Secret
    refused: Sequence[Refused] = ()  # a moment ago, of this same plan's actions
    reports: Reports = field(default_factory=Reports)
    missing_apis: Collection[str] = ()  # of the optional ones

    def of_kind(self, kind: str) -> list[Manifest]:
        return [manifest for manifest in self.objects if manifest["kind"] == kind]

    def children(self, owner: Manifest, kind: str) -> list[Manifest]:
        """Not those of an earlier owner of the same name, which are on their way out."""
        return [manifest for manifest in self.of_kind(kind) if is_owned_by(manifest, owner)]

    def child(self, owner: Manifest, kind: str, name: str) -> Manifest | None:
        return next((manifest for manifest in self.children(owner, kind) if name_of(manifest) == name), None)
