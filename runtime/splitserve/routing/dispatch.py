"""Sees each request through to its end, on as many engines as that takes."""

import asyncio
import functools
import itertools
import logging
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from splitserve.protocol.messages import CachedTokens, CancelHandoff, Finish, GenerationRequest, Handoff, Output, Submit
from splitserve.routing.link import EngineLink
from splitserve.routing.placement import Policy, Route, plan_route
from splitserve.routing.pool import EnginePool

logger = logging.getLogger(__name__)

MAX_ATTEMPTS = 5


@dataclass(eq=False, slots=True)
class Generation:
    """A request's inputs and, apart from them, its tokens so far: all that it takes to resume it anywhere.

    A reader keeps its own place in `output_ids`, so a slow one costs no memory beyond the answer itself.
    """

    rid: str  # unique within this frontend, whatever the client calls its request
    request: GenerationRequest
    model_fingerprint: str
    report_interval: int
    on_progress: Callable[[], None]
    output_ids: list[int] = field(default_factory=list)
    finish: Finish | None = None
    cached_tokens: CachedTokens = field(default_factory=CachedTokens)
    dp_rank: int | None = None
    attempt: int = 0
    route: Route | None = None


class Dispatcher:
    def __init__(self, pool: EnginePool, policy: Policy, worker_wait_s: float) -> None:
        self.num_resumed = 0
        self._pool = pool
        self._policy = policy
        self._worker_wait_s = worker_wait_s
        self._rids = itertools.count()
        self._waiting: dict[Generation, asyncio.TimerHandle] = {}
        pool.subscribe(self._place_waiting)

    @property
    def num_waiting(self) -> int:
        return len(self._waiting)

    def start(
        self, request: GenerationRequest, model_fingerprint: str, report_interval: int, on_progress: Callable[[], None]
    ) -> Generation:
        generation = Generation(str(next(self._rids)), request, model_fingerprint, report_interval, on_progress)
        self._place_or_wait(generation, avoid=None)
        return generation

    def end(self, generation: Generation, finish: Finish) -> None:
        """Finish `generation`, unless it has finished, and free whatever engines still hold for it."""
        if generation.finish is None:
            generation.finish = finish
            self._withdraw(generation)
            generation.on_progress()

    def _place_or_wait(self, generation: Generation, avoid: EngineLink | None) -> None:
        if not self._place(generation, avoid):
            finish = _unavailable(f"no worker could take the request within {self._worker_wait_s:g} s")
            loop = asyncio.get_running_loop()
            self._waiting[generation] = loop.call_later(self._worker_wait_s, self.end, generation, finish)

    def _place_waiting(self) -> None:
        for generation in list(self._waiting):
            if self._place(generation, avoid=None):
                self._waiting.pop(generation).cancel()

    def _place(self, generation: Generation, avoid: EngineLink | None) -> bool:
        fingerprint = generation.model_fingerprint
        links = [link for link in self._pool.ready_links if link.info.model.model_fingerprint == fingerprint]
        request = msgspec.structs.replace(generation.request, output_ids=list(generation.output_ids))
        route = plan_route(links, request, self._policy, avoid=avoid)
        if route is None:
            return False
        generation.route, generation.dp_rank = route, route.answerer.info.dp_rank
        submit = functools.partial(Submit, rid=generation.rid, attempt=generation.attempt, request=request)
        handoff = None
        if route.prefiller and route.prefiller.bootstrap:
            room = secrets.randbits(63)
            host, port = route.prefiller.bootstrap
            handoff = Handoff(side="receive", room=room, host=host, port=port)
            route.prefiller.submit(
                submit(handoff=Handoff(side="send", room=room)), functools.partial(_on_prefill_output, route.answerer)
            )
        route.answerer.submit(
            submit(handoff=handoff, report_interval=generation.report_interval),
            functools.partial(self._on_output, generation),
        )
        return True

    def _on_output(self, generation: Generation, output: Output) -> None:
        num_known = len(generation.output_ids)
        if output.position > num_known:
            self._resume(generation, "some of its tokens were lost on the way")
            return
        if output.cached_tokens is not None and not num_known:
            generation.cached_tokens = output.cached_tokens
        generation.output_ids += output.token_ids[num_known - output.position :]
        finish = output.finish
        if finish is None:
            generation.on_progress()
        elif _may_succeed_elsewhere(finish):
            generation.on_progress()
            self._resume(generation, finish.message or "the engine dropped it")
        else:
            self.end(generation, finish)

    def _resume(self, generation: Generation, cause: str) -> None:
        if generation.attempt + 1 == MAX_ATTEMPTS:
            self.end(generation, _unavailable(f"the request failed {MAX_ATTEMPTS} times; the last time, {cause}"))
            return
        logger.info("Resuming a request after %d tokens: %s", len(generation.output_ids), cause)
        failed_link = generation.route.answerer if generation.route else None
        self._withdraw(generation)
        generation.attempt += 1
        self.num_resumed += 1
        self._place_or_wait(generation, avoid=failed_link)

    def _withdraw(self, generation: Generation) -> None:
        if deadline := self._waiting.pop(generation, None):
            deadline.cancel()
        if route := generation.route:
            generation.route = None
            route.answerer.abort(generation.rid, generation.attempt)
            if route.prefiller:
                route.prefiller.abort(generation.rid, generation.attempt)


def _on_prefill_output(answerer: EngineLink, output: Output) -> None:
    if output.finish is not None and output.finish.reason != "handed_off":
        answerer.send(CancelHandoff(output.rid, output.attempt))


def _may_succeed_elsewhere(finish: Finish) -> bool:
    # An attempt that we abort is never heard again, so an abort that arrives here was the engine's own idea.
    return finish.reason == "abort" or (finish.reason == "error" and (finish.status_code or 500) >= 500)


def _unavailable(message: str) -> Finish:
    return Finish(reason="error", status_code=503, message=message)
