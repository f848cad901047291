"""What tracing at its default rate and an open page cost a router. Not a test.

PYTHONPATH=tests/support python tests/observability/measure_overhead.py TOKENIZER_FOLDER [ROUNDS] [SECONDS]

Two routers, one with both and one with neither, take turns at the same load. Each token is read before the next is
sent, so both write the same events, and the turns are short, so both meet the same neighbours. Each round has new
processes, since two alike differ a little. Both costs are per second, so their share of a core is the share of its
throughput that a saturated router loses.
"""

import contextlib
import json
import os
import random
import re
import socket
import statistics
import sys
import time

import psutil
from tokenizers import Tokenizer

from otlp_receiver import OtlpReceiver
from scripted_engine import ScriptedWorker
from servers import PATIENCE_S, Server

# A wave must take well under a second, or the default rate of traces would not be reached.
NUM_STREAMS = 32
NUM_TOKENS = 32  # of each answer
PAGE_INTERVAL_S = 1.0

BODY = json.dumps({"prompt": [1000] * 128, "max_tokens": NUM_TOKENS, "stream": True}).encode()
REQUEST = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%b" % (len(BODY), BODY)


class Side:
    def __init__(self, stack, tokenizer_folder, *flags):
        self.worker = stack.enter_context(ScriptedWorker(tokenizer_folder))
        self.router = stack.enter_context(Server.router("--worker-urls", self.worker.url, *flags)).wait_ready()
        address = ("127.0.0.1", self.router.port)
        self._connections = [
            stack.enter_context(socket.create_connection(address, PATIENCE_S)) for _ in range(NUM_STREAMS)
        ]
        self._attempts = []

    @property
    def cpu_s(self):
        """Of all its threads."""
        return sum(psutil.Process(self.router.process.pid).cpu_times()[:2])

    def begin(self):
        for connection in self._connections:
            connection.sendall(REQUEST)
        self._attempts = [self.worker.next_message() for _ in self._connections]

    def step(self, token_id, *, is_last):
        outputs = [attempt.output([token_id], "length" if is_last else None) for attempt in self._attempts]
        for output in outputs:
            output.laps_s = None if output.position else {"prefill": 0.001}
        self._attempts[0].emit_outputs(outputs)
        for connection in self._connections:
            received = b""
            while not received.endswith(b"0\r\n\r\n" if is_last else b"\n\n\r\n"):
                received += connection.recv(65536)


def word_ids(tokenizer_folder):
    """Tokens that each make an event at once, as a part of a character would not."""
    tokenizer = Tokenizer.from_file(f"{tokenizer_folder}/tokenizer.json")
    return [each for each in tokenizer.get_vocab().values() if re.fullmatch(" [a-z]+", tokenizer.decode([each]))]


def play_wave(sides, words):
    """An answer on each stream of each side."""
    for side in sides:
        side.begin()
    for position in range(NUM_TOKENS):
        token_id = random.choice(words)
        for side in random.sample(sides, len(sides)):
            side.step(token_id, is_last=position == NUM_TOKENS - 1)


def measure(plain, watched, words, duration_s):
    """Each side's CPU time per token, and the share of a core by which they differ."""
    for _ in range(5):
        play_wave([plain, watched], words)
    before, began_at, num_waves, num_looks = (plain.cpu_s, watched.cpu_s), time.monotonic(), 0, 0
    while (elapsed_s := time.monotonic() - began_at) < duration_s:
        play_wave([plain, watched], words)
        num_waves += 1
        while num_looks < (time.monotonic() - began_at) / PAGE_INTERVAL_S:  # all that an open page does
            watched.router.http.get("/ui/state").raise_for_status()
            num_looks += 1
    plain_s, watched_s = plain.cpu_s - before[0], watched.cpu_s - before[1]
    num_tokens = num_waves * NUM_STREAMS * NUM_TOKENS
    return plain_s / num_tokens, watched_s / num_tokens, (watched_s - plain_s) / elapsed_s


def main(tokenizer_folder, num_rounds="5", duration_s="30"):
    os.environ["OTEL_BSP_SCHEDULE_DELAY"] = "5000"  # the default, which test servers shorten
    shares, words = [], word_ids(tokenizer_folder)
    for _ in range(int(num_rounds)):
        with contextlib.ExitStack() as stack:
            collector = stack.enter_context(OtlpReceiver())
            tracing = ("--enable-trace", "--otlp-traces-endpoint", collector.grpc_endpoint)
            plain, watched = Side(stack, tokenizer_folder), Side(stack, tokenizer_folder, *tracing)
            plain_s, watched_s, share = measure(plain, watched, words, float(duration_s))
            num_traces = len({span.trace_id for span in collector.spans})
        shares.append(share)
        print(f"{plain_s * 1e6:.1f} and {watched_s * 1e6:.1f} us a token, {num_traces} traces: {share:+.2%} of a core")
    print(f"{statistics.mean(shares):.2%} of a core in the mean, from {min(shares):.2%} to {max(shares):.2%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
