"""Asks each service's routers for their reports, beside the work queue, so that a silent router delays nothing."""

import asyncio
import dataclasses
from collections.abc import Callable, Sequence
from datetime import UTC, datetime

import aiohttp
import msgspec

from splitserve.protocol.report import REPORT_PATH, RouterReport
from splitserve.protocol.service import ROLE_LABEL
from splitserve_operator.controller.queue import Key
from splitserve_operator.manifests import Manifest, dig, is_terminating, label_of, seconds_since
from splitserve_operator.objects.router import ROUTER
from splitserve_operator.objects.template import HTTP_PORT
from splitserve_operator.planning.reports import DemandLog, Reports

CLOSE_PERIOD_S = 2.0
TIMEOUT_S = 5.0
MAX_REPORT_BYTES = 2**16
MAX_ROUTERS = 1000


def report_urls(objects: Sequence[Manifest]) -> list[str]:
    """Also of routers that are on their way out, whose streams still need workers, until they are overdue."""
    urls, now = [], datetime.now(UTC)
    for pod in objects:
        address = dig(pod, "status", "podIP") if dig(pod, "status", "phase") == "Running" else None
        if (
            pod["kind"] == "Pod"
            and label_of(pod, ROLE_LABEL) == ROUTER
            and address
            and not pod["spec"].get("hostNetwork")
            and not (is_terminating(pod) and seconds_since(pod["metadata"]["deletionTimestamp"], now) > 0)
        ):
            scheme = dig(pod["spec"]["containers"][0], "readinessProbe", "httpGet", "scheme", default="HTTP").lower()
            urls.append(f"{scheme}://{f'[{address}]' if ':' in address else address}:{HTTP_PORT}{REPORT_PATH}")
    return sorted(urls)[:MAX_ROUTERS]


@dataclasses.dataclass
class _Polling:
    urls: list[str]
    period_s: float
    task: asyncio.Task[None] | None = None
    reports: Reports = dataclasses.field(default_factory=Reports)
    log: DemandLog = dataclasses.field(default_factory=DemandLog)


class Poller:
    def __init__(self, session: aiohttp.ClientSession, on_news: Callable[[Key], None], resting_period_s: float) -> None:
        self._session = session
        self._on_news = on_news
        self._resting_period_s = resting_period_s
        self._pollings: dict[Key, _Polling] = {}

    def reports(self, key: Key) -> Reports:
        return self._pollings[key].reports if key in self._pollings else Reports()

    def follow(self, key: Key, urls: list[str], *, closely: bool) -> None:
        period_s = CLOSE_PERIOD_S if closely else self._resting_period_s
        old = self._pollings.pop(key, None)
        if old and (old.urls, old.period_s) == (urls, period_s):
            self._pollings[key] = old
            return
        if old and old.task:
            old.task.cancel()
        if urls:
            # What was heard at the resting pace is too old to act on.
            is_continued = old is not None and old.period_s == period_s
            polling = dataclasses.replace(old, urls=urls) if old and is_continued else _Polling(urls, period_s)
            polling.task = asyncio.create_task(self._poll(key, polling))
            self._pollings[key] = polling

    def close(self) -> None:
        for key in list(self._pollings):
            self.follow(key, [], closely=False)

    async def _poll(self, key: Key, polling: _Polling) -> None:
        while True:
            answers = await asyncio.gather(*map(self._fetch, polling.urls))
            latest = [answer for answer in answers if isinstance(answer, RouterReport)]
            if polling.period_s == CLOSE_PERIOD_S:
                polling.log.add(datetime.now(UTC), latest)
            failure = next((answer for answer in answers if isinstance(answer, str)), None)
            before = polling.reports
            failing_since = (before.failing_since or datetime.now(UTC)) if failure else None
            polling.reports = Reports(latest, failure, tuple(polling.log.demands), failing_since)
            if _gist(before) != _gist(polling.reports):
                self._on_news(key)
            await asyncio.sleep(polling.period_s)

    async def _fetch(self, url: str) -> RouterReport | str:
        """As the kubelet does with a probe, this sends no secret and checks no certificate."""
        try:
            async with asyncio.timeout(TIMEOUT_S), self._session.get(url, ssl=False, allow_redirects=False) as response:
                if response.status != 200 or not 0 < (response.content_length or 0) <= MAX_REPORT_BYTES:
                    return f"{url} gave status {response.status} and no report"
                return msgspec.json.decode(await response.read(), type=RouterReport)
        except (aiohttp.ClientError, OSError):  # which a timeout is too
            return f"{url} does not answer"
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return f"{url} gave a report that cannot be read"


def _gist(reports: Reports) -> object:
    """What should not wait for the next regular look."""
    return reports.failure, [
        (each.probes, each.round, each.quiet_s == 0, each.transports, each.adapter_problems) for each in reports.latest
    ]
