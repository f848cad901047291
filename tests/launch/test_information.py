"""What servers say about themselves, in their information routes and their metrics."""

import contextlib
import json
import re
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from fake_service import ENDLESS, ask, body_of, fake_service, fake_worker, post
from servers import wait_until
from splitserve.options import ServeOptions
from splitserve.options.parsing import declared_options

DOCS = Path(__file__).parents[2] / "docs"
AWKWARD_NAME = 'a "name"\\\n}'


@pytest.fixture(scope="module")
def running_service(tmp_path_factory):
    with fake_service(tmp_path_factory.mktemp("service"), "--max-running-requests", 2, "--replica-slot", 3) as service:
        yield service


@pytest.fixture
def service(running_service):
    yield running_service
    running_service.reset()


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    flags = ["--api-key", "user-sesame", "--admin-api-key", "root-sesame", "--served-model-name", AWKWARD_NAME]
    flags += ["--max-total-tokens", 64, "--preferred-sampling-params", '{"top_k": 5}']
    flags += ["--max-loras-per-batch", 2, "--max-image-bytes", 9]
    flags += ["--bucket-time-to-first-token", 500, 0.5, "--prompt-tokens-buckets", "tse", 10, 2, 4, "--tp", 1]
    with fake_worker(tmp_path_factory.mktemp("locked"), *flags, "--enable-torch-compile") as worker:
        worker.wait_ready().http.headers["authorization"] = "Bearer user-sesame"
        yield worker


