"""Puts together what the operator needs to know of a router's requests and workers."""

import time

from splitserve.credentials import hide_credentials
from splitserve.frontend.service import Frontend
from splitserve.protocol.report import Load, RouterReport
from splitserve.routing.kv_probe import KvProbes
from splitserve.routing.link import EngineLink

MAX_PROBLEM_CHARS = 1000


class Reporter:
    def __init__(self, frontend: Frontend, probes: KvProbes) -> None:
        self._frontend = frontend
        self._probes = probes
        self._started_at = time.monotonic()

    def report(self) -> RouterReport:
        links, trials = self._frontend.pool.ready_links, self._frontend.trials
        return RouterReport(
            uptime_s=time.monotonic() - self._started_at,
            quiet_s=self._frontend.quiet_s,
            loads={role: _load(links, role) for role in {link.info.role for link in links}},
            probes=self._probes.results,
            round=trials.current.round,
            canary=trials.canary,
            others=trials.others,
            transports=_transports(links),
            adapter_problems=_adapter_problems(links),
        )


def _load(links: list[EngineLink], role: str) -> Load:
    engines = [(link.status, link.info) for link in links if link.info.role == role]
    return Load(
        num_queued_tokens=sum(status.num_queued_tokens for status, _ in engines),
        kv_usage=sum(
            (status.num_used_tokens + status.num_queued_tokens) / info.max_total_num_tokens for status, info in engines
        ),
    )


def _adapter_problems(links: list[EngineLink]) -> dict[str, str]:
    problems = sorted((link.revision, *item) for link in links for item in link.info.adapters.problems.items())
    return {
        revision: hide_credentials(f"the adapter {name!r} cannot be loaded: {problem}")[:MAX_PROBLEM_CHARS]
        for revision, name, problem in problems
    }


def _transports(links: list[EngineLink]) -> dict[str, str]:
    """In a fixed order, so that the same engines always give the same words."""
    receivers = [link.status.handoffs for link in links if link.info.role == "decode"]
    usual = [
        (max(each.received_bytes, key=each.received_bytes.__getitem__), each.fallback)
        for each in receivers
        if each.received_bytes
    ]
    return dict(sorted(usual))
