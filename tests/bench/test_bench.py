import json

import pytest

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


def test_bench_streams_from_a_server_and_quotes_its_refusals(tiny_model, capsys):
    with Server.worker(tiny_model).wait_ready() as server:
        assert main(["--url", server.url, "--workloads", "W1", "--repeats", "1"]) == 0
        assert server.metric("sglang:generation_tokens_total") == 2 * (256 + 1)
        assert main(["--url", server.url, "--workloads", "W3"]) == 1
        assert "answered 400" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--model", "qwen3-0.6b", "--workloads", "W9"], "'W9' is none of W1, W2, W3"),
        (["--model", "qwen3-0.6b", "--page-sise", "8"], "--page-sise"),
        (["--model", "qwen3-0.6b", "--json", "/absent/report.json"], "cannot write"),
        (["--url", "localhost:30000"], "must start with http"),
        (["--url", "http://localhost", "--page-size", "8"], "does not apply with --url"),
    ],
)
def test_a_mistake_in_the_flags_is_named(argv, message, capsys):
    assert main(argv) == 2
    assert message in capsys.readouterr().err
