"""Files of JSON lines. They hold what clients wrote, so only their owner may read them."""

import os
import secrets
import tempfile
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from splitserve.logs import json_line


def check_folder(folder: str) -> None:
    """Make it, and raise `OSError` or `ValueError` unless files can be written there."""
    Path(folder).mkdir(mode=0o700, parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()


def new_path(folder: str, kind: str) -> Path:
    """Names sort by age, and several servers may share a folder."""
    seconds, nanoseconds = divmod(time.time_ns(), 10**9)
    moment = time.strftime("%Y%m%dT%H%M%S", time.gmtime(seconds))
    return Path(folder) / f"{kind}-{moment}.{nanoseconds:09}Z-{secrets.token_hex(4)}.jsonl"


def append(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(path, "a", encoding="ascii", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.writelines(json_line(record) + "\n" for record in records)


class RollingFile:
    """Each record is on disk at once. After `max_records`, or a failed write, a new file begins."""

    def __init__(self, folder: str, max_records: int) -> None:
        self._folder = folder
        self._max_records = max_records
        self._path = Path()
        self._num_free = 0

    def write(self, record: Mapping[str, Any]) -> None:
        if not self._num_free:
            self._path, self._num_free = new_path(self._folder, "requests"), self._max_records
        num_free, self._num_free = self._num_free, 0
        append(self._path, [record])
        self._num_free = num_free - 1
