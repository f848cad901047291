"""Records as files in a folder, which any number of engines may share without a lock."""

import contextlib
import errno
import os
import secrets
import shutil
import threading
import time
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path

from splitserve.errors import StartupError
from splitserve.transfer.tiers.blocks import Key
from splitserve.transfer.tiers.stores import FORMAT_VERSION

SLACK = 0.1  # of the cap: what a sweep frees, and how much an engine writes before it looks at what others have
ABANDONED_DRAFT_S = 3600
MAX_DISK_RESERVE_BYTES = 4 * 10**9  # the disk may hold models too


class FileStore:
    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._root = folder / f"v{FORMAT_VERSION}"
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        self._num_free_bytes = 0  # that this engine may write before its next sweep
        try:
            self._root.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StartupError(f"cannot keep KV in {folder}: {error.strerror}; set --hicache-storage-dir") from None

    def count_present(self, keys: Sequence[Key]) -> int:
        paths = list(takewhile(Path.exists, map(self._path_of, keys)))
        for path in reversed(paths):
            with contextlib.suppress(OSError):  # it has just gone, or the volume is read-only
                os.utime(path)
        return len(paths)

    def get(self, key: Key, pieces: Sequence[memoryview]) -> int | None:
        try:
            with self._path_of(key).open("rb") as file:
                num_bytes = os.fstat(file.fileno()).st_size
                return sum(map(file.readinto, pieces)) if num_bytes == sum(map(len, pieces)) else num_bytes
        except FileNotFoundError:
            return None

    def put(self, key: Key, pieces: Sequence[memoryview]) -> None:
        """With no fsync: what a crash leaves fails its checksum."""
        self._make_room(sum(map(len, pieces)))
        path = self._path_of(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{secrets.token_hex(8)}.draft")
        try:
            with draft.open("xb") as file:
                file.writelines(pieces)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    def remove(self, key: Key) -> None:
        self._path_of(key).unlink(missing_ok=True)

    def clear(self) -> None:
        for path, _ in self._scan("kv"):
            path.unlink(missing_ok=True)

    def _path_of(self, key: Key) -> Path:
        return self._root / key[:1].hex() / f"{key.hex()}.kv"

    def _make_room(self, num_bytes: int) -> None:
        with self._lock:
            if self._num_free_bytes < num_bytes:
                self._num_free_bytes = self._sweep(num_bytes)
            self._num_free_bytes -= num_bytes

    def _sweep(self, min_free_bytes: int) -> int:
        """Returns how many bytes may be written before the next."""
        for path, status in self._scan("draft"):
            if status.st_mtime < time.time() - ABANDONED_DRAFT_S:
                path.unlink(missing_ok=True)
        files, disk = sorted(self._scan("kv"), key=lambda found: -found[1].st_mtime_ns), shutil.disk_usage(self._root)
        spare_bytes = disk.free - min(disk.total // 10, MAX_DISK_RESERVE_BYTES)
        max_bytes = min(self._max_bytes, sum(status.st_size for _, status in files) + spare_bytes)
        if max_bytes < min_free_bytes:
            raise OSError(errno.ENOSPC, f"neither the disk nor max_size_gb has room for {min_free_bytes} bytes")
        num_free_bytes = max(int(SLACK * max_bytes), min_free_bytes)
        for path, status in files:
            max_bytes -= status.st_size
            if max_bytes < num_free_bytes:
                path.unlink(missing_ok=True)
        return num_free_bytes

    def _scan(self, suffix: str) -> Iterator[tuple[Path, os.stat_result]]:
        for path in self._root.glob(f"[0-9a-f][0-9a-f]/*.{suffix}"):
            with contextlib.suppress(FileNotFoundError):  # another engine was faster
                yield path, path.stat()
