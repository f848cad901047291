"""The messages between a frontend and an engine: MessagePack, one message per ZMQ frame.

Workers outlive upgrades of their routers, so this protocol only grows. A new field goes last and has a default, a new
message gets a new tag, and each side skips messages that it cannot decode. `PROTOCOL_VERSION` rises with each addition.
That holds for the parts in `requests.py`, `info.py` and `status.py` too.
"""

from typing import Literal

import msgspec

from splitserve.options import FrontendOptions
from splitserve.protocol.info import EngineInfo
from splitserve.protocol.requests import GenerationRequest, Handoff
from splitserve.protocol.status import DraftCounts, EngineStatus
from splitserve.protocol.values import Message, Value

PROTOCOL_VERSION = 6

HEARTBEAT_INTERVAL_S = 1.0
HEARTBEAT_TIMEOUT_S = 10.0


# Frontend to engine. An engine tells frontends apart by their ZMQ identity.


class Hello(Message, frozen=True):
    """Answered by `EngineInfo`."""

    protocol_version: int


class Heartbeat(Message, frozen=True):
    """Answered by `EngineStatus`. An engine aborts the requests of a frontend that stops sending these."""


class FetchFrontend(Message, frozen=True):
    """Answered by `FrontendBundle`."""


class Submit(Message, frozen=True, kw_only=True):
    rid: str
    attempt: int
    request: GenerationRequest
    handoff: Handoff | None = None
    report_interval: int = 1  # tokens per `Output`; the first and the last token never wait
    client_rid: str = ""  # the client's name for the request, for logs


class SubmitBatch(Message, frozen=True):
    """Requests that arrive together, and so can share their first step."""

    submits: list[Submit]


class Abort(Message, frozen=True):
    """Ends a request with an `abort` finish. An unknown one is ignored."""

    rid: str
    attempt: int


class CancelHandoff(Message, frozen=True):
    """Tells a receiver that its sender is gone, so that it prefills by itself now and not at the deadline."""

    rid: str
    attempt: int


class OfferPages(Message, frozen=True):
    """Sends a request's KV to the receiver of a move, while the request runs on. It replaces an earlier offer."""

    rid: str
    attempt: int
    room: int
    num_tokens: int  # of prompt and answer, as the receiver knows them


class TakeOver(Message, frozen=True):
    """Lets the receiver of a move go on. It computes the KV that has not come."""

    rid: str
    attempt: int
    output_ids: list[int]  # that the sender has produced since the receiver was submitted


class CallRequest(Message, frozen=True):
    """One of the calls in `calls.py`. Answered by `CallResult`."""

    call_id: int
    name: str
    arguments: bytes  # MessagePack


class Present(Message, frozen=True):
    """Answers a `RollCall`."""

    number: int


# Engine to frontend.


class PrefixChanges(Message, frozen=True, kw_only=True):
    """What has entered and left the prefix cache, as the marks of `prefixes.py`. Asked for by `WatchPrefixes`."""

    is_whole: bool = False  # `added` is all that the cache has
    added: list[int] = []
    removed: list[int] = []


class HostPrefixChanges(PrefixChanges, frozen=True, kw_only=True):
    """The same, of the host tier."""


class FrontendBundle(Message, frozen=True, kw_only=True):
    """All that a frontend needs to turn this model's text into tokens and back."""

    options: FrontendOptions
    files: dict[str, bytes]  # by bare file name, as in a model's folder; `--chat-template` is chat_template.jinja


class CachedTokens(Value, frozen=True, kw_only=True):
    """Prompt tokens that the engine did not compute, by where their KV came from."""

    device: int = 0
    host: int = 0
    storage: int = 0
    peer: int = 0


class Finish(Value, frozen=True, kw_only=True):
    """Why an attempt ended. `handed_off` ends a sender, which emits no token: its receiver does."""

    reason: Literal["stop", "length", "abort", "handed_off", "error"]
    matched_token_id: int | None = None
    message: str | None = None
    status_code: int | None = None  # of an error: 4xx if the request is at fault, 5xx if another engine may succeed
    num_preemptions: int = 0
    is_busy: bool = False  # the error is only that the engine's queue is full
    is_final: bool = False  # whatever its status, another engine would fail alike


class PromptRecords(Value, frozen=True):
    position: int  # of the first, within the prompt
    data: bytes


class Output(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """New tokens of one attempt. There is one of these per running request and step, hence the lean encoding."""

    rid: str
    attempt: int
    position: int  # of `token_ids[0]` within the answer, so that a frontend can drop what it already has
    token_ids: list[int]
    finish: Finish | None = None
    cached_tokens: CachedTokens | None = None  # with an attempt's first token, or its finish
    records: bytes = b""  # one for each of `token_ids`, if the request has an inspection
    prompt_records: PromptRecords | None = None  # in outputs of their own, in order, and all before the first token
    # With `cached_tokens`: how long each stage since the admission took, of `restore`, `receive`, `prefill`, `send`.
    laps_s: dict[str, float] | None = None
    vector: bytes = b""  # of a pooled prompt, with its finish: little-endian float32
    drafts: DraftCounts | None = None  # since its last output


class Outputs(Message, frozen=True):
    outputs: list[Output]


class CallResult(Message, frozen=True):
    call_id: int
    value: bytes = b""  # MessagePack
    problem: str | None = None  # why there is no value
    status_code: int = 200


class AbortOrder(Message, frozen=True):
    """Asks a frontend to abort the requests that its clients know by this id, or with None all."""

    order_id: str  # the same in the copy that each engine relays
    rid: str | None
    only_here: bool  # spare the requests that other engines answer


class StopTurn(Message, frozen=True):
    """Asks a frontend to abort a turn of a session, and to report it at once."""

    turn_id: str


class RollCall(Message, frozen=True):
    """Answered by `Present`, which shows that the frontend has acted on all that came before."""

    number: int


Notice = AbortOrder | StopTurn
AboutAttempt = Abort | CancelHandoff | OfferPages | TakeOver
ToScheduler = Submit | SubmitBatch | AboutAttempt
ToEngine = Hello | Heartbeat | FetchFrontend | ToScheduler | CallRequest | Present
AboutPrefixes = PrefixChanges | HostPrefixChanges
ToFrontend = EngineInfo | EngineStatus | FrontendBundle | Outputs | AboutPrefixes | CallResult | Notice | RollCall
