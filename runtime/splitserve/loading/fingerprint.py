"""Identifies files by their content, never by their name."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import platformdirs
import xxhash

CHUNK_BYTES = 64 << 20
MAX_HASHING_THREADS = 8
MAX_LINKS = 8
DIGEST = re.compile(r"[0-9a-f]{32}")
HUB_DIGEST = re.compile(r"[0-9a-f]{64}")


def fingerprint(parts: Iterable[str]) -> str:
    return xxhash.xxh3_128_hexdigest("\0".join(parts).encode())


def small_file_digest(path: Path) -> str:
    return xxhash.xxh3_128_hexdigest(path.read_bytes())


def weight_file_digests(files: Sequence[Path]) -> list[str]:
    with ThreadPoolExecutor(min(MAX_HASHING_THREADS, os.cpu_count() or 1)) as threads:
        return [_hub_digest(path) or _weight_file_digest(path.resolve(), threads) for path in files]


def _hub_digest(path: Path) -> str | None:
    """The hub's cache names a large file by its SHA-256. That may be a link again, into a store with other names."""
    for _ in range(MAX_LINKS):
        if path.parent.name == "blobs" and HUB_DIGEST.fullmatch(path.name):
            return path.name
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


def _weight_file_digest(path: Path, threads: ThreadPoolExecutor) -> str:
    status = path.stat()
    identity = fingerprint(map(str, (path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)))
    note = platformdirs.user_cache_path("splitserve") / "digests-v1" / identity
    with contextlib.suppress(OSError, ValueError):
        if DIGEST.fullmatch(digest := note.read_text()):
            return digest
    digest = fingerprint(threads.map(lambda start: _chunk_digest(path, start), range(0, status.st_size, CHUNK_BYTES)))
    with contextlib.suppress(OSError):  # without a writable cache, the next start hashes again
        note.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=note.parent, delete=False) as draft:
            draft.write(digest)
        Path(draft.name).replace(note)
    return digest


def _chunk_digest(path: Path, start: int) -> str:
    state, block = xxhash.xxh3_128(), memoryview(bytearray(1 << 20))
    with path.open("rb") as file:
        file.seek(start)
        for _ in range(CHUNK_BYTES // len(block)):
            state.update(block[: file.readinto(block)])
    return state.hexdigest()
