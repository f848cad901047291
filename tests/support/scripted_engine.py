"""A worker that speaks the engine protocol and has no model, so that a test decides each token and each fault."""

import http.server
import json
import os
import queue
import threading
from array import array
from pathlib import Path

import msgspec
import zmq

from servers import PATIENCE_S
from splitserve.options import FrontendOptions
from splitserve.protocol import messages
from splitserve.protocol.info import EngineInfo, ModelInfo
from splitserve.protocol.prefixes import BLOCK_TOKENS, marks_of
from splitserve.protocol.secret import ClusterSecret
from splitserve.protocol.status import EngineStatus


class Attempt:
    """A `Submit` that the test answers."""

    def __init__(self, worker, frontend, submit):
        self._worker, self._frontend = worker, frontend
        self.submit, self.request, self.handoff = submit, submit.request, submit.handoff
        self.position = len(submit.request.output_ids)

    def output(self, token_ids, reason=None, *, position=None, records=b"", **finish):
        position = self.position if position is None else position
        self.position = position + len(token_ids)
        ending = reason and messages.Finish(reason=reason, **finish)
        return messages.Output(self.submit.rid, self.submit.attempt, position, list(token_ids), ending, None, records)

    def emit(self, token_ids, reason=None, **settings):
        self.emit_outputs([self.output(token_ids, reason, **settings)])

    def emit_prompt_records(self, position, data):
        output = self.output([])
        output.prompt_records = messages.PromptRecords(position, data)
        self.emit_outputs([output])

    def announce_weights(self, fingerprint):
        self._worker._model = fingerprint
        self._worker.send(self._frontend, self._worker._info())

    def emit_outputs(self, outputs):
        self._worker.send(self._frontend, messages.Outputs(outputs))


class ScriptedWorker:
    def __init__(
        self,
        model_path=None,
        *,
        role="unified",
        secret=b"",
        model="m",
        kv="k",
        pool_tokens=4096,
        name=None,
        dp_rank=0,
        options=None,
        pooling=None,
    ):
        self.is_frozen = False
        self.is_draining = False
        self.status = {}
        self.max_frame_bytes = 0
        self._has_begun_drain = False
        self._frontend = None  # the last one that it heard from
        self._dp_rank = dp_rank
        self._pooling = pooling
        self._role, self._model, self._kv, self._pool_tokens = role, model, kv, pool_tokens
        paths = Path(model_path).iterdir() if model_path else ()
        self._bundle = messages.FrontendBundle(
            options=FrontendOptions(skip_tokenizer_init=model_path is None, served_model_name=name, **options or {}),
            files={path.name: path.read_bytes() for path in paths if path.suffix in (".json", ".jinja", ".py")},
        )
        self._received = queue.Queue()
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.curve_server, self._socket.curve_secretkey = (
            True,
            ClusterSecret(secret).curve_keys("engine").secret,
        )
        self._engine_port = self._socket.bind_to_random_port("tcp://127.0.0.1")
        self.endpoint = f"tcp://127.0.0.1:{self._engine_port}"
        self._outbox, self._outbox_reader = self._context.socket(zmq.PAIR), self._context.socket(zmq.PAIR)
        self._outbox_reader.bind("inproc://outbox")
        self._outbox.connect("inproc://outbox")
        self._http = http.server.ThreadingHTTPServer(("127.0.0.1", 0), self._http_handler())
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        self._engine = threading.Thread(target=self._run, daemon=True)
        self._engine.start()
        threading.Thread(target=self._http.serve_forever, args=(0.05,), daemon=True).start()

    @property
    def has_messages(self):
        return not self._received.empty()

    def next_message(self):
        """The next `Attempt`, or message about one."""
        return self._received.get(timeout=PATIENCE_S)

    def send(self, frontend, message):
        self._outbox.send_multipart([frontend, msgspec.msgpack.encode(message)])

    def begin_drain(self):
        self._has_begun_drain = self.is_draining = True
        self.send(self._frontend, self._info())

    def cache(self, token_ids, *, is_evicted=False, is_on_host=False):
        marks = marks_of(b"", array("I", token_ids), range(len(token_ids) // BLOCK_TOKENS))
        changes = messages.HostPrefixChanges if is_on_host else messages.PrefixChanges
        self.send(self._frontend, changes(**{"removed" if is_evicted else "added": marks}))

    def die(self):
        """What was emitted is still delivered."""
        if self._engine.is_alive():
            self._http.shutdown()
            self._http.server_close()
            self._outbox.send(b"")
            self._engine.join()
            self._context.destroy(linger=1000)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.die()

    def _run(self):
        while True:
            readable, _, _ = zmq.select([self._socket, self._outbox_reader], [], [])
            if self._outbox_reader in readable:
                frames = self._outbox_reader.recv_multipart()
                if frames == [b""]:
                    return
                self._socket.send_multipart(frames)
            if self._socket in readable:
                frontend, frame = self._socket.recv_multipart()
                self._frontend = frontend
                self.max_frame_bytes = max(self.max_frame_bytes, len(frame))
                reply = None if self.is_frozen else self._handle(frontend, frame)
                if reply:
                    self._socket.send_multipart([frontend, msgspec.msgpack.encode(reply)])

    def _handle(self, frontend, frame):
        match message := msgspec.msgpack.decode(frame, type=messages.ToEngine):
            case messages.Hello():
                return self._info()
            case messages.Heartbeat():
                return EngineStatus(engine_id=self.url, **self.status)
            case messages.FetchFrontend():
                return self._bundle
            case messages.CallRequest():
                return messages.CallResult(message.call_id, problem="a script takes no calls", status_code=400)
            case messages.SubmitBatch():
                for submit in message.submits:
                    self._received.put(Attempt(self, frontend, submit))
            case _:
                self._received.put(message)
        return None

    def _info(self):
        model = ModelInfo(
            model_path="scripted",
            model_type="llama",
            architectures=[],
            vocab_size=2**17,
            context_length=4096,
            eos_token_ids=[2],
            model_fingerprint=self._model,
            kv_fingerprint=self._model + self._kv,
            pooling=self._pooling,
        )
        return EngineInfo(
            protocol_version=messages.PROTOCOL_VERSION,
            engine_id=self.url,
            role=self._role,
            dp_rank=self._dp_rank,
            model=model,
            page_size=16,
            max_total_num_tokens=self._pool_tokens,
            bootstrap_port=8998 if self._role == "prefill" else None,  # only ever named, to other scripted workers
            move_port=8998,
            is_draining=self._has_begun_drain,
        )

    def _http_handler(worker):
        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_response(503 if worker.is_draining else 200)
                self.end_headers()
                self.wfile.write(json.dumps({"pid": os.getpid(), "engines": [{"port": worker._engine_port}]}).encode())

            def log_message(self, *arguments):
                pass

        return Handler
