"""Real servers whose ranks are spread over two nodes, both on loopback."""

import socket

from servers import Server, generate_body
from tiny_models import distinct_ids, reference_greedy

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
    assert event["output_ids"] == reference_greedy(folder, prompt, 200)
    for node in (first, second):
        assert node.wait_exit() == 1
        assert node.log.endswith("splitserve serve: rank 1 (DP 1, node 1) was killed by signal 9\n")
        assert "Traceback" not in node.log
