import json
import re
import threading

import pytest

from fake_service import ENDLESS, ask, body_of, fake_worker, post
from servers import PATIENCE_S, Server, wait_until
from splitserve.frontend.log_writer import LogWriter
from splitserve.frontend.request_records import abridged
from splitserve.logs import json_line

OFF = {"log_requests": False, "dump_requests_folder": "", "crash_dump_folder": ""}


@pytest.fixture(scope="module")
def running_worker(tmp_path_factory):
    with fake_worker(
        tmp_path_factory.mktemp("worker"), "--log-level", "error", "--preferred-sampling-params", '{"temperature": 0}'
    ) as worker:
        yield worker.wait_ready()


@pytest.fixture
def worker(running_worker):
    yield running_worker
    post(running_worker, "/configure_logging", **OFF)


def logged(server, rid):
    """The two lines of a request."""

    def find():
        records = [json.loads(line) for line in re.findall(r": request (\{.*\})\n", server.log)]
        found = [record for record in records if record["rid"] == rid]
        return len(found) == 2 and found

    return wait_until(find, f"{rid} is logged")


def dumped(folder, count):
    def read():
        files = [path.read_text() for path in sorted(folder.glob("*.jsonl"))]
        return sum(text.count("\n") for text in files) >= count and files

    return [list(map(json.loads, text.splitlines())) for text in wait_until(read, f"{count} requests are dumped")]


@pytest.mark.parametrize("level", [0, 1, 2, 3])
def test_each_level_logs_more(worker, level):
    post(worker, "/configure_logging", log_requests=True, log_requests_level=level)
    prompt = [index % 50 for index in range(2100)]
    reply = ask(worker, prompt, 3, rid=f"level-{level}")
    start, end = logged(worker, f"level-{level}")
    assert (start["prompt_tokens"], end["completion_tokens"], end["finish_reason"]) == (2100, 3, "length")
    assert start.get("sampling_params", {}).get("max_new_tokens") == (3 if level else None)
    assert start.get("input_ids") == [None, None, [*prompt[:1024], "...", *prompt[-1024:]], prompt][level]
    assert end.get("output_ids") == (reply["output_ids"] if level >= 2 else None)


def test_a_clients_text_can_neither_forge_a_line_nor_steer_a_terminal(worker):
    post(worker, "/configure_logging", log_requests=True)
    rid = "a\nERROR forged\r\x1b[2J\x7f\x9b\u2028%s{}é"
    ask(worker, [1], 1, rid=rid)
    assert logged(worker, rid)
    assert all(line.isascii() and line.isprintable() for line in worker.log.split("\n"))
    assert "\nERROR forged" not in worker.log


def test_long_texts_are_cut_wherever_they_are():
    record = json.loads(json_line(abridged({"messages": [{"content": "a" * 2000 + "\ud800" * 2000}]})))
    assert record["messages"][0]["content"] == "a" * 1024 + " ... " + "\ud800" * 1024


def test_dumps_roll_over_spare_no_logs_and_can_be_replayed(worker, tmp_path):
    folder = tmp_path / "new" / "dumps"
    post(worker, "/configure_logging", dump_requests_folder=str(folder), dump_requests_threshold="2", log_requests=True)
    ask(worker, [9], 1, rid="private", no_logs=True)
    for index in range(3):  # with seeds that the server draws
        post(
            worker,
            "/generate",
            input_ids=[index] * 5,
            sampling_params={"max_new_tokens": 8, "temperature": 1},
            rid=f"dump-{index}",
        )
    files = dumped(folder, 3)
    assert [[record["rid"] for record in records] for records in files] == [["dump-0", "dump-1"], ["dump-2"]]
    assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o600}
    assert "private" not in worker.log
    (record,) = files[1]
    replay = post(worker, "/generate", **record)
    assert (record["version"], record["output_ids"]) == (1, replay["output_ids"])
    assert record["sampling_params"]["temperature"] == 1  # the default, but not this server's


@pytest.mark.parametrize(
    "change",
    [
        {"log_requests_level": 4},
        {"dump_requests_threshold": 0},
        {"dump_requests_folder": 7},
        {"dump_requests_folder": "a\0b"},
        {"crash_dump_folder": f"{__file__}/below-a-file"},
    ],
)
def test_a_bad_setting_is_named_and_changes_no_other(worker, change):
    refusal = post(worker, "/configure_logging", 400, log_requests=True, **change)
    assert [refusal["error"]["param"]] == list(change)
    assert worker.http.get("/server_info").json()["log_requests"] is False


def test_a_folder_that_breaks_loses_records_and_no_request(worker, tmp_path):
    post(worker, "/configure_logging", dump_requests_folder=str(folder := tmp_path / "dumps"))
    folder.rmdir()
    folder.touch()
    ask(worker, [1], 1)
    wait_until(lambda: worker.metric("splitserve:lost_request_records_total") == 1, "the loss is counted")
    folder.unlink()
    ask(worker, [1], 1, rid="after")
    assert dumped(folder, 1)[0][0]["rid"] == "after"


def test_a_stuck_writer_drops_what_exceeds_its_backlog_and_holds_nobody_up():
    writer, gate, written = LogWriter(max_backlog_bytes=100), threading.Event(), []
    writer.submit(lambda: gate.wait(PATIENCE_S), 40)
    for index in range(5):
        writer.submit(lambda index=index: written.append(index), 30)
    gate.set()
    writer.close()
    assert (written, writer.num_lost) == ([0, 1], 3)


def test_a_lost_engine_leaves_crash_dumps_at_its_worker_and_its_router(tmp_path):
    with (
        fake_worker(tmp_path, "--crash-dump-folder", tmp_path / "worker") as worker,
        Server.router("--worker-urls", worker.url, "--crash-dump-folder", tmp_path / "router") as router,
    ):
        servers = {"worker": worker.wait_ready(), "router": router.wait_ready()}
        streams = []
        for server in servers.values():
            ask(server, [1, 2], 2, rid="recent")
        post(worker, "/slow_down", forward_sleep_time=0.1)
        for server in servers.values():
            for rid in ("open", "private"):
                streams.append(server.stream("/generate", body_of([3], ENDLESS, rid=rid, no_logs=rid == "private")))
                next(streams[-1])
        (engine,) = worker.children
        engine.kill()
        assert worker.wait_exit() == 1
        for name in servers:
            (records,) = dumped(tmp_path / name, 2)
            endings = [(record["rid"], record["finish_reason"], record["input_ids"]) for record in records]
            assert endings == [("recent", "length", [1, 2]), ("open", None, [3])]
        for stream in streams:
            stream.close()
