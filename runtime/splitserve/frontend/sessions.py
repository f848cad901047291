"""Sessions as a frontend sees them. Each lives in one engine, its home, so that all routers find the same tree."""

import asyncio
import dataclasses
import secrets
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Annotated, Any, TypeVar

import msgspec
import xxhash
from msgspec import Meta

from splitserve.frontend.answer import Answer
from splitserve.frontend.call import Call
from splitserve.frontend.embeds import Embeds
from splitserve.frontend.errors import BadRequestError, UnavailableError
from splitserve.frontend.fields import read_fields
from splitserve.frontend.intake import MAX_REPEATED_TOKENS, Job
from splitserve.frontend.query import Query
from splitserve.frontend.serving import SessionId, SessionParams
from splitserve.protocol import calls
from splitserve.protocol.calls import MAX_SESSION_TOKENS, NOT_HERE
from splitserve.protocol.messages import Notice, StopTurn
from splitserve.protocol.requests import MAX_PIXEL_BYTES, GenerationRequest, count_pixel_bytes, without_repeated_pixels
from splitserve.routing.answers import EngineAnswer
from splitserve.routing.dispatch import ABORTED
from splitserve.routing.link import EngineLink
from splitserve.routing.pool import EnginePool
from splitserve.scheduler.pictures import text_start

Result = TypeVar("Result")


class OpenFields(msgspec.Struct):
    capacity_of_str_len: Annotated[int, Meta(ge=0)]  # SGLang requires it, and sets no limit by it either
    session_id: SessionId | None = None


class CloseFields(msgspec.Struct):
    session_id: SessionId


class Sessions:
    def __init__(self, pool: EnginePool, find_homes: Callable[[], Awaitable[list[EngineLink]]]) -> None:
        self._find_homes = find_homes
        self.running: dict[str, Turns] = {}  # by the id of each turn that has not been reported
        self._pool = pool
        self._errands: set[asyncio.Task[None]] = set()
        pool.subscribe_notices(self._on_notice)

    async def open(self, values: Mapping[str, Any]) -> str:
        session_id = read_fields(values, OpenFields).session_id
        if session_id is None:
            session_id = secrets.token_hex(16)
        elif any(answer.problem is None for answer in await self._search(session_id, calls.FindSession(session_id))):
            raise BadRequestError("session_id", f"{session_id!r} is open already")
        # Two routers that open one id at once choose the same home, which then refuses the second.
        home = homes_by_likelihood(session_id, await self._find_homes())[0]
        _value_of(await home.call(calls.OpenSession(session_id)))
        return session_id

    async def close(self, values: Mapping[str, Any]) -> None:
        session_id = read_fields(values, CloseFields).session_id
        await self._search(session_id, calls.CloseSession(session_id))

    async def ask_home(self, session_id: str, call: calls.EngineCall[Result]) -> EngineAnswer[Result]:
        if not (answers := await self._search(session_id, call)):
            raise UnavailableError("no engine is connected")
        return min(answers, key=lambda answer: (answer.status_code == NOT_HERE, answer.status_code))

    def tell_home(self, home: EngineLink, call: calls.EndTurn) -> asyncio.Task[None]:
        """The call is sent at once, and again if the session has moved."""

        async def follow_up(sent: Awaitable[EngineAnswer[None]]) -> None:
            if _may_have_moved(await sent):
                await self._search(call.session_id, call)

        self._errands.add(errand := asyncio.create_task(follow_up(home.call(call))))
        errand.add_done_callback(self._errands.discard)
        return errand

    async def _search(self, session_id: str, call: calls.EngineCall[Result]) -> list[EngineAnswer[Result]]:
        """The home is the likeliest engine, unless engines have come or gone since the session was opened."""
        links = homes_by_likelihood(session_id, self._pool.links)
        answers = await self._pool.call_all(call, links[:1])
        if all(map(_is_a_miss, answers)):
            answers += await self._pool.call_all(call, links[1:])
        # A session on the move may reach its new home after that was asked, and leave its old one before.
        if all(map(_is_a_miss, answers)) and any(map(_may_have_moved, answers)):
            return await self._pool.call_all(call)
        return answers

    def _on_notice(self, link: EngineLink, notice: Notice) -> None:
        if isinstance(notice, StopTurn) and notice.turn_id in self.running:
            turns = self.running[notice.turn_id]
            turns.home = link
            turns.stop(notice.turn_id)


