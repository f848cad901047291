"""A router's CPU time per streamed token, against a scripted engine. Not a test.

PYTHONPATH=tests/support python tests/frontend/measure_router.py TOKENIZER_FOLDER [TOKENS_PER_S]
"""

import json
import random
import selectors
import socket
import sys
import threading
import time

import psutil

from scripted_engine import ScriptedWorker
from servers import Server

NUM_STREAMS = 256
NUM_STEPS = 800


def open_stream(port):
    body = json.dumps({"prompt": [1000] * 128, "max_tokens": NUM_STEPS, "stream": True}).encode()
    head = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nConnection: close\r\nContent-Length: %d\r\n\r\n" % len(body)
    connection = socket.create_connection(("127.0.0.1", port))
    connection.sendall(head + body)
    return connection


def play_steps(attempts, step_s):
    words = random.Random(0)
    started_at = time.monotonic()
    for step in range(1, NUM_STEPS + 1):
        reason = "length" if step == NUM_STEPS else None
        attempts[0].emit_outputs([attempt.output([words.randrange(300, 30000)], reason) for attempt in attempts])
        time.sleep(max(0, started_at + step * step_s - time.monotonic()))


def count_events(connections):
    selector, bodies = selectors.DefaultSelector(), [bytearray() for _ in connections]
    for connection, body in zip(connections, bodies, strict=True):
        selector.register(connection, selectors.EVENT_READ, body)
    while selector.get_map():
        for key, _ in selector.select():
            if data := key.fileobj.recv(65536):
                key.data.extend(data)
            else:
                selector.unregister(key.fileobj).fileobj.close()
    return sum(body.count(b"data: {") for body in bodies)


def main(tokenizer_folder, tokens_per_s="20000"):
    with ScriptedWorker(tokenizer_folder) as worker, Server.router("--worker-urls", worker.url) as router:
        connections = [open_stream(router.wait_ready().port) for _ in range(NUM_STREAMS)]
        attempts = [worker.next_message() for _ in connections]
        process = psutil.Process(router.process.pid)
        cpu_before_s, started_at = sum(process.cpu_times()[:2]), time.monotonic()
        threading.Thread(target=play_steps, args=(attempts, NUM_STREAMS / float(tokens_per_s))).start()
        num_events, num_tokens = count_events(connections), NUM_STREAMS * NUM_STEPS
        cpu_s, elapsed_s = sum(process.cpu_times()[:2]) - cpu_before_s, time.monotonic() - started_at
        print(
            f"{num_tokens / elapsed_s:,.0f} tokens/s in {num_events / elapsed_s:,.0f} events/s; "
            f"{cpu_s / num_tokens * 1e6:.1f} us of CPU per token, {cpu_s / elapsed_s:.0%} of a core; "
            f"{process.memory_info().rss / 2**20:.0f} MiB"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
