"""Runs the workloads as users get them: streamed through a router, with a tokenizer of full size.

    python benchmarks/served.py qwen3-0.6b --workloads W2
    python benchmarks/served.py llama-3.1-8b --disaggregated

Flags that it does not know go to `splitserve bench`.
"""

import argparse
import contextlib
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import httpx

from model_folder import write_tokenizer
from splitserve.bench.command import main as bench
from splitserve.bench.shapes import SHAPES, write_config

START_TIMEOUT_S = 300


@contextlib.contextmanager
def running(*argv: str) -> Iterator[subprocess.Popen[str]]:
    command = [sys.executable, "-m", "splitserve_operator", *argv, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def url_when_ready(process: subprocess.Popen[str]) -> str:
    assert process.stdout is not None
    deadline = threading.Timer(START_TIMEOUT_S, process.kill)
    deadline.start()
    try:
        printed = ""
        for line in process.stdout:
            printed += line
            if "ready to roll" in line:
                return str(re.findall(r"Listening on (\S+)", printed)[0])
        raise SystemExit(f"{process.args!r} did not start")
    finally:
        deadline.cancel()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--disaggregated", action="store_true", help="a prefill and a decode worker, on one GPU")
    arguments, bench_flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as processes:
        write_config(arguments.shape, Path(folder))
        write_tokenizer(arguments.shape, Path(folder))
        serve = ["serve", "--model-path", folder, "--load-format", "dummy", "--log-level", "warning"]
        if arguments.disaggregated:
            serve += ["--mem-fraction-static", "0.4", "--disaggregation-bootstrap-port", "0", "--disaggregation-mode"]
            commands = {"--prefill": [*serve, "prefill"], "--decode": [*serve, "decode"]}
        else:
            commands = {"--worker-urls": serve}
        workers = {flag: processes.enter_context(running(*command)) for flag, command in commands.items()}
        worker_flags = [word for flag, worker in workers.items() for word in (flag, url_when_ready(worker))]
        url = url_when_ready(processes.enter_context(running("router", *worker_flags)))
        status = bench(["--url", url, *bench_flags])
        probe = {"input_ids": list(range(1000)), "sampling_params": {"max_new_tokens": 4}}
        reply = httpx.post(f"{url}/generate", json=probe, timeout=60, trust_env=False).json()
        print("A prompt of 1,000 tokens took its KV from:", reply["meta_info"]["cached_tokens_details"])
        return status


if __name__ == "__main__":
    sys.exit(main())
