"""`splitserve train-draft`."""

import logging
from collections.abc import Sequence
from typing import TextIO

from splitserve.errors import StartupError
from splitserve.launch.command import FlagParser, run_command
from splitserve.options.parsing import add_flags, from_namespace
from splitserve.progress import erase_bar
from splitserve.training.options import TrainOptions


def main(argv: Sequence[str]) -> int:
    return run_command("splitserve train-draft", lambda: _train_draft(argv))


def _train_draft(argv: Sequence[str]) -> None:
    description = "Train an EAGLE-3 draft head for a model, from chats or text."
    parser = FlagParser(prog="splitserve train-draft", description=description, allow_abbrev=False)
    add_flags(parser, TrainOptions)
    options = from_namespace(TrainOptions, parser.parse_args(argv))
    _log_progress()
    try:
        from splitserve.training.pipeline import train  # slow to import

        train(options)
    except KeyboardInterrupt:
        raise StartupError("interrupted, so no head was written") from None
    print(f"Wrote {options.head.output}. Serve the model with it as --speculative-draft-model-path.")


class _AboveTheBar(logging.StreamHandler[TextIO]):
    def emit(self, record: logging.LogRecord) -> None:
        erase_bar()
        super().emit(record)


def _log_progress() -> None:
    logging.basicConfig(format="%(message)s", handlers=[_AboveTheBar()])
    logging.getLogger("splitserve").setLevel(logging.INFO)
