"""`splitserve bench --url` with a load, against a mock server whose every delay is known."""

import itertools
import json
import statistics
from types import SimpleNamespace

import pytest

from mock_openai import MockServer
from splitserve.bench import plot
from splitserve.bench.command import main

approx = pytest.approx
URL = "http://127.0.0.1:1"  # never dialled: the mock puts its own socket behind every address


@pytest.fixture
def server(monkeypatch, tmp_path_factory):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    return MockServer(monkeypatch, tmp_path_factory.mktemp("m") / "s")


@pytest.fixture
def bench(server, tmp_path, capsys):
    def bench(flags="", *more, lines=None, status=0, url=URL):
        if lines is not None:
            content = lines if isinstance(lines, bytes) else "\n".join(map(json.dumps, lines)).encode()
            (tmp_path / "lines.jsonl").write_bytes(content)
            more += ("--dataset", tmp_path / "lines.jsonl")
        server.seen.clear()
        path = tmp_path / "report.json"
        actual = main(["--url", url, "--json", str(path), *flags.split(), *map(str, more)])
        output = capsys.readouterr()
        assert actual == status, output.err
        report = json.loads(path.read_text()) if path.exists() else {}
        return SimpleNamespace(report=report, runs=report.get("runs"), out=output.out, err=output.err)

    return bench


def bodies(server):
    return [body for _, body, _ in server.seen[1:]]  # after the untimed one


def test_percentiles_throughput_and_goodput_are_those_worked_out_by_hand(bench):
    # The first token takes 10, 20, ... 1010 ms. Ten more follow, 5 ms apart, or 50 ms for every fourth request.
    lines = [
        {"prompt": f"{index} b c", "max_tokens": 11, "first_ms": 10 * (index + 1), "next_ms": 5 if index % 4 else 50}
        for index in range(101)
    ]
    result = bench("--slo-ttft-ms 805 --slo-tpot-ms 20", lines=lines)
    (run,) = result.runs
    assert run["ttft_ms"] == approx({"mean": 510, "p50": 510, "p90": 910, "p95": 960, "p99": 1000, "max": 1010})
    mean_gap_ms = (75 * 5 + 26 * 50) / 101
    assert run["tpot_ms"] == approx({"mean": mean_gap_ms, "p50": 5, "p90": 50, "p95": 50, "p99": 50, "max": 50})
    assert run["itl_ms"] == approx(run["tpot_ms"])
    wholes_ms = [line["first_ms"] + 10 * line["next_ms"] for line in lines]
    assert run["e2e_ms"]["p90"] == approx(statistics.quantiles(wholes_ms, n=10, method="inclusive")[-1])
    assert [request["e2e_ms"] for request in run["requests"]] == approx(wholes_ms)
    wanted = {"duration_s": 1.51, "good_share": 60 / 101, "goodput_per_s": 60 / 1.51, "requests_per_s": 101 / 1.51}
    wanted |= {"output_tokens_per_s": 1111 / 1.51, "prompt_tokens_per_s": 303 / 1.51}
    assert {name: run[name] for name in wanted} == approx(wanted)
    assert (result.report["version"], result.report["targets"]) == (1, {"ttft_ms": 805, "tpot_ms": 20})
    assert "Goodput: 39.7 requests/s, 59% of all requests" in result.out


def test_a_sweep_keeps_its_rate_when_the_server_falls_behind_and_is_drawn(bench, server, tmp_path, monkeypatch):
    figures, draw = [], plot.draw
    monkeypatch.setattr(plot, "draw", lambda *arguments: figures.append(draw(*arguments)) or figures[-1])
    server.num_seats = 1  # and an answer takes 200 ms, so it can do 5 a second
    flags = "--rate 4,10,inf --arrivals even --requests 11 --output-tokens 11 --slo-e2e-ms 450"
    slow, fast, at_once = bench(flags, "--plot", tmp_path / "plot.png").runs
    assert [request["ttft_ms"] for request in slow["requests"]] == approx([100] * 11)
    assert [request["start_s"] for request in fast["requests"]] == approx([index / 10 for index in range(11)])
    assert [request["ttft_ms"] for request in fast["requests"]] == approx([100 + 100 * index for index in range(11)])
    assert [run["good_share"] for run in (slow, fast, at_once)] == approx([1, 3 / 11, 2 / 11])
    assert [run["rate"] for run in (slow, fast, at_once)] == [4, 10, None]
    assert all(run["cached_share"] < 0.02 for run in (slow, fast, at_once))

    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    lines = {(axes.get_title(), line.get_label()): line.get_ydata() for axes in figures[-1].axes for line in axes.lines}
    assert lines["Throughput", "answered"] == approx([11 / 2.7, 5, 5])
    assert lines["First token", "p50"] == approx([100, 600, 1100])


