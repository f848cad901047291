"""Real `serve` and `router` processes for tests, on free loopback ports."""

import contextlib
import json
import os
import re
import ssl
import sys
import tempfile
import time

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

import warm_start

PATIENCE_S = 120  # for anything that must happen, on a slow and busy machine

# So that a test run which is killed leaves no server behind.
END_WITH_STDIN = """import os, threading
threading.Thread(target=lambda: os.read(0, 1) or os._exit(1), daemon=True).start()
"""


def plain_client(base_url=""):
    """For plain HTTP. It trusts no certificate, since loading the usual ones takes longer than most tests."""
    no_trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    return httpx.Client(base_url=base_url, timeout=PATIENCE_S, trust_env=False, verify=no_trust)


def wait_until(condition, what):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.05)
    return value


def listening_addresses(*processes):
    connections = (each for process in processes for each in psutil.Process(process.pid).net_connections())
    return {each.laddr for each in connections if each.status == psutil.CONN_LISTEN}


def command_line(command, *flags, prologue=""):
    program = f"{prologue}import sys; from splitserve.launch.{command} import main; sys.exit(main(sys.argv[1:]))"
    return [sys.executable, "-c", program, *map(str, flags)]


class Server:
    """Starts at once and waits only when asked to, so that several can start side by side."""

    def __init__(self, command, *flags):
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._client = None
        self.process = warm_start.start_server(
            command_line(command, "--port", 0, *flags, prologue=END_WITH_STDIN),
            self._log,
            {"OTEL_BSP_SCHEDULE_DELAY": "200"} | os.environ | {"OMP_NUM_THREADS": "1"},
            has_engines=command == "serve",
        )

    @classmethod
    def worker(cls, model_path, *flags, role=None):
        defaults = ["--device", "cpu", "--dtype", "float32", "--max-total-tokens", 16384]
        if role:
            defaults += ["--disaggregation-mode", role, "--disaggregation-bootstrap-port", 0]
        return cls("serve", "--model-path", model_path, *defaults, *flags)

    @classmethod
    def router(cls, *flags):
        """It hands even the shortest prompts off, unless told otherwise."""
        return cls("router", "--min-remote-prefill-tokens", 0, *flags)

    @property
    def log(self):
        return os.pread(self._log.fileno(), 2**24, 0).decode(errors="replace")

    @property
    def url(self):
        return self.wait_for_log(r"Listening on (\S+)")[1]

    @property
    def port(self):
        return httpx.URL(self.url).port

    @property
    def http(self):
        self._client = self._client or plain_client(self.url)
        return self._client

    @property
    def children(self):
        """Its engines and all that they started. A forked engine is only a member of its group."""
        top = psutil.Process(self.process.pid)
        found = top.children(recursive=True)
        for pid in set(psutil.pids()) - {top.pid}:
            with contextlib.suppress(ProcessLookupError, psutil.NoSuchProcess):
                if os.getpgid(pid) == top.pid:
                    found += [member := psutil.Process(pid), *member.children(recursive=True)]
        return list(dict.fromkeys(found))

    def wait_for_log(self, pattern):
        def search():
            has_exited = self.process.poll() is not None
            found = re.search(pattern, self.log)
            assert found or not has_exited, f"the server exited with {self.process.returncode}:\n{self.log}"
            return found

        return wait_until(search, f"the log has {pattern!r}")

    def wait_ready(self):
        self.wait_for_log("The server is fired up and ready to roll!")
        return self

    def wait_for_workers(self, count, state="ready"):
        wait_until(lambda: [row["state"] for row in self.workers()].count(state) == count, f"{count} are {state}")
        return self

    def wait_exit(self):
        return self.process.wait(PATIENCE_S)

    def workers(self):
        return self.http.get("/workers").json()["workers"]

    def load(self):
        """A worker's, as of now. `/workers` may still show what an earlier test did."""
        return self.http.get("/v1/loads").json()["loads"][0]

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def generate(self, prompt, **sampling_params):
        """A greedy answer, unless told otherwise."""
        response = self.http.post("/generate", json=generate_body(prompt, **sampling_params))
        assert response.status_code == 200, response.text
        return response.json()

    def stream(self, path, body):
        """The events of a stream, which must end in good order. Closing the generator hangs up."""
        with self.http.stream("POST", path, json=body | {"stream": True}) as response:
            assert response.status_code == 200, response.read()
            for line in filter(None, response.iter_lines()):
                if line == "data: [DONE]":
                    return
                yield json.loads(line.removeprefix("data: "))
        raise AssertionError("the stream ended without [DONE]")

    def stream_generate(self, prompt, **sampling_params):
        return self.stream("/generate", generate_body(prompt, **sampling_params))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        if self._client:
            self._client.close()
        if self.process.poll() is None:
            self.process.kill()
            self.process.wait()
        self.process.stdin.close()
        print(self.log, file=sys.stderr)  # pytest shows it when a test fails
        self._log.close()


def generate_body(prompt, **sampling_params):
    is_text = isinstance(prompt, str) or isinstance(prompt[0], str)
    return {"text" if is_text else "input_ids": prompt, "sampling_params": {"temperature": 0} | sampling_params}
