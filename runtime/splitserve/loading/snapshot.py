"""One version of a remote model, in a cache that many machines may share.

A model's folder is laid out as the Hugging Face cache's are: `snapshots/VERSION/FILE`, where a file appears only once
it is whole, and `refs/REF`, which names the version to use while the server is away.
"""

import contextlib
import errno
import json
import logging
import uuid
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from splitserve.credentials import hide_credentials
from splitserve.errors import StartupError
from splitserve.loading.fill_lock import fill_lock
from splitserve.progress import Stage, stage

logger = logging.getLogger(__name__)

LISTINGS_FOLDER = "splitserve-listings-v1"
LOCK_FILE = "splitserve.lock"
WEIGHT_SUFFIXES = (".safetensors", ".gguf")


class UnreachableError(StartupError):
    """The server gave no verdict on the model, so a cached copy may stand in."""

    def __init__(self, message: str) -> None:
        super().__init__(hide_credentials(message))


class Remote(Protocol):
    """Where a model comes from. Its methods let `OSError` through only for the local disk."""

    name: str
    root: Path  # its folder in the cache
    ref: str
    pinned_version: str | None  # a version that is known without asking

    def list_files(self) -> tuple[str, list[str]]:
        """The current version, and the names of its files."""

    def download(self, version: str, folder: Path, file_names: Sequence[str], progress: Stage) -> None:
        """Sets the total of `progress`, and advances it, in bytes."""

    def remove_drafts(self) -> None:
        """Free the space that killed downloads took. Called only under the lock."""


@dataclass(frozen=True)
class Snapshot:
    remote: Remote
    version: str
    file_names: list[str] | None  # None: another program filled the cache, and the server cannot be asked
    outage: UnreachableError | None = None

    @classmethod
    def find(cls, remote: Remote) -> "Snapshot":
        """Writes nothing, and asks the server nothing about a pinned version that was fetched before."""
        if remote.pinned_version and (file_names := _read_listing(remote, remote.pinned_version)) is not None:
            return cls(remote, remote.pinned_version, file_names)
        try:
            return cls(remote, *remote.list_files())
        except UnreachableError as outage:
            version = remote.pinned_version or _read_ref(remote)
            if version is None or not _folder(remote, version).is_dir():
                raise
            logger.warning("Using the cached version %s: %s", version, outage)
            return cls(remote, version, _read_listing(remote, version), outage)

    @property
    def folder(self) -> Path:
        return _folder(self.remote, self.version)

    def fetch(self, wanted: Collection[str]) -> None:
        """Those of the files that the model has. If they are all cached, a read-only cache will do."""
        try:
            if self._missing(wanted):
                self._fill(wanted)
        except OSError as error:
            remedy = "free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "mend that"
            raise StartupError(
                f"cannot store {self.remote.name} in {self.remote.root.parent}: {error.strerror or error}; "
                f"{remedy}, or choose another --download-dir"
            ) from None
        self._note_listing()
        # A copy with weights stays the fallback until this one has its own.
        fallback = _read_ref(self.remote)
        if _has_weights(wanted) or fallback is None or not _has_weights(_cached_files(self.remote, fallback)):
            self.remember()

    def remember(self) -> None:
        """Make this the version to use while the server is away."""
        if self.remote.pinned_version is None and self.outage is None and _read_ref(self.remote) != self.version:
            with contextlib.suppress(OSError):  # the cache may be read-only
                write_whole(self.remote.root / "refs" / self.remote.ref, self.version)

    def _missing(self, wanted: Collection[str]) -> list[str]:
        return [name for name in self.file_names or () if name in wanted and not (self.folder / name).is_file()]

    def _fill(self, wanted: Collection[str]) -> None:
        if self.outage is not None:
            raise StartupError(f"{self.outage}; the cached copy lacks {self._missing(wanted)[0]}")
        self.remote.root.mkdir(parents=True, exist_ok=True)
        with fill_lock(self.remote.root / LOCK_FILE) as is_locked:
            if is_locked:
                self.remote.remove_drafts()
            self._note_listing()  # first, or a part of the files could later pass for all of them
            if missing := self._missing(wanted):
                self.folder.mkdir(parents=True, exist_ok=True)
                what = "the weights" if _has_weights(missing) else "the settings"
                logger.info("Fetching %s of %s into %s", what, self.remote.name, self.remote.root)
                with stage(f"Downloading {what}", in_bytes=True) as progress:
                    self.remote.download(self.version, self.folder, missing, progress)

    def _note_listing(self) -> None:
        if self.file_names is not None and _read_listing(self.remote, self.version) is None:
            with contextlib.suppress(OSError):  # the cache may be read-only
                write_whole(_listing_path(self.remote, self.version), json.dumps(self.file_names))


def _folder(remote: Remote, version: str) -> Path:
    return remote.root / "snapshots" / version


def _cached_files(remote: Remote, version: str) -> list[str]:
    return [path.name for path in _folder(remote, version).rglob("*")]


def _has_weights(file_names: Collection[str]) -> bool:
    return any(name.endswith(WEIGHT_SUFFIXES) for name in file_names)


def _listing_path(remote: Remote, version: str) -> Path:
    return remote.root / LISTINGS_FOLDER / f"{version}.json"


def _read_listing(remote: Remote, version: str) -> list[str] | None:
    try:
        return list(json.loads(_listing_path(remote, version).read_bytes()))
    except (OSError, ValueError):
        return None


def _read_ref(remote: Remote) -> str | None:
    try:
        return (remote.root / "refs" / remote.ref).read_text().strip() or None
    except (OSError, ValueError):
        return None


def write_whole(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
