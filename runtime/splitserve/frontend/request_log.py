"""Logs and dumps of the requests that a frontend's own clients send."""

import asyncio
import dataclasses
import logging
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from splitserve.errors import OptionError
from splitserve.frontend import dump_files
from splitserve.frontend.answer import Answer
from splitserve.frontend.errors import BadRequestError
from splitserve.frontend.log_writer import LogWriter
from splitserve.frontend.request_records import Record, abridged, dump_record, end_record, estimate_bytes, start_record
from splitserve.logs import Details
from splitserve.options import RequestLogOptions
from splitserve.options.values import flag_of, option_value

logger = logging.getLogger(__name__)
# Whoever asks for these lines gets them, whatever --log-level says.
lines = logging.getLogger("splitserve.requests")
lines.setLevel(logging.INFO)

RECENT_S = 300.0
MAX_RECENT_BYTES = 64 * 2**20
FOLDER_CHECK_TIMEOUT_S = 10.0
FOLDERS = ("dump_requests_folder", "crash_dump_folder")


class _Ended(NamedTuple):
    at: float
    record: Record
    num_bytes: int


class RequestLog(Collector):
    """The event loop only gathers references. Encoding and writing are the writer's."""

    def __init__(self, options: RequestLogOptions) -> None:
        """Raises `OptionError` for a folder that cannot be written to."""
        _check_folders(vars(options))
        self._writer = LogWriter()
        self._recent: deque[_Ended] = deque()
        self._num_recent_bytes = 0
        self._adopt(options)

    async def configure(self, values: Mapping[str, Any]) -> None:
        """Change all the settings in `values`, or none. An empty folder turns its dumps off."""
        try:
            changes = {
                field.name: option_value(field, None if field.name in FOLDERS and value == "" else value)
                for field in dataclasses.fields(RequestLogOptions)
                if (value := values.get(field.name)) is not None
            }
            async with asyncio.timeout(FOLDER_CHECK_TIMEOUT_S):
                await asyncio.to_thread(_check_folders, changes)
        except OptionError as error:
            flag, _, problem = str(error).partition(": ")
            raise BadRequestError(flag.removeprefix("--").replace("-", "_"), problem[:400]) from None
        except TimeoutError:
            raise BadRequestError(None, f"a folder did not answer in {FOLDER_CHECK_TIMEOUT_S:g} s") from None
        self._adopt(dataclasses.replace(self.options, **changes))

    def on_start(self, first_sample: Answer) -> None:
        if self.options.log_requests and not first_sample.query.serving.no_logs:
            self._log(start_record(first_sample, self.options.log_requests_level), first_sample)

    def on_end(self, answer: Answer) -> None:
        options = self.options
        if answer.query.serving.no_logs:
            return
        if options.log_requests:
            self._log(end_record(answer, options.log_requests_level), answer)
        if self._dump is None and options.crash_dump_folder is None:
            return
        ended = _Ended(time.monotonic(), dump_record(answer), estimate_bytes(answer))
        if self._dump is not None:
            self._writer.submit(partial(self._dump.write, ended.record), ended.num_bytes)
        if options.crash_dump_folder is not None:
            self._recent.append(ended)
            self._num_recent_bytes += ended.num_bytes
            self._forget_old()

    def on_crash(self, reason: str, open_answers: Iterable[Answer]) -> None:
        if self.options.crash_dump_folder is None:
            return
        self._forget_old()
        answers = [answer for answer in open_answers if not answer.query.serving.no_logs]
        records = [ended.record for ended in self._recent] + [dump_record(answer, is_open=True) for answer in answers]
        if not records:
            return
        path = dump_files.new_path(self.options.crash_dump_folder, "crash")
        write = partial(dump_files.append, path, (record | {"crash": reason} for record in records))
        self._writer.submit(write, self._num_recent_bytes + sum(map(estimate_bytes, answers)))
        logger.warning("Writing %d open and %d recent requests to %s", len(answers), len(self._recent), path)

    def close(self) -> None:
        """Blocks while the backlog is written."""
        self._writer.close()

    def collect(self) -> Iterator[Metric]:
        description = "Log lines and dump records that could not be written."
        yield CounterMetricFamily("splitserve:lost_request_records", description, self._writer.num_lost)

    def _adopt(self, options: RequestLogOptions) -> None:
        self.options = options
        folder = options.dump_requests_folder
        self._dump = None if folder is None else dump_files.RollingFile(folder, options.dump_requests_threshold)
        if options.crash_dump_folder is None:
            self._recent.clear()
            self._num_recent_bytes = 0

    def _log(self, record: Record, answer: Answer) -> None:
        is_whole = self.options.log_requests_level == 3
        self._writer.submit(partial(_write_line, record, is_whole=is_whole), estimate_bytes(answer))

    def _forget_old(self) -> None:
        recent, horizon = self._recent, time.monotonic() - RECENT_S
        while recent and (recent[0].at < horizon or self._num_recent_bytes > MAX_RECENT_BYTES):
            self._num_recent_bytes -= recent.popleft().num_bytes


def _write_line(record: Record, *, is_whole: bool) -> None:
    if not lines.hasHandlers():  # in a program that has not set logging up
        lines.addHandler(logging.StreamHandler())
    lines.info("request %s", Details(record if is_whole else abridged(record)), extra={"rid": record["rid"]})


def _check_folders(settings: Mapping[str, Any]) -> None:
    for name in FOLDERS:
        if (folder := settings.get(name)) is not None:
            try:
                dump_files.check_folder(folder)
            except (OSError, ValueError) as error:
                problem = getattr(error, "strerror", error)
                raise OptionError(f"{flag_of(name)}: cannot write to {folder[:200]!r}: {problem}") from None
