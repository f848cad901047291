"""What acts on every engine of a frontend. The HTTP routes and the offline engine share it."""

import asyncio
import secrets
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, TypeVar, get_args

import msgspec
from msgspec import Meta

from splitserve.frontend.errors import BadRequestError, RefusedByEngineError
from splitserve.frontend.fields import read_fields
from splitserve.protocol import calls
from splitserve.protocol.messages import AbortOrder, Notice
from splitserve.routing.answers import EngineAnswer, problems_of
from splitserve.routing.link import EngineLink
from splitserve.routing.pool import EnginePool

Result = TypeVar("Result")
ResumedTag = Literal["kv_cache", "weights", "cuda_graph"]  # trainers name graphs too, which are never released

FLUSH_RETRY_INTERVAL_S = 0.1
MAX_REMEMBERED_ORDERS = 65536
MAX_SLEEP_S = 240.0  # below the default watchdog
DEFAULT_PROFILED_STEPS = 1000  # a trace is kept in memory until it ends
MAX_PROFILED_STEPS = 100_000

# Takes a request's id or None for all, and the one engine whose requests are meant or None for any.
AbortOwn = Callable[[str | None, EngineLink | None], None]


class FlushFields(msgspec.Struct):
    timeout: Annotated[float, Meta(ge=0, le=3600)] = 0.0


class AbortFields(msgspec.Struct):
    rid: Annotated[str, Meta(max_length=1024)] = ""
    abort_all: bool = False


class PauseFields(msgspec.Struct):
    mode: Literal["abort", "retract", "in_place"] = "abort"


class ReleaseFields(msgspec.Struct):
    tags: list[calls.MemoryTag] | calls.MemoryTag = []


class ResumeFields(msgspec.Struct):
    tags: list[ResumedTag] | ResumedTag = []


class SlowDownFields(msgspec.Struct):
    forward_sleep_time: Annotated[float, Meta(le=MAX_SLEEP_S)] = 0.0


class SettingsFields(msgspec.Struct):
    server_args: Annotated[dict[str, float | int | str | bool | None], Meta(max_length=64)]


class ProfileFields(msgspec.Struct):
    output_dir: Annotated[str, Meta(max_length=4096)] | None = None
    profile_prefix: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.-]{0,64}\Z")] = ""
    start_step: Annotated[int, Meta(ge=0, le=2**31)] = 0
    num_steps: Annotated[int, Meta(ge=1, le=MAX_PROFILED_STEPS)] = DEFAULT_PROFILED_STEPS
    activities: list[Literal["CPU", "GPU"]] = msgspec.field(default_factory=lambda: ["CPU", "GPU"])
    with_stack: bool = True
    record_shapes: bool = False


UNSUPPORTED_PROFILE = {"profile_by_stage": (False,), "merge_profiles": (False,)}


