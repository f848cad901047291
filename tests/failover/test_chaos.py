"""Real workers of a tiny model are killed, frozen and drained at random, and their transfers are cut."""

import contextlib
import functools
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from fake_service import post
from fleet import CuttingRelay, Slot, wait_for_state
from servers import PATIENCE_S, Server, wait_until
from tiny_models import distinct_ids, reference_choices

SEED = 7
STREAMS_PER_BLOW = 25
BLOWS = [(blow, role) for blow in ("kill", "freeze", "drain") for role in ("prefill", "decode")]
BLOWS += [("kill", "decode"), ("drain", "decode")]
FLAGS = ("--chunked-prefill-size", 256, "--max-total-tokens", 4096, "--incremental-streaming-output")
KINDS = [
    {"temperature": 0, "ignore_eos": True},
    {"temperature": 1, "ignore_eos": True},
    {"temperature": 0.8, "top_k": 20, "repetition_penalty": 1.2, "frequency_penalty": 0.3, "ignore_eos": True},
    {"temperature": 1, "regex": "BEGIN[a-f]{60}END"},
]


def random_body(draw):
    shared = distinct_ids(draw.choice([0, 0, 128, 256]), start=draw.randrange(3))
    prompt = shared + [draw.randrange(3, 500) for _ in range(draw.randint(5, 200))]
    params = draw.choice(KINDS) | {"sampling_seed": draw.randrange(2**32), "max_new_tokens": draw.randint(40, 100)}
    logprobs = {"return_logprob": True, "logprob_start_len": 0} if draw.random() < 0.2 else {}
    return {"input_ids": prompt, "sampling_params": params, **logprobs}


def read(server, body, has_begun):
    """What a client makes of the events, each of which holds only what is new."""
    answer = {"text": "", "ids": [], "logprobs": []}
    for event in server.stream("/generate", body):
        has_begun.set()
        meta = event["meta_info"]
        answer["text"] += event["text"]
        answer["ids"] += event["output_ids"]
        answer["logprobs"] += [triple[0] for triple in meta.get("output_token_logprobs", [])]
        if meta.get("input_token_logprobs"):
            answer["prompt_logprobs"] = [triple[0] for triple in meta["input_token_logprobs"][1:]]
    return answer | {name: meta[name] for name in ("prompt_tokens", "completion_tokens", "finish_reason")}


class Service:
    def __init__(self, stack, model, draw):
        self.slots = {
            role: [Slot(stack, functools.partial(Server.worker, model, *FLAGS, role=role)) for _ in range(2)]
            for role in ("prefill", "decode")
        }
        self.all_slots = [*self.slots["prefill"], *self.slots["decode"]]
        self.relays, self._bootstrap_ports, flags = [], {}, []
        for slot in self.slots["prefill"]:
            relay = CuttingRelay(
                functools.partial(self._bootstrap_ports.get, slot),
                lambda: draw.randrange(1000, 60000) if draw.random() < 0.3 else None,
            )
            self.relays.append(stack.enter_context(contextlib.closing(relay)))
            flags += ["--prefill", slot.url, relay.port]
        flags += [word for slot in self.slots["decode"] for word in ("--decode", slot.url)]
        self.routers = [stack.enter_context(Server("router", *flags)) for _ in range(2)]

    def wait_until_whole(self):
        for slot in self.all_slots:
            wait_until(lambda slot=slot: slot.server.wait_ready().http.get("/ready").is_success, "the worker serves")
            self._bootstrap_ports[slot] = slot.server.workers()[0]["bootstrap_port"]
            post(slot.server, "/slow_down", forward_sleep_time=0.02)
        for router in self.routers:
            router.wait_for_workers(4)

    def strike(self, blow, slot):
        slot.signal({"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "drain": signal.SIGTERM}[blow])
        if blow == "freeze":
            for router in self.routers:
                wait_for_state(router, slot, "unreachable")
            slot.signal(signal.SIGCONT)
        else:
            assert slot.server.wait_exit() == (0 if blow == "drain" else -signal.SIGKILL)
            slot.restart()

    def count(self, name):
        return sum(router.metric(name) for router in self.routers)


def test_no_stream_is_lost_or_altered_and_every_pool_ends_clean(tiny_model, stack):
    draw = random.Random(SEED)
    bodies = [random_body(draw) for _ in range(len(BLOWS) * STREAMS_PER_BLOW)]
    plain = stack.enter_context(Server.worker(tiny_model, "--incremental-streaming-output"))
    service = Service(stack, tiny_model, random.Random(SEED))
    clients, streams = ThreadPoolExecutor(len(bodies)), []
    stack.callback(clients.shutdown, wait=False)
    for blow, role in draw.sample(BLOWS, len(BLOWS)):
        service.wait_until_whole()
        has_begun = threading.Event()
        for body in bodies[len(streams) :][:STREAMS_PER_BLOW]:
            streams.append(clients.submit(read, draw.choice(service.routers), body, has_begun))
        assert has_begun.wait(PATIENCE_S)
        service.strike(blow, draw.choice(service.slots[role]))

    plain.wait_ready()
    undisturbed_answers = clients.map(lambda body: read(plain, body, threading.Event()), bodies)
    for body, stream, undisturbed in zip(bodies, streams, undisturbed_answers, strict=True):
        answer = stream.result()
        for name in {"logprobs", "prompt_logprobs"} & undisturbed.keys():
            assert answer.pop(name) == pytest.approx(undisturbed.pop(name), abs=1e-3)
        assert answer == undisturbed
        if body["sampling_params"]["temperature"] == 0:
            assert answer["ids"] == reference_choices(tiny_model, body["input_ids"], answer["ids"])
    service.wait_until_whole()
    for slot in service.all_slots:
        slot.wait_until_clean()
    counts = [service.count(f"splitserve:{name}_requests_total") for name in ("resumed", "moved")]
    print("resumed, moved and cut:", counts := [*counts, sum(relay.num_cuts for relay in service.relays)])
    assert all(counts)
    assert not any("Traceback" in router.log for router in service.routers)
