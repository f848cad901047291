"""Takes answers off an engine that drains, with their KV and almost no pause.

The old engine decodes on while the new one copies the pages that were there at the start. Then the new one is given the
tokens that have come since, computes their KV in one short step, and goes on. Whatever goes wrong with the copy only
makes that step longer. Until the new engine has accepted the request, the old one keeps it.
"""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from splitserve.protocol.messages import OfferPages, Output, Submit, TakeOver
from splitserve.protocol.requests import Handoff
from splitserve.routing.generation import Generation
from splitserve.routing.link import EngineLink, Receiver
from splitserve.routing.placement import Placer, possible_answerers
from splitserve.routing.pool import EnginePool

MOVE_TIMEOUT_S = 10.0
RETRY_S = 1.0  # nothing tells when a queue has room again, or an engine is no longer paused
DRAINS = "its worker is shutting down"


class Attempts(Protocol):
    """What a move needs of the dispatcher."""

    def links_for(self, generation: Generation) -> list[EngineLink]: ...

    def receiver_for(self, generation: Generation, link: EngineLink) -> Receiver: ...

    def switch(self, generation: Generation, link: EngineLink, attempt: int) -> None:
        """Give up the current attempt for one that `link` has already."""

    def restart(self, generation: Generation) -> None:
        """Give it up for a new one, with no blame."""


@dataclass(frozen=True)
class _Copy:
    target: EngineLink
    attempt: int
    num_output_ids: int  # that the target knows
    failed_targets: tuple[EngineLink, ...]  # those before it


class Moves:
    def __init__(self, pool: EnginePool, placer: Placer, attempts: Attempts) -> None:
        self.num_moved = 0
        self._pool = pool
        self._placer = placer
        self._attempts = attempts
        self._timers: dict[Generation, asyncio.TimerHandle] = {}
        self._copies: dict[Generation, _Copy] = {}

    def review(self, generation: Generation) -> None:
        """Begin a move if one is due. With no other engine, a request stays until there is one."""
        route, draining = generation.route, self._pool.draining_links
        if route is None or generation.is_aborting:
            return
        if copy := self._copies.get(generation):
            if copy.target in draining:
                self._try_next_target(generation)
        elif route.answerer in draining:
            self._move(generation, route.answerer, ())
        elif route.prefiller in draining and not generation.output_ids and generation not in self._timers:
            self._set_timer(generation, MOVE_TIMEOUT_S, self._relieve_prefiller)

    def cut_over(self, generation: Generation) -> bool:
        """Go on with whatever has been copied. False if no copy is under way."""
        if (copy := self._copies.pop(generation, None)) is None:
            return False
        self.num_moved += 1
        copy.target.send(TakeOver(generation.rid, copy.attempt, generation.output_ids[copy.num_output_ids :]))
        generation.journey.end_leg(DRAINS)
        self._attempts.switch(generation, copy.target, copy.attempt)
        return True

    def cancel(self, generation: Generation) -> None:
        if timer := self._timers.pop(generation, None):
            timer.cancel()
        if copy := self._copies.pop(generation, None):
            copy.target.abort(generation.rid, copy.attempt)

    def _move(self, generation: Generation, source: EngineLink, failed_targets: tuple[EngineLink, ...]) -> None:
        links = [
            link
            for link in self._attempts.links_for(generation)
            if not (link in failed_targets or link.is_quiet or link.status.is_paused > source.status.is_paused)
        ]
        targets = possible_answerers(links, generation.request, generation.affinity, None)
        is_in_handoff = generation.route and generation.route.prefiller and not generation.output_ids
        if not targets:
            self._set_timer(generation, RETRY_S, self.review)
        elif generation.lacks_prompt_records or is_in_handoff or generation.request.pooled:
            self._restart(generation)
        else:
            layout = source.info.model.kv_fingerprint
            targets = [link for link in targets if link.info.model.kv_fingerprint == layout] or targets
            self._copy(generation, source, targets, failed_targets)

    def _copy(
        self, generation: Generation, source: EngineLink, targets: list[EngineLink], failed: tuple[EngineLink, ...]
    ) -> None:
        attempt, room = generation.new_attempt(), secrets.randbits(63)
        request = generation.remainder()
        target = self._placer.route(targets, [], request, generation.affinity).answerer
        copy = self._copies[generation] = _Copy(target, attempt, len(request.output_ids), failed)
        receiver = self._attempts.receiver_for(generation, target)

        def receive(output: Output) -> None:
            if self._copies.get(generation) is not copy:
                receiver(output)
            elif output.finish is None:
                self.cut_over(generation)
            else:
                self._try_next_target(generation)

        host, port = source.move_address or ("", 0)
        handoff = Handoff(side="receive", room=room, host=host, port=port, is_move=True)
        submit = Submit(
            rid=generation.rid,
            client_rid=generation.client_rid,
            attempt=attempt,
            request=request,
            handoff=handoff,
            report_interval=generation.report_interval,
        )
        target.submit(submit, receive)
        num_tokens = len(request.prompt_ids) + len(request.output_ids)
        source.send(OfferPages(generation.rid, generation.attempt, room, num_tokens))
        self._set_timer(generation, MOVE_TIMEOUT_S, self._stop_copying)

    def _try_next_target(self, generation: Generation) -> None:
        copy = self._copies[generation]
        self.cancel(generation)
        assert generation.route is not None
        self._move(generation, generation.route.answerer, (*copy.failed_targets, copy.target))

    def _stop_copying(self, generation: Generation) -> None:
        if self._copies[generation].target.is_quiet:
            self._try_next_target(generation)
        else:
            self.cut_over(generation)

    def _relieve_prefiller(self, generation: Generation) -> None:
        if not generation.output_ids:
            self._restart(generation)

    def _restart(self, generation: Generation) -> None:
        self.num_moved += 1
        generation.journey.end_leg(DRAINS)
        self._attempts.restart(generation)

    def _set_timer(self, generation: Generation, delay_s: float, act: Callable[[Generation], None]) -> None:
        """In place of the one that it has."""

        def fire() -> None:
            del self._timers[generation]
            act(generation)

        if timer := self._timers.get(generation):
            timer.cancel()
        self._timers[generation] = asyncio.get_running_loop().call_later(delay_s, fire)