def test_clients_each_wait_for_their_answer(bench):
    runs = bench("--concurrency 1,3,50 --requests 6 --output-tokens 11").runs
    assert [run["duration_s"] for run in runs] == approx([1.2, 0.4, 0.2])
    assert runs[0]["goodput_per_s"] is None


def test_poisson_arrivals_have_the_rate_and_exponential_gaps_and_a_seed_repeats_them(bench, server):
    bench("--rate 20 --requests 201 --prompt-tokens 3-9 --output-tokens 1 --seed 7")
    first = server.seen[1:]
    gaps = [late - early for (*_, early), (*_, late) in itertools.pairwise(first)]
    assert statistics.mean(gaps) == approx(1 / 20)
    assert statistics.stdev(gaps) == approx(1 / 20, rel=0.2)
    assert {len(body["messages"][0]["content"].split()) for _, body, _ in first} == set(range(3, 10))
    (run,) = bench("--rate 20 --requests 201 --prompt-tokens 3-9 --output-tokens 1 --seed 7").runs
    assert (server.seen[1:], run["tpot_ms"]) == (first, None)


def test_prefixes_are_shared_within_a_run_and_not_between_runs(bench):
    flags = "--load shared-prefix --prefix-tokens 90 --prefixes 2 --prompt-tokens 10 --requests 10 --concurrency 1,1"
    runs = bench(flags, "--output-tokens", 2).runs
    assert [run["cached_share"] for run in runs] == approx([8 * 90 / 1000] * 2, abs=0.01)


@pytest.mark.parametrize("api", ["chat", "completions"])
def test_each_turn_carries_the_conversation_with_the_servers_own_answers(bench, server, api):
    flags = "--load multi-turn --turns 3 --prefix-tokens 20 --prompt-tokens 10 --output-tokens 4 --requests 2"
    (run,) = bench(flags, "--concurrency", 1, "--api", api).runs
    assert [request["prompt_tokens"] for request in run["requests"]] == [30, 44, 58] * 2
    assert [request["cached_tokens"] for request in run["requests"]][1:3] == [30, 44]
    last = bodies(server)[-1]
    assert json.dumps(last).count(" la la la la") == 2
    assert [each["role"] for each in last.get("messages", ())] in ([], ["user", "assistant"] * 2 + ["user"])


def test_tokens_are_the_servers_count_and_events_stand_in_only_without_one(bench, server):
    server.tokens_per_event = 4
    (run,) = bench("--requests 1 --output-tokens 13").runs
    assert (run["requests"][0]["output_tokens"], run["itl_ms"]["max"]) == (13, approx(40))
    assert run["tpot_ms"]["max"] == approx(90 / 12)
    result = bench("--requests 1 --output-tokens 13 --extra-body", '{"stream_options": null}')
    assert (result.runs[0]["requests"][0]["output_tokens"], result.runs[0]["prompt_tokens_per_s"]) == (4, None)
    assert "each event counts as one token" in result.out


def test_failures_are_named_miss_the_targets_and_stay_out_of_the_latencies(bench, tmp_path):
    causes = {
        "busy": "answered 503: try [31mlater",
        "cut": "the stream ended in mid-answer",
        "error": "the stream reported an error: it broke",
        "abort": "the answer ended with the reason abort",
        "garbage": "an event is not OpenAI's",
        "silence": "no whole answer within --timeout (2 s)",
        "no stream": "the reply, of type application/json, streamed no output",
    }
    lines = [{"prompt": "a"}, *({"prompt": "a", "first_ms": 1, "fault": fault} for fault in causes)]
    result = bench("--timeout 2 --slo-e2e-ms 9000 --plot", tmp_path / "plot.svg", lines=lines, status=1)
    (run,) = result.runs
    for request, cause in zip(run["requests"][1:], causes.values(), strict=True):
        assert request["error"].startswith(cause)
    assert (run["good_share"], run["ttft_ms"]["mean"], run["output_tokens_per_s"]) == approx((1 / 8, 100, 5 / 2))
    assert "7 of 8 requests failed" in result.err
    assert "mock $model$" in (tmp_path / "plot.svg").read_text()


