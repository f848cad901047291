"""Tells how far a long piece of work has come: with a bar on a terminal, and elsewhere with a line now and then."""

import contextlib
import functools
import logging
import os
import threading
import time
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, TypeVar

import msgspec

if TYPE_CHECKING:
    from splitserve.progress_bars import Bars

logger = logging.getLogger(__name__)

BAR_INTERVAL_S = 0.25
LINE_INTERVAL_S = 10.0
# A parent that owns the terminal sets this variable, and draws the readings that come as marked lines of stderr.
RELAY_VARIABLE = "SPLITSERVE_RELAY_PROGRESS"
RELAY_MARK = "\x1eprogress "

Item = TypeVar("Item")


class Reading(msgspec.Struct, frozen=True):
    title: str
    done: int
    total: int | None
    in_bytes: bool
    elapsed_s: float
    is_last: bool = False

    @property
    def text(self) -> str:
        show = format_bytes if self.in_bytes else "{:,}".format
        if self.total:
            return f"{show(self.done)} of {show(self.total)} ({self.done / self.total:.0%}), {self.elapsed_s:.0f} s"
        return f"{show(self.done)}, {self.elapsed_s:.0f} s" if self.done else f"{self.elapsed_s:.0f} s"


class Stage:
    """Any thread may advance it."""

    def __init__(self, title: str, total: int | None, in_bytes: bool) -> None:
        self.total = total
        self._title = title
        self._in_bytes = in_bytes
        self._done = 0
        self._lock = threading.Lock()
        self._start_s = time.monotonic()

    def advance(self, amount: int = 1) -> None:
        with self._lock:
            self._done += amount

    def read(self, *, is_last: bool = False) -> Reading:
        return Reading(self._title, self._done, self.total, self._in_bytes, time.monotonic() - self._start_s, is_last)


@contextlib.contextmanager
def stage(title: str, total: int | None = None, *, in_bytes: bool = False) -> Iterator[Stage]:
    """A thread of its own reports on the block, so work that is stuck shows as that."""
    current, has_ended = Stage(title, total, in_bytes), threading.Event()
    show, interval_s = _display()

    def report() -> None:
        with contextlib.suppress(OSError):  # the work goes on if nobody reads
            while not has_ended.wait(interval_s):
                show(current.read())
            show(current.read(is_last=True))

    reporter = threading.Thread(target=report, name="progress", daemon=True)
    reporter.start()
    try:
        yield current
    finally:
        has_ended.set()
        reporter.join()
    last = current.read()
    logger.info("%s took %.1f s%s", title, last.elapsed_s, f", for {format_bytes(last.done)}" if in_bytes else "")


def tracked(title: str, items: Collection[Item]) -> Iterator[Item]:
    """A loop as a stage."""
    with stage(title, len(items)) as current:
        for item in items:
            yield item
            current.advance()


def format_bytes(num_bytes: int) -> str:
    if abs(num_bytes) >= 2**30:
        return f"{num_bytes / 2**30:.2f} GiB"
    return f"{num_bytes / 2**20:.1f} MiB" if abs(num_bytes) >= 2**20 else f"{num_bytes / 2**10:.0f} KiB"


def has_terminal() -> bool:
    return os.isatty(2) and os.environ.get("TERM") != "dumb"


def erase_bar() -> None:
    """For a process that shares the terminal with one that draws, before it prints. The bar comes back below."""
    if has_terminal():
        os.write(2, b"\r\x1b[K")


@functools.cache
def terminal_bars() -> "Bars":
    from splitserve.progress_bars import Bars  # a pod never needs rich

    return Bars()


def take_relayed(line: str) -> tuple[str, Reading | None]:
    """What else a child's line holds, and its reading. A reading may cut into what another thread was writing."""
    text, _, encoded = line.partition(RELAY_MARK)
    try:
        return text, msgspec.json.decode(encoded, type=Reading)
    except msgspec.DecodeError:
        return line, None


def _display() -> tuple[Callable[[Reading], None], float]:
    if os.environ.get(RELAY_VARIABLE):
        return _relay, BAR_INTERVAL_S
    return (terminal_bars().show, BAR_INTERVAL_S) if has_terminal() else (_log, LINE_INTERVAL_S)


def _relay(reading: Reading) -> None:
    os.write(2, RELAY_MARK.encode() + msgspec.json.encode(reading) + b"\n")


def _log(reading: Reading) -> None:
    if not reading.is_last:
        logger.info("%s: %s", reading.title, reading.text)
