"""Real servers of several ranks. Their nodes are all on loopback."""

import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from servers import PATIENCE_S, Server, command_line, generate_body, listening_addresses
from tiny_models import distinct_ids, reference_choices, reference_greedy

SHARED_EXPERTS = ["--tp", 2, "--dp", 2, "--ep", 2, "--enable-dp-attention"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def test_a_decode_worker_on_two_nodes_serves_behind_a_prefill_of_another_shape(stack, model_of, tmp_path):
    folder, secret = model_of("mixtral"), tmp_path / "secret"
    secret.write_text("s" * 32)
    shared = ["--cluster-secret-file", secret]
    nodes = [
        *shared,
        *SHARED_EXPERTS,
        "--nnodes",
        2,
        "--dist-init-addr",
        f"127.0.0.1:{free_port()}",
        "--replica-slot",
        1,
    ]
    second, first = (
        stack.enter_context(Server.worker(folder, *nodes, "--node-rank", n, role="decode")) for n in (1, 0)
    )
    prefill = stack.enter_context(Server.worker(folder, *shared, "--pp", 2, role="prefill"))
    assert second.http.get("/health").status_code == 200
    router = stack.enter_context(Server.router(*shared, "--prefill", prefill.url, "--decode", first.url))
    router.wait_for_workers(3)
    assert second.http.get("/ready").status_code == 200
    assert [row["dp_rank"] for row in router.workers() if row["role"] == "decode"] == [2, 3]

    for rank in (2, 3):
        prompt = distinct_ids(50, rank)
        body = generate_body(prompt, max_new_tokens=8, ignore_eos=True) | {"routed_dp_rank": rank}
        reply = router.http.post("/generate", json=body).json()
        assert reply["output_ids"] == reference_greedy(folder, prompt, 8)
        assert (reply["meta_info"]["dp_rank"], reply["meta_info"]["cached_tokens_details"]["peer"]) == (rank, 50)

    prompt, first_ids = distinct_ids(20, 9), None
    for event in router.stream("/generate", generate_body(prompt, max_new_tokens=200, ignore_eos=True)):
        if first_ids is None:
            first_ids = event["output_ids"]
            (rank,) = (child for child in second.children if "splitserve.engine.main" in child.cmdline())
            rank.kill()
    assert event["output_ids"] == reference_choices(folder, prompt, event["output_ids"])
    assert len(event["output_ids"]) == 200
    for node in (first, second):
        assert node.wait_exit() == 1
        assert node.log.endswith("splitserve serve: rank 1 (DP 1, node 1) was killed by signal 9\n")
        assert "Traceback" not in node.log


def test_a_room_finds_its_engine_and_a_node_that_is_told_to_stop_drains_the_worker(stack, tiny_model):
    nodes = ["--dp", 2, "--nnodes", 2, "--dist-init-addr", f"localhost:{free_port()}"]
    first, second = (
        stack.enter_context(Server.worker(tiny_model, *nodes, "--node-rank", n, role="prefill")) for n in (0, 1)
    )
    decode = stack.enter_context(Server.worker(tiny_model, "--tp", 2, role="decode"))
    first.wait_ready()
    decode.wait_ready()
    assert (first.http.get("/server_info").json()["dp_size"], decode.http.get("/server_info").json()["tp_size"]) == (
        2,
        2,
    )
    assert {each.ip for each in listening_addresses(*decode.children)} == {"127.0.0.1"}

    peer = {"bootstrap_host": "127.0.0.1", "bootstrap_port": first.workers()[0]["bootstrap_port"]}
    for room, pin, rank in ((10, {}, 0), (11, {}, 1), (12, {"disagg_prefill_dp_rank": 1}, 1)):
        prompt = distinct_ids(40, room)
        body = generate_body(prompt, max_new_tokens=8, ignore_eos=True) | peer | pin | {"bootstrap_room": room}
        with ThreadPoolExecutor(2) as threads:
            posts = [threads.submit(server.http.post, "/generate", json=body) for server in (first, decode)]
        sent, answered = (post.result().json() for post in posts)
        assert (sent["meta_info"]["dp_rank"], answered["meta_info"]["cached_tokens_details"]["peer"]) == (rank, 40)
        assert answered["output_ids"] == reference_greedy(tiny_model, prompt, 8)

    body = generate_body(prompt, max_new_tokens=300, ignore_eos=True) | {"data_parallel_rank": 1}
    events = first.stream("/generate", body)
    assert next(events)["meta_info"]["dp_rank"] == 1
    second.process.send_signal(signal.SIGTERM)
    assert list(events)[-1]["output_ids"] == reference_greedy(tiny_model, prompt, 300)
    assert (first.wait_exit(), second.wait_exit()) == (0, 0)


def last_line_of(*flags):
    command = command_line("serve", "--port", 0, "--model-path", "absent", "--tp", 2, "--nnodes", 2, *flags)
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S, check=False)
    assert result.returncode
    return result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--dist-init-addr", "first.invalid:1", "--node-rank", 1], "give each node the same --cluster-secret-file"),
        (["--node-rank", 1, "--dist-timeout", 1], "node 0 did not answer at 127.0.0.1:"),
    ],
)
def test_a_node_that_cannot_meet_the_first_says_why(flags, message):
    assert message in last_line_of("--dist-init-addr", f"127.0.0.1:{free_port()}", *flags)


def test_nodes_must_have_one_secret_and_one_set_of_flags(stack, tiny_model, tmp_path):
    (secret := tmp_path / "secret").write_text("s" * 32)
    address = ["--dist-init-addr", f"127.0.0.1:{free_port()}"]
    flags = [*address, "--cluster-secret-file", secret]
    first = stack.enter_context(Server("serve", "--model-path", tiny_model, "--tp", 2, "--nnodes", 2, *flags))
    assert "has another --cluster-secret-file" in last_line_of(*address, "--node-rank", 1)
    message = "--page-size is 4 on node 1, and 16 on node 0; start all nodes alike"
    assert message in last_line_of(*flags, "--node-rank", 1, "--page-size", 4)
    assert (first.wait_exit(), message in first.log) == (1, True)
