"""A request inside an engine: its tokens, and how far their KV has come."""

import logging
import time
from array import array
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from msgspec.structs import replace

from splitserve.cache.kv import Allocation, CacheKey
from splitserve.protocol.messages import CachedTokens, Finish, Output, PromptRecords, Submit
from splitserve.protocol.prefixes import key_ids_of, namespace_of
from splitserve.protocol.requests import count_pixel_bytes
from splitserve.protocol.status import DraftCounts
from splitserve.scheduler.adapters import Adapter, SlottedAdapter
from splitserve.scheduler.guides import Guide
from splitserve.scheduler.step import RowExtras
from splitserve.scheduler.stopwatch import Stopwatch


class RequestKey(NamedTuple):
    frontend: bytes
    rid: str
    attempt: int


class Direction(Enum):
    LOAD = auto()  # its KV comes from elsewhere
    STORE = auto()  # its KV and its next token go elsewhere, and it ends there
    COPY = auto()  # its KV goes elsewhere, while it runs on


@dataclass(frozen=True, slots=True)
class Seat:
    """What an admitted request holds."""

    row: int
    allocation: Allocation
    extras: RowExtras | None
    adapter: SlottedAdapter | None = None


class Request:
    def __init__(self, frontend: bytes, submit: Submit, record_bytes: int) -> None:
        """Raises `OverflowError` for a token id that is negative or beyond 32 bits."""
        inputs = submit.request
        self.frontend, self.rid, self.attempt = frontend, submit.rid, submit.attempt
        self.client_rid = submit.client_rid or submit.rid
        self.stopwatch = Stopwatch()
        self.arrived_at = time.monotonic()  # for the metrics alone: no decision depends on a clock
        self.sampling = inputs.sampling
        self.shaping = inputs.shaping
        self.priority = inputs.priority
        self.handoff = submit.handoff
        self.namespace = namespace_of(inputs)
        self.pictures = inputs.pictures
        self.num_pixel_bytes = count_pixel_bytes(self.pictures)
        self._key_ids = array("I")
        self.record_bytes = record_bytes  # of one position; 0 with no inspection
        self.guide: Guide | None = None
        self.adapter: Adapter | None = None
        self._inspection = inputs.inspection  # its prompt position moves on as records are reported
        self._prompt_embeds = inputs.prompt_embeds
        self._pooled = inputs.pooled
        self.vector = b""  # of a pooled prompt, as far as it has come
        self.token_ids = array("I", inputs.prompt_ids)  # and the output, as far as the host has seen it
        self.token_ids.extend(inputs.output_ids)
        self.num_prompt_tokens = len(inputs.prompt_ids)
        self._max_length = self.num_prompt_tokens + inputs.max_new_tokens
        self._stop_token_ids = frozenset(inputs.stop_token_ids)

        # Nothing is sampled from an answer's last token, so that one needs no KV.
        self.max_computed_tokens = max(self._max_length - 1, len(self.token_ids))
        self.num_scheduled_tokens = 0  # that have KV once the steps in flight are done
        self.num_granted_pages: list[int] = []  # that its row's page tables have; empty until the row is set up
        self.max_steady_tokens = 0  # how far it can go one token a step with no further grant; 0 while it is behind
        self.seat: Seat | None = None
        self.last_step = 0  # the number of the newest step that it is in
        self.transfer: Direction | None = None  # from the look-up until the transfer has ended
        self.is_restoring = False  # a tier is filling its pages
        self.cached_tokens: CachedTokens | None = None  # as of its first admission
        self.num_preemptions = 0
        self.unreported_drafts: DraftCounts | None = None
        self.is_resumed = bool(inputs.output_ids)  # a client is in the middle of its answer
        self.is_held = bool(submit.handoff and submit.handoff.is_move)  # it gets no step until it is taken over
        self.next_offer: tuple[int, int] | None = None  # a room and its tokens, while the last offer is ending
        self.is_finished = False

        self._report_interval = submit.report_interval
        self._unreported: list[int] = []
        self._unreported_records = bytearray()
        self._has_reported = False
        self._has_reported_prompt = False
        self._max_streaming_length = 0  # below it, each token is reported as it comes, with nothing else to tell

    @property
    def key(self) -> RequestKey:
        return RequestKey(self.frontend, self.rid, self.attempt)

    @property
    def is_lent(self) -> bool:
        """Whether anything but a step may touch its pages."""
        return self.transfer is not None or self.is_restoring

    @property
    def keeps_window(self) -> bool:
        """Whether its sliding pages must stay, since a copy reads the window as it was when that began."""
        return self.transfer is Direction.COPY

    @property
    def is_receiver(self) -> bool:
        return self.handoff is not None and self.handoff.side == "receive"

    @property
    def has_begun(self) -> bool:
        """Whether it has results already, which tie the rest of it to the same weights."""
        return len(self.token_ids) > self.num_prompt_tokens or self._has_reported_prompt

    @property
    def awaits_guide(self) -> bool:
        return self.guide is None and bool(self.shaping and (self.shaping.grammar or self.shaping.processor))

    @property
    def key_ids(self) -> "array[int]":
        """Its tokens as caches know them."""
        if not self.pictures:
            return self.token_ids
        if len(self._key_ids) != len(self.token_ids):
            self._key_ids = key_ids_of(self.token_ids, self.pictures)
        return self._key_ids

    @property
    def cache_key(self) -> CacheKey:
        """A position's sample or record comes from the logits of the token before it, so that one must be computed."""
        first_position = self._inspection and self._inspection.prompt_position
        return CacheKey(self.namespace, self.key_ids, (first_position or len(self.token_ids)) - 1)

    @property
    def extras(self) -> RowExtras | None:
        if self._pooled:
            return RowExtras(self.num_prompt_tokens, num_second_tokens=self._pooled.num_second_tokens)
        if not (self.shaping or self._inspection or self._prompt_embeds):
            return None
        stop_token_ids = sorted(self._stop_token_ids)
        return RowExtras(
            self.num_prompt_tokens, self.shaping, stop_token_ids, self.guide, self._inspection, self._prompt_embeds
        )

    @property
    def num_due_tokens(self) -> int:
        """How many tokens a step could compute. If all known ones are scheduled, the device knows one more."""
        return max(len(self.token_ids) - self.num_scheduled_tokens, 1)

    def count_loaded_tokens(self, page_size: int) -> int:
        """Whose KV a peer sends. In a move, the sender still writes to the last page."""
        num_tokens = len(self.token_ids)
        return num_tokens - num_tokens % page_size if self.handoff and self.handoff.is_move else num_tokens

    @property
    def num_missing_tokens(self) -> int:
        """Of the longest answer that it may give."""
        return self._max_length - len(self.token_ids)

    def log(self, logger: logging.Logger, level: int, news: str, *values: object) -> None:
        """Under the id that its client knows."""
        logger.log(level, f"Request %r {news}", self.client_rid, *values, extra={"rid": self.client_rid})

    def report_nothing(self) -> Output:
        return Output(self.rid, self.attempt, len(self.token_ids) - self.num_prompt_tokens, [])

    def report_prompt(self, records: PromptRecords) -> Output:
        assert self._inspection is not None
        self._has_reported_prompt = True
        end = records.position + len(records.data) // self.record_bytes
        self._inspection = replace(self._inspection, prompt_position=end if end < self.num_prompt_tokens else None)
        return replace(self.report_nothing(), prompt_records=records)

    def add_records(self, records: bytes) -> None:
        """Of the tokens that `append` gets next."""
        self._unreported_records += records

    def append(self, token_ids: list[int]) -> Output | None:
        """Take sampled tokens, up to the one that ends the answer. Returns an output if one is due."""
        known = self.token_ids
        length = len(known)
        # The middle of a stream: this runs for nearly every row of every step.
        if length + len(token_ids) < self._max_streaming_length and self._stop_token_ids.isdisjoint(token_ids):
            known.fromlist(token_ids)
            return Output(self.rid, self.attempt, length - self.num_prompt_tokens, token_ids)
        for token_id in token_ids:
            if len(known) < self._max_length:
                known.append(token_id)
                self._unreported.append(token_id)
            if len(known) == self._max_length:
                return self.report(Finish(reason="length", num_preemptions=self.num_preemptions))
            if token_id in self._stop_token_ids:
                finish = Finish(reason="stop", matched_token_id=token_id, num_preemptions=self.num_preemptions)
                return self.report(finish)
        is_due = not self._has_reported or len(self._unreported) >= self._report_interval
        return self.report(None) if is_due else None

    def report(self, finish: Finish | None) -> Output:
        """All that the frontend has not been told yet."""
        token_ids, self._unreported = self._unreported, []
        cached_tokens, laps_s = (None, None) if self._has_reported else (self.cached_tokens, self._laps_s())
        self._has_reported = True
        if self._report_interval == 1 and self._inspection is None:
            self._max_streaming_length = self._max_length
        position = len(self.token_ids) - len(token_ids) - self.num_prompt_tokens
        records = bytes(self._unreported_records[: len(token_ids) * self.record_bytes])
        self._unreported_records.clear()
        vector = self.vector if finish and finish.reason == "length" else b""
        return Output(self.rid, self.attempt, position, token_ids, finish, cached_tokens, records, None, laps_s, vector)

    def _laps_s(self) -> dict[str, float] | None:
        if self.last_step:
            self.stopwatch.lap("prefill")
        return dict(self.stopwatch.laps_s) or None
