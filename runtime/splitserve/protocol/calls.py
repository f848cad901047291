"""What a frontend may ask of an engine besides tokens. Each call travels in a `CallRequest` and has one `CallResult`.

A call's class name is its name on the wire, so that never changes. An engine refuses a call that it does not know.
"""

from typing import Any, ClassVar, Generic, Literal, TypeVar, get_args

from splitserve.options.adapters import AdapterSource
from splitserve.protocol.messages import AbortOrder
from splitserve.protocol.requests import Picture
from splitserve.protocol.status import EngineStatus
from splitserve.protocol.trainer import Announced, Membership
from splitserve.protocol.values import Value

Result = TypeVar("Result")
MemoryTag = Literal["kv_cache", "weights"]

WEIGHT_PHASE_TIMEOUT_S = 1800.0


class RefusedError(Exception):
    """An engine's no. It has changed nothing."""

    def __init__(self, message: str, status_code: int = 400) -> None:
        super().__init__(message)
        self.status_code = status_code


class EngineCall(Value, Generic[Result], frozen=True):
    # A call that acts between two steps waits for the current one, and the default watchdog allows a step this long.
    timeout_s: ClassVar[float] = 300.0

    @classmethod
    def result_type(cls) -> Any:
        return get_args(cls.__orig_bases__[0])[0]  # type: ignore[attr-defined]


class MemoryUsage(Value, frozen=True, kw_only=True):
    weight_bytes: int = 0
    kv_bytes: int = 0
    graph_bytes: int = 0


class EngineDescription(Value, frozen=True, kw_only=True):
    options: dict[str, Any]  # of its worker, without the keys
    memory: MemoryUsage
    status: EngineStatus


class DescribeEngine(EngineCall[EngineDescription], frozen=True):
    timeout_s: ClassVar[float] = 8.0  # it waits for no step, and SGLang's router waits for 10 s


class FlushCache(EngineCall[None], frozen=True):
    """Empties the prefix cache, unless a request is running."""


class ClearStorage(EngineCall[None], frozen=True):
    """Removes all KV from the engine's store, whichever engine wrote it."""


class WatchPrefixes(EngineCall[None], frozen=True):
    """Has the engine send `PrefixChanges` to this frontend from now on, beginning with all that it has cached."""


class BeginDrain(EngineCall[None], frozen=True):
    """Has the engine tell all its frontends that its worker is shutting down."""

    timeout_s: ClassVar[float] = 8.0  # it waits for no step, only for their word


class RelayAbort(EngineCall[None], frozen=True):
    """Passes an order on to all of the engine's frontends, and is answered when they have acted on it."""

    order: AbortOrder


class Pause(EngineCall[None], frozen=True):
    """No more steps until `Continue`. With `retract`, running requests give up their KV and go back to the queue."""

    retract: bool


class Continue(EngineCall[None], frozen=True):
    pass


class ReleaseMemory(EngineCall[None], frozen=True):
    """Running requests go back to the queue, and no step runs until all that is released has been resumed."""

    tags: list[MemoryTag]


class ResumeMemory(EngineCall[None], frozen=True):
    tags: list[MemoryTag]


class SlowDown(EngineCall[None], frozen=True):
    sleep_s: float  # before each step


class ChangeSettings(EngineCall[None], frozen=True):
    """All of them, or none."""

    values: dict[str, Any]


class StartProfile(EngineCall[None], frozen=True, kw_only=True):
    output_dir: str | None
    name: str  # the start of the trace's file name
    num_skipped_steps: int
    num_steps: int
    activities: list[Literal["CPU", "GPU"]]
    with_stack: bool
    record_shapes: bool


class StopProfile(EngineCall[str], frozen=True):
    """Gives the trace's path."""


# A weight update goes: begin, stage, drain, commit. Nothing changes before the commit, and `EndUpdate` follows in any
# case. A frontend takes all of its engines through one phase before it begins the next.


class BeginUpdate(EngineCall[None], frozen=True):
    update_id: str


class StageFromDisk(EngineCall[None], frozen=True):
    timeout_s: ClassVar[float] = WEIGHT_PHASE_TIMEOUT_S
    update_id: str
    model_path: str


class UploadTensors(EngineCall[None], frozen=True):
    """The next piece of a safetensors file."""

    update_id: str
    data: bytes


