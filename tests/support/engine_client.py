"""Engine processes for tests, and a frontend that is nothing but a ZMQ socket."""

import contextlib
import itertools
import os
import tempfile
import time
from collections import deque
from pathlib import Path
from unittest import mock

import msgspec
import zmq

from scheduler_rig import Answer
from splitserve.engine.process import EngineProcess
from splitserve.options import ServeOptions, from_mapping
from splitserve.protocol import messages
from splitserve.protocol.requests import GenerationRequest, Handoff, Sampling
from splitserve.protocol.secret import ClusterSecret
from splitserve.protocol.status import EngineStatus

DEADLINE_S = 120.0
POLL_INTERVAL_S = 0.02

_numbers = itertools.count()


def wait_until(condition):
    deadline_s = time.monotonic() + DEADLINE_S
    while not (value := condition()):
        assert time.monotonic() < deadline_s, "the condition never held"
        time.sleep(POLL_INTERVAL_S)
    return value


class Client:
    """It sends heartbeats only while it waits for something."""

    def __init__(self, endpoint, secret=None, **socket_options):
        self.socket = zmq.Context.instance().socket(zmq.DEALER)
        if secret is not None:
            keys = secret.curve_keys("frontend")
            self.socket.curve_publickey, self.socket.curve_secretkey = keys.public, keys.secret
            self.socket.curve_serverkey = secret.curve_keys("engine").public
        for name, value in {"linger": 0, **socket_options}.items():
            setattr(self.socket, name, value)
        self.socket.connect(endpoint)
        self._answers = {}
        self._replies = deque()
        self._num_unanswered_beats = 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def send(self, message):
        self.socket.send(msgspec.msgpack.encode(message))

    def call(self, message):
        self.send(message)
        return self.next_reply()

    def next_reply(self):
        self.wait_for(lambda: self._replies)
        return self._replies.popleft()

    def ask(self, call):
        """The `CallResult` of one of the calls in `protocol/calls.py`."""
        return self.call(messages.CallRequest(0, type(call).__name__, msgspec.msgpack.encode(call)))

    def status(self):
        self._beat()
        self.wait_for(lambda: not self._num_unanswered_beats)
        return self._status

    def prepare(self, prompt_ids, max_new_tokens, *, sampling=None, handoff=None, rid=None, **fields):
        sampling = sampling or Sampling()
        request = GenerationRequest(prompt_ids=prompt_ids, sampling=sampling, max_new_tokens=max_new_tokens, **fields)
        rid = rid or f"r{next(_numbers)}"
        self._answers[rid] = Answer(messages.Submit(rid=rid, attempt=0, request=request, handoff=handoff))
        return self._answers[rid]

    def submit(self, *args, **kwargs):
        answer = self.prepare(*args, **kwargs)
        self.send(answer.submit)
        return answer

    def finish(self, answer):
        self.wait_for(lambda: answer.finish)
        return answer

    def generate(self, *args, **kwargs):
        return self.finish(self.submit(*args, **kwargs))

    def generate_together(self, answers):
        self.send(messages.SubmitBatch([answer.submit for answer in answers]))
        return [self.finish(answer) for answer in answers]

    def wait_for(self, condition):
        started_s = beat_s = time.monotonic()
        while not condition():
            assert time.monotonic() < started_s + DEADLINE_S, "the engine did not answer"
            if time.monotonic() > beat_s + messages.HEARTBEAT_INTERVAL_S:
                beat_s = time.monotonic()
                self._beat()
            if self.socket.poll(100):
                self._handle(msgspec.msgpack.decode(self.socket.recv(), type=messages.ToFrontend))

    def wait_until_clean(self):
        def is_clean():
            status = self.status()
            return status.num_running == status.num_queued == status.num_used_tokens == 0

        wait_until(is_clean)

    def _beat(self):
        self._num_unanswered_beats += 1
        self.send(messages.Heartbeat())

    def _handle(self, message):
        if isinstance(message, messages.Outputs):
            for output in message.outputs:
                self._answers[output.rid].hear(output)
        elif isinstance(message, EngineStatus):
            self._num_unanswered_beats -= 1
            self._status = message
        elif isinstance(message, messages.RollCall):
            self.send(messages.Present(message.number))
        else:
            self._replies.append(message)


class RunningEngine:
    def __init__(self, process, options):
        self.process = process
        self.port = process.wait_ready(DEADLINE_S * 2)
        self.secret = ClusterSecret.load(options.cluster.cluster_secret_file)
        self.client = Client(process.endpoint)
        self.info = self.client.call(messages.Hello(messages.PROTOCOL_VERSION))
        self._gate = Path(options.model.model_path) / "gate"

    def handoff(self):
        """The two sides of a handoff from this engine, in a new room."""
        room = next(_numbers)
        receive = Handoff(side="receive", room=room, host="127.0.0.1", port=self.info.bootstrap_port)
        return Handoff(side="send", room=room), receive

    def hold(self, after_steps=0):
        """Make a fake engine's runner stand still, once it has run that many more steps."""
        draft = self._gate.with_suffix(".new")
        draft.write_text(str(self.client.status().num_steps + after_steps))
        draft.replace(self._gate)

    def let_go(self):
        self._gate.unlink()


def serve_options(model_path, **values):
    return from_mapping(ServeOptions, {"model_path": str(model_path), "disaggregation_bootstrap_port": 0} | values)


@contextlib.contextmanager
def real_engine(model_path, **values):
    options = serve_options(model_path, **{"device": "cpu"} | values)
    with _running(EngineProcess(options, serve_peers=True), options) as engine:
        yield engine


@contextlib.contextmanager
def fake_engine(fingerprint="fake", **values):
    with tempfile.TemporaryDirectory() as folder:
        (model_path := Path(folder, fingerprint)).mkdir()
        options = serve_options(model_path, **{"page_size": 4, "chunked_prefill_size": 16} | values)
        with _running(spawn_fake_engine(options), options) as engine:
            yield engine


def spawn_fake_engine(options):
    search_path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    with (
        mock.patch("splitserve.engine.process.ENTRY_MODULE", "fake_engine_main"),
        mock.patch.dict(os.environ, PYTHONPATH=search_path),
    ):
        return EngineProcess(options, serve_peers=True)


@contextlib.contextmanager
def _running(process, options):
    try:
        engine = RunningEngine(process, options)
        with engine.client:
            yield engine
    finally:
        process.stop()
