"""A real Prometheus on loopback, and the chart's files for it."""

import contextlib
import json
import subprocess
from pathlib import Path

import httpx
import yaml

from programs import find_program
from servers import plain_client, wait_until
from splitserve_operator.local.machine import claim_port

CHART = Path(__file__).parents[2] / "charts/splitserve-operator"
RULE_FILE = CHART / "files/alerts.yaml"
RULES = [rule for group in yaml.safe_load(RULE_FILE.read_text())["groups"] for rule in group["rules"]]
DASHBOARD = json.loads((CHART / "files/dashboard.json").read_text())


class Prometheus:
    def __init__(self, http):
        self.http = http

    def get(self, path, **params):
        reply = self.http.get(f"/api/v1/{path}", params=params).json()
        assert reply["status"] == "success", (params, reply)
        return reply["data"]

    def query(self, expression):
        return self.get("query", query=expression)["result"]

    def number(self, expression):
        return sum(float(series["value"][1]) for series in self.query(expression))

    def wait_for_fresh_scrapes(self):
        """Until every target has been scraped since this call."""
        now_s = self.number("vector(time())")
        wait_until(lambda: self.number("min(timestamp(up))") > now_s, "all targets are scraped again")


@contextlib.contextmanager
def prometheus(folder, targets):
    """`targets` maps each HOST:PORT to its labels."""
    static = [{"targets": [address], "labels": labels} for address, labels in targets.items()]
    config = {
        # A scrape may take no longer than the interval, and on a busy machine some do not make it.
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(RULE_FILE)],
        "scrape_configs": [{"job_name": "pods", "static_configs": static}],
    }
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{claim_port()}"
    command = [find_program("prometheus"), "--config.file=prometheus.yaml", "--storage.tsdb.path=data"]
    with (
        subprocess.Popen([*command, f"--web.listen-address={address}", "--log.level=warn"], cwd=folder) as process,
        plain_client(f"http://{address}") as http,
    ):

        def is_ready():
            assert process.poll() is None
            with contextlib.suppress(httpx.TransportError):
                return http.get("/-/ready").is_success

        try:
            wait_until(is_ready, "Prometheus is ready")
            server = Prometheus(http)
            wait_until(lambda: server.number("sum(up)") == len(targets), "all targets are scraped")
            yield server
        finally:
            process.kill()
