"""A real Prometheus scrapes a service, labelled as its PodMonitors would have it, and runs the chart's queries."""

import contextlib
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from prometheus_client import start_http_server

from fake_service import ask, body_of, fake_worker, post
from fleet import Slot
from prometheus import DASHBOARD, RULES, prometheus
from servers import Server, wait_until
from splitserve.protocol.service import ROLE_LABEL, SERVICE_LABEL
from splitserve_operator.controller import metrics as operator_metrics

SELECTOR = re.compile(r"\b(?:up|(?:sglang|splitserve):\w+|splitserve_operator_\w+)(?:\{[^}]*\})?")
PANEL_QUERIES = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]


def labels_of(pod):
    own = {SERVICE_LABEL: "chat", ROLE_LABEL: pod.partition("-")[0]}
    # The Prometheus Operator adds `endpoint`, which displaces a metric's own label of that name.
    return {"namespace": "models", "pod": pod, "endpoint": "http"} | {re.sub(r"\W", "_", k): v for k, v in own.items()}


@pytest.fixture(scope="module")
def scraped(tmp_path_factory):
    """After handoffs, a drain and a kill. `sent` has the lengths of each prompt and answer."""
    folder = tmp_path_factory.mktemp("scraped")
    with contextlib.ExitStack() as stack:
        prefill = stack.enter_context(
            fake_worker(folder, "--enable-hierarchical-cache", "--max-sessions", 1, role="prefill")
        )
        decodes = [
            Slot(
                stack, lambda rank=rank: fake_worker(folder, "--replica-slot", rank, "--max-sessions", 1, role="decode")
            )
            for rank in range(3)
        ]
        urls = ["--prefill", prefill.url, *(word for slot in decodes for word in ("--decode", slot.url))]
        routers = [stack.enter_context(Server.router(*urls)) for _ in range(2)]
        pods = {"prefill-0": prefill, **{f"decode-{rank}": slot.server for rank, slot in enumerate(decodes)}}
        pods |= {f"router-{index}": router.wait_for_workers(4) for index, router in enumerate(routers)}
        operator, _ = start_http_server(0, "127.0.0.1")
        stack.callback(operator.shutdown)
        operator_metrics.SERVICES.labels("Stalled")  # as the first such service does
        targets = {f"127.0.0.1:{server.port}": labels_of(pod) for pod, server in pods.items()}
        targets[f"127.0.0.1:{operator.server_port}"] = {"namespace": "splitserve-system", "pod": "operator"}
        server = stack.enter_context(prometheus(folder, targets))

        sent = [*hand_off(routers), *lose_two_workers(routers, decodes), pair_by_hand(prefill, decodes[2].server)]
        cause_server_error(routers[0])
        server.wait_for_fresh_scrapes()
        yield SimpleNamespace(prometheus=server, sent=sent)


def hand_off(routers):
    for index, router in enumerate(routers * 2):
        reply = ask(router, [index + 1] * (40 + index), 5 + index)
        assert reply["meta_info"]["cached_tokens_details"]["peer"] == 40 + index
        yield 40 + index, 5 + index


def lose_two_workers(routers, decodes):
    for rank, number in enumerate([signal.SIGTERM, signal.SIGKILL]):
        for slot in decodes[rank:]:
            post(slot.server, "/slow_down", forward_sleep_time=0.5 if slot is decodes[rank] else 0)
        stream = routers[rank].stream("/generate", body_of([9 + rank] * 60, 300, routed_dp_rank=rank))
        next(stream), next(stream)
        decodes[rank].signal(number)
        assert list(stream)[-1]["meta_info"]["completion_tokens"] == 300
        yield 60, 300


def pair_by_hand(prefill, decode):
    """As SGLang's router does, which sends one body to both workers."""
    pair = {
        "bootstrap_host": "127.0.0.1",
        "bootstrap_port": prefill.workers()[0]["bootstrap_port"],
        "bootstrap_room": 1,
    }
    with ThreadPoolExecutor() as threads:
        _, reply = threads.map(lambda worker: ask(worker, [20] * 50, 7, **pair), (prefill, decode))
    assert reply["meta_info"]["cached_tokens_details"]["peer"] == 50
    return 50, 7


def cause_server_error(router):
    statuses = [router.http.post("/open_session", json={"capacity_of_str_len": 9}).status_code for _ in range(3)]
    assert 503 in statuses


def filled_in(expression):
    for variable, value in {"$namespace": "models", "$service": "(chat|other)", "$__rate_interval": "10m"}.items():
        expression = expression.replace(variable, value)
    return expression


def test_each_token_is_counted_once_over_all_pods_through_handoffs_a_drain_and_a_kill(scraped):
    def total(name):
        # Pods that have gone still count, with their last samples.
        return scraped.prometheus.number(f"sum(max_over_time({name}[1h]))")

    prompts, answers = zip(*scraped.sent, strict=True)
    wanted = {
        "splitserve:moved_requests_total": 1,
        "splitserve:resumed_requests_total": 1,
        "sglang:num_requests_total": len(prompts),
        "sglang:prompt_tokens_total": sum(prompts),
        "sglang:prompt_tokens_histogram_sum": sum(prompts),
        "sglang:cached_tokens_total": sum(prompts),  # all came from the prefill worker
        "sglang:generation_tokens_total": sum(answers),
        "sglang:generation_tokens_histogram_sum": sum(answers),
        "sglang:time_to_first_token_seconds_count": len(prompts),
        "sglang:e2e_request_latency_seconds_count": len(prompts),
    }
    wait_until(lambda: total("sglang:generation_tokens_total") >= sum(answers), "all answers are scraped")
    assert {name: total(name) for name in wanted} == wanted
    # Each engine's own figures come from its worker alone, though both routers know them too.
    assert scraped.prometheus.number("count(max_over_time(sglang:max_total_num_tokens[1h]))") == 4


def test_every_panel_gets_series_with_the_labels_of_its_legend(scraped):
    for target in PANEL_QUERIES:
        query = filled_in(target["expr"])
        for series in wait_until(lambda query=query: scraped.prometheus.query(query), f"{query} has a result"):
            assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= series["metric"].keys(), query


def test_the_dashboards_variables_offer_the_services(scraped):
    offered = {}
    for variable in DASHBOARD["templating"]["list"]:
        if found := re.fullmatch(r"label_values\((.*), (\w+)\)", filled_in(variable["query"])):
            offered[variable["name"]] = scraped.prometheus.get(f"label/{found[2]}/values", **{"match[]": found[1]})
    assert offered == {"namespace": ["models"], "service": ["chat"]}


def test_every_alert_evaluates_and_names_series_that_exist_with_the_labels_that_it_uses(scraped):
    def loaded_rules():
        return [rule for group in scraped.prometheus.get("rules")["groups"] for rule in group["rules"]]

    wait_until(lambda: [rule["health"] for rule in loaded_rules()] == ["ok"] * len(RULES), "all rules have run")
    for rule in RULES:
        grouped = re.findall(r"\w+", " ".join(re.findall(r"by \(([^)]*)\)", rule["expr"])))
        labels = {*grouped, *re.findall(r"\$labels\.(\w+)", str(rule["annotations"]))}
        selectors = SELECTOR.findall(rule["expr"])
        assert selectors
        for selector in selectors:
            found = wait_until(lambda each=selector: scraped.prometheus.query(each), f"{selector} exists")
            assert labels <= found[0]["metric"].keys(), selector
