"""The messages between a frontend and an engine: MessagePack, one message per ZMQ frame.

Workers outlive upgrades of their routers, so this protocol only grows. A new field goes last and has a default, a new
message gets a new tag, and each side skips messages that it cannot decode. `PROTOCOL_VERSION` rises with each addition.
"""

from typing import Literal

import msgspec

from splitserve.options import FrontendOptions, Role

PROTOCOL_VERSION = 1

HEARTBEAT_INTERVAL_S = 1.0
HEARTBEAT_TIMEOUT_S = 10.0


class Value(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A part of a message."""


class Message(Value, frozen=True, kw_only=True, tag=True):
    """A whole frame. Its class name is its tag, so that name never changes."""


class Sampling(Value, frozen=True, kw_only=True):
    """How tokens are drawn. The noise depends on (seed, sample index, position, token id) and nothing else."""

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is no limit
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # in [0, 2**64)
    sample_index: int = 0


class Handoff(Value, frozen=True, kw_only=True):
    """Pairs a request on a prefill engine with its twin on a decode engine."""

    side: Literal["send", "receive"]
    room: int
    host: str = ""  # of the prefill engine's bootstrap server; only the receiver needs it
    port: int = 0


class GenerationRequest(Value, frozen=True, kw_only=True):
    """All that an engine needs to begin an answer, or to go on with one that another engine began."""

    prompt_ids: list[int]
    sampling: Sampling
    max_new_tokens: int  # counts `output_ids` too
    stop_token_ids: list[int] = []  # the frontend adds the model's EOS ids, unless told to ignore them
    output_ids: list[int] = []  # what earlier attempts produced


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


class FlushCache(Message, frozen=True):
    """Empties the prefix cache of an idle engine. Answered by `CallResult`."""

    call_id: int


# Engine to frontend.


class ModelInfo(Value, frozen=True, kw_only=True):
    model_path: str
    model_type: str
    architectures: list[str]
    vocab_size: int
    context_length: int
    eos_token_ids: list[int]
    model_fingerprint: str  # weights, their type and the tokenizer: where a stream may resume
    kv_fingerprint: str  # that and the page layout: where pages may move


class EngineInfo(Message, frozen=True, kw_only=True):
    protocol_version: int
    engine_id: str  # drawn at each start
    role: Role
    dp_rank: int  # within the service: replica slot x DP size + local rank
    model: ModelInfo
    page_size: int
    max_total_num_tokens: int
    bootstrap_port: int | None = None


class EngineStatus(Message, frozen=True, kw_only=True):
    """Sent by the link's own thread, so it keeps coming during a long step."""

    engine_id: str
    stalled_s: float = 0.0  # how long the loop has had work without finishing a step
    num_running: int = 0
    num_queued: int = 0
    num_queued_tokens: int = 0
    num_used_tokens: int = 0  # KV that running requests hold
    num_evictable_tokens: int = 0
    num_preemptions: int = 0  # this and the next three count from the engine's start
    num_steps: int = 0
    num_graph_steps: int = 0
    num_failed_handoffs: int = 0
    cache_hit_rate: float = 0.0
    tokens_per_s: float = 0.0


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


class Output(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """New tokens of one attempt. There is one of these per running request and step, hence the lean encoding."""

    rid: str
    attempt: int
    position: int  # of `token_ids[0]` within the answer, so that a frontend can drop what it already has
    token_ids: list[int]
    finish: Finish | None = None
    cached_tokens: CachedTokens | None = None  # in an attempt's first output


class Outputs(Message, frozen=True):
    outputs: list[Output]


class CallResult(Message, frozen=True):
    call_id: int
    ok: bool
    message: str = ""


ToEngine = Hello | Heartbeat | FetchFrontend | Submit | SubmitBatch | Abort | CancelHandoff | FlushCache
ToFrontend = EngineInfo | EngineStatus | FrontendBundle | Outputs | CallResult
