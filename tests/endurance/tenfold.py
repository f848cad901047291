"""What a server spends on a usual load and on ten times that. The model is so small that all else shows.

PYTHONPATH=tests/support python tests/endurance/tenfold.py [LOAD ...]
"""

import asyncio
import contextlib
import json
import random
import sys
import tempfile

import psutil

from servers import PATIENCE_S, Server, generate_body, wait_until
from splitserve.open_files import allow_many_connections
from tiny_models import write_tiny_model

FLAGS = ["--max-total-tokens", 1_100_000, "--max-queued-requests", 16384, "--log-level", "warning"]
FLAGS += ["--chunked-prefill-size", 2048, "--incremental-streaming-output"]
DRAW = random.Random(0)


def random_ids(length):
    return DRAW.choices(range(3, 500), k=length)


def body_of(prompt_ids, num_tokens):
    return generate_body(prompt_ids, max_new_tokens=num_tokens, ignore_eos=True)


async def stream_together(server, num_streams, num_tokens):
    """Each has its own connection, and none starts until all are in the engine's queue."""

    async def begin():
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        body = json.dumps(body_of(random_ids(16), num_tokens) | {"stream": True}).encode()
        writer.write(b"POST /generate HTTP/1.1\r\nHost: x\r\nConnection: close\r\n")
        writer.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        return reader, writer

    async def finish(reader, writer):
        with contextlib.closing(writer):
            last_event = (await reader.read()).split(b"data: ")[-2]
        assert json.loads(last_event.splitlines()[0])["meta_info"]["completion_tokens"] == num_tokens

    port = server.port
    server.http.post("/pause_generation", json={"mode": "in_place"}).raise_for_status()
    async with asyncio.timeout(5 * PATIENCE_S):
        connections = [await begin() for _ in range(num_streams)]
        await asyncio.to_thread(wait_until, lambda: server.load()["num_waiting_reqs"] == num_streams, "all wait")
        server.http.post("/continue_generation", json={}).raise_for_status()
        await asyncio.gather(*(finish(*each) for each in connections))
    return num_streams * num_tokens


def streams(server, size):
    return lambda: asyncio.run(stream_together(server, size, 64))


def queue(server, size):
    return lambda: asyncio.run(stream_together(server, size, 16))


def prompt(server, size):
    def work():
        return sum(server.generate(random_ids(size), max_new_tokens=1)["meta_info"]["prompt_tokens"] for _ in range(5))

    return work


def cache(server, size):
    """Short requests one after another, beside that many cached tokens."""

    def work():
        replies = [server.generate(random_ids(16), max_new_tokens=4, ignore_eos=True) for _ in range(500)]
        return sum(reply["meta_info"]["completion_tokens"] for reply in replies)

    first = random_ids(128)
    server.generate(first, max_new_tokens=1)
    for _ in range(size // (128 * 200)):
        server.generate([random_ids(128) for _ in range(200)], max_new_tokens=1)
    assert server.generate(first, max_new_tokens=1)["meta_info"]["cached_tokens"]
    return work


# The usual size, and --max-running-requests.
LOADS = {streams: (200, 2000), queue: (1000, 64), prompt: (12_800, 64), cache: (102_400, 64)}


def peak_bytes(process):
    with open(f"/proc/{process.pid}/status") as status:  # noqa: PTH123
        return 1024 * next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))


def measure(model, load, size, max_running):
    with Server.worker(model, *FLAGS, "--max-running-requests", max_running) as server:
        server.wait_ready().generate(random_ids(16))
        frontend = psutil.Process(server.process.pid)
        processes = {"engine": frontend.children()[0], "frontend": frontend}
        start_bytes = {name: each.memory_info().rss for name, each in processes.items()}
        work = load(server, size)
        start_s = {name: sum(each.cpu_times()[:2]) for name, each in processes.items()}
        num_tokens = work()
        for name, each in processes.items():
            cpu_s, growth_bytes = sum(each.cpu_times()[:2]) - start_s[name], peak_bytes(each) - start_bytes[name]
            figures = f"{cpu_s / num_tokens * 1e6:.1f} us of CPU per token, {growth_bytes / 2**20:.0f} MiB more"
            print(f"{load.__name__} {size:,}, {name}: {figures}", flush=True)


def main(*names):
    allow_many_connections()
    with tempfile.TemporaryDirectory() as folder:
        # With one layer, only the last token of each chunk attends, which keeps most of attention's square out of it.
        model = write_tiny_model(folder, num_hidden_layers=1, max_position_embeddings=131072)
        for load, (size, max_running) in LOADS.items():
            for factor in (1, 10) if load.__name__ in names or not names else ():
                measure(model, load, size * factor, max_running)


if __name__ == "__main__":
    main(*sys.argv[1:])
