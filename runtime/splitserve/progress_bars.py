"""Progress bars at the foot of the terminal. What is written to `sys.stderr` meanwhile scrolls by above them."""

import threading
from typing import TYPE_CHECKING

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from splitserve.progress import Reading

BAR_WIDTH = 20


class _Console(Console):
    def show_cursor(self, show: bool = True) -> bool:
        """Never hides it, since a process that is killed could not bring it back."""
        return False


class Bars:
    def __init__(self) -> None:
        self._readings: dict[tuple[str, str], Reading] = {}  # by owner and title
        self._live: Live | None = None
        self._lock = threading.Lock()

    def show(self, reading: "Reading", owner: str = "") -> None:
        with self._lock:
            self._readings[owner, reading.title] = reading
            if reading.is_last:
                del self._readings[owner, reading.title]
            self._draw()

    def remove(self, owner: str) -> None:
        with self._lock:
            self._readings = {key: reading for key, reading in self._readings.items() if key[0] != owner}
            self._draw()

    def _draw(self) -> None:
        if not self._readings:
            if self._live is not None:
                self._live.stop()
            self._live = None
            return
        if self._live is None:
            console = _Console(stderr=True, soft_wrap=True)
            self._live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False)
            self._live.start()
        table = Table.grid(padding=(0, 1))
        for (owner, title), reading in sorted(self._readings.items()):
            bar = ProgressBar(reading.total or None, reading.done, BAR_WIDTH)
            table.add_row(Text(owner + title, no_wrap=True), bar, Text(reading.text, no_wrap=True))
        self._live.update(table, refresh=True)