class ReceiveTensors(EngineCall[None], frozen=True):
    """Takes the place of an upload. An engine that fails in it leaves the group."""

    timeout_s: ClassVar[float] = WEIGHT_PHASE_TIMEOUT_S
    update_id: str
    group_name: str
    tensors: list[Announced]  # in the order of their broadcasts
    patience_s: float  # for each


class StageUpload(EngineCall[None], frozen=True):
    timeout_s: ClassVar[float] = WEIGHT_PHASE_TIMEOUT_S
    update_id: str


class DrainForUpdate(EngineCall[None], frozen=True):
    """Answered once the answers that have begun are finished. All other requests are held until the update ends."""

    timeout_s: ClassVar[float] = WEIGHT_PHASE_TIMEOUT_S
    update_id: str


class CommitUpdate(EngineCall[int], frozen=True):
    """Gives the number of requests that were held. With nothing staged, only the version changes."""

    update_id: str
    weight_version: str | None


class EndUpdate(EngineCall[None], frozen=True):
    update_id: str


class JoinGroup(EngineCall[None], frozen=True):
    timeout_s: ClassVar[float] = WEIGHT_PHASE_TIMEOUT_S
    member: Membership


class LeaveGroup(EngineCall[None], frozen=True):
    group_name: str


class ReadWeights(EngineCall[list[Any]], frozen=True):
    name: str
    num_rows: int


class LoadAdapter(EngineCall[None], frozen=True):
    timeout_s: ClassVar[float] = WEIGHT_PHASE_TIMEOUT_S
    source: AdapterSource


class UnloadAdapter(EngineCall[None], frozen=True):
    """Takes the name away. The requests that have the adapter finish with it."""

    name: str


class DeclareAdapters(EngineCall[None], frozen=True):
    """Replaces the last declaration, and is answered at once. The engine tries each adapter until it has loaded."""

    sources: tuple[AdapterSource, ...]


# A session lives in one engine. The others answer these calls with a refusal whose status is `NOT_HERE`.

NOT_HERE = 404
MAX_SESSION_TOKENS = 2**22


class OpenSession(EngineCall[None], frozen=True):
    session_id: str


class FindSession(EngineCall[None], frozen=True):
    session_id: str


class CloseSession(EngineCall[None], frozen=True):
    session_id: str


class History(Value, frozen=True):
    turn_id: str
    token_ids: list[int]
    pictures: list[Picture] = []


class ReadHistory(EngineCall[History], frozen=True, kw_only=True):
    """A turn's prompt and its answer. With `may_interrupt`, a turn that is still running is stopped for this."""

    session_id: str
    rid: str
    with_output: bool
    may_interrupt: bool


class NewTurn(Value, frozen=True):
    turn_id: str  # unlike a rid, never used again
    rid: str
    input_ids: list[int]  # what follows the history
    # Among those ids, at positions that count the history too. Of equal ones in a call, only the first has pixels.
    pictures: list[Picture] = []


class AddTurns(EngineCall[None], frozen=True, kw_only=True):
    session_id: str
    parent_id: str | None
    num_history_tokens: int
    replace: bool  # first discards the parent's descendants, or with no parent all turns
    turns: list[NewTurn]


class EndTurn(EngineCall[None], frozen=True):
    session_id: str
    turn_id: str
    output_ids: list[int] | None  # None takes a failed turn back


class MovedTurn(NewTurn, frozen=True, kw_only=True):
    parent_id: str | None
    num_history_tokens: int
    output_ids: list[int] | None  # None while it runs


class SessionCopy(Value, frozen=True):
    session_id: str
    turns: list[MovedTurn]  # parents first


class BorrowSession(EngineCall[SessionCopy | None], frozen=True):
    """Gives any session that is not on the move. Calls for it wait until it is settled."""


class LodgeSession(EngineCall[None], frozen=True):
    """Takes a session in. Calls for it wait until it is settled."""

    timeout_s: ClassVar[float] = 8.0  # it waits for no step, and the session's client may be waiting for it
    session: SessionCopy


class SettleSession(EngineCall[None], frozen=True):
    session_id: str
    stays: bool  # in this engine


class SessionCounts(Value, frozen=True):
    num_open: int
    num_leaving: int  # that a router is about to borrow


class CountSessions(EngineCall[SessionCounts], frozen=True):
    timeout_s: ClassVar[float] = 8.0
