"""The transfer seam's part for KV that this engine, or one like it, has computed before and put aside.

Unlike a peer, a tier is asked when a request takes its seat, since only then is it known what the device lacks. No call
blocks.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from splitserve.cache.marks import Marks
from splitserve.protocol.status import TierStatus
from splitserve.scheduler.request import Request


@dataclass(frozen=True)
class Prefetched:
    """The request need not wait for storage any longer."""

    request: Request


@dataclass(frozen=True)
class Restored:
    """The request's pages have the KV of that many more tokens."""

    request: Request
    num_tokens: int
    num_from_storage: int  # of those


TierEvent = Prefetched | Restored


class Tiers:
    """As it stands, an engine with no tiers."""

    def __init__(self) -> None:
        self.marks = Marks()

    @property
    def is_copying(self) -> bool:
        """Whether the device's pages are being read, though no request holds them."""
        return False

    def prefetch(self, request: Request) -> bool:
        """Bring a new request's KV closer. True if it should wait for a `Prefetched`."""
        return False

    def restore(self, request: Request) -> bool:
        """Fill a seated request's pages after those that were cached. True if it must wait for a `Restored`."""
        return False

    def forget(self, request: Request) -> None:
        """It has ended, and nothing need be kept for it."""

    def on_steps(self, num_planned: int, num_retired: int) -> None:
        """Pages are published before they are computed, and can be copied once those steps have retired."""

    def poll(self) -> Sequence[TierEvent]:
        return ()

    def flush(self, kv_fingerprint: str | None = None) -> None:
        """Forget what only this engine has. With a fingerprint, all KV is of those weights from now on."""

    def status(self) -> TierStatus | None:
        return None
