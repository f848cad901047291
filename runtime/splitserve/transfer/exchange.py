"""What the two ends of a handoff have in common."""

import asyncio
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from splitserve.options import HandoffOptions
from splitserve.protocol.info import ModelInfo
from splitserve.protocol.requests import Handoff
from splitserve.protocol.secret import ClusterSecret
from splitserve.scheduler.transfers import Lease
from splitserve.transfer.copier import PageCopier
from splitserve.transfer.frames import Claim
from splitserve.transfer.transports.choice import start_transports, transport_names
from splitserve.transfer.windows import Windows, window_bytes


@dataclass(frozen=True)
class LocalEnd:
    """What all of an engine's handoffs share."""

    model: ModelInfo
    copier: PageCopier
    windows: Windows
    secret: ClusterSecret
    timeout_s: float

    @classmethod
    def open(
        cls, model: ModelInfo, copier: PageCopier, options: HandoffOptions, secret: ClusterSecret, address: str | None
    ) -> "LocalEnd":
        """`address` is the one at which peers reach this engine, if any can."""
        backend, windows = options.disaggregation_transfer_backend, Windows(copier, None, [])
        address = None if model.pooling else address  # only generation is handed off
        if address is not None and (names := transport_names(backend, address, is_on_gpu=copier.memory.is_on_gpu)):
            window = copier.memory.open_window(window_bytes(copier.groups))
            windows = Windows(copier, window, start_transports(names, backend, window, address))
        return cls(model, copier, windows, secret, options.disaggregation_timeout)


@dataclass(eq=False)
class Exchange:
    """One request's handoff, as the scheduler and the transfer thread both see it."""

    handoff: Handoff
    tokens_digest: bytes
    num_tokens: int  # whose KV is wanted
    num_record_bytes: int
    on_ready: Callable[[], None]
    is_paired: bool = False
    has_all_pages: bool = False  # a sender needs no further lease
    num_sent_bytes: int = 0
    received_bytes: Counter[str] = field(default_factory=Counter)  # by transport
    num_loaded_tokens: int = 0
    next_token_id: int | None = None
    record: bytes = b""
    _leases: asyncio.Queue[Lease] = field(default_factory=lambda: asyncio.Queue(1))

    def claim(self, local: LocalEnd) -> Claim:
        return Claim(self.handoff.room, local.model.kv_fingerprint, self.tokens_digest, self.handoff.sender_rank)

    def lend(self, lease: Lease) -> None:
        """A lease covers all that came before it, so only the latest is kept."""
        if self._leases.full():
            self._leases.get_nowait()
        self._leases.put_nowait(lease)
        is_whole = lease.num_tokens >= self.num_tokens if self.handoff.is_move else lease.next_token_id is not None
        self.has_all_pages = is_whole and self.handoff.side == "send"

    async def next_lease(self) -> Lease:
        return await self._leases.get()
