"""What a plan may ask for."""

from dataclasses import dataclass
from typing import Literal

from splitserve_operator.manifests import Manifest


@dataclass(frozen=True)
class Create:
    """Make an object that is never changed afterwards."""

    manifest: Manifest


@dataclass(frozen=True)
class Apply:
    """Make an object match, by server-side apply. A missing one must not take over another's of the same name."""

    manifest: Manifest
    cause: Literal["missing", "outdated", "drifted"]


@dataclass(frozen=True)
class Delete:
    """Delete the very object that was observed, and not a successor of the same name."""

    manifest: Manifest


@dataclass(frozen=True)
class SetStatus:
    manifest: Manifest
    status: Manifest


@dataclass(frozen=True)
class Scale:
    """Set a PodSet's count, unless someone has changed the PodSet since it was observed."""

    manifest: Manifest
    replicas: int


Action = Create | Apply | Delete | SetStatus | Scale
