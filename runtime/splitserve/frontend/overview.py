"""What the live page shows. It is read from the engines' last heartbeats, so a page costs them nothing.

Counts run from the start, and the page makes rates of them. So the server keeps no history, and nothing for each page.
"""

import secrets
from typing import Any

from splitserve.frontend.answer import Answer
from splitserve.frontend.service import Frontend
from splitserve.frontend.stages import stages_of
from splitserve.routing.link import EngineLink
from splitserve.routing.worker import Worker
from splitserve.version import __version__

Json = dict[str, Any]


class Overview:
    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        self._server_id = secrets.token_hex(8)  # behind a Service, the next answer may be another router's

    def state(self) -> Json:
        frontend, model = self._frontend, self._frontend.catalog.latest
        return {
            "server_id": self._server_id,
            "version": __version__,
            "model": frontend.model_name,
            "is_pooling": bool(model and model.info.pooling),
            "refusal": frontend.refusal,
            "num_open_calls": frontend.num_open_calls,
            "num_migrations": frontend.num_migrations,
            "first_token": frontend.metrics.first_token.count_and_sum(),
            "next_token": frontend.metrics.inter_token.count_and_sum(),
            "whole_answer": frontend.metrics.end_to_end.count_and_sum(),
            "engines": [engine for worker in frontend.pool.workers.values() for engine in _engines_of(worker)],
        }


def describe_journey(answer: Answer) -> Json:
    """Times are seconds since the request's arrival."""
    stages = [
        {
            "name": stage.name,
            "began_s": stage.began_at - answer.arrived_at,
            "ended_s": stage.ended_at - answer.arrived_at,
            "engine": _name_of(stage.engine),
            "num_tokens": stage.num_tokens,
            "cached_tokens": stage.cached_tokens,
            "source": _name_of(stage.source),
            "cause": stage.cause,
        }
        for stage in stages_of(answer)
    ]
    return {"num_prompt_tokens": answer.num_prompt_tokens, "num_tokens": answer.num_tokens, "stages": stages}


def _name_of(link: EngineLink | None) -> str | None:
    if link is None:
        return None
    return f"{link.info.role}-{link.info.dp_rank}" + (f" ({link.revision})" if link.revision else "")


def _engines_of(worker: Worker) -> list[Json]:
    links = {link.info.engine_id: link for link in worker.links}
    return [
        vars(row) | {"revision": worker.spec.revision, "load": _load_of(links[row.id]) if row.id in links else None}
        for row in worker.describe()
    ]


def _load_of(link: EngineLink) -> Json:
    status, handoffs = link.status, link.status.handoffs
    return {
        "clock_s": status.clock_s,
        "is_paused": status.is_paused,
        "num_running": status.num_running,
        "num_queued": status.num_queued,
        "num_tokens": status.num_prompt_tokens if link.info.model.pooling else status.num_generated_tokens,
        "num_used_tokens": status.num_used_tokens,
        "num_cached_tokens": status.num_evictable_tokens,
        "max_tokens": link.info.max_total_num_tokens,
        "num_transfers": sum(each.num_waiting + each.num_moving for each in (handoffs.sending, handoffs.receiving)),
        "num_sent": sum(handoffs.latency_ms.counts),
        "num_failed_transfers": status.num_failed_handoffs,
        "received_bytes": handoffs.received_bytes,
    }
