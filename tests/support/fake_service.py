"""Real workers and routers over the fake runner: they start in a moment, and a wrong page changes their answers."""

import contextlib
import os
from pathlib import Path
from unittest import mock

import servers
from fake_runner import reference_output
from servers import Server, generate_body, wait_until
from splitserve.protocol.requests import Sampling

USE_FAKE_ENGINE = "import splitserve.engine.process; splitserve.engine.process.ENTRY_MODULE = 'fake_engine_main'\n"
ENDLESS = 3000  # tokens, which take a slowed engine longer than any test waits


def fake_worker(folder, *flags, role=None):
    search_path = [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]
    with (
        mock.patch.object(servers, "END_WITH_STDIN", servers.END_WITH_STDIN + USE_FAKE_ENGINE),
        mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(filter(None, search_path))),
    ):
        return Server.worker(folder, "--skip-tokenizer-init", "--page-size", 4, *flags, role=role)


class FakeService:
    """Two routers over one prefill and one decode worker."""

    def __init__(self, stack, folder, *flags):
        (model := folder / "fake").mkdir()
        self.prefill, self.decode = (
            stack.enter_context(fake_worker(model, *flags, role=role)) for role in ("prefill", "decode")
        )
        urls = ("--prefill", self.prefill.url, "--decode", self.decode.url)
        self.router, self.other_router = (stack.enter_context(Server.router(*urls)) for _ in range(2))
        self.servers = (self.prefill, self.decode, self.router, self.other_router)
        for router in (self.router, self.other_router):
            router.wait_for_workers(2)

    def reset(self):
        for path, body in [("/slow_down", {}), ("/abort_request", {"abort_all": True}), ("/continue_generation", {})]:
            post(self.router, path, **body)
        post(self.router, "/flush_cache", timeout=servers.PATIENCE_S / 2)
        assert not any("Traceback" in server.log for server in self.servers)

    def wait_for_load(self, worker, count):
        def num_requests():
            load = worker.load()
            return load["num_running_reqs"] + load["num_waiting_reqs"]

        wait_until(lambda: num_requests() == count, f"the worker has {count} requests")


@contextlib.contextmanager
def fake_service(folder, *flags):
    with contextlib.ExitStack() as stack:
        yield FakeService(stack, folder, *flags)


def post(server, path, status=200, **body):
    response = server.http.post(path, json=body)
    assert response.status_code == status, response.text
    return response.json() if "json" in response.headers.get("content-type", "") else response.text


def body_of(prompt, num_tokens, n=1, **fields):
    return generate_body(prompt, max_new_tokens=num_tokens, sampling_seed=0, n=n) | fields


def ask(server, prompt, num_tokens, status=200, **fields):
    return post(server, "/generate", status, **body_of(prompt, num_tokens, **fields))


def expected(prompt, num_tokens, weights=0):
    return reference_output(prompt, num_tokens, Sampling(seed=weights))


def ending_of(reply):
    return reply["meta_info"]["finish_reason"]["type"]
