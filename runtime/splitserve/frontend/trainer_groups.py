"""Weight updates that a trainer broadcasts over its process group. Each engine is one rank of that."""

import asyncio
from collections.abc import Awaitable, Mapping
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta

from splitserve.frontend.control import require_all
from splitserve.frontend.errors import BadRequestError, RequestError
from splitserve.frontend.fields import read_fields
from splitserve.frontend.weight_updates import UNSUPPORTED, UpdateFields, WeightUpdates
from splitserve.protocol import calls
from splitserve.protocol.trainer import DEFAULT_GROUP, DEFAULT_TIMEOUT_S, Announced, FloatType, Membership
from splitserve.routing.pool import EnginePool

MAX_TENSORS = 2**17
FLOAT_TYPES: dict[str, FloatType] = {
    spelling: name for name in get_args(FloatType) for spelling in (name, f"torch.{name}")
}

Timeout = Annotated[float, Meta(gt=0, lt=calls.WEIGHT_PHASE_TIMEOUT_S)]
Name = Annotated[str, Meta(pattern=r"\A[^\x00-\x1f\ud800-\udfff]{1,256}\Z")]
Shape = Annotated[list[Annotated[int, Meta(ge=1, le=2**31)]], Meta(max_length=8)]


class GroupFields(msgspec.Struct, kw_only=True):
    group_name: Name = DEFAULT_GROUP


class JoinFields(GroupFields, kw_only=True):
    master_address: Name
    master_port: Annotated[int, Meta(ge=1, le=65535)]
    rank_offset: Annotated[int, Meta(ge=1)]  # rank 0 is the trainer's
    world_size: Annotated[int, Meta(ge=2, le=2**16)]
    backend: Literal["nccl", "gloo"] = "nccl"
    timeout: Timeout = DEFAULT_TIMEOUT_S


class BroadcastFields(UpdateFields, kw_only=True):
    names: Annotated[list[Name], Meta(min_length=1, max_length=MAX_TENSORS)]
    dtypes: list[str]
    shapes: list[Shape]
    timeout: Timeout = DEFAULT_TIMEOUT_S

    def announced(self) -> list[Announced]:
        for field, entries in (("dtypes", self.dtypes), ("shapes", self.shapes)):
            if len(entries) != len(self.names):
                raise BadRequestError(field, f"has {len(entries)} entries for {len(self.names)} names")
        if len(set(self.names)) < len(self.names):
            raise BadRequestError("names", "one comes twice")
        if others := [dtype for dtype in self.dtypes if dtype not in FLOAT_TYPES]:
            raise BadRequestError("dtypes", f"{others[0][:64]!r} is not one of {', '.join(get_args(FloatType))}")
        return list(map(Announced, self.names, map(FLOAT_TYPES.__getitem__, self.dtypes), self.shapes))


async def verdict_of(change: Awaitable[str]) -> tuple[bool, str]:
    try:
        return True, await change
    except RequestError as error:
        return False, str(error)


class TrainerGroups:
    """Each method takes the fields of its route, and raises `RequestError` unless every engine has done its part."""

    def __init__(self, pool: EnginePool, weights: WeightUpdates) -> None:
        self._pool = pool
        self._weights = weights

    async def join(self, values: Mapping[str, Any]) -> str:
        fields, links = read_fields(values, JoinFields), self._pool.links
        if fields.rank_offset + len(links) > fields.world_size:
            raise BadRequestError(
                "world_size", f"is too small for {len(links)} engines, from rank {fields.rank_offset} on"
            )
        members = (
            Membership(
                group_name=fields.group_name,
                host=fields.master_address,
                port=fields.master_port,
                rank=rank,
                world_size=fields.world_size,
                backend=fields.backend,
                patience_s=fields.timeout,
            )
            for rank in range(fields.rank_offset, fields.rank_offset + len(links))
        )
        answers = await asyncio.gather(*(link.call(calls.JoinGroup(next(members))) for link in links))
        joined = [answer.link for answer in answers if answer.problem is None]
        if len(joined) < len(links):
            await self._pool.call_all(calls.LeaveGroup(fields.group_name), joined)
        require_all([answer for answer in answers if answer.problem] or answers)
        return "The engines have joined the group."

    async def update(self, values: Mapping[str, Any]) -> int:
        """Gives the number of requests that had to wait for it."""
        name, has_received = read_fields(values, GroupFields).group_name, False
        try:
            fields = read_fields(values, BroadcastFields, UNSUPPORTED)
            tensors = fields.announced()
            async with self._weights.update() as update:
                await update.prepare(calls.ReceiveTensors(update.id, name, tensors, fields.timeout))
                has_received = True
                await update.prepare(calls.StageUpload(update.id))
                return await update.swap(fields)
        except RequestError as error:
            if has_received:
                raise
            # The trainer may be broadcasting all the same, and the next update would take those tensors for its own.
            await self._pool.call_all(calls.LeaveGroup(name))
            raise RequestError(400, f"{error}. Initialise the group {name!r} anew before the next update") from None

    async def leave(self, values: Mapping[str, Any]) -> str:
        answers = await self._pool.call_all(calls.LeaveGroup(read_fields(values, GroupFields).group_name))
        require_all([answer for answer in answers if answer.status_code != calls.NOT_HERE] or answers)
        return "The engines have left the group."
