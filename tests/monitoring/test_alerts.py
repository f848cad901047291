"""When the alerts fire, by promtool, and what Helm makes of them and of the dashboard."""

import json
import subprocess

import pytest
import yaml

from foreign_schemas import mistakes
from programs import find_program
from prometheus import CHART, DASHBOARD, RULE_FILE, RULES

HAS_RULES = "--api-versions=monitoring.coreos.com/v1/PrometheusRule"
POD = 'namespace="models", splitserve_dev_service="chat", pod="a"'
ROUTER = f'{POD}, splitserve_dev_role="router"'
STILL, GROWING = "1+0x40", "0+60x40"  # a sample each minute

# For each alert: series that never change, and one series as it is in good times and in bad.
CASES = {
    "SplitserveNoWorker": (
        {f"splitserve:ready_engines{{{ROUTER}}}": "0x40"},
        (f"splitserve:held_requests{{{ROUTER}}}", "0x40", "3x40"),
    ),
    "SplitserveServerErrors": (
        {f'sglang:http_responses_total{{{ROUTER}, method="POST", status_code="200"}}': GROWING},
        (f'sglang:http_responses_total{{{ROUTER}, method="POST", status_code="503"}}', "0+2x40", "0+6x40"),
    ),
    "SplitserveLongQueues": (
        {f'sglang:queue_time_seconds_bucket{{{POD}, le="{bound}"}}': GROWING for bound in ("60", "+Inf")},
        (f'sglang:queue_time_seconds_bucket{{{POD}, le="10"}}', "0+58x40", "0+30x40"),
    ),
    "SplitservePreemptions": ({}, (f"sglang:num_retracted_requests_total{{{POD}}}", "0+1x40", GROWING)),
    "SplitserveHandoffsFail": ({}, (f"sglang:num_transfer_failed_reqs_total{{{POD}}}", "0x25 9x15", "0+1x40")),
    "SplitserveWorkersFail": ({}, (f"splitserve:resumed_requests_total{{{ROUTER}}}", "0x25 90x15", "0+1x40")),
    "SplitservePodUnreachable": ({'up{job="other"}': "0x40"}, (f"up{{{POD}}}", STILL, "0x40")),
    "SplitserveNoLeader": (
        {'splitserve_operator_leader{pod="a"}': "0x40"},
        ('splitserve_operator_leader{pod="b"}', STILL, "0x40"),
    ),
    "SplitserveServiceStalled": (
        {'splitserve_operator_services{state="Ready"}': STILL},
        ('splitserve_operator_services{state="Stalled"}', "0x40", STILL),
    ),
}


def run(program, *arguments):
    return subprocess.run([find_program(program), *map(str, arguments)], capture_output=True, text=True, timeout=120)


def helm_template(values, *flags):
    return run("helm", "template", CHART, "-n", "system", f"--set=image=a,runtime.image=b{values}", *flags)


def rendered(values, *flags):
    result = helm_template(values, *flags)
    assert result.returncode == 0, result.stderr
    return {each["kind"]: each for each in yaml.safe_load_all(result.stdout) if each}


def test_each_alert_fires_in_its_bad_times_and_none_in_good_ones(tmp_path):
    assert list(CASES) == [rule["alert"] for rule in RULES]
    tests = []
    for name, (steady, (series, good, bad)) in CASES.items():
        for values, firing in ((good, []), (bad, [{"labels": f'{{alertname="{name}"}}', "value": 1}])):
            inputs = [{"series": key, "values": each} for key, each in (steady | {series: values}).items()]
            check = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "35m"}
            tests.append({"name": name, "input_series": inputs, "promql_expr_test": [check | {"exp_samples": firing}]})
    suite = {"rule_files": [str(RULE_FILE)], "tests": [test | {"interval": "1m"} for test in tests]}
    (tmp_path / "suite.yaml").write_text(yaml.safe_dump(suite))
    result = run("promtool", "test", "rules", tmp_path / "suite.yaml")
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_prometheus_rule_fits_its_schema_and_passes_promtool(tmp_path):
    manifest = rendered(",alerts.enabled=true,alerts.labels.release=mine", HAS_RULES)["PrometheusRule"]
    assert manifest["spec"] == yaml.safe_load(RULE_FILE.read_text())
    assert manifest["metadata"]["labels"] == {"release": "mine"}
    assert mistakes(manifest) == []
    assert mistakes(manifest | {"spec": manifest["spec"] | {"stray": 1}})
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(manifest["spec"]))
    result = run("promtool", "check", "rules", "--lint-fatal", tmp_path / "rules.yaml")
    assert (result.returncode, f"{len(RULES)} rules found" in result.stdout) == (0, True), result.stderr


def test_alerts_can_be_left_out():
    values = ",alerts.enabled=true,alerts.omit={SplitserveNoWorker,SplitserveNoLeader,SplitserveServiceStalled}"
    (group,) = rendered(values, HAS_RULES)["PrometheusRule"]["spec"]["groups"]
    assert group["rules"] == RULES[1:-2]


def test_the_dashboard_needs_no_optional_api_and_neither_comes_unasked():
    assert not {"ConfigMap", "PrometheusRule"} & rendered("", HAS_RULES).keys()
    config_map = rendered(",dashboard.enabled=true,dashboard.namespace=grafana")["ConfigMap"]
    assert json.loads(config_map["data"]["splitserve.json"]) == DASHBOARD
    assert config_map["metadata"].items() >= {"namespace": "grafana", "labels": {"grafana_dashboard": "1"}}.items()


@pytest.mark.parametrize(
    ("values", "flags", "message"),
    [
        (",alerts.enabled=true", [], "PrometheusRule, which this cluster lacks"),
        (",alerts.enabled=true,alerts.omit={SplitserveNoWorkers}", [HAS_RULES], "no alert SplitserveNoWorkers"),
        (",alerts.enable=true", [HAS_RULES], "enable"),
        (",dashboard.namespace=Grafana", [], "/dashboard/namespace"),
    ],
)
def test_helm_names_a_mistake(values, flags, message):
    result = helm_template(values, *flags)
    assert (result.returncode, message in result.stderr) == (1, True), result.stderr
