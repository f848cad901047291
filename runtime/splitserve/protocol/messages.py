"""The messages between a frontend and an engine: MessagePack, one message per ZMQ frame.

Workers outlive upgrades of their routers, so this protocol only grows. A new field goes last and has a default, a new
message gets a new tag, and each side skips messages that it cannot decode. `PROTOCOL_VERSION` rises with each addition.
"""

from typing import Any, Literal

import msgspec

from splitserve.options import FrontendOptions, Role

PROTOCOL_VERSION = 5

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


class Grammar(Value, frozen=True, kw_only=True):
    """What an answer must match. Once it is complete only the model's end tokens are allowed, so they must stop it."""

    kind: Literal["json_schema", "regex", "ebnf", "structural_tag"]
    source: str  # `structures.py` has the form of the last kind
    after_token_id: int | None = None  # the answer is free until it has this token, which ends its reasoning


class NamedProcessor(Value, frozen=True, kw_only=True):
    name: str
    params: dict[str, Any] = {}
    is_part_of_api: bool = False  # a built-in one that stands for a field of the API, and so needs no flag


class Shaping(Value, frozen=True, kw_only=True):
    """What changes the logits before the draw, in the order of these fields."""

    repetition_penalty: float = 1.0  # for the tokens of the prompt and the answer
    frequency_penalty: float = 0.0  # this and the next for those of the answer alone
    presence_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    min_new_tokens: int = 0  # holds back the stop tokens, unless a grammar allows nothing else
    processor: NamedProcessor | None = None
    grammar: Grammar | None = None


class Inspection(Value, frozen=True, kw_only=True):
    """Asks for a record of each new token: its logprob, and these. `records.py` has the layout."""

    num_top: int = 0
    chosen_ids: list[int] = []
    hidden_states: bool = False
    # Also for the prompt, from this position on, which is at least 1. In a handoff only the sender can be asked.
    prompt_position: int | None = None


class Handoff(Value, frozen=True, kw_only=True):
    """Pairs a request on the engine that has its KV with its twin on the engine that will answer."""

    side: Literal["send", "receive"]
    room: int
    host: str = ""  # of the sender's bootstrap server; only the receiver needs it
    port: int = 0
    # The sender is still answering, as told by `OfferPages`. The receiver takes the full pages and no token, says so
    # with an empty output, whether or not they came, and then waits for `TakeOver`.
    is_move: bool = False
    sender_rank: int | None = None  # within its worker, modulo their number, if the port may be that of another engine


class PooledPrompt(Value, frozen=True, kw_only=True):
    """Asks for the prompt's vector, and for no token. A model that pools takes no other request."""

    num_second_tokens: int = 0  # at its end, if it is a pair of texts


class Picture(Value, frozen=True, kw_only=True):
    """What a vision encoder takes at once: an image or one tile of it, resized. It stands for a grid of tokens."""

    position: int  # of its first token, within the prompt
    rows: int
    columns: int
    pixels: bytes  # [channel, y, x], a byte each
    gains: tuple[float, float, float] = (1.0, 1.0, 1.0)  # by channel; the encoder gets byte x gain + offset
    offsets: tuple[float, float, float] = (0.0, 0.0, 0.0)
    digest: bytes  # the SHA-256 of all but its position
    num_positions: int = 0  # that it takes for cross-attention; then its grid is one of tiles

    @property
    def num_tokens(self) -> int:
        return self.num_positions or self.rows * self.columns


class GenerationRequest(Value, frozen=True, kw_only=True):
    """All that an engine needs to begin an answer, or to go on with one that another engine began."""

    prompt_ids: list[int]
    sampling: Sampling
    max_new_tokens: int  # counts `output_ids` too
    stop_token_ids: list[int] = []  # the frontend adds the model's EOS ids, unless told to ignore them
    output_ids: list[int] = []  # what earlier attempts produced
    shaping: Shaping | None = None
    inspection: Inspection | None = None
    prompt_embeds: bytes = b""  # [token, channel] in little-endian float32; `prompt_ids` then only give the length
    cache_salt: str = ""  # requests share KV only if their salts are equal
    priority: int = 0  # higher is admitted sooner
    adapter: str = ""  # the digest of its content; only for an engine that says it holds it
    pictures: list[Picture] = []  # in the order of their positions
    pooled: PooledPrompt | None = None

    @property
    def max_length(self) -> int:
        """The device appends a sample to the prompt even when none is wanted, unless the model pools."""
        return len(self.prompt_ids) + (0 if self.pooled else max(self.max_new_tokens, 1))

    def count_extra_bytes(self) -> int:
        """The packed size of what can be large, apart from the token ids."""
        num_bytes = len(self.prompt_embeds) + sum(len(picture.pixels) for picture in self.pictures)
        if not (self.shaping or self.inspection or self.cache_salt):
            return num_bytes
        return num_bytes + len(msgspec.msgpack.encode((self.shaping, self.inspection, self.cache_salt)))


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


class PoolingInfo(Value, frozen=True, kw_only=True):
    """Of a model that answers a prompt with one vector."""

    size: int
    is_unit: bool = False  # its length is 1
    truncated_length: int | None = None  # what a long prompt is cut to, if not to the context length
    lowers_case: bool = False
    labels: list[str] = []  # this and the rest are a classifier's, whose vector has a logit for each
    problem_type: str = ""  # as in config.json
    ranks_by_sigmoid: bool = False
    padding_id: int | None = None  # it reads the last token that is not this one


