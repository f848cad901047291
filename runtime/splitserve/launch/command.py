"""What the runtime's commands do alike as processes: wrong flags, printed lines, early signals and the exit status."""

import argparse
import os
import signal
import sys
from collections.abc import Callable
from typing import NoReturn, TextIO

from splitserve.errors import OptionError, StartupError


class FlagParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{message}; see --help")


def write_line(line: str, stream: TextIO) -> None:
    """In one write. Unbuffered, `print` makes two, and an engine's log line can come between them."""
    stream.write(line + "\n")
    stream.flush()


def run_command(name: str, command: Callable[[], None]) -> int:
    # Until the server takes signals over, there is nothing to drain.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        command()
    except StartupError as error:
        write_line(f"{name}: {error}", sys.stderr)
        return 2 if isinstance(error, OptionError) else 1
    except KeyboardInterrupt:
        pass
    return 0


def hide_torch() -> None:
    """Make transformers load tokenizers without torch, which halves its time and memory.

    It changes the whole process, so it is for our own commands and never for a user's program.
    """
    if "torch" not in sys.modules:
        sys.modules["torch"] = None  # type: ignore[assignment]
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
