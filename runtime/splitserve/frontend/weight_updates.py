"""Takes all of a frontend's engines through a weight update together: if one cannot, none changes."""

import contextlib
import secrets
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Mapping
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta

from splitserve.frontend.control import Control, require_all
from splitserve.frontend.errors import RequestError, UnavailableError
from splitserve.frontend.fields import read_fields
from splitserve.protocol import calls
from splitserve.routing.answers import problems_of
from splitserve.routing.placement import prefer_decoders
from splitserve.routing.pool import EnginePool

PIECE_BYTES = 16 * 2**20

Version = Annotated[str, Meta(min_length=1, max_length=256)]


class UpdateFields(msgspec.Struct, kw_only=True):
    load_format: Literal["auto", "safetensors"] = "auto"
    abort_all_requests: bool = False
    weight_version: Version | None = None


class DiskFields(UpdateFields):
    model_path: Annotated[str, Meta(min_length=1, max_length=4096)]


class VersionFields(msgspec.Struct):
    new_version: Version
    abort_all_requests: bool = True


class ReadFields(msgspec.Struct):
    name: Annotated[str, Meta(max_length=1024)]
    truncate_size: Annotated[int, Meta(ge=1, le=2**31)] = 100


UNSUPPORTED = {"keep_pause": (False,), "is_async": (False,)}


class Outcome(NamedTuple):
    success: bool
    message: str
    num_paused_requests: int


async def outcome_of(update: Awaitable[int]) -> Outcome:
    try:
        return Outcome(True, "The weights are updated.", await update)
    except RequestError as error:
        return Outcome(False, str(error), 0)


class Update:
    """An update on the engines that were connected when it began."""

    def __init__(self, pool: EnginePool, control: Control) -> None:
        self.id = secrets.token_hex(8)
        self._pool = pool
        self._control = control
        self._links = pool.links

    async def prepare(self, call: calls.EngineCall[None]) -> None:
        answers = await self._pool.call_all(call, self._links)
        if problems := problems_of(answers) if answers else ["no engine is connected"]:
            raise RequestError(400, f"{'; '.join(problems)}. The weights are unchanged")

    async def swap(self, fields: UpdateFields) -> int:
        # Only now, so that an update which fails its checks has disturbed nobody.
        if fields.abort_all_requests:
            await self._control.abort({"abort_all": True})
        await self.prepare(calls.DrainForUpdate(self.id))
        return await self.commit(fields.weight_version)

    async def commit(self, weight_version: str | None) -> int:
        answers = require_all(await self._pool.call_all(calls.CommitUpdate(self.id, weight_version), self._links))
        return sum(answer.value or 0 for answer in answers)

    async def end(self) -> None:
        await self._pool.call_all(calls.EndUpdate(self.id), self._links)


class WeightUpdates:
    """Each method takes the fields of its route. An update gives the number of requests that had to wait for it."""

    def __init__(self, pool: EnginePool, control: Control) -> None:
        self._pool = pool
        self._control = control

    async def from_disk(self, values: Mapping[str, Any]) -> int:
        fields = read_fields(values, DiskFields, UNSUPPORTED)
        async with self.update() as update:
            await update.prepare(calls.StageFromDisk(update.id, fields.model_path))
            return await update.swap(fields)

    async def from_tensors(self, values: Mapping[str, Any], safetensors_file: AsyncIterable[bytes]) -> int:
        fields = read_fields(values, UpdateFields, UNSUPPORTED)
        async with self.update() as update:
            async for piece in _in_pieces(safetensors_file):
                await update.prepare(calls.UploadTensors(update.id, piece))
            await update.prepare(calls.StageUpload(update.id))
            return await update.swap(fields)

    async def set_version(self, values: Mapping[str, Any]) -> str:
        fields = read_fields(values, VersionFields)
        async with self.update() as update:
            if fields.abort_all_requests:
                await self._control.abort({"abort_all": True})
            await update.commit(fields.new_version)
        return fields.new_version

    def version(self) -> str:
        """Where engines differ, that of the first which answers requests."""
        links = prefer_decoders(self._pool.ready_links or self._pool.links)
        if not links:
            raise UnavailableError("no engine is connected")
        return links[0].info.model.weight_version

    async def read(self, values: Mapping[str, Any]) -> list[Any]:
        fields = read_fields(values, ReadFields)
        call = calls.ReadWeights(fields.name, fields.truncate_size)
        first = require_all(await self._pool.call_all(call, self._pool.links[:1]))[0]
        if not np.isnan(first.value or []).any():
            return first.value or []
        # NaN stands for the experts that only the engine's siblings hold.
        weights = first.link.info.model.model_fingerprint
        alike = [link for link in self._pool.links if link.info.model.model_fingerprint == weights]
        parts = np.array([answer.value for answer in require_all(await self._pool.call_all(call, alike))])
        merged: list[Any] = np.fmax.reduce(parts).tolist()
        return merged

    @contextlib.asynccontextmanager
    async def update(self) -> AsyncIterator[Update]:
        update = Update(self._pool, self._control)
        try:
            await update.prepare(calls.BeginUpdate(update.id))
            yield update
        finally:
            await update.end()


async def _in_pieces(chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    pending = bytearray()
    async for chunk in chunks:
        for start in range(0, len(chunk), PIECE_BYTES):
            pending += chunk[start : start + PIECE_BYTES]
            if len(pending) >= PIECE_BYTES:
                yield bytes(pending)
                pending.clear()
    yield bytes(pending)
