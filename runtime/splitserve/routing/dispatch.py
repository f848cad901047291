"""Sees each request through to its end, on as many engines as that takes."""

import asyncio
import functools
import itertools
import logging
import secrets
import time
from collections.abc import Callable

from splitserve.options import RoutingOptions
from splitserve.protocol.info import ModelInfo
from splitserve.protocol.messages import Abort, CancelHandoff, Finish, Output, Submit
from splitserve.protocol.records import record_type
from splitserve.protocol.requests import GenerationRequest, Handoff
from splitserve.routing.generation import Generation, without_prompt_records
from splitserve.routing.link import EngineLink, Receiver
from splitserve.routing.moves import Moves
from splitserve.routing.placement import Affinity, Placer, Route, possible_answerers
from splitserve.routing.pool import EnginePool
from splitserve.routing.probation import Probation, has_cleared_itself, is_suspect, strike
from splitserve.routing.trials import Trials

logger = logging.getLogger(__name__)

FULL_QUEUE_RETRY_S = 0.25
ABORT_TIMEOUT_S = 5.0
ABORTED = Finish(reason="abort", message="Aborted.")


class Dispatcher:
    def __init__(self, pool: EnginePool, options: RoutingOptions) -> None:
        self.num_resumed = 0
        self.trials = Trials()
        self._pool = pool
        self._placer = Placer(options)
        self._probation = Probation()
        self._moves = Moves(pool, self._placer, self)
        self._worker_wait_s = options.worker_wait_timeout
        self._rids = itertools.count()
        self._waiting: dict[Generation, asyncio.TimerHandle] = {}
        self._placed: dict[Generation, None] = {}
        pool.subscribe(self._on_pool_change)

    @property
    def num_moved(self) -> int:
        return self._moves.num_moved

    @property
    def num_waiting(self) -> int:
        return len(self._waiting)

    def start(
        self,
        request: GenerationRequest,
        model: ModelInfo,
        report_interval: int,
        on_progress: Callable[[], None],
        affinity: Affinity,
        handoff: Handoff | None,
        client_rid: str = "",
    ) -> Generation:
        inspection = request.inspection
        generation = Generation(
            rid=str(next(self._rids)),
            client_rid=client_rid.encode(errors="replace").decode(),  # a Python caller's may be no valid text
            request=request,
            model=model,
            report_interval=report_interval,
            on_progress=on_progress,
            affinity=affinity,
            handoff=handoff,
            record_bytes=record_type(inspection, model.hidden_size).itemsize if inspection else 0,
            prompt_position=inspection.prompt_position if inspection else None,
            may_hand_off=request.pooled is None,
        )
        self._place_or_wait(generation, avoid=None)
        return generation

    def end(self, generation: Generation, finish: Finish) -> None:
        """Finish `generation`, unless it has finished, and free whatever engines still hold for it."""
        if generation.finish is None:
            generation.finish = finish
            self._withdraw(generation)
            self.trials.on_end(generation)
            generation.on_progress()

    def abort(self, generation: Generation) -> None:
        """End `generation` for a client that still wants all that there is of it."""
        if generation.report_interval == 1 or generation.route is None or not generation.output_ids:
            self.end(generation, ABORTED)
        elif not generation.is_aborting:
            generation.is_aborting = True
            self._moves.cancel(generation)
            generation.route.answerer.send(Abort(generation.rid, generation.attempt))
            asyncio.get_running_loop().call_later(ABORT_TIMEOUT_S, self.end, generation, ABORTED)

    def receiver_for(self, generation: Generation, link: EngineLink) -> Receiver:
        return self._receiver(generation, link, functools.partial(self._on_output, generation))

    def switch(self, generation: Generation, link: EngineLink, attempt: int) -> None:
        self._withdraw(generation)
        generation.attempt = attempt
        self._note_route(generation, Route(link))

    def restart(self, generation: Generation, avoid: EngineLink | None = None) -> None:
        self._withdraw(generation)
        generation.attempt = generation.new_attempt()
        generation.full_links, generation.give_up_at, generation.was_restarted = (), None, True
        self._place_or_wait(generation, avoid)

    def links_for(self, generation: Generation) -> list[EngineLink]:
        links, fingerprint = self._pool.ready_links, generation.model.model_fingerprint
        # The first test spares nearly every link two calls, which add up with hundreds of them.
        links = [
            link for link in links if link.info.model.model_fingerprint == fingerprint or generation.may_run_on(link)
        ]
        if adapter := generation.request.adapter:
            links = [link for link in links if adapter in link.info.adapters.digests]
        links = self.trials.narrow(links, wants_canary=generation.affinity.wants_canary and not generation.last_attempt)
        # One engine does all of a pooled prompt, so a canary's partners would answer in its place.
        return (list(filter(self.trials.is_canary, links)) or links) if generation.request.pooled else links

    def _on_pool_change(self) -> None:
        self._place_waiting()
        for generation in list(self._placed) if self._pool.draining_links else ():
            self._moves.review(generation)

    def _place_or_wait(self, generation: Generation, avoid: EngineLink | None) -> None:
        if not self._place(generation, avoid):
            self._wait(generation)

    def _wait(self, generation: Generation) -> None:
        loop = asyncio.get_running_loop()
        generation.give_up_at = generation.give_up_at or loop.time() + self._worker_wait_s
        # The pool announces a new engine, but nothing tells when a queue has room again.
        if generation.full_links and loop.time() + FULL_QUEUE_RETRY_S < generation.give_up_at:
            self._waiting[generation] = loop.call_later(FULL_QUEUE_RETRY_S, self._try_queues_again, generation)
        else:
            self._waiting[generation] = loop.call_at(generation.give_up_at, self._give_up, generation)

    def _give_up(self, generation: Generation) -> None:
        answerers = possible_answerers(self.links_for(generation), generation.request, generation.affinity, None)
        if is_suspect(generation) and answerers and not generation.full_links:
            generation.give_up_at = None  # it only waits for other suspects, like a request in an engine's queue
            self._wait(generation)
        else:
            who = "no worker that holds its adapter" if generation.request.adapter else "no worker"
            self.end(generation, _unavailable(f"{who} could take the request within {self._worker_wait_s:g} s"))

    def _try_queues_again(self, generation: Generation) -> None:
        del self._waiting[generation]
        generation.full_links = ()
        self._place_or_wait(generation, avoid=None)

    def _place_waiting(self) -> None:
        for generation in sorted(self._waiting, key=lambda each: each.num_strikes):
            if self._place(generation, avoid=None):
                self._waiting.pop(generation).cancel()

    def _place(self, generation: Generation, avoid: EngineLink | None) -> bool:
        links = self.links_for(generation)
        answerers = possible_answerers(links, generation.request, generation.affinity, avoid)
        if generation.full_links or generation.num_strikes:
            has_room = self._probation.has_room
            answerers = [link for link in answerers if link not in generation.full_links and has_room(link, generation)]
        if not answerers:
            return False
        request = generation.remainder()
        # A stream that has begun takes the way with the fewest parts that can fail, and a suspect risks only one.
        prefillers = links if generation.may_hand_off and not (request.output_ids or is_suspect(generation)) else []
        self._submit(generation, request, self._placer.route(answerers, prefillers, request, generation.affinity))
        return True

    def _submit(self, generation: Generation, request: GenerationRequest, route: Route) -> None:
        self._note_route(generation, route)
        if generation.placed_at is None:
            self.trials.on_first_route(generation)
        submit = functools.partial(
            Submit, rid=generation.rid, attempt=generation.attempt, client_rid=generation.client_rid
        )
        handoff = None if generation.attempt else generation.handoff
        if route.prefiller and route.prefiller.bootstrap:
            room = secrets.randbits(63)
            host, port = route.prefiller.bootstrap
            handoff = Handoff(side="receive", room=room, host=host, port=port)
            route.prefiller.submit(
                submit(request=request, handoff=Handoff(side="send", room=room)),
                self._receiver(
                    generation, route.prefiller, functools.partial(self._on_prefill_output, generation, route.answerer)
                ),
                route.num_prefill_tokens,
            )
            request = without_prompt_records(request)
        # A suspect reports each token, or it would seem to make progress on its way back to the one that kills.
        interval = 1 if generation.num_strikes else generation.report_interval
        route.answerer.submit(
            submit(request=request, handoff=handoff, report_interval=interval),
            self.receiver_for(generation, route.answerer),
            0 if route.prefiller else route.num_prefill_tokens,
        )

    def _note_route(self, generation: Generation, route: Route) -> None:
        generation.route, generation.dp_rank = route, route.answerer.info.dp_rank
        generation.journey.begin_leg(route, len(generation.output_ids))
        self._placed[generation] = None
        self._probation.begin(generation, route.answerer)

    def _receiver(self, generation: Generation, link: EngineLink, on_output: Receiver) -> Receiver:
        """Lets no answer mix two sets of weights."""

        def receive(output: Output) -> None:
            model = link.info.model
            if model is generation.model or not _has_results(output) or generation.accept_weights(model):
                on_output(output)
            else:
                self._resume(generation, "its engine has changed its weights", blames_answerer=False)

        return receive

    def _on_output(self, generation: Generation, output: Output) -> None:
        generation.journey.on_output(output)
        if generation.prompt_position is not None:
            self._on_output_before_prompt_records(generation, output)
            return
        num_known = len(generation.output_ids)
        if output.position > num_known:
            self._resume(generation, "some of its tokens were lost on the way")
            return
        if not num_known:
            generation.cached_tokens = output.cached_tokens or generation.cached_tokens
            generation.first_token_at = time.monotonic()
        generation.output_ids += output.token_ids[num_known - output.position :]
        if output.records:
            generation.records += output.records[(num_known - output.position) * generation.record_bytes :]
        generation.vector = output.vector
        if output.drafts:
            generation.drafts = output.drafts.plus(generation.drafts)
        generation.on_progress()
        if generation.num_strikes and has_cleared_itself(generation):
            generation.num_strikes = 0
            self._end_probation(generation)
        if output.finish is not None:
            self._on_finish(generation, output.finish)

    def _on_output_before_prompt_records(self, generation: Generation, output: Output) -> None:
        if output.finish is not None and output.finish.reason in ("error", "abort"):
            self._on_finish(generation, output.finish)
        elif generation.route and generation.route.prefiller:
            generation.early_outputs.append(output)
        elif output.prompt_records is None or not generation.add_prompt_records(output.prompt_records):
            self._resume(generation, "some of its prompt's records were lost on the way")

    def _on_prefill_output(self, generation: Generation, answerer: EngineLink, output: Output) -> None:
        generation.journey.on_prefill_output(output)
        is_gapless = output.prompt_records is None or generation.add_prompt_records(output.prompt_records)
        if generation.lacks_prompt_records:
            if output.finish is not None or not is_gapless:
                # The receiver was not asked for records, so it has to begin again and compute those that are missing.
                generation.may_hand_off = False
                self._resume(generation, "its prefill ended before the prompt's records did", blames_answerer=False)
            return
        if output.finish is not None and output.finish.reason != "handed_off":
            answerer.send(CancelHandoff(output.rid, output.attempt))
            if generation.route and (prefiller := generation.route.prefiller) and _has_broken(prefiller, output.finish):
                self.trials.on_hidden_failure(prefiller, answerer)
        early_outputs, generation.early_outputs = generation.early_outputs, []
        for early in early_outputs:
            if generation.finish is None and early.attempt == generation.attempt:
                self._on_output(generation, early)

    def _on_finish(self, generation: Generation, finish: Finish) -> None:
        may_succeed_elsewhere = _may_succeed_elsewhere(finish)
        has_sent = generation.is_sender and not generation.lacks_prompt_records
        if generation.is_aborting and finish.reason not in ("stop", "length"):
            self.end(generation, ABORTED)
        elif finish.is_busy:
            self._pass_on(generation, finish)
        elif has_sent and (finish.reason == "handed_off" or may_succeed_elsewhere):
            self.end(generation, Finish(reason="length"))  # if the handoff failed, the receiver prefills by itself
        elif may_succeed_elsewhere:
            self._resume(generation, finish.message or "the engine dropped it")
        else:
            self.end(generation, finish)

    def _pass_on(self, generation: Generation, refusal: Finish) -> None:
        """Try the engines that are left. When all are full a new request is refused, and any other waits."""
        assert generation.route is not None
        link, is_first_try = generation.route.answerer, not generation.last_attempt
        generation.full_links += (link,)
        generation.journey.forget_leg()
        self._withdraw(generation)
        generation.attempt = generation.new_attempt()
        if generation.output_ids or generation.was_restarted:
            self._place_or_wait(generation, avoid=None)
        elif not self._place(generation, avoid=None):
            self.end(generation, refusal)
        elif is_first_try:
            self.trials.on_hidden_failure(link)

    def _resume(self, generation: Generation, cause: str, *, blames_answerer: bool = True) -> None:
        if generation.is_aborting:
            self.end(generation, ABORTED)
            return
        if self._moves.cut_over(generation):
            return
        assert generation.route is not None
        link = generation.route.answerer
        is_blameless = link.info.is_draining or not link.has_tried(generation.rid, generation.attempt)
        if not (is_blameless or strike(generation)):
            message = f"the request failed {generation.num_failures} times; the last time, {cause}"
            self.end(generation, _unavailable(message))
            return
        rid, num_tokens = generation.client_rid, len(generation.output_ids)
        logger.info("Request %r resumes after %d tokens: %s", rid, num_tokens, cause, extra={"rid": rid})
        generation.journey.end_leg(cause)
        self.num_resumed += 1
        if blames_answerer and not is_blameless:
            self.trials.on_hidden_failure(link)
        self.restart(generation, avoid=link if blames_answerer else None)

    def _withdraw(self, generation: Generation) -> None:
        if deadline := self._waiting.pop(generation, None):
            deadline.cancel()
        generation.journey.end_leg()
        generation.early_outputs.clear()
        self._placed.pop(generation, None)
        self._moves.cancel(generation)
        self._end_probation(generation)
        if route := generation.route:
            generation.route = None
            route.answerer.abort(generation.rid, generation.attempt)
            if route.prefiller:
                route.prefiller.abort(generation.rid, generation.attempt)

    def _end_probation(self, generation: Generation) -> None:
        if self._probation.end(generation):
            asyncio.get_running_loop().call_soon(self._place_waiting)


def _has_results(output: Output) -> bool:
    return output.finish is None or output.finish.reason in ("stop", "length") or bool(output.token_ids)


def _may_succeed_elsewhere(finish: Finish) -> bool:
    # An abort that we have asked for never gets here, so this one was the engine's own idea.
    is_passing_fault = finish.reason == "error" and (finish.status_code or 500) >= 500 and not finish.is_final
    return finish.reason == "abort" or is_passing_fault


def _has_broken(link: EngineLink, finish: Finish) -> bool:
    return finish.reason == "error" and _may_succeed_elsewhere(finish) and not (finish.is_busy or link.info.is_draining)


def _unavailable(message: str) -> Finish:
    return Finish(reason="error", status_code=503, message=message)
