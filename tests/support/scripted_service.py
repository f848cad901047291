"""A real router, whose scripted workers come and go as a test says."""

import msgspec

from scripted_engine import ScriptedWorker
from servers import Server, wait_until
from splitserve.protocol.service import ServiceState, Trial, WorkerAddress


class Service:
    """A router, and the file that tells it its workers."""

    def __init__(self, path, stack, *flags):
        self._path, self._stack, self._members = path, stack, {}  # each with its revision
        self.trial = Trial()
        self.publish()
        self.router = stack.enter_context(Server.router("--service-file", path, *flags))

    def add(self, revision="", **settings):
        worker = self._stack.enter_context(ScriptedWorker(**settings))
        self._members[worker] = revision
        self.publish()
        self.wait_for_state(worker, "ready")
        return worker

    def publish(self, terminating=(), name=None):
        workers = tuple(
            WorkerAddress(url=worker.url, terminating=worker in terminating, revision=revision)
            for worker, revision in self._members.items()
        )
        self.write(msgspec.json.encode(ServiceState(workers=workers, served_model_name=name, trial=self.trial)))

    def write(self, content):
        draft = self._path.with_suffix(".new")
        draft.write_bytes(content)
        draft.replace(self._path)

    def wait_for_state(self, worker, state):
        wait_until(lambda: (worker.url, state) in [(row["url"], row["state"]) for row in self.router.workers()], state)

    def clear(self):
        members, self._members, self.trial = self._members, {}, Trial()
        self.publish()
        wait_until(lambda: not self.router.workers(), "the router has no worker")
        for worker in members:
            worker.die()


def take_attempt(*workers):
    worker = wait_until(lambda: next((worker for worker in workers if worker.has_messages), None), "a worker has work")
    return worker, worker.next_message()
