"""Servers that start, fail to, drain, freeze and die."""

import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from scripted_engine import ScriptedWorker
from servers import PATIENCE_S, Server, command_line, generate_body, wait_until
from tiny_models import distinct_ids, reference_greedy

PROMPT = distinct_ids(50)


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def status_of(server, path):
    return server.http.get(path).status_code


def failure_line(command):
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)
    assert result.returncode != 0
    (line,) = result.stderr.splitlines()
    return line


@pytest.mark.parametrize(
    ("command", "flags", "cause"),
    [
        ("serve", [], "--model-path is required"),
        ("serve", ["--model", "m", "--page-size", "3"], "--page-size"),
        ("serve", ["--model", "m", "--no-such-flag"], "--no-such-flag"),
        ("serve", ["--model", "m", "--api-key", ""], "--api-key"),
        ("serve", ["--model", "m", "--api-key-file", "/no/such/file"], "/no/such/file"),
        ("router", [], "one source of workers"),
        ("router", ["--decode", "127.0.0.1:1"], "is not a URL"),
        ("router", ["--prefill", "http://127.0.0.1:1", "http://127.0.0.1:2"], "is not a port"),
        ("router", ["--kubernetes-service", "chat"], "--kubernetes-namespace"),
        ("router", ["--service-file", "/no/such/file"], "/no/such/file"),
    ],
)
def test_a_bad_flag_ends_with_one_line(command, flags, cause):
    assert cause in failure_line(command_line(command, "--port", 0, *flags))


