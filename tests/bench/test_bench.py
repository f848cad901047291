import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from safetensors.torch import load_file

from servers import Server
from splitserve.bench import workloads
from splitserve.bench.command import main
from splitserve.bench.workloads import WORKLOADS, WrongLengthError, measure


class RecordingTarget:
    def __init__(self, shortfall=0):
        self.calls, self.shortfall = [], shortfall

    def generate(self, prompts, output_lengths):
        self.calls.append((prompts, output_lengths))
        return [length - self.shortfall for length in output_lengths]


@pytest.fixture(autouse=True)
def small_vocabulary_and_own_signals(monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(workloads, "MAX_TOKEN_ID", 500)


def test_the_throughput_workload_is_the_published_one_with_new_prompts_each_run(monkeypatch):
    monkeypatch.undo()
    target = RecordingTarget()
    result = measure(WORKLOADS["W2"], target, num_runs=3)
    assert len(result.runs) == 3
    assert [(len(prompts), sum(lengths)) for prompts, lengths in target.calls] == [(256, 133_966)] * 4
    assert len({tuple(prompt[:16]) for prompts, _ in target.calls for prompt in prompts}) == 4 * 256


def test_a_target_that_stops_early_gets_no_figure():
    with pytest.raises(WrongLengthError):
        measure(WORKLOADS["W3"], RecordingTarget(shortfall=1), num_runs=1)


def test_bench_runs_an_engine_with_its_flags(tiny_model, tmp_path):
    flags = ["--device", "cpu", "--max-total-tokens", "1024", "--workloads", "W1", "--repeats", "1"]
    assert main(["--model", tiny_model, *flags, "--json", str(tmp_path / "report.json")]) == 0
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["max_total_num_tokens"] == 1024
    assert report["W1"]["runs"] == [report["W1"]["median"]]


@pytest.fixture(scope="module")
def server(tiny_model):
    with Server.worker(tiny_model) as server:
        yield server.wait_ready()


def test_bench_streams_from_a_server_and_quotes_its_refusals(server, capsys):
    before = server.metric("sglang:generation_tokens_total")
    assert main(["--url", server.url, "--workloads", "W1", "--repeats", "1"]) == 0
    assert server.metric("sglang:generation_tokens_total") - before == 2 * (256 + 1)
    assert main(["--url", server.url, "--workloads", "W3"]) == 1
    assert "answered 400" in capsys.readouterr().err


@pytest.mark.parametrize("flags", ["--workloads W1", "--requests 1"])
@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (200, b'{"data": []}', "lists no model"),
        (200, b"[]", "lists no model"),
        (200, b'{"data": [{"id": "m"}]}', "stream"),
        (503, b"try \x1b[31mlater", "answered 503"),
    ],
)
def test_an_unfit_server_gets_one_line_without_the_urls_password(flags, status, body, message, capsys, monkeypatch):
    class SameReply(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

        def log_message(self, *arguments):
            pass

    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with HTTPServer(("127.0.0.1", 0), SameReply) as unfit:
        threading.Thread(target=unfit.serve_forever, args=(0.01,), daemon=True).start()
        try:
            assert main(["--url", f"http://me:sesame@127.0.0.1:{unfit.server_port}", *flags.split()]) == 1
        finally:
            unfit.shutdown()
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert line.isprintable()
    assert "sesame" not in line


@pytest.mark.parametrize("api", ["chat", "completions"])
def test_a_loads_figures_agree_with_the_servers_own_metrics(server, api, tmp_path):
    def counts():
        names = ("num_requests_total", "generation_tokens_total", "cached_tokens_total")
        return [server.metric(f"sglang:{name}") for name in names]

    before = counts()
    flags = f"--load multi-turn --turns 2 --requests 3 --rate 50 --prompt-tokens 20 --output-tokens 6 --api {api}"
    assert main(["--url", server.url, *flags.split(), "--json", str(tmp_path / "report.json")]) == 0
    requests = json.loads((tmp_path / "report.json").read_text())["runs"][0]["requests"]
    num_requests, num_tokens, num_cached = (new - old for new, old in zip(counts(), before, strict=True))
    assert [request["output_tokens"] for request in requests] == [6] * 6
    assert (num_requests, num_tokens) == (1 + 6, 2 + 6 * 6)  # with the untimed request
    assert 0 < sum(request["cached_tokens"] for request in requests) == num_cached
    assert all(0 < request["ttft_ms"] <= request["e2e_ms"] for request in requests)


def test_a_start_tells_its_stages_and_where_the_memory_went(server, tiny_model):
    stages = re.findall(r"engine: (.*) took [\d.]+ s", server.log)
    assert [each for each in stages if each != "Fingerprinting the weights"] == [
        "Importing the libraries",
        "Loading the weights",
        "Warming up",
    ]
    (summary,) = re.findall(r"engine: (Memory on cpu: .*)", server.log)
    weight_bytes = sum(tensor.nbytes for tensor in load_file(f"{tiny_model}/model.safetensors").values())
    assert f"weights: {weight_bytes / 2**10:.0f} KiB" in summary
    assert "KV pool of 16,384 tokens: 8.0 MiB" in summary  # 2 layers, K and V, 2 heads of 16 floats
    units = {"K": 2**10, "M": 2**20, "G": 2**30}
    total, *parts = (float(number) * units[unit] for number, unit in re.findall(r"(-?[\d.]+) (.)iB", summary))
    assert sum(parts) == pytest.approx(total, abs=2**25)


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--model", "qwen3-0.6b", "--workloads", "W9"], "'W9' is none of W1, W2, W3"),
        (["--model", "qwen3-0.6b", "--page-sise", "8"], "--page-sise"),
        (["--model", "qwen3-0.6b", "--json", "/absent/report.json"], "cannot write"),
        (["--model", "qwen3-0.6b", "--rate", "2"], "--rate needs --url"),
        (["--url", "localhost:30000"], "must start with http"),
        (["--url", "htp://me:sesame@localhost"], "'htp://(hidden)@localhost' must start with http"),
        (["--url", "http://localhost", "--page-size", "8"], "does not apply with --url"),
    ],
)
def test_a_mistake_in_the_flags_is_named(argv, message, capsys):
    assert main(argv) == 2
    assert message in capsys.readouterr().err
