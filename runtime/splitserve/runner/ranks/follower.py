"""A rank that has no scheduler. It does what its leader says, and looks at no clock."""

import queue
import tempfile
import threading
from collections import deque
from pathlib import Path
from typing import IO, Any, NoReturn

import torch

from splitserve.distributed.member import Member
from splitserve.distributed.wire import Wire
from splitserve.errors import StartupError
from splitserve.runner.ranks import orders
from splitserve.runner.ranks.crew import report_for_duty
from splitserve.runner.ranks.orders import Answer, AnyOrder
from splitserve.runner.ranks.plans import Unpacker
from splitserve.runner.startup import StartedRunner

MAX_KEPT_EVENTS = 64


class Progress:
    """The leader may be done with a step a moment before this rank is."""

    def __init__(self, device: torch.device) -> None:
        self._is_gpu = device.type == "cuda"
        self._num_steps = 0
        self._events: deque[torch.cuda.Event] = deque(maxlen=MAX_KEPT_EVENTS)  # of the latest steps
        self._changed = threading.Condition()

    def on_submitted(self) -> None:
        with self._changed:
            if self._is_gpu:
                self._events.append(torch.cuda.current_stream().record_event())
            self._num_steps += 1
            self._changed.notify()

    def wait_for(self, num_steps: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._num_steps >= num_steps)
            events = list(self._events)[: max(len(self._events) - (self._num_steps - num_steps), 1)]
        if events:
            events[-1].synchronize()


class Follower:
    def __init__(self, started: StartedRunner, member: Member) -> None:
        self._started, self._member, self._forward = started, member, started.plain.forward
        self._is_last_stage = member.place.stage == member.shape.pp_size - 1
        self._unpacker = Unpacker()
        self._progress = Progress(self._forward.device)
        self._upload: IO[bytes] | None = None
        if started.adapters is not None:
            self._unpacker.twins |= enumerate(started.adapters.initial.values())
            started.adapters.initial.clear()
        # Read ahead, or a leader that sends a large plan could wait for this rank while this rank waits for it. The
        # steps in flight bound the queue.
        self._queue = queue.SimpleQueue[Any]()
        self._steps, pages, chores = report_for_duty(member)
        for serve, wire in ((self._read_ahead, self._steps), (self._copy_pages, pages), (self._do_chores, chores)):
            threading.Thread(target=serve, args=(wire,), name="follower", daemon=True).start()

    def run(self) -> NoReturn:
        while True:
            self._member.is_idle = True
            order = self._queue.get()
            self._member.is_idle = False
            with self._forward.ranks.working():
                self._obey(order)

    def _obey(self, order: orders.Order) -> None:
        match order:
            case orders.Step():
                self._step(order)
            case orders.EmptyPass():
                self._forward.run_empty()
            case _:
                self._steps.send(self._answer(order))

    def _step(self, step: orders.Step) -> None:
        if not self._is_last_stage:
            self._started.plain.rows.set_tails(step.tails)
        self._started.runner.submit(self._unpacker.plan_of(step))
        self._progress.on_submitted()

    def _read_ahead(self, wire: Wire) -> NoReturn:
        while True:
            self._queue.put(wire.receive(AnyOrder))

    def _copy_pages(self, wire: Wire) -> NoReturn:
        pool = self._forward.pool
        self._take_device()
        while True:
            order = wire.receive(orders.CopyPages)
            self._progress.wait_for(order.num_steps)
            if order.writes:
                landing = pool.land_pages(order.group, order.page_ids)
                wire.receive_into(landing.pieces)
                landing.finish()
            wire.send(Answer(), () if order.writes else pool.read_pages(order.group, order.page_ids))

    def _do_chores(self, wire: Wire) -> NoReturn:
        self._take_device()
        while True:
            wire.send(self._answer(wire.receive(AnyOrder)))

    def _take_device(self) -> None:
        """A new thread is on the first GPU, and would open a context there."""
        if self._forward.device.type == "cuda":
            torch.cuda.set_device(self._forward.device)

    def _answer(self, order: orders.Order) -> Answer:
        try:
            return Answer(self._carry_out(order))
        except (StartupError, OSError) as error:
            return Answer(problem=str(error))

    def _carry_out(self, order: orders.Order) -> object:
        started, twins = self._started, self._unpacker.twins
        match order:
            case orders.ChangeMemory(tags, releases) if started.saver:
                (started.saver.release if releases else started.saver.resume)(tags)
            case orders.InstallWeights(handle):
                twins.pop(handle)(started.model)
            case orders.ReadWeights(name, num_rows):
                return started.weights.read_held(name, num_rows).numpy().tobytes()
            case orders.ReadAdapter(handle, source) if started.adapters:
                twins[handle] = started.adapters.read(source)
                return twins[handle].digest
            case orders.AppendUpload(data, is_first):
                self._append(data, is_first)
            case orders.StageWeights(handle, model_path):
                twins[handle] = (
                    self._stage_upload() if model_path is None else started.weights.stage_from_disk(model_path)
                )
                return twins[handle].content
        return None

    def _append(self, data: bytes, is_first: bool) -> None:
        if is_first or self._upload is None:
            self._upload = tempfile.TemporaryFile()  # noqa: SIM115 (staging closes it)
        self._upload.write(data)

    def _stage_upload(self) -> object:
        upload, self._upload = self._upload, None
        assert upload is not None
        with upload:
            upload.flush()
            return self._started.weights.stage_upload(Path(f"/dev/fd/{upload.fileno()}"))
