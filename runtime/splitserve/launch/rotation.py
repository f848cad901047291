"""Values from files that are replaced while a server runs, as those of a mounted Secret are."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Generic, TypeVar

from splitserve.errors import StartupError

logger = logging.getLogger(__name__)

Value = TypeVar("Value")


class Rotating(Generic[Value]):
    """Calling it gives the last good value. `load` raises `StartupError` for files that are not good."""

    def __init__(self, paths: Sequence[str], load: Callable[[], Value]) -> None:
        self._paths = paths
        self._load = load
        self._seen = self._judged = self._contents()
        self._value = load()

    def __call__(self) -> Value:
        return self._value

    def refresh(self) -> None:
        """A change counts once two calls in a row have seen it: a file may be half written, or ahead of its twin."""
        before, self._seen = self._seen, self._contents()
        if self._seen != before or self._seen == self._judged:
            return
        try:
            value = self._load()
        except StartupError as error:
            if self._settle():
                logger.warning("%s; the last good content stays in use", error)
            return
        if self._settle():
            self._value = value
            logger.info("Reloaded %s", " and ".join(self._paths))

    def _settle(self) -> bool:
        """Whether what was loaded is what was seen, which is then not judged again."""
        if self._contents() != self._seen:
            return False
        self._judged = self._seen
        return True

    def _contents(self) -> list[bytes | None]:
        return [_content(path) for path in self._paths]


def _content(path: str) -> bytes | None:
    try:
        return Path(path).read_bytes()
    except OSError:
        return None
