"""An engine's part in a weight update. The old weights serve until the commit, and no answer sees both."""

import asyncio
import logging
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Protocol

from msgspec.structs import replace

from splitserve.engine.desk import Desk, as_refusal
from splitserve.engine.loop import EngineLoop
from splitserve.protocol import calls
from splitserve.protocol.calls import RefusedError
from splitserve.protocol.info import ModelInfo
from splitserve.protocol.messages import HEARTBEAT_INTERVAL_S
from splitserve.scheduler.request import Request
from splitserve.transfer.peer import PeerTransfers

logger = logging.getLogger(__name__)

UPDATE_TIMEOUT_S = 2 * calls.WEIGHT_PHASE_TIMEOUT_S

# Copies checked weights into the model, and gives the model's description as it then is.
Staged = Callable[[ModelInfo], ModelInfo]


class Weights(Protocol):
    """Staging leaves the model and the device alone, so any thread may do it. A mistake raises `StartupError`."""

    @property
    def max_upload_bytes(self) -> int: ...

    def stage_from_disk(self, model_path: str) -> Staged: ...

    def stage_upload(self, file: Path) -> Staged: ...

    def read(self, name: str, num_rows: int) -> list[Any]: ...


@dataclass(eq=False)
class Update:
    update_id: str
    frontend: bytes
    # A file, because parsing gigabytes from memory would hold the GIL until the frontends take the engine for dead.
    upload: IO[bytes] | None = None
    staged: Staged | None = None
    is_drained: bool = False


