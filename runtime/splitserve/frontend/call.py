"""The answers to one call of the API, read as they grow."""

import asyncio
import dataclasses
import functools
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from msgspec.structs import replace

from splitserve.frontend.answer import Answer, LookAhead
from splitserve.frontend.catalog import ServedModel
from splitserve.frontend.metrics import RequestMetrics
from splitserve.frontend.pairing import Order
from splitserve.frontend.query import Query
from splitserve.frontend.request_log import RequestLog
from splitserve.frontend.requests import looks_ahead
from splitserve.protocol.messages import Finish
from splitserve.protocol.requests import GenerationRequest, Sampling
from splitserve.routing.dispatch import ABORTED, Dispatcher
from splitserve.routing.generation import Generation
from splitserve.routing.link import EngineLink
from splitserve.routing.placement import Affinity

UNSTREAMED_REPORT_INTERVAL = 64  # also the most tokens that a lost engine takes with it
MAX_INLINE_RECORD_BYTES = 2**18  # a reply with more is written off the event loop

Reply = TypeVar("Reply")


class Call:
    """Iterating gives each answer that has grown or finished, until all have finished.

    Nothing is queued per token. A reader that falls behind gets all that it missed in one step.
    """

    def __init__(
        self, model: ServedModel, dispatcher: Dispatcher, metrics: RequestMetrics, log: RequestLog, arrived_at: float
    ) -> None:
        self.model = model
        self.created = int(time.time())
        self.answers: list[Answer] = []
        self.num_prompt_tokens = 0  # each prompt counts once, whatever its number of samples
        self.before_finish: Callable[[Answer], Awaitable[None]] | None = None  # the reader sees an end after this
        self._dispatcher = dispatcher
        self._metrics = metrics
        self._log = log
        self._arrived_at = arrived_at
        self._loop = asyncio.get_running_loop()
        self._changed: OrderedDict[int, None] = OrderedDict()  # answers' indices, as an ordered set
        self._wakeup: asyncio.Future[None] | None = None
        self._num_unfinished = 0
        self._first_samples: list[Answer] = []

    @functools.cached_property
    def model_name(self) -> str:
        """As `/v1/models` lists it, with the adapter if all answers have the same. Read it once all have started."""
        adapter, *others = {answer.query.serving.adapter_name for answer in self.answers}
        return self.model.name if adapter is None or others else f"{self.model.name}:{adapter}"

    @property
    def num_cached_tokens(self) -> int:
        return sum(answer.num_cached_tokens for answer in self._first_samples)

    def start(self, query: Query, orders: Sequence[Order], affinity: Affinity) -> None:
        """Start a prompt's samples."""
        first_index, first_sample = len(self.answers), None
        rids = query.answer_ids
        answer_type = LookAhead if looks_ahead(query) else Answer
        for index, (request, handoff) in enumerate(orders, first_index):
            on_progress = functools.partial(self._note_change, index)
            if len(orders) > 1 and request.inspection and request.inspection.prompt_position:
                on_progress = functools.partial(self._note_changes, range(index, index + len(orders)))
            rid = rids[index - first_index]
            generation = self._dispatcher.start(
                request, self.model.info, self._report_interval(query), on_progress, affinity, handoff, rid
            )
            first_sample = first_sample or generation
            self.answers.append(answer_type(index, rid, query, self.model, generation, first_sample, self._arrived_at))
        self._first_samples.append(self.answers[first_index])
        self._log.on_start(self.answers[first_index])
        self._num_unfinished += len(orders)
        self.num_prompt_tokens += self.answers[first_index].num_prompt_tokens

    def start_aborted(self, query: Query) -> None:
        """Answer a prompt that was aborted before it had been tokenized."""
        request = GenerationRequest(prompt_ids=[], sampling=Sampling(), max_new_tokens=0)
        generation = Generation(rid="", request=request, model=self.model.info, finish=ABORTED)
        query = dataclasses.replace(query, inspection=None)
        for index, rid in enumerate(query.answer_ids, len(self.answers)):
            self.answers.append(Answer(index, rid, query, self.model, generation, generation, self._arrived_at))
            self._num_unfinished += 1
            self._note_change(index)

    def abort(self, rid: str | None, link: EngineLink | None = None) -> None:
        """End the answers that `rid` stands for, and with `link` only those which that engine gives."""
        for answer in self.answers:
            route = answer.generation.route
            is_there = link is None or (route is not None and route.answerer is link)
            if is_there and (rid == answer.rid or answer.query.is_meant_by(rid)):
                self._dispatcher.abort(answer.generation)

    def end(self, finish: Finish) -> None:
        for answer in self.answers:
            self.end_answer(answer, finish)

    def end_answer(self, answer: Answer, finish: Finish) -> None:
        self._dispatcher.end(answer.generation, finish)

    def close(self) -> None:
        """The reader has left: abort what it did not wait for."""
        self.end(Finish(reason="abort", message="The client left."))
        for answer in self.answers:
            if answer.finish is None:
                self._metrics.count_request(answer, is_aborted=True)
                self._log.on_end(answer)

    async def reply(self, write: Callable[["Call"], Reply]) -> Reply:
        """What `write` makes of the answers once all have ended. The first failure is raised."""
        async for answer in self:
            raise_if_failed(answer)
        if sum(answer.num_record_bytes for answer in self.answers) > MAX_INLINE_RECORD_BYTES:
            return await asyncio.to_thread(write, self)
        return write(self)

    def __aiter__(self) -> "Call":
        return self

    async def __anext__(self) -> Answer:
        while self._num_unfinished:
            if not self._changed:
                self._wakeup = self._loop.create_future()
                await self._wakeup
            index, _ = self._changed.popitem(last=False)
            answer = self.answers[index]
            if self._advance(answer):
                if answer.finish is not None and self.before_finish is not None:
                    await self.before_finish(answer)
                return answer
        raise StopAsyncIteration

    def _report_interval(self, query: Query) -> int:
        if query.is_streaming:
            return query.sampling.stream_interval or self.model.options.stream_interval
        # A stop must be seen as soon as it is there, and a session's next turn may take over at any moment.
        return 1 if query.sampling.stops_on_text or query.serving.session else UNSTREAMED_REPORT_INTERVAL

    def _advance(self, answer: Answer) -> bool:
        """Whether there is anything new to tell."""
        if answer.finish is not None:
            return False
        num_tokens_before, read_before_at = answer.num_tokens, answer.read_at
        if not num_tokens_before and self._awaits_prompt_records(answer):
            return False
        if len(answer.generation.output_ids) == num_tokens_before and answer.generation.finish is None:
            return False
        if not num_tokens_before and answer.borrows_from_other_weights:
            self._restart_with_own_records(answer)
            return False
        answer.advance()
        self._metrics.time_tokens(answer, num_tokens_before, answer.read_at - read_before_at)
        if answer.finish is not None:
            self._num_unfinished -= 1
            self._dispatcher.end(answer.generation, answer.finish)
            self._metrics.count_request(answer, is_aborted=answer.finish.reason in ("abort", "error"))
            self._log.on_end(answer)
        return True

    def _awaits_prompt_records(self, answer: Answer) -> bool:
        """No sample shows a token before the first has them all. If that one ends without them, so do the others."""
        source, generation = answer.first_sample, answer.generation
        if not source.lacks_prompt_records:
            return False
        if source.finish is not None:
            self._dispatcher.end(generation, source.finish)
            generation.finish = source.finish
        return generation.finish is None or generation.finish.reason in ("stop", "length")

    def _restart_with_own_records(self, answer: Answer) -> None:
        old = answer.generation
        request = replace(old.request, inspection=answer.first_sample.request.inspection)
        answer.generation = answer.first_sample = self._dispatcher.start(
            request, old.model, old.report_interval, old.on_progress, old.affinity, None, answer.rid
        )
        self._dispatcher.end(old, ABORTED)

    def _note_changes(self, indices: range) -> None:
        for index in indices:
            self._note_change(index)

    def _note_change(self, index: int) -> None:
        self._changed[index] = None
        if self._wakeup is not None and not self._wakeup.done():
            self._wakeup.set_result(None)


def raise_if_failed(answer: Answer) -> None:
    if answer.finish is not None and (error := answer.error):
        raise error