def test_a_failed_turn_fails_the_rest_of_its_conversation(bench, server):
    (run,) = bench("--load multi-turn --requests 2 --timeout 0.5 --concurrency 2", status=1).runs
    assert (len(bodies(server)), run["num_failed"], run["e2e_ms"]) == (2, 8, None)


def test_a_strict_or_locked_server_says_what_to_do(bench, server, monkeypatch):
    server.key, server.refused_field = "sesame", "ignore_eos"
    assert "401 (the key is read from OPENAI_API_KEY)" in bench("--requests 1", status=1).err
    monkeypatch.setenv("OPENAI_API_KEY", "sesame")
    assert """--extra-body '{"ignore_eos": null}'""" in bench("--requests 1", status=1).err
    result = bench("--requests 1 --model-name mine --extra-body", '{"ignore_eos": null}', url=f"{URL}/v1/")
    assert (bodies(server)[0]["model"], "sesame" in json.dumps(result.report)) == ("mine", False)


def test_a_files_lines_go_out_as_they_are_and_each_run_takes_the_next(bench, server):
    chat = {"messages": [{"role": "user", "content": "Grüß\u2028dich"}], "temperature": 1}
    lines = [chat, {"prompt": [1, 2], "model": "other", "stream": False}, {"custom_id": "x", "body": {"prompt": "b"}}]
    text = "\r\n\r\n".join(json.dumps(line, ensure_ascii=False) for line in lines)
    result = bench("--concurrency 1,1 --requests 2", lines=text.encode("utf-8-sig"))
    sent = [(path, body.get("prompt") or body["messages"], body["temperature"]) for path, body, _ in server.seen]
    first = ("/v1/chat/completions", chat["messages"], 1)
    assert [*sent[1:3], *sent[4:]] == [first, ("/v1/completions", [1, 2], 0), ("/v1/completions", "b", 0), first]
    assert {(body["model"], body["stream"]) for body in bodies(server)} == {("mock $model$", True)}
    assert "4 requests come from 3 lines" in result.out
    bench("--api chat", lines=[{"prompt": "b", "messages": None, "max_tokens": 3.0}])
    assert bodies(server)[0]["messages"] == [{"role": "user", "content": "b"}]
    assert repr(bodies(server)[0]["max_tokens"]) == "3"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"prompt": "a"}\n\n{"prompt": "b"', "line 3: "),
        (b'[{"prompt": "a"}]', "each line must be one JSON object"),
        (b'{"question": "a"}', "either `prompt` or `messages`, and has question"),
        (b'{"prompt": ["a", "b"]}', "$.prompt[0]"),
        (b'{"prompt": "a", "n": 2}', "$.n"),
        (b'{"prompt": "a", "max_tokens": "many"}', "$.max_tokens"),
        ('{"prompt": "a"}'.encode("utf-16"), "is not UTF-8"),
        (b"\n", "holds no request"),
    ],
)
def test_a_mistake_in_the_file_is_named_before_any_request(bench, server, content, message):
    assert message in bench(lines=content, status=2).err
    assert not server.seen


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rate 1,0", "'0' is not a number above 0"),
        ("--rate nan", "'nan' is not a number above 0"),
        ("--rate 1 --concurrency 2", "not allowed with"),
        ("--prompt-tokens 9-3", "a range such as"),
        ("--turns 2", "--turns does not apply with --load random"),
        ("--dataset x --output-tokens 2", "--output-tokens does not apply with --dataset"),
        ("--dataset /absent", "cannot read /absent"),
        ("--arrivals even", "--arrivals needs --rate"),
        ("--rate 1 --repeats 2", "do not apply with --rate"),
        ("--extra-body []", "not a JSON object"),
        ("--plot plot.txt", ".png, .svg, .pdf"),
        ("--plot /absent/plot.png", "cannot write"),
    ],
)
def test_a_mistake_in_the_flags_is_named_before_any_request(bench, server, flags, message):
    assert message in bench(flags, status=2).err
    assert not server.seen
