"""Mixed, aborted and malformed requests for a tiny model, while its workers are killed, frozen and drained.

    PYTHONPATH=tests/support python tests/endurance/soak.py [MINUTES]

The router and one decode worker are never struck, so that their memory and descriptors can be watched. It exits with 1
if an answer is lost or differs from a plain server's, if a pool is not clean, or if a process grows.
"""

import collections
import contextlib
import functools
import itertools
import json
import random
import signal
import socket
import sys
import tempfile
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import psutil

from fleet import Slot, wait_for_state
from servers import PATIENCE_S, Server
from tiny_models import distinct_ids, write_tiny_model

NUM_CLIENTS, NUM_QUESTIONS, NUM_PARTS = 24, 200, 4
MAX_GROWTH_BYTES, MAX_NEW_HANDLES = 8 * 2**20, 4  # from the end of the first part, which fills the caches
CALM_S = 8
FLAGS = ["--chunked-prefill-size", 128, "--max-total-tokens", 2048, "--log-level", "warning"]
FLAGS += ["--enable-hierarchical-cache", "--speculative-algorithm", "NGRAM"]
SCHEMA = {"type": "object", "properties": {"a": {"enum": ["x", "y"]}}, "required": ["a"], "additionalProperties": False}
MALFORMED = [
    ("/generate", b'{"text": "cut'),
    ("/generate", b'{"input_ids": [999999]}'),
    ("/generate", b'{"text": "a", "sampling_params": {"regex": "("}}'),
    ("/generate", b'{"text": "a", "sampling_params": {"max_new_tokens": 99999}}'),
    ("/v1/chat/completions", b'{"messages": 7}'),
    ("/v1/completions", b"\xff\x00"),
    ("/v1/nothing", b"{}"),
]
UNFINISHED = [b"POST /generate HTTP/1.1\r\nHost: x\r\nContent-Length: 999\r\n\r\n{", b"\x16\x03\x01\x00", b""]


def random_question(draw):
    prompt = distinct_ids(draw.choice([0, 96, 192]), draw.randrange(3))
    prompt += [draw.randrange(3, 500) for _ in range(draw.randint(2, 120))]
    num_tokens, seed = draw.randint(8, 120), draw.randrange(2**32)
    sampling = draw.choice([{"temperature": 0}, {"temperature": 1}, {"top_k": 20, "frequency_penalty": 0.3}])
    shaping = draw.choice([{}, {}, {"regex": f"[a-f]{{{num_tokens}}}"}, {"json_schema": json.dumps(SCHEMA)}])
    native = {"input_ids": prompt, "return_logprob": draw.random() < 0.3}
    native["sampling_params"] = sampling | shaping | {"max_new_tokens": num_tokens, "sampling_seed": seed}
    openai = sampling | {"max_tokens": num_tokens, "seed": seed, "n": draw.choice([1, 3]), "stop": "zo"}
    chat = {"messages": [{"role": "user", "content": " ".join(map(str, prompt[-30:]))}]}
    others = [("/v1/completions", openai | {"prompt": prompt}), ("/v1/chat/completions", openai | chat)]
    return draw.choice([("/generate", native), ("/generate", native), *others])


def answer_of(server, path, body, *, is_streamed=False):
    """Each sample's text and finish reason."""
    if is_streamed:
        events = list(server.stream(path, body))
    else:
        events = [server.http.post(path, json=body).raise_for_status().json()]
    assert "error" not in events[-1], events[-1]
    if path == "/generate":
        return {0: (events[-1]["text"], events[-1]["meta_info"]["finish_reason"]["type"])}
    samples = {}
    for choice in (choice for event in events for choice in event["choices"]):
        text = choice.get("text") or (choice.get("delta") or choice.get("message") or {}).get("content") or ""
        samples[choice["index"]] = samples.get(choice["index"], [""])[0] + text, choice["finish_reason"]
    return samples


