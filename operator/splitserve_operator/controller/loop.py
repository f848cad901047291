"""What the operator does while it holds the Lease: work the queue, hear the routers, and doubt its watches."""

import asyncio
import logging
from collections.abc import Sequence

import aiohttp

from splitserve.protocol.service import SERVICE_LABEL
from splitserve_operator.controller import metrics
from splitserve_operator.controller.api import Api, ApiError
from splitserve_operator.controller.observe import WATCHED_KINDS, find_missing_apis
from splitserve_operator.controller.polling import Poller
from splitserve_operator.controller.queue import Cause, Key, WorkQueue
from splitserve_operator.controller.reconcile import Reconciler
from splitserve_operator.manifests import name_of

logger = logging.getLogger(__name__)

NUM_WORKERS = 4
# Backoffs, holds and deadlines pass without an event.
RECHECK_S = 5.0
_DISCOVERY_RETRY_S = 1.0


class Controller:
    def __init__(self, api: Api, reconciler: Reconciler, namespaces: Sequence[str], resync_s: float) -> None:
        self.queue = WorkQueue(self._look_at)
        self._api = api
        self._reconciler = reconciler
        self._scopes: Sequence[str | None] = namespaces or [None]
        self._resync_s = resync_s
        self._states: dict[Key, str] = {}
        self._recheck_s: dict[Key, float] = {}  # of the Stalled ones
        # Compressed, a report could be of any size.
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), cookie_jar=aiohttp.DummyCookieJar(), auto_decompress=False
        )
        self._poller = Poller(self._session, lambda key: self.queue.add(key, Cause.TIME), resync_s)
        metrics.QUEUE_LENGTH.set_function(self.queue.__len__)

    async def run(self) -> None:
        try:
            while not (await self._discover() and await self._catch_up()):  # noqa: ASYNC110
                await asyncio.sleep(_DISCOVERY_RETRY_S)
            await asyncio.gather(self._resync(), *(self.queue.work() for _ in range(NUM_WORKERS)))
        finally:
            self._poller.close()

    async def aclose(self) -> None:
        await self._session.close()

    async def _look_at(self, key: Key, cause: Cause) -> float | None:
        reports = self._poller.reports(key)
        outcome = await asyncio.to_thread(self._reconciler.reconcile, key, reports, has_changed=cause > Cause.TIME)
        recheck_s = self._recheck_s.pop(key, RECHECK_S)
        if state := self._states.pop(key, None):
            metrics.SERVICES.labels(state).dec()
        if outcome is None:
            self._poller.follow(key, [], closely=False)
            return None
        self._states[key] = outcome.state
        metrics.SERVICES.labels(outcome.state).inc()
        self._poller.follow(key, outcome.report_urls, closely=outcome.needs_reports)
        if outcome.state == "Reconciling" or (outcome.needs_reports and outcome.report_urls):
            return RECHECK_S
        if outcome.state == "Ready":
            return None
        # What has stood still for a while is waiting for a person, and not for a timer.
        self._recheck_s[key] = RECHECK_S if cause > Cause.DOUBT else min(2 * recheck_s, self._resync_s)
        return self._recheck_s[key]

    async def _discover(self) -> bool:
        try:
            self._reconciler.missing_apis = await asyncio.to_thread(find_missing_apis, self._api)
        except ApiError as error:
            logger.warning("cannot find out which APIs the cluster has: %s", error)
            return False
        return True

    async def _catch_up(self) -> bool:
        """With all that the last holder of the Lease has written."""
        try:
            for kind in WATCHED_KINDS:
                await asyncio.to_thread(self._api.use_cache, kind, self._scopes, label_selector=SERVICE_LABEL)
        except ApiError as error:
            logger.warning("cannot list the services' objects: %s", error)
            return False
        return True

    async def _resync(self) -> None:
        """A watch that reconnects can miss a deletion, and Secrets and the optional kinds are not watched at all."""
        while True:
            try:
                keys = sorted({*await asyncio.to_thread(self._list_services), *self._states})
            except ApiError as error:
                logger.warning("cannot list services: %s", error)
                keys = []
            else:
                logger.info("resync of %d services", len(keys))
            for key in keys:  # spread over the period, so that an edit never meets them all in the queue
                self.queue.add(key, Cause.DOUBT)
                await asyncio.sleep(self._resync_s / len(keys))
            await asyncio.sleep(0 if keys else self._resync_s)
            await self._discover()

    def _list_services(self) -> list[Key]:
        resources = (each for namespace in self._scopes for each in self._api.list("InferenceService", namespace))
        return [Key(resource["metadata"]["namespace"], name_of(resource)) for resource in resources]
