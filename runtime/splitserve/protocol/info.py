"""What an engine is: its model, its pool, its ports and its adapters."""

from splitserve.options import Role
from splitserve.protocol.values import Message, Value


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
