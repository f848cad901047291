"""A request on its way through the engines."""

from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from splitserve.protocol.info import ModelInfo
from splitserve.protocol.messages import CachedTokens, Finish, Output, PromptRecords
from splitserve.protocol.requests import GenerationRequest, Handoff
from splitserve.protocol.status import DraftCounts
from splitserve.routing.journey import Journey
from splitserve.routing.link import EngineLink
from splitserve.routing.placement import Affinity, Route


@dataclass(eq=False, slots=True, kw_only=True)
class Generation:
    """A request's inputs and, apart from them, its output so far: all that it takes to resume it anywhere.

    A reader keeps its own place in `output_ids`, so a slow one costs no memory beyond the answer itself.
    """

    rid: str  # unique within this frontend, whatever the client calls its request
    client_rid: str = ""
    request: GenerationRequest
    model: ModelInfo  # what it was made for, and from its first result on, what computed that
    report_interval: int = 1
    on_progress: Callable[[], None] = lambda: None
    affinity: Affinity = field(default_factory=Affinity)
    handoff: Handoff | None = None  # that another router has arranged; only the first attempt keeps to it
    record_bytes: int = 0  # of one position; 0 with no inspection
    prompt_position: int | None = None  # of the first record that is still to come
    output_ids: list[int] = field(default_factory=list)  # empty until the prompt's records are whole
    records: bytearray = field(default_factory=bytearray)
    prompt_records: bytearray = field(default_factory=bytearray)
    vector: bytes = b""  # of a pooled prompt
    drafts: DraftCounts | None = None
    finish: Finish | None = None
    is_aborting: bool = False  # it only waits for the tokens that its engine has not reported yet
    cached_tokens: CachedTokens = field(default_factory=CachedTokens)
    dp_rank: int | None = None
    attempt: int = 0  # the one whose outputs count
    last_attempt: int = 0  # ahead of that during a move
    num_failures: int = 0
    num_strikes: int = 0  # failures with no progress in between
    num_tokens_at_strike: int = 0
    route: Route | None = None
    early_outputs: list[Output] = field(default_factory=list)  # of a receiver that is ahead of its sender's records
    may_hand_off: bool = True
    was_restarted: bool = False  # so it has been accepted, and is no longer one to refuse for a full queue
    full_links: tuple[EngineLink, ...] = ()  # those that have just had no room in their queue
    give_up_at: float | None = None  # on the loop's clock, once it has had to wait for an engine
    is_canary: bool = False  # its first route went through one
    placed_at: float | None = None  # this and the next on the monotonic clock
    first_token_at: float | None = None
    journey: Journey = field(default_factory=Journey)

    @property
    def weight_version(self) -> str:
        return self.model.weight_version

    @property
    def lacks_prompt_records(self) -> bool:
        return self.prompt_position is not None

    @property
    def is_sender(self) -> bool:
        """Whether another worker gives the answer."""
        return self.handoff is not None and self.handoff.side == "send"

    def may_run_on(self, link: EngineLink) -> bool:
        """Until it has a token, it follows an engine through weight updates."""
        fingerprint = self.model.model_fingerprint
        return fingerprint == link.info.model.model_fingerprint if self.output_ids else link.serves(fingerprint)

    def accept_weights(self, model: ModelInfo) -> bool:
        """Whether results of `model` may join those so far. If not, all that the client has not seen is dropped."""
        if not (self.output_ids or self.prompt_records or self.early_outputs):
            self.model = model
        elif model.model_fingerprint != self.model.model_fingerprint:
            if not self.output_ids and self.request.inspection:
                self.prompt_records, self.prompt_position = bytearray(), self.request.inspection.prompt_position
            return False
        return True

    def new_attempt(self) -> int:
        self.last_attempt += 1
        return self.last_attempt

    def remainder(self) -> GenerationRequest:
        """What the next attempt has to do."""
        request = self.request
        if not self.last_attempt:
            return request
        return replace(
            request,
            output_ids=list(self.output_ids),
            max_new_tokens=0 if self.is_sender else request.max_new_tokens,
            inspection=request.inspection and replace(request.inspection, prompt_position=self.prompt_position),
        )

    def add_prompt_records(self, records: PromptRecords) -> bool:
        """False if they leave a gap."""
        if self.prompt_position is None:
            return True
        if records.position > self.prompt_position:
            return False
        data = records.data[(self.prompt_position - records.position) * self.record_bytes :]
        self.prompt_records += data
        end = self.prompt_position + len(data) // self.record_bytes
        self.prompt_position = end if end < len(self.request.prompt_ids) else None
        return True


def without_prompt_records(request: GenerationRequest) -> GenerationRequest:
    if request.inspection is None:
        return request
    return replace(request, inspection=replace(request.inspection, prompt_position=None))
