"""What a router tells the operator, as the JSON of `GET /report`. It only grows, like `service.py`."""

import math
from typing import Annotated, Literal

import msgspec

REPORT_PATH = "/report"
REPORT_VERSION = 1

Amount = Annotated[float, msgspec.Meta(ge=0, le=1e15)]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)]


class Load(msgspec.Struct, frozen=True, kw_only=True):
    """Of all engines of one role that take work."""

    num_queued_tokens: Count = 0
    kv_usage: Amount = 0.0  # in whole pools, with what their queues will need


class Probe(msgspec.Struct, frozen=True, kw_only=True):
    """How a request through an untested revision went. `alone` means that no peer has its KV fingerprint."""

    outcome: Literal["moved", "alone", "failed"]
    transport: str = ""
    detail: str = ""  # why it failed, or why it took no better transport
    needs_peer: bool = True  # a model that pools hands nothing off


class Durations(msgspec.Struct, kw_only=True):
    """Enough for a geometric mean, which a few stragglers do not sway."""

    count: Count = 0
    log_sum: float = 0.0

    def add(self, duration_s: float) -> None:
        self.count += 1
        self.log_sum += math.log(max(duration_s, 1e-9))


class Score(msgspec.Struct, kw_only=True):
    num_requests: Count = 0
    num_errors: Count = 0
    num_resumed: Count = 0  # failures that no client saw
    num_unanswered: Count = 0  # refused as invalid, or given up before the first token: either side may be at fault
    first_token: Durations = msgspec.field(default_factory=Durations)  # for each prompt token that was not cached
    next_token: Durations = msgspec.field(default_factory=Durations)


class RouterReport(msgspec.Struct, frozen=True, kw_only=True):
    version: int = REPORT_VERSION
    uptime_s: Amount = 0.0
    quiet_s: Amount | None = None  # since a request was last open, if one ever was
    loads: dict[str, Load] = {}  # by role
    probes: dict[str, Probe] = {}  # by revision
    round: str = ""  # of the trial that the scores are for
    canary: Score = msgspec.field(default_factory=Score)
    others: Score = msgspec.field(default_factory=Score)
    transports: dict[str, str] = {}  # those that decode engines mostly get KV by, each with why no better one works
    adapter_problems: dict[str, str] = {}  # by revision: why one of its declared adapters is not loaded
