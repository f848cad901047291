"""The answers to one call of the API, read as they grow."""

import asyncio
import functools
import time
from collections import OrderedDict
from collections.abc import Sequence

from splitserve.frontend.answer import Answer
from splitserve.frontend.catalog import ServedModel
from splitserve.frontend.errors import error_of
from splitserve.frontend.metrics import RequestMetrics
from splitserve.frontend.query import Query
from splitserve.protocol.messages import Finish, GenerationRequest
from splitserve.routing.dispatch import Dispatcher

UNSTREAMED_REPORT_INTERVAL = 64  # also the most tokens that a lost engine takes with it


class Call:
    """Iterating gives each answer that has grown or finished, until all have finished.

    Nothing is queued per token. A reader that falls behind gets all that it missed in one step.
    """

    def __init__(self, model: ServedModel, dispatcher: Dispatcher, metrics: RequestMetrics, arrived_at: float) -> None:
        self.model_name = model.name
        self.created = int(time.time())
        self.answers: list[Answer] = []
        self.num_prompt_tokens = 0  # each prompt counts once, whatever its number of samples
        self._model = model
        self._dispatcher = dispatcher
        self._metrics = metrics
        self._arrived_at = arrived_at
        self._loop = asyncio.get_running_loop()
        self._changed: OrderedDict[int, None] = OrderedDict()  # answers' indices, as an ordered set
        self._wakeup: asyncio.Future[None] | None = None
        self._num_unfinished = 0
        self._first_samples: list[Answer] = []

    @property
    def num_cached_tokens(self) -> int:
        return sum(answer.num_cached_tokens for answer in self._first_samples)

    def start(self, query: Query, samples: Sequence[GenerationRequest]) -> None:
        # A stop string must be seen as soon as it is there, or the engine would run on in vain.
        report_interval = query.stream_interval or (1 if query.sampling.stop else UNSTREAMED_REPORT_INTERVAL)
        fingerprint = self._model.info.model_fingerprint
        for sample_index, request in enumerate(samples):
            index = len(self.answers)
            rid = query.rid if len(samples) == 1 else f"{query.rid}_{sample_index}"
            generation = self._dispatcher.start(
                request, fingerprint, report_interval, functools.partial(self._note_change, index)
            )
            self.answers.append(Answer(index, rid, query, generation, self._model.tokenizer, self._arrived_at))
        self._first_samples.append(self.answers[-len(samples)])
        self._num_unfinished += len(samples)
        self.num_prompt_tokens += len(samples[0].prompt_ids)

    def end(self, finish: Finish, rid: str | None = None) -> None:
        for answer in self.answers:
            if rid is None or answer.rid == rid or answer.rid.startswith(f"{rid}_"):
                self._dispatcher.end(answer.generation, finish)

    def close(self) -> None:
        """The reader has left: abort what it did not wait for."""
        self.end(Finish(reason="abort", message="The client left."))
        for answer in self.answers:
            if answer.finish is None:
                self._metrics.count_request(answer, is_aborted=True)

    async def wait(self) -> None:
        """Read every answer to its end. The first failure is raised."""
        async for answer in self:
            raise_if_failed(answer)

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
                return answer
        raise StopAsyncIteration

    def _advance(self, answer: Answer) -> bool:
        """Whether there is anything new to tell."""
        if answer.finish is not None:
            return False
        num_tokens_before, read_before_at = answer.num_tokens, answer.read_at
        if len(answer.generation.output_ids) == num_tokens_before and answer.generation.finish is None:
            return False
        answer.advance()
        self._metrics.time_tokens(num_tokens_before, answer.num_tokens, answer.read_at - read_before_at)
        if answer.finish is not None:
            self._num_unfinished -= 1
            self._dispatcher.end(answer.generation, answer.finish)
            self._metrics.count_request(answer, is_aborted=answer.finish.reason in ("abort", "error"))
        return True

    def _note_change(self, index: int) -> None:
        self._changed[index] = None
        if self._wakeup is not None and not self._wakeup.done():
            self._wakeup.set_result(None)


def raise_if_failed(answer: Answer) -> None:
    if answer.finish is not None and answer.finish.reason == "error":
        raise error_of(answer.finish)
