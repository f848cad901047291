"""What a client asks for, whichever API it used."""

import dataclasses
import secrets
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Meta

from splitserve.frontend.chat import Chat
from splitserve.frontend.embeds import Embeds
from splitserve.frontend.errors import BadRequestError
from splitserve.frontend.fields import Unsupported, per_prompt
from splitserve.frontend.images.given import GivenImage
from splitserve.frontend.images.prompt import ProcessedImage
from splitserve.frontend.parsers.parser import Layout
from splitserve.frontend.sampling import SamplingFields
from splitserve.frontend.serving import Serving
from splitserve.protocol.calls import History
from splitserve.protocol.requests import Grammar, Inspection, NamedProcessor

if TYPE_CHECKING:
    from splitserve.frontend.catalog import ServedModel

MAX_RID_CHARS = 256

Rid = Annotated[str, Meta(min_length=1, max_length=MAX_RID_CHARS)]
Purpose = Literal["embed", "classify", "rerank", "encode"]  # the last takes whatever vector the model gives

UNSUPPORTED_EVERYWHERE: Unsupported = {
    "image_data": (),
    "video_data": (),
    "audio_data": (),
    "session_id": (),
    "return_routed_experts": (False,),
    "return_entropy": (False,),
}


@dataclass(frozen=True)
class FieldNames:
    """How the client's API spells the fields that an error may have to name."""

    prompt: str
    max_new_tokens: str
    sampling_prefix: str = ""
    grammar: str = "response_format"  # this and the next four are the query's own, not its sampling fields
    inspection: str = "return_logprob"
    num_top: str = "top_logprobs_num"
    chosen_ids: str = "token_ids_logprob"
    prompt_position: str = "logprob_start_len"


@dataclass(frozen=True)
class PoolingTask:
    """Asks for one vector in place of an answer."""

    purpose: Purpose
    first_text: str | None = None  # of a pair, whose second is the prompt
    dimensions: int | None = None


@dataclass(frozen=True, kw_only=True)
class Query:
    """One prompt, to be answered `sampling.n` times."""

    rid: str
    batch_rid: str | None = None  # the client's name for all the prompts of its call
    prompt: str | list[int] | Chat | Embeds
    sampling: SamplingFields
    seed: int | None
    max_new_tokens: int | None
    default_max_new_tokens: int | None  # cut to what fits, where an explicit limit is refused; None fills the room
    is_streaming: bool
    names: FieldNames
    given_fields: Container[str] = ()  # the sampling fields that the client set, which the server's preferences spare
    serving: Serving = dataclasses.field(default_factory=Serving)
    needs_text: bool = False  # the reply has no place for token ids
    kept_token_ids: frozenset[int] = frozenset()  # special tokens that stay in the text, whatever the client says
    layout: Layout = dataclasses.field(default_factory=Layout)  # of the answer to a chat
    grammar: Grammar | None = None  # the API's own; a sampling field that holds another is refused
    processor: NamedProcessor | None = None  # the API's own, where the client names none
    reasoning_end_id: int | None = None  # the answer begins in reasoning, and its grammar holds only after this token
    # Its prompt position may be the prompt's length or one more, where nothing is left to record.
    inspection: Inspection | None = None
    router_merges_prompt_records: bool = False  # so they need not be in the reply of a handoff's receiver
    joins_previous: bool = False  # it has much in common with the query before it, so it goes to the same engines
    images: tuple[GivenImage, ...] = ()
    processed_images: tuple[ProcessedImage, ...] = ()  # the same, once they are loaded
    history: History | None = None  # what a session puts before the prompt
    pooling: PoolingTask | None = None
    # Settles what depends on the model or on the prompt's ids. It may run off the event loop.
    refine: "Callable[[Query, ServedModel, list[int]], Query] | None" = None

    @property
    def has_images(self) -> bool:
        return bool(self.images or (self.history and self.history.pictures))

    @property
    def answer_ids(self) -> list[str]:
        return [self.rid] if self.sampling.n == 1 else [f"{self.rid}_{index}" for index in range(self.sampling.n)]

    def is_meant_by(self, target: str | None) -> bool:
        """Whether an abort of `target` is for all of its samples. None stands for every request."""
        return target is None or target in (self.rid, self.batch_rid)

    def field(self, name: str) -> str:
        """The client's path to a sampling field."""
        return self.names.sampling_prefix + self.sampling.spelling_of(name)


def new_rid() -> str:
    return secrets.token_hex(16)


def spread_rids(rid: str | list[str] | None, num_prompts: int, is_batch: bool) -> list[str]:
    if rid is None:
        return [new_rid() for _ in range(num_prompts)]
    if isinstance(rid, str) and is_batch:
        return [f"{rid}_{index}" for index in range(num_prompts)]
    return per_prompt("rid", rid, num_prompts)


def split_prompts(field: str, value: str | Sequence[object]) -> tuple[list[Any], bool]:
    """The prompts in a field that holds one or several, and whether it held a batch."""
    if isinstance(value, str):
        return [value], False
    kinds = set(map(type, value))
    if len(kinds) > 1:
        raise BadRequestError(field, "must be one prompt or a list of prompts of one kind")
    return (list(value), True) if kinds & {str, list} else ([value], False)


def check_batch_size(field: str, num_answers: int, max_answers: int | None) -> None:
    if max_answers is not None and num_answers > max_answers:
        raise BadRequestError(field, f"asks for {num_answers} answers, and one request may have {max_answers}")