def test_a_port_in_use_ends_with_one_line(tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        command = [sys.executable, "-m", "splitserve.launch_server", "--model", tiny_model, "--port", str(port)]
        assert f"{port}: Address already in use" in failure_line(command)


def test_a_model_that_cannot_be_loaded_ends_with_one_line(tmp_path):
    command = command_line("serve", "--port", 0, "--model", tmp_path, "--log-level", "warning")  # so no progress
    assert "config.json" in failure_line(command)


@pytest.mark.cold_start
def test_a_loading_server_says_so_and_can_be_stopped(tiny_model):
    with Server.worker(tiny_model, "--skip-tokenizer-init") as server:
        (engine,) = wait_until(lambda: server.children, "the engine exists")
        wait_until(lambda: "splitserve.engine.main" in engine.cmdline(), "the engine has begun")
        engine.suspend()
        assert [status_of(server, path) for path in ("/health", "/ready", "/engines", "/metrics")] == [503] * 3 + [200]
        assert server.http.post("/generate", json=generate_body(PROMPT)).status_code == 503
        engine.resume()
        server.process.terminate()
        assert server.wait_exit() == 0
        assert is_gone(engine)
        assert "Traceback" not in server.log


def test_keys_a_small_pool_and_no_tokenizer(tiny_model, tmp_path):
    key_file = tmp_path / "key"
    key_file.write_text("sesame\n")
    flags = ("--api-key-file", key_file, "--admin-api-key", "root", "--max-total-tokens", 256, "--skip-tokenizer-init")
    with Server.worker(tiny_model, *flags) as server:
        http = server.wait_ready().http
        assert [status_of(server, path) for path in ("/health", "/ready", "/metrics", "/engines")] == [200] * 4
        assert [status_of(server, path) for path in ("/v1/models", "/workers", "/flush_cache")] == [401] * 3
        origin = {"origin": "http://localhost", "access-control-request-method": "POST"}
        assert http.options("/generate", headers=origin).headers["access-control-allow-origin"] == "*"
        assert http.get("/flush_cache", headers={"authorization": "Bearer root"}).status_code == 200
        assert http.get("/workers", headers={"authorization": "Bearer sesam"}).status_code == 401
        http.headers["authorization"] = "Bearer sesame"
        assert status_of(server, "/flush_cache") == 401

        too_long = http.post("/generate", json=generate_body(distinct_ids(240), max_new_tokens=64, ignore_eos=True))
        assert too_long.status_code == 400
        assert "the KV pool holds 256, so ask for at most 16" in too_long.text
        reply = server.generate(distinct_ids(240), max_new_tokens=16, ignore_eos=True)
        assert reply["output_ids"] == reference_greedy(tiny_model, distinct_ids(240), 16)

        assert "text" not in reply
        for path, body in [("/generate", {"text": "a"}), ("/v1/completions", {"prompt": [5]})]:
            assert "--skip-tokenizer-init" in http.post(path, json=body).text


def test_health_fails_while_the_engine_is_frozen_and_its_death_ends_the_server(tiny_model):
    with Server.worker(tiny_model) as server:
        (engine,) = server.wait_ready().children
        events = server.stream("/v1/completions", {"prompt": PROMPT, "max_tokens": 4000, "ignore_eos": True})
        next(events)
        engine.suspend()
        wait_until(lambda: status_of(server, "/health") == 503, "health fails")
        engine.kill()
        assert "the engine was killed" in list(events)[-1]["error"]["message"]
        assert server.wait_exit() == 1
        assert "the engine was killed" in server.log.splitlines()[-1]


@pytest.mark.cold_start
def test_sigterm_lets_local_and_routed_streams_finish(tiny_model, stack, background):
    worker = stack.enter_context(Server.worker(tiny_model, "--skip-tokenizer-init"))
    router = stack.enter_context(Server.router("--worker-urls", worker.url)).wait_ready()
    children = worker.children
    lengths = {worker: 500, router: 1000}
    streams = [
        server.stream_generate(PROMPT, max_new_tokens=length, ignore_eos=True) for server, length in lengths.items()
    ]
    for started in [background(next, stream) for stream in streams]:
        started.result()
    children[0].suspend()  # so that the streams cannot end before the checks
    os.killpg(worker.process.pid, signal.SIGTERM)
    wait_until(lambda: status_of(worker, "/ready") == 503, "readiness fails")
    assert worker.http.post("/generate", json=generate_body(PROMPT)).status_code == 503
    children[0].resume()
    expected = reference_greedy(tiny_model, PROMPT, 1000)
    assert [list(stream)[-1]["output_ids"] for stream in streams] == [expected[:500], expected]
    assert worker.wait_exit() == 0
    assert all(map(is_gone, children))


def test_during_its_shutdown_delay_a_router_answers_and_asks_clients_to_connect_anew(stack):
    worker = stack.enter_context(ScriptedWorker())
    router = stack.enter_context(Server.router("--worker-urls", worker.url, "--shutdown-delay", 600)).wait_ready()
    assert "connection" not in router.http.get("/ready").headers
    router.process.terminate()
    wait_until(lambda: router.http.get("/ready").raise_for_status().headers.get("connection") == "close", "it asks")
    router.process.terminate()
    assert router.wait_exit() == 0


@pytest.mark.cold_start
def test_a_killed_decode_worker_goes_unnoticed_and_its_successor_is_picked_up(tiny_model, stack):
    prefill, decode = (
        stack.enter_context(Server.worker(tiny_model, "--skip-tokenizer-init", role=role))
        for role in ("prefill", "decode")
    )
    router = stack.enter_context(Server.router("--prefill", prefill.url, "--decode", decode.url)).wait_for_workers(2)
    params = {"temperature": 1, "sampling_seed": 9, "max_new_tokens": 1000, "ignore_eos": True}
    (engine,) = decode.children
    stream = router.stream_generate(PROMPT, **params)
    events = [next(stream)]
    decode.process.kill()
    successor = stack.enter_context(
        Server.worker(tiny_model, "--skip-tokenizer-init", "--port", decode.port, role="decode")
    )
    events += stream
    wait_until(lambda: is_gone(engine), "the engine has followed its parent")
    assert router.metric("splitserve:resumed_requests_total") == 1
    assert events[-1]["meta_info"]["cached_tokens_details"]["peer"] == len(PROMPT)

    successor.wait_ready()
    assert router.wait_for_workers(2).workers()[1]["pid"] == successor.process.pid
    undisturbed = router.generate(PROMPT, **params)
    assert undisturbed["meta_info"]["cached_tokens_details"]["peer"] == len(PROMPT)
    assert all(event["output_ids"] == undisturbed["output_ids"][: len(event["output_ids"])] for event in events)
    assert events[-1]["output_ids"] == undisturbed["output_ids"]