class VisionInfo(Value, frozen=True, kw_only=True):
    """The pictures that a model takes."""

    image_token_id: int
    token_side: int  # in pixels
    patches_per_token: int
    max_picture_tokens: int
    tile_side: int = 0  # in pixels, if every picture is a square of one size
    # If not 0, the model attends to pictures across. Each is then a grid of up to so many tiles of `token_side`, and
    # takes `max_picture_tokens` positions at the start of the prompt. In the text, one image token stands for it.
    max_tiles: int = 0

    @property
    def tile_grids(self) -> list[tuple[int, int]]:
        """Their rows and columns, in the order in which Mllama numbers them."""
        sides = range(1, self.max_tiles + 1)
        return [(rows, columns) for rows in sides for columns in sides if rows * columns <= self.max_tiles]

    def pixels_for(self, num_tokens: int) -> int:
        """Along one side."""
        return self.tile_side or num_tokens * self.token_side


class ModelInfo(Value, frozen=True, kw_only=True):
    model_path: str
    model_type: str
    architectures: list[str]
    vocab_size: int
    context_length: int
    eos_token_ids: list[int]
    model_fingerprint: str  # weights, their type and the tokenizer: where a stream may resume
    kv_fingerprint: str  # that and the page layout: where pages may move
    hidden_size: int = 0
    weight_version: str = "default"  # a label of the user's choosing
    is_encoder_decoder: bool = False  # its answer does not continue its prompt
    pooling: PoolingInfo | None = None
    vision: VisionInfo | None = None


class NamedAdapter(Value, frozen=True):
    path: str
    digest: str


class HeldAdapters(Value, frozen=True, kw_only=True):
    named: dict[str, NamedAdapter] = {}
    digests: frozenset[str] = frozenset()  # of those, and of some that have lost their names a while ago
    problems: dict[str, str] = {}  # by name: why a declared one is not loaded


class EngineInfo(Message, frozen=True, kw_only=True):
    """Sent again when it changes. New weights are told between the last output of the old and the first of the new."""

    protocol_version: int
    engine_id: str  # drawn at each start
    role: Role
    dp_rank: int  # within the service: replica slot x DP size + local rank
    model: ModelInfo
    page_size: int
    max_total_num_tokens: int
    bootstrap_port: int | None = None
    max_queued_requests: int = 2**31
    move_port: int | None = None  # where it offers the KV of requests that move; on a prefill engine the bootstrap port
    is_draining: bool = False  # its worker is shutting down, and exits once it has no request
    adapters: HeldAdapters = HeldAdapters()
    released_memory: tuple[str, ...] = ()  # its tags; with any, the engine takes no step


class GrammarStatus(Value, frozen=True, kw_only=True):
    num_queued: int = 0  # requests that wait for their grammar or logit processor; the rest count from the start
    num_compilations: int = 0
    compile_s: float = 0.0  # of those, with their waits
    num_cache_hits: int = 0  # also of a grammar that was still compiling
    num_failures: int = 0
    num_timeouts: int = 0


class Distribution(Value, frozen=True, kw_only=True):
    bounds: list[float] = []
    counts: list[int] = msgspec.field(default_factory=lambda: [0])  # up to each bound, and above the last
    total: float = 0.0


class HandoffQueues(Value, frozen=True, kw_only=True):
    num_waiting: int = 0  # for their peer, for room or for their first step
    num_moving: int = 0


class HandoffStatus(Value, frozen=True, kw_only=True):
    sending: HandoffQueues = HandoffQueues()
    receiving: HandoffQueues = HandoffQueues()
    received_bytes: dict[str, int] = {}  # of KV since the start, by transport
    num_never_paired: int = 0  # of the failed ones, since the start
    latency_ms: Distribution = Distribution()  # this and the next of sent ones, from their prompt's last step on
    speed_gb_s: Distribution = Distribution()
    last_failure: str = ""
    fallback: str = ""  # why some peer's KV did not come by the best transport


class TierStatus(Value, frozen=True, kw_only=True):
    max_host_tokens: int = 0
    num_host_tokens: int = 0
    num_saved_tokens: int = 0  # from the device to the host; this and the rest count from the start
    num_restored_tokens: int = 0
    num_stored_tokens: int = 0  # from the host to storage
    num_prefetched_tokens: int = 0
    storage_faults: dict[str, int] = {}


class DraftCounts(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """Of an engine that speculates. A pass counts even if it had no draft, unless it ended a prompt."""

    num_passes: int = 0
    num_proposed: int = 0  # the depths of their drafts
    num_accepted: int = 0

    @property
    def accept_length(self) -> float:
        """Tokens per pass."""
        return 1 + self.num_accepted / self.num_passes if self.num_passes else 0.0

    @property
    def accept_rate(self) -> float:
        return self.num_accepted / max(self.num_proposed, 1)

    def plus(self, other: "DraftCounts | None") -> "DraftCounts":
        if other is None:
            return self
        return DraftCounts(
            self.num_passes + other.num_passes,
            self.num_proposed + other.num_proposed,
            self.num_accepted + other.num_accepted,
        )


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
    is_paused: bool = False
    grammars: GrammarStatus = GrammarStatus()
    handoffs: HandoffStatus = HandoffStatus()
    tiers: TierStatus | None = None
    max_running: int = 0
    num_queued_again: int = 0  # of the queued ones, after a preemption
    num_evicted_tokens: int = 0  # since the start, to make room
    queue_time_s: Distribution = Distribution()  # until a request's first admission
    startup_s: float = 0.0
    last_tokens_per_s: float = 0.0  # unlike `tokens_per_s`, it stays when the engine falls idle
    is_stuck: bool = False  # its step has taken far longer than steps of that size do
    num_generated_tokens: int = 0  # this and the next since the start
    num_prompt_tokens: int = 0
    clock_s: float = 0.0  # the engine's own, against which its counts give rates
    drafts: DraftCounts | None = None  # since the start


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
