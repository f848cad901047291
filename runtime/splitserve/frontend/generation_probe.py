"""Finds out whether an engine still computes, by watching its steps and, if it has none to take, giving it one."""

import asyncio
import secrets

from splitserve.protocol.messages import Submit
from splitserve.routing.kv_probe import probe_request
from splitserve.routing.link import EngineLink, LinkError
from splitserve.routing.pool import EnginePool

TIMEOUT_S = 20.0
POLL_INTERVAL_S = 0.05


class GenerationProbe:
    """Its route needs no key, so all who ask at one time share one probe."""

    def __init__(self, pool: EnginePool) -> None:
        self._pool = pool
        self._probing: asyncio.Task[str | None] | None = None

    async def problem(self) -> str | None:
        """None as soon as any engine has taken a step."""
        if self._probing is None or self._probing.done():
            self._probing = asyncio.create_task(self._probe_all())
        return await asyncio.shield(self._probing)

    async def _probe_all(self) -> str | None:
        probes = [asyncio.create_task(_computes(link)) for link in self._pool.ready_links]
        try:
            for probe in asyncio.as_completed(probes, timeout=TIMEOUT_S):
                if await probe:
                    return None
        except TimeoutError:
            return f"no engine has finished a step in {TIMEOUT_S:g} s"
        finally:
            for task in probes:
                task.cancel()
        return "no engine answers"


async def _computes(link: EngineLink) -> bool:
    rid, is_submitted = f"health-{secrets.token_hex(8)}", False
    try:
        first = status = await link.fetch_status()
        # A paused engine does as it was told, and a restart would undo that.
        while status.num_steps == first.num_steps and not status.is_paused:
            # A busy engine first gets a moment to show a step of its own, since its queue may be nearly full.
            if not is_submitted and (status is not first or not status.num_running):
                request = probe_request(link.info.model, [0], 1)
                link.submit(Submit(rid=rid, attempt=0, request=request), lambda output: None)
                is_submitted = True
            await asyncio.sleep(POLL_INTERVAL_S)
            status = await link.fetch_status()
    except LinkError:
        return False
    finally:
        link.abort(rid, 0)
    return True