class Client:
    def __init__(self, router, questions, seed):
        self.counts = collections.Counter()
        self._router, self._port, self._questions, self._draw = router, router.port, questions, random.Random(seed)

    def run(self, is_over):
        acts = [self.answered, self.hung_up, self.aborted, self.malformed, self.unfinished]
        while not is_over.is_set():
            (act,) = self._draw.choices(acts, [14, 2, 1, 2, 1])
            try:
                act()
                self.counts[act.__name__] += 1
            except Exception as error:
                self.counts["failed"] += 1
                print(f"{act.__name__}: {error!r}", flush=True)

    def answered(self):
        path, body, expected = self._draw.choice(self._questions)
        salt = self._draw.choice([None, uuid.uuid4().hex])
        answer = answer_of(self._router, path, body | {"cache_salt": salt}, is_streamed=self._draw.random() < 0.7)
        assert answer == expected, (body, answer, expected)

    def hung_up(self):
        with contextlib.closing(self._router.stream(*self._draw.choice(self._questions)[:2])) as events:
            next(events)

    def aborted(self):
        rid, (path, body, _) = uuid.uuid4().hex, self._draw.choice(self._questions)
        events = self._router.stream(path, body | {"rid": rid})
        next(events)
        self._router.http.post("/abort_request", json={"rid": rid})  # fails if it names an engine that was just lost
        assert all("error" not in event for event in events)

    def malformed(self):
        path, content = self._draw.choice(MALFORMED)
        response = self._router.http.post(path, content=content)
        assert response.is_client_error, response.text

    def unfinished(self):
        with socket.create_connection(("127.0.0.1", self._port), PATIENCE_S) as connection:
            connection.sendall(self._draw.choice(UNFINISHED))


def strike(router, slot, blow):
    slot.signal(blow)
    if blow == signal.SIGSTOP:
        wait_for_state(router, slot, "unreachable")
        slot.signal(signal.SIGCONT)
    else:
        assert "Traceback" not in slot.server.log
        slot.restart().wait_ready()
    router.wait_for_workers(3)


def preempt_all(worker):
    worker.http.post("/pause_generation", json={"mode": "retract"}).raise_for_status()
    worker.http.post("/continue_generation", json={}).raise_for_status()


def usage_at_rest(router, slots):
    """Bytes, descriptors and threads of each process that has run all along."""
    for slot in slots:
        slot.wait_until_clean()
    time.sleep(CALM_S)  # idle connections close
    frontend = psutil.Process(slots[0].server.process.pid)
    processes = {"router": psutil.Process(router.process.pid), "frontend": frontend, "engine": frontend.children()[0]}
    return {name: (each.memory_info().rss, each.num_fds(), each.num_threads()) for name, each in processes.items()}


def soak(stack, minutes):
    model, draw = write_tiny_model(stack.enter_context(tempfile.TemporaryDirectory())), random.Random(0)
    roles = "decode", "decode", "prefill"
    slots = [Slot(stack, functools.partial(Server.worker, model, *FLAGS, role=role)) for role in roles]
    router = stack.enter_context(Server("router", "--log-level", "error", "--worker-urls", *(s.url for s in slots)))
    with Server.worker(model, "--disable-radix-cache", "--log-level", "warning") as plain:
        questions = [random_question(draw) for _ in range(NUM_QUESTIONS)]
        questions = [(*each, answer_of(plain.wait_ready(), *each)) for each in questions]
    clients = [Client(router.wait_for_workers(3), questions, seed) for seed in range(NUM_CLIENTS)]
    blows = itertools.cycle(itertools.product([signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP], slots[1:]))
    counts, usages = collections.Counter(), []
    for _ in range(NUM_PARTS):
        is_over, end_s = threading.Event(), time.monotonic() + minutes * 60 / NUM_PARTS
        with ThreadPoolExecutor(NUM_CLIENTS) as threads, contextlib.ExitStack() as part:
            part.callback(is_over.set)
            for client in clients:
                threads.submit(client.run, is_over)
            while time.monotonic() < end_s:
                time.sleep(CALM_S)
                blow, slot = next(blows)
                strike(router, slot, blow)
                preempt_all(slots[0].server)
                counts[blow.name] += 1
        usages.append(usage_at_rest(router, slots))
        print({name: f"{rss / 2**20:.1f} MiB, {fds} fds, {n} threads" for name, (rss, fds, n) in usages[-1].items()})
    counts += sum((client.counts for client in clients), collections.Counter())
    counts |= {name: int(router.metric(f"splitserve:{name}_requests_total")) for name in ("resumed", "moved")}
    print(dict(counts), "preempted:", int(slots[0].server.metric("sglang:num_retracted_requests_total")))
    assert not counts["failed"]
    assert "Traceback" not in router.log
    for name, before in usages[0].items():
        growth_bytes, *new_handles = (now - then for now, then in zip(usages[-1][name], before, strict=True))
        assert growth_bytes <= MAX_GROWTH_BYTES, f"the {name} has grown by {growth_bytes} bytes"
        assert max(new_handles) <= MAX_NEW_HANDLES, f"the {name} has {new_handles} more descriptors and threads"


if __name__ == "__main__":
    with tempfile.NamedTemporaryFile("w", prefix="soak-", suffix=".log", delete=False) as logs:
        print(f"The servers' logs will be in {logs.name}")
        with contextlib.redirect_stderr(logs), contextlib.ExitStack() as everything:
            soak(everything, float(sys.argv[1]) if sys.argv[1:] else 20)
    print("Nothing was lost, and nothing has grown")
