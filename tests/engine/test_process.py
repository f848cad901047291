"""How an engine's process starts, fails to start, and ends."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import engine_client
from engine_client import DEADLINE_S, fake_engine, serve_options, spawn_fake_engine, wait_until
from fake_runner import reference_output
from splitserve.engine.process import EngineProcess
from splitserve.errors import StartupError
from splitserve.protocol.messages import SubmitBatch

PARENT = """
import os, sys
from engine_client import serve_options, spawn_fake_engine

engine = spawn_fake_engine(serve_options("fake"))
engine.wait_ready(120)
assert "torch" not in sys.modules
if sys.argv[1] == "no fork" or os.fork():
    print(engine.pid, engine.endpoint, flush=True)
sys.stdin.read()
"""


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def folder_of(endpoint):
    return Path(endpoint.removeprefix("ipc://")).parent


def failure_of(process):
    with pytest.raises(StartupError) as failure:
        process.wait_ready(2 * DEADLINE_S)
    assert process.exit_code is not None
    assert not folder_of(process.endpoint).exists()
    assert "\n" not in str(failure.value)
    return str(failure.value)


@pytest.mark.parametrize("fork", ["no fork", "a fork lives on"])
def test_an_engine_does_not_outlive_a_killed_parent(fork):
    environment = os.environ | {"PYTHONPATH": str(Path(engine_client.__file__).parent)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", PARENT, fork], env=environment, text=True, **pipes) as parent:
        pid, endpoint = parent.stdout.readline().split()
        assert folder_of(endpoint).stat().st_mode & 0o777 == 0o700
        parent.kill()
        wait_until(lambda: has_ended(int(pid)))
    assert not folder_of(endpoint).exists()


@pytest.mark.cold_start
def test_signals_are_left_to_the_parent_which_can_stop_an_engine_in_mid_step():
    with fake_engine() as engine:
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            os.kill(engine.process.pid, signal_number)
        assert engine.client.generate([1, 2], 4).token_ids == reference_output([1, 2], 4)
        engine.hold()
        engine.client.submit([1, 2], 4)
        wait_until(lambda: engine.client.status().num_running)
    assert engine.process.exit_code == 0


@pytest.mark.cold_start
def test_a_failing_step_ends_the_process_loudly(capfd):
    with fake_engine() as engine:
        engine.hold(after_steps=0.5)  # which the fake runner cannot read
        engine.client.submit([1, 2], 4)
        assert wait_until(lambda: engine.process.exit_code) == 1
    assert "The engine failed" in capfd.readouterr().err


def test_the_periodic_line_tells_what_is_going_on(capfd):
    with fake_engine(decode_log_interval=2, max_running_requests=1, max_total_tokens=64) as engine:
        engine.hold(after_steps=1)
        answers = [engine.client.prepare([index] * 9, 4) for index in range(3)]
        engine.client.send(SubmitBatch([answer.submit for answer in answers]))
        wait_until(lambda: (status := engine.client.status()).num_steps and status.stalled_s > 1)
        engine.let_go()
        engine.client.finish(answers[-1])
    assert "running 1, queued 2, cache hits 0%, KV usage 19%" in capfd.readouterr().err


def test_a_model_that_cannot_be_loaded_is_one_line(tmp_path, capfd):
    (tmp_path / "config.json").write_text("{ not JSON")
    assert "config.json" in failure_of(EngineProcess(serve_options(tmp_path), serve_peers=False))
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.parametrize("name", ["chat_template", "cluster_secret_file"])
def test_a_missing_file_is_one_line(tmp_path, name):
    message = failure_of(spawn_fake_engine(serve_options("fake", **{name: str(tmp_path / "absent")})))
    assert message.startswith(f"--{name.replace('_', '-')}: cannot read {tmp_path}")


@pytest.mark.parametrize("name", ["engine_port", "disaggregation_bootstrap_port"])
def test_a_port_in_use_is_one_line(name):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = serve_options("fake", disaggregation_mode="prefill", **{name: listener.getsockname()[1]})
        assert failure_of(spawn_fake_engine(options)).startswith(f"--{name.replace('_', '-')}: cannot listen")


@pytest.mark.cold_start
def test_an_engine_that_is_killed_while_starting_is_one_line():
    process = spawn_fake_engine(serve_options("fake"))
    os.kill(process.pid, signal.SIGKILL)
    assert "was killed" in failure_of(process)