class Control:
    """Each method takes the fields of its route, and raises `RequestError` unless every engine has done its part."""

    def __init__(self, pool: EnginePool, abort_own: AbortOwn, *, is_router: bool) -> None:
        self._pool = pool
        self._abort_own = abort_own
        self._is_router = is_router
        self._obeyed: OrderedDict[str, None] = OrderedDict()
        pool.subscribe_notices(self._on_notice)

    async def flush_cache(self, values: Mapping[str, Any]) -> None:
        deadline = time.monotonic() + read_fields(values, FlushFields).timeout
        busy = self._pool.links
        while True:
            answers = await self._pool.call_all(calls.FlushCache(), busy)
            busy = [answer.link for answer in answers if answer.problem and answer.link.is_open]
            if not busy or time.monotonic() >= deadline:
                require_all(answers)
                return
            await asyncio.sleep(FLUSH_RETRY_INTERVAL_S)

    async def clear_storage(self) -> None:
        require_all(await self._pool.call_all(calls.ClearStorage()))

    async def abort(self, values: Mapping[str, Any]) -> None:
        """A frontend knows only its own requests, so the engines pass the order on to all the others."""
        fields = read_fields(values, AbortFields)
        if not fields.rid and not fields.abort_all:
            raise BadRequestError("rid", "give a request's id, or set abort_all")
        order = AbortOrder(secrets.token_hex(8), None if fields.abort_all else fields.rid, not self._is_router)
        self._remember(order)
        self._abort_own(order.rid, None)
        # An engine that does not answer loses its requests in any case, and any other engine reaches the same routers.
        await self._pool.call_all(calls.RelayAbort(order))

    async def pause(self, values: Mapping[str, Any]) -> None:
        mode = read_fields(values, PauseFields).mode
        require_all(await self._pool.call_all(calls.Pause(retract=mode != "in_place")))
        if mode == "abort":
            await self.abort({"abort_all": True})

    async def resume(self) -> None:
        require_all(await self._pool.call_all(calls.Continue()))

    async def release_memory(self, values: Mapping[str, Any]) -> None:
        tags = _memory_tags(read_fields(values, ReleaseFields).tags)
        require_all(await self._pool.call_all(calls.ReleaseMemory(tags)))

    async def resume_memory(self, values: Mapping[str, Any]) -> None:
        tags = _memory_tags(read_fields(values, ResumeFields).tags)
        require_all(await self._pool.call_all(calls.ResumeMemory(tags)))

    async def slow_down(self, values: Mapping[str, Any]) -> None:
        sleep_s = max(read_fields(values, SlowDownFields).forward_sleep_time, 0.0)
        require_all(await self._pool.call_all(calls.SlowDown(sleep_s)))

    async def change_settings(self, values: Mapping[str, Any]) -> list[EngineAnswer[None]]:
        """Gives each engine's answer, since a refusal is no error here."""
        settings = read_fields(values, SettingsFields).server_args
        for name, value in settings.items():
            if isinstance(value, int) and abs(value) >= 2**63:
                raise BadRequestError(f"server_args.{name[:64]}", "is far too large")
        answers = await self._pool.call_all(calls.ChangeSettings(settings))
        return answers or require_all(answers)  # which raises, as no engine is connected

    async def start_profile(self, values: Mapping[str, Any]) -> None:
        fields = read_fields(values, ProfileFields, UNSUPPORTED_PROFILE)
        call = calls.StartProfile(
            output_dir=fields.output_dir,
            name="-".join(filter(None, [fields.profile_prefix, f"{time.time():.3f}"])),
            num_skipped_steps=fields.start_step,
            num_steps=fields.num_steps,
            activities=fields.activities,
            with_stack=fields.with_stack,
            record_shapes=fields.record_shapes,
        )
        require_all(await self._pool.call_all(call), status_code=500)

    async def stop_profile(self) -> list[str]:
        """Gives the path of each engine's trace, on that engine's machine."""
        answers = require_all(await self._pool.call_all(calls.StopProfile()), status_code=500)
        return [str(answer.value) for answer in answers]

    def _on_notice(self, link: EngineLink, notice: Notice) -> None:
        # Every engine relays an order. A later copy must not hit a request that has come since the first.
        if isinstance(notice, AbortOrder) and notice.order_id not in self._obeyed:
            if not notice.only_here:
                self._remember(notice)
            self._abort_own(notice.rid, link if notice.only_here else None)

    def _remember(self, order: AbortOrder) -> None:
        self._obeyed[order.order_id] = None
        if len(self._obeyed) > MAX_REMEMBERED_ORDERS:
            self._obeyed.popitem(last=False)


def _memory_tags(given: Sequence[str] | str) -> list[calls.MemoryTag]:
    names = [given] if isinstance(given, str) else given
    return [tag for tag in get_args(calls.MemoryTag) if tag in names or not names]


def require_all(answers: Sequence[EngineAnswer[Result]], status_code: int = 400) -> list[EngineAnswer[Result]]:
    problems = problems_of(answers) if answers else ["no engine is connected"]
    if problems:
        num_done = sum(answer.problem is None for answer in answers)
        others = [f"{num_done} of {len(answers)} engines did as asked"] if num_done else []
        raise RefusedByEngineError(status_code, "; ".join(problems + others))
    return list(answers)