class Turns:
    """What one call adds to a session: a turn for each of its answers. The methods are used in their order here."""

    def __init__(self, sessions: Sessions, params: SessionParams) -> None:
        assert params.id is not None
        self.home: EngineLink | None = None
        self._sessions = sessions
        self._params = params
        self._session_id = params.id
        self._history: calls.History | None = None
        self._turn_ids: list[str] = []  # by the index of the answer
        self._stopped_early: list[int] = []
        self._call: Call | None = None

    async def with_history(self, queries: Sequence[Query]) -> Sequence[Query]:
        params = self._params
        if isinstance(queries[0].prompt, Embeds):
            raise BadRequestError("session_params", "a session holds token ids, and input_embeds has none")
        if params.rid is None:
            await self._ask(calls.FindSession(self._session_id))
            return queries
        call = calls.ReadHistory(
            session_id=self._session_id,
            rid=params.rid,
            with_output=not params.drop_previous_output,
            may_interrupt=bool(params.replace),
        )
        history = await self._ask(call)
        assert history is not None
        self._history = history = _cut(history, params.offset) if params.offset else history
        if len(queries) * len(history.token_ids) > MAX_REPEATED_TOKENS:
            raise BadRequestError("session_params", f"the batch repeats over {MAX_REPEATED_TOKENS} tokens of history")
        return [dataclasses.replace(query, history=history) for query in queries]

    async def add(self, jobs: Sequence[Job]) -> None:
        """Only now, with the prompts checked, does the tree change."""
        num_history_tokens = min(_count_shared_tokens(self._history, job.samples[0]) for job in jobs)
        samples = [pair for job in jobs for pair in zip(job.query.answer_ids, job.samples, strict=True)]
        if sum(len(sample.prompt_ids) - num_history_tokens for _, sample in samples) > MAX_SESSION_TOKENS:
            raise BadRequestError("session_params", f"a session holds {MAX_SESSION_TOKENS} tokens")
        sent_digests: set[bytes] = set()
        turns = [_turn_of(rid, sample, num_history_tokens, sent_digests) for rid, sample in samples]
        if sum(count_pixel_bytes(turn.pictures) for turn in turns) > MAX_PIXEL_BYTES:
            raise BadRequestError("session_params", f"a session holds {MAX_PIXEL_BYTES} bytes of resized images")
        self._turn_ids = [turn.turn_id for turn in turns]
        self._sessions.running |= dict.fromkeys(self._turn_ids, self)
        call = calls.AddTurns(
            session_id=self._session_id,
            parent_id=self._history.turn_id if self._history else None,
            num_history_tokens=num_history_tokens,
            replace=bool(self._params.replace),
            turns=turns,
        )
        assert self.home is not None
        answer = await self.home.call(call)
        if _may_have_moved(answer):  # while the prompts were checked
            await self._ask(calls.FindSession(self._session_id))
            answer = await self.home.call(call)
        _value_of(answer)

    def follow(self, call: Call) -> None:
        """The home has each answer before its client does, so the next turn finds it through any router."""
        self._call = call
        call.before_finish = self._report_finished
        for index in self._stopped_early:
            call.end_answer(call.answers[index], ABORTED)

    def stop(self, turn_id: str) -> None:
        index = self._turn_ids.index(turn_id)
        if self._call is None:
            self._stopped_early.append(index)
            self._report(index, [])
        else:
            answer = self._call.answers[index]
            self._call.end_answer(answer, ABORTED)
            self._report(index, answer.generation.output_ids)

    def close(self) -> None:
        """An answer whose client has left stays in the tree as far as it came. Those of a failed call do not."""
        answers = self._call.answers if self._call else []
        has_failed = not answers or any(answer.error for answer in answers)
        for index in range(len(self._turn_ids)):
            self._report(index, None if has_failed else answers[index].output_ids)

    async def _report_finished(self, answer: Answer) -> None:
        if sent := self._report(answer.index, None if answer.error else answer.output_ids):
            await asyncio.shield(sent)

    def _report(self, index: int, output_ids: list[int] | None) -> asyncio.Task[None] | None:
        turn_id = self._turn_ids[index]
        if self.home is None or self._sessions.running.pop(turn_id, None) is None:
            return None
        return self._sessions.tell_home(self.home, calls.EndTurn(self._session_id, turn_id, output_ids))

    async def _ask(self, call: calls.EngineCall[Result]) -> Result | None:
        answer = await self._sessions.ask_home(self._session_id, call)
        self.home = answer.link
        return _value_of(answer)


def _cut(history: calls.History, offset: int) -> calls.History:
    token_ids = history.token_ids[:offset]
    pictures = [picture for picture in history.pictures if picture.position < len(token_ids)]
    is_between_tiles = len(pictures) < len(history.pictures) and history.pictures[len(pictures)].is_further_tile
    if is_between_tiles or (pictures and pictures[-1].position + pictures[-1].num_tokens > len(token_ids)):
        raise BadRequestError("session_params.offset", f"cuts the image that has position {pictures[-1].position}")
    return calls.History(history.turn_id, token_ids, pictures)


def _count_shared_tokens(history: calls.History | None, request: GenerationRequest) -> int:
    """Pictures that a model attends to across come before all text, so after a change of them nothing is shared."""
    if history is None or (text_start(history.pictures + request.pictures) and history.pictures != request.pictures):
        return 0
    return min(len(history.token_ids), len(request.prompt_ids))


def _turn_of(rid: str, request: GenerationRequest, num_history_tokens: int, sent_digests: set[bytes]) -> calls.NewTurn:
    own_pictures = [picture for picture in request.pictures if picture.position >= num_history_tokens]
    pictures = without_repeated_pixels(own_pictures, sent_digests)
    return calls.NewTurn(secrets.token_hex(12), rid, request.prompt_ids[num_history_tokens:], pictures)


def homes_by_likelihood(session_id: str, links: Sequence[EngineLink]) -> list[EngineLink]:
    return sorted(links, key=lambda link: -xxhash.xxh3_64_intdigest(f"{link.info.engine_id} {session_id}".encode()))


def _is_a_miss(answer: EngineAnswer[Result]) -> bool:
    return answer.status_code in (NOT_HERE, 503)


def _may_have_moved(answer: EngineAnswer[Result]) -> bool:
    return _is_a_miss(answer) and answer.link.info.is_draining


def _value_of(answer: EngineAnswer[Result]) -> Result | None:
    if answer.problem is None:
        return answer.value
    if answer.status_code == NOT_HERE:
        raise BadRequestError("session_params.id", "no such session is open; it may have expired, or lost its worker")
    if answer.status_code >= 500:
        raise UnavailableError(answer.problem)
    field, _, problem = answer.problem.partition(": ")
    raise BadRequestError(None, answer.problem) if " " in field else BadRequestError(field, problem)