def samples_of(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return [sample for family in families for sample in family.samples]


def wait_for_metric(server, name, value, **labels):
    wait_until(lambda: server.metric(f"sglang:{name}", **labels) == value, f"{name} is {value}")


@contextlib.contextmanager
def growth(server, *names):
    """How much each of these metrics has grown, once the block is left."""
    grown = {name: -server.metric(f"sglang:{name}") for name in names}
    yield grown
    grown |= {name: grown[name] + server.metric(f"sglang:{name}") for name in names}


def test_server_info_has_every_option_and_no_key(locked):
    for path in ("/server_info", "/get_server_info"):
        response = locked.http.get(path)
        info = response.json()
        assert {field.name for _, field in declared_options(ServeOptions)} - info.keys() == {"api_key", "admin_api_key"}
        assert "sesame" not in response.text
        assert (info["port"], info["max_total_num_tokens"], info["max_req_input_len"]) == (locked.port, 64, 63)
        assert [state["memory_usage"]["token_capacity"] for state in info["internal_states"]] == [64]
    for flag in ("--enable-torch-compile", "--max-loras-per-batch", "--max-image-bytes"):
        assert locked.log.count(f"{flag} has no effect") == 1


def test_model_info_is_the_same_under_both_names(locked):
    info = locked.http.get("/model_info").json()
    assert info == locked.http.get("/get_model_info").json()
    assert (info["served_model_name"], info["is_generation"]) == (AWKWARD_NAME, True)
    assert info["preferred_sampling_params"] == {"top_k": 5}


@pytest.mark.parametrize(
    ("path", "statuses"),
    [
        *((path, [200, 200, 200]) for path in ("/health", "/health_generate", "/metrics")),
        *((path, [401, 200, 401]) for path in ("/server_info", "/model_info", "/get_load", "/v1/loads")),
        ("/configure_logging", [401, 401, 200]),
    ],
)
def test_each_route_takes_its_own_key(locked, path, statuses):
    headers = [{"authorization": f"Bearer {key}"} for key in ("wrong", "user-sesame", "root-sesame")]
    assert [locked.http.get(path, headers=each).status_code for each in headers] == statuses


def test_a_router_describes_each_engine_by_its_rank_in_the_service_and_a_worker_by_its_local_one(service):
    info = service.router.http.get("/server_info").json()
    states = [(state["disaggregation_mode"], state["dp_rank"]) for state in info["internal_states"]]
    assert states == [("decode", 3), ("prefill", 3)]
    assert (info["port"], info["disaggregation_mode"], info["page_size"]) == (service.router.port, "null", 4)
    assert [load["dp_rank"] for load in service.decode.http.get("/get_load").json()] == [0]
    assert service.prefill.http.get("/server_info").json()["disaggregation_mode"] == "prefill"


def test_loads_and_gauges_show_who_runs_and_who_waits(service, request):
    router, decode = service.router, service.decode
    post(router, "/slow_down", forward_sleep_time=0.1)
    streams = [router.stream("/generate", body_of([index] * 8, ENDLESS)) for index in (1, 2)]
    for stream in streams:
        request.addfinalizer(stream.close)
        next(stream)
    with contextlib.suppress(httpx.ReadTimeout):
        router.http.post("/generate", json=body_of([3] * 9, 1, background=True), timeout=0.05)
    service.wait_for_load(decode, 3)
    (load,) = decode.http.get("/get_load").json()
    assert (load["num_reqs"], load["num_waiting_reqs"], load["num_pending_tokens"]) == (3, 1, 9)
    assert load["num_tokens"] >= 8 + 8 + 9
    wait_for_metric(decode, "num_decode_prealloc_queue_reqs", 1)
    wait_for_metric(service.prefill, "num_prefill_bootstrap_queue_reqs", 1)
    wait_for_metric(decode, "utilization", 1)
    assert decode.metric("sglang:num_paused_reqs") == 0
    assert decode.http.get("/health_generate").status_code == 200  # with no seat for a probe

    post(router, "/pause_generation", mode="retract")
    (load,) = decode.http.get("/v1/loads", params={"include": "queues", "dp_rank": 0}).json()["loads"]
    assert (load["queues"], "memory" in load) == ({"waiting": 3, "grammar": 0, "paused": 3, "retracted": 2}, False)
    wait_for_metric(decode, "num_retracted_reqs", 2)
    text = router.http.get("/v1/loads", params={"format": "prometheus"}).text
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    waiting = {each.labels["engine_type"]: each.value for each in samples if each.name == "sglang_num_waiting_reqs"}
    assert waiting == {"decode": 3, "prefill": 1}
    assert decode.http.get("/health_generate").status_code == 200


@pytest.mark.parametrize("query", [{"include": "colour"}, {"dp_rank": 9}, {"dp_rank": "x"}, {"format": "xml"}])
def test_a_bad_question_about_loads_names_its_field(locked, query):
    response = locked.http.get("/v1/loads", params=query)
    assert (response.status_code, response.json()["param"]) == (400, *query)


def test_health_generate_makes_an_idle_engine_compute_and_needs_no_peer(service):
    service.wait_for_load(service.decode, 0)
    with growth(service.decode, "num_requests_total", "queue_time_seconds_count") as grown:
        assert service.decode.http.get("/health_generate").status_code == 200
    assert grown == {"num_requests_total": 0, "queue_time_seconds_count": 1}
    assert [server.http.get("/health_generate").status_code for server in (service.prefill, service.router)] == [
        200
    ] * 2


def test_request_metrics_count_what_the_client_got_unless_it_opts_out(service):
    counted = {
        "num_requests_total": 2,
        "prompt_tokens_total": 2 * 11,
        "prompt_tokens_histogram_sum": 2 * 11,
        "generation_tokens_total": 2 * 7,
        "generation_tokens_histogram_sum": 2 * 7,
        "time_to_first_token_seconds_count": 2,
        "e2e_request_latency_seconds_count": 2,
        "num_aborted_requests_total": 0,
        "num_so_requests_total": 0,
    }
    with growth(service.other_router, *counted) as grown:
        ask(service.other_router, [5] * 11, 7, n=2)
        ask(service.other_router, [6] * 11, 7, log_metrics=False)
    assert grown == counted


def test_a_scrape_has_the_engines_figures_of_that_moment(service):
    for index in range(5):
        with growth(service.decode, "queue_time_seconds_count") as grown:
            ask(service.decode, [9 + index] * 3, 1)
        assert grown == {"queue_time_seconds_count": 1}


def test_a_scrape_has_the_last_figures_of_a_frozen_engine(tmp_path):
    with fake_worker(tmp_path) as worker:
        ask(worker.wait_ready(), [9] * 3, 1)
        assert worker.metric("sglang:queue_time_seconds_count") == 1
        (engine,) = worker.children
        engine.suspend()
        try:
            assert worker.metric("sglang:queue_time_seconds_count") == 1
        finally:
            engine.resume()


def test_handoffs_are_timed(service):
    ask(service.router, [7] * 40, 2)
    wait_until(lambda: service.prefill.metric("sglang:kv_transfer_speed_gb_s_sum") > 0, "a transfer is timed")
    assert service.prefill.metric("sglang:kv_transfer_latency_ms_sum") > 0


def test_a_handoff_that_meets_no_peer_is_counted(tmp_path):
    with fake_worker(tmp_path, "--disaggregation-timeout", 0.2, role="decode") as decode:
        # Its own HTTP port is no bootstrap port.
        ask(decode.wait_ready(), [8] * 40, 2, bootstrap_host="127.0.0.1", bootstrap_port=decode.port, bootstrap_room=1)
        wait_for_metric(decode, "num_bootstrap_failed_reqs_total", 1)
        wait_for_metric(decode, "num_transfer_failed_reqs_total", 1)


def test_evictions_are_counted_and_buckets_are_the_flags(locked):
    for token_id in (1, 2):
        ask(locked, [token_id] * 48, 1)
    wait_until(lambda: 32 <= locked.metric("sglang:evicted_tokens_total") <= 48, "the first prompt has made room")
    buckets = {"time_to_first_token_seconds": {}, "prompt_tokens_histogram": {}}
    for sample in samples_of(locked):
        if (name := sample.name.removeprefix("sglang:").removesuffix("_bucket")) in buckets:
            assert sample.labels["model_name"] == AWKWARD_NAME
            buckets[name][float(sample.labels["le"])] = sample.value
    assert list(buckets["time_to_first_token_seconds"]) == [0.5, 500, float("inf")]
    assert buckets["prompt_tokens_histogram"] == {6: 0, 8: 0, 10: 0, 12: 0, 14: 0, float("inf"): 2}


def test_no_client_can_invent_a_label_of_the_http_counters(locked):
    for index in range(3):
        locked.http.get(f"/secret-{index}")
        locked.http.get(f"/v1/models/secret-{index}")
    locked.http.request("PROPFIND", "/generate")
    locked.http.post("/generate", json={}, headers={"authorization": "Bearer wrong"})
    assert "secret" not in json.dumps([sample.labels for sample in samples_of(locked)])
    assert locked.metric("sglang:http_responses_total", endpoint="other", status_code="404") == 3
    assert locked.metric("sglang:http_requests_total", endpoint="/generate", method="other") == 1
    assert locked.metric("sglang:http_responses_total", endpoint="/generate", status_code="401") == 1


def test_the_manual_lists_exactly_the_metrics_that_a_worker_has(service):
    ask(service.decode, [9], 2)
    served = set(re.findall(r"^# TYPE (?:sglang:)?(\S+)", service.decode.http.get("/metrics").text, re.MULTILINE))
    section = (DOCS / "metrics.md").read_text().split("\n## Metrics\n")[1].split("\n## ")[0]
    first_cells = re.findall(r"^\| (`[a-z].*?) \|", section, re.MULTILINE)
    assert served == {name for cell in first_cells for name in re.findall(r"`([^`]+)`", cell)}
