"""Changes to weights, adapters and memory, made on all of an engine's ranks or on none."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from splitserve.errors import StartupError
from splitserve.options.adapters import AdapterSource
from splitserve.protocol.calls import MemoryTag
from splitserve.protocol.info import ModelInfo
from splitserve.runner.adapters import AdapterReader
from splitserve.runner.live_weights import LiveWeights, StagedWeights
from splitserve.runner.memory_saver import MemorySaver
from splitserve.runner.ranks import orders
from splitserve.runner.ranks.cadence import Cadence
from splitserve.runner.ranks.crew import Line
from splitserve.runner.ranks.leader import Leader
from splitserve.runner.ranks.plans import Handles
from splitserve.scheduler.adapters import Adapter

UPLOAD_CHUNK_BYTES = 16 << 20
REST_TIMEOUT_S = 30.0

Thing = TypeVar("Thing")


@dataclass(frozen=True)
class Chores:
    line: Line
    handles: Handles

    def read_everywhere(
        self, order: Callable[[int], orders.Order], read: Callable[[], Thing], content: Callable[[Thing], str]
    ) -> Thing:
        """Each rank reads files for itself, and keeps the result as long as the leader's lives."""
        handle = self.handles.reserve()
        try:
            own, others = self.line.ask(order(handle), read)
            if set(others) - {content(own)}:
                raise StartupError("the ranks have read different files; all nodes need the same ones")
        except BaseException:
            self.handles.drop(handle)
            raise
        self.handles.bind(own, handle)
        return own


class JoinedAdapters:
    def __init__(self, own: AdapterReader, chores: Chores) -> None:
        self.initial = own.initial
        self._own, self._chores = own, chores
        for adapter in own.initial.values():
            chores.handles.of(adapter)  # the first handles, in the order in which each follower has read the same

    def read(self, source: AdapterSource) -> Adapter:
        order = partial(orders.ReadAdapter, source=source)
        return self._chores.read_everywhere(order, lambda: self._own.read(source), lambda adapter: adapter.digest)


@dataclass(frozen=True)
class JoinedWeights:
    own: LiveWeights
    leader: Leader
    chores: Chores
    cadence: Cadence

    @property
    def max_upload_bytes(self) -> int:
        return self.own.max_upload_bytes

    def stage_from_disk(self, model_path: str) -> Callable[[ModelInfo], ModelInfo]:
        return self._stage(model_path, lambda: self.own.stage_from_disk(model_path))

    def stage_upload(self, file: Path) -> Callable[[ModelInfo], ModelInfo]:
        with file.open("rb") as upload:
            self.chores.line.ask(orders.AppendUpload(b"", is_first=True), lambda: None)
            while data := upload.read(UPLOAD_CHUNK_BYTES):
                self.chores.line.ask(orders.AppendUpload(data, is_first=False), lambda: None)
        return self._stage(None, lambda: self.own.stage_upload(file))

    def read(self, name: str, num_rows: int) -> list[Any]:
        own, others = self.leader.ask(orders.ReadWeights(name, num_rows), lambda: self.own.read_held(name, num_rows))
        parts = [own.numpy(), *(np.frombuffer(each, np.float32).reshape(own.shape) for each in others)]
        values: list[Any] = np.fmax.reduce(parts).tolist()
        return values

    def _stage(self, model_path: str | None, stage: Callable[[], StagedWeights]) -> Callable[[ModelInfo], ModelInfo]:
        order = partial(orders.StageWeights, model_path=model_path)
        staged = self.chores.read_everywhere(order, stage, lambda each: each.content)

        def install(info: ModelInfo) -> ModelInfo:
            self.cadence.count_update()
            return self.leader.ask(orders.InstallWeights(self.chores.handles.of(staged)), lambda: staged(info))[0]

        return install


@dataclass(frozen=True)
class JoinedSaver:
    own: MemorySaver
    leader: Leader
    cadence: Cadence

    @property
    def released(self) -> frozenset[MemoryTag]:
        return self.own.released

    def release(self, tags: Collection[MemoryTag]) -> None:
        try:
            self._wait_until_all_rest()
            self._change(set(tags) - self.released, releases=True)
        finally:
            self._conclude()

    def resume(self, tags: Collection[MemoryTag]) -> None:
        self._change(self.released & set(tags), releases=False)
        self._conclude()

    def _wait_until_all_rest(self) -> None:
        """Engines that share this one's experts need them until then."""
        self.cadence.announce(is_resting=True)
        deadline_s = time.monotonic() + REST_TIMEOUT_S
        while not (self.released or self.cadence.do_others_rest):
            if (left_s := deadline_s - time.monotonic()) < 0:
                raise StartupError(f"engines that share this one's experts were still busy after {REST_TIMEOUT_S:g} s")
            self.leader.keep_step()
            self.cadence.wait_for_word(left_s)

    def _change(self, tags: Collection[MemoryTag], *, releases: bool) -> None:
        change, undo = (self.own.release, self.own.resume) if releases else (self.own.resume, self.own.release)
        try:
            self.leader.ask(orders.ChangeMemory(list(tags), releases), lambda: change(tags))
        except StartupError:
            try:
                self.leader.ask(orders.ChangeMemory(list(tags), not releases), lambda: undo(tags))
            except StartupError as error:  # the ranks now differ, which no caller can mend
                raise RuntimeError(f"a change of memory could not be undone: {error}") from None
            raise

    def _conclude(self) -> None:
        self.leader.is_asleep = bool(self.released)
        self.cadence.announce(is_resting=self.leader.is_asleep)
