"""The form of a process's log lines. A line about one request passes its client's id as `extra={"rid": ...}`."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from splitserve.options import LogOptions


def json_line(record: Mapping[str, Any]) -> str:
    """All in ASCII: no text of a client's can end the line, steer a terminal or be lost to an encoding."""
    return json.dumps(record, separators=(",", ":")).replace("\x7f", "\\u007f")


@dataclass(frozen=True)
class Details:
    """The one argument of a line like "request %s". In a line of JSON it stays an object, under that word."""

    values: Mapping[str, Any]

    def __str__(self) -> str:
        return json_line(self.values)


class JsonFormatter(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__()
        self._process = process

    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, Any] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "process": self._process,
            "logger": record.name,
        }
        if rid := getattr(record, "rid", None):
            line["rid"] = rid
        match record.args:
            case (Details(values),):
                word = record.msg.removesuffix(" %s")
                line |= {"message": word, word: values}
            case _:
                line["message"] = record.getMessage()
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json_line(line)


def configure_logging(options: LogOptions, process: str = "frontend") -> None:
    handler = logging.StreamHandler()
    if options.log_format == "json":
        handler.setFormatter(JsonFormatter(process))
        logging.captureWarnings(True)
    logging.basicConfig(format=f"%(asctime)s %(levelname)s {process}: %(message)s", handlers=[handler])
    logging.getLogger("splitserve").setLevel(options.log_level.upper())
