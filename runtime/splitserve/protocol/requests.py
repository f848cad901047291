"""What a frontend asks an engine to generate, as a value that can resume anywhere."""

from collections.abc import Iterable
from typing import Any, Literal

import msgspec

from splitserve.protocol.values import Value

MAX_PIXEL_BYTES = 96 * 2**20  # of one prompt or one session, which has to fit an engine's frame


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
    digest: bytes  # the SHA-256 of all but its place in the prompt
    num_positions: int = 0  # that it takes for cross-attention; then its grid is one of tiles
    is_further_tile: bool = False  # of the same image as the picture before it

    @property
    def num_tokens(self) -> int:
        return self.num_positions or self.rows * self.columns


def count_pixel_bytes(pictures: Iterable[Picture]) -> int:
    return sum(len(picture.pixels) for picture in pictures)


def without_repeated_pixels(pictures: Iterable[Picture], sent_digests: set[bytes]) -> list[Picture]:
    """Adds to `sent_digests`."""
    kept = []
    for picture in pictures:
        kept.append(msgspec.structs.replace(picture, pixels=b"") if picture.digest in sent_digests else picture)
        sent_digests.add(picture.digest)
    return kept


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
        num_bytes = len(self.prompt_embeds) + count_pixel_bytes(self.pictures)
        if not (self.shaping or self.inspection or self.cache_salt):
            return num_bytes
        return num_bytes + len(msgspec.msgpack.encode((self.shaping, self.inspection, self.cache_salt)))
