"""One rank's view of its worker: where it stands, and with whom it computes what."""

import contextlib
import os
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from splitserve.distributed.member import Member
from splitserve.distributed.peers import ALONE, ConnectedPeers, Peers
from splitserve.options.parallel import ParallelOptions, Place

Value = TypeVar("Value")


@dataclass(frozen=True)
class Ranks:
    """By default, those of a worker that is one process."""

    shape: ParallelOptions = field(default_factory=ParallelOptions)
    member: Member | None = None
    parts: Peers = ALONE  # that divide this stage's layers, and have the same tokens
    stages: Peers = ALONE  # that have the same part of the other layers, the first stage first
    experts: Peers = ALONE  # among which routed experts are divided
    uses_nccl: bool = False
    num_sharers: int = 1  # of the device's memory, this rank included

    @classmethod
    def connect(cls, member: Member, device: torch.device) -> "Ranks":
        shape, (engine, stage, part) = member.shape, member.place
        has_own_device = device.type != "cpu" and shape.gpu_id_step > 0
        uses_nccl = has_own_device and device.type == "cuda"
        if uses_nccl and shape.nnodes == 1:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        num_local_ranks = shape.num_ranks // shape.nnodes
        if device.type == "cpu":
            torch.set_num_threads(max(torch.get_num_threads() // num_local_ranks, 1))

        def peers_at(name: str, places: list[Place]) -> Peers:
            ranks = list(map(shape.rank_at, places))
            return ConnectedPeers(member, name, ranks, uses_nccl=uses_nccl) if len(ranks) > 1 else ALONE

        parts = experts = peers_at("parts", [Place(engine, stage, each) for each in range(shape.num_parts)])
        stages = peers_at("stages", [Place(engine, each, part) for each in range(shape.pp_size)])
        if shape.engines_share_experts:
            numbers = (divmod(each, shape.num_parts) for each in range(shape.tp_size))
            experts = peers_at("experts", [Place(other, stage, each) for other, each in numbers])
        return cls(shape, member, parts, stages, experts, uses_nccl, 1 if has_own_device else num_local_ranks)

    @property
    def is_last_stage(self) -> bool:
        return self.stages.index == self.stages.size - 1

    def working(self) -> contextlib.AbstractContextManager[None]:
        """Gives the block a deadline, if other ranks could hold it up."""
        return self.member.waiting_for(()) if self.member and self.shape.divides_model else contextlib.nullcontext()

    def gather(self, value: Value, kind: Any) -> list[Value]:
        """As `Member.gather`."""
        return [value] if self.member is None else self.member.gather(value, kind)