class WeightUpdates:
    def __init__(
        self, weights: Weights, loop: EngineLoop, transfers: PeerTransfers, desk: Desk, *, is_disabled: bool
    ) -> None:
        self._weights = weights
        self._loop = loop
        self._scheduler = loop.scheduler
        self._transfers = transfers
        self._desk = desk
        self._is_disabled = is_disabled
        self._update: Update | None = None
        self._watch: asyncio.Task[None] | None = None
        desk.handle(calls.BeginUpdate, self._begin)
        desk.handle(calls.StageFromDisk, self._stage_from_disk)
        desk.handle(calls.UploadTensors, self._upload)
        desk.handle(calls.StageUpload, self._stage_upload)
        desk.handle(calls.DrainForUpdate, self._drain)
        desk.handle(calls.CommitUpdate, self._commit)
        desk.handle(calls.EndUpdate, lambda call, _: self._end(call.update_id))
        desk.handle(calls.ReadWeights, lambda call, _: desk.on_loop(lambda: self._read(call)))

    def check_enabled(self) -> None:
        if self._is_disabled:
            raise RefusedError(
                "this worker runs with --disable-weight-updates; in an InferenceService, change spec.model instead"
            )

    def upload_file(self, update_id: str, num_new_bytes: int) -> IO[bytes]:
        """Where an update's tensors go, as a safetensors file. Raises `OSError` too."""
        update, limit = self._current(update_id), self._weights.max_upload_bytes
        update.upload = update.upload or tempfile.TemporaryFile()  # noqa: SIM115 (`_end` closes it)
        if update.upload.tell() + num_new_bytes > limit:
            raise RefusedError(f"the tensors take more than {limit} bytes, which is the whole model in float32")
        return update.upload

    async def _begin(self, call: calls.BeginUpdate, frontend: bytes) -> None:
        self.check_enabled()
        if self._update is not None:
            raise RefusedError("another update is under way")
        self._update = Update(call.update_id, frontend)
        self._watch = asyncio.create_task(self._end_if_abandoned(self._update))

    async def _end_if_abandoned(self, update: Update) -> None:
        for _ in range(round(UPDATE_TIMEOUT_S / HEARTBEAT_INTERVAL_S)):
            await asyncio.sleep(HEARTBEAT_INTERVAL_S)
            if self._update is not update:
                return
            if update.frontend not in self._loop.link.live_frontends():
                break
        logger.warning("Giving up a weight update that its frontend has not finished")
        await self._end(update.update_id)

    async def _end(self, update_id: str) -> None:
        update = self._update
        if update is not None and update.update_id == update_id:
            self._update = None
            if update.upload is not None:
                update.upload.close()
            await self._desk.on_loop(lambda: self._scheduler.waiting.admit_only(None))

    def _current(self, update_id: str) -> Update:
        update = self._update
        if update is None or update.update_id != update_id:
            raise RefusedError("the engine has given this update up")
        return update

    async def _stage_from_disk(self, call: calls.StageFromDisk, frontend: bytes) -> None:
        await self._stage(self._current(call.update_id), lambda: self._weights.stage_from_disk(call.model_path))

    async def _upload(self, call: calls.UploadTensors, frontend: bytes) -> None:
        try:
            await asyncio.to_thread(_append, self.upload_file(call.update_id, len(call.data)), call.data)
        except OSError as error:
            raise RefusedError(f"cannot keep the upload in a temporary file: {error}; set TMPDIR") from None

    async def _stage_upload(self, call: calls.StageUpload, frontend: bytes) -> None:
        update = self._current(call.update_id)
        if update.upload is None:
            raise RefusedError("nothing has been uploaded")
        file = Path(f"/dev/fd/{update.upload.fileno()}")  # it has no name, so a killed engine leaves nothing behind
        await self._stage(update, lambda: self._weights.stage_upload(file))

    async def _stage(self, update: Update, stage: Callable[[], Staged]) -> None:
        with as_refusal():
            update.staged = await asyncio.to_thread(stage)

    async def _drain(self, call: calls.DrainForUpdate, frontend: bytes) -> None:
        await self._desk.on_loop(lambda: self._try_drain(self._current(call.update_id)))
        logger.info("Draining for new weights: answers that have begun finish, and all other requests wait")
        await self._desk.until(lambda: self._try_drain(self._current(call.update_id)))

    def _try_drain(self, update: Update) -> bool:
        """A request with nothing to show yet starts over. That ends its handoff too, so no drain waits on a peer's."""
        scheduler, update.is_drained = self._scheduler, False
        num_begun = sum(map(_has_begun, scheduler.requests))
        if num_begun and scheduler.is_paused:
            raise RefusedError(
                f"{num_begun} answers are paused midway, and none may mix two sets of weights; "
                "set abort_all_requests, or let them finish first"
            )
        scheduler.waiting.admit_only(_has_begun)
        scheduler.retract(lambda request: not request.has_begun)
        if not (num_begun or scheduler.has_seated):
            scheduler.waiting.admit_only(lambda request: False)
            update.is_drained = True
        return update.is_drained

    async def _commit(self, call: calls.CommitUpdate, frontend: bytes) -> int:
        num_held = await self._desk.on_loop(lambda: self._swap(self._current(call.update_id), call.weight_version))
        await self._desk.roll_call(self._loop.link.live_frontends())
        return num_held

    def _swap(self, update: Update, weight_version: str | None) -> int:
        """If the copy fails halfway the engine ends, since it could serve only a mixture."""
        link, model = self._loop.link, self._loop.link.info.model
        if update.staged is not None:
            if not update.is_drained:
                raise RefusedError("the engine has not been drained")
            model, update.staged = update.staged(model), None
            self._scheduler.flush(model.kv_fingerprint)
            self._transfers.switch_model(model)
        if weight_version is not None:
            model = replace(model, weight_version=weight_version)
        link.publish(model=model)
        logger.info("Now serving the weights %s, as version %r", model.model_fingerprint, model.weight_version)
        return len(self._scheduler.waiting)

    def _read(self, call: calls.ReadWeights) -> list[Any]:
        with as_refusal():
            return self._weights.read(call.name, call.num_rows)


def _append(file: IO[bytes], data: bytes) -> None:
    file.write(data)
    file.flush()


def _has_begun(request: Request) -> bool:
    return request.has_begun
