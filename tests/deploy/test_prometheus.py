"""The dashboard and the alert rules, against a real Prometheus that scrapes a real server."""

import json
import math
import os
import re
import shutil
import signal
import socket
import subprocess
import time
import urllib.error
import urllib.parse
import urllib.request
from contextlib import contextmanager

import numpy as np
import pytest
import yaml

from convserve.client import InvalidArgumentError, UnauthenticatedError, connect
from tests.deploy.files import DEPLOY, alert_rules, dashboard, dashboard_targets, read_yaml
from tests.support.servers import Server, eventually

pytestmark = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")), reason="prometheus and promtool are not installed"
)

TOKEN = "a-token-for-this-test"
LOAD_ROUNDS = 30


def promtool(*arguments, **options):
    command = ["promtool", *arguments]
    done = subprocess.run(command, cwd=DEPLOY / "prometheus", capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Prometheus:
    def __init__(self, address, server):
        self.address, self.server = address, server

    def get(self, path, **parameters):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self.address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}", None, 10) as page:
            return json.load(page)["data"]

    def query(self, expression):
        """The labels and the value of each series."""
        return [(each["metric"], float(each["value"][1])) for each in self.get("query", query=expression)["result"]]

    def has_scraped_since(self, moment):
        try:
            return self.query(f"timestamp(convserve_serving) > {moment}")
        except urllib.error.URLError:
            return []

    def await_scrape(self):
        now = time.time()
        eventually(lambda: self.has_scraped_since(now))


@contextmanager
def scraping(server, folder):
    """With the shipped configuration, but for its target and its pace."""
    config = read_yaml("prometheus/prometheus.yml")
    config["global"] |= {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
    config["scrape_configs"][0]["static_configs"][0]["targets"] = [server.metrics_address]
    shutil.copytree(DEPLOY / "prometheus", folder)
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    with socket.create_server(("127.0.0.1", 0)) as spare:
        address = f"127.0.0.1:{spare.getsockname()[1]}"
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    with subprocess.Popen(["prometheus", "--log.level=warn", *flags], cwd=folder) as process:
        try:
            yield Prometheus(address, server)
        finally:
            process.kill()


def put_under_load(server):
    """New and known shapes over both transports, resident tensors, a job, and two kinds of failure."""
    w = np.ones((8, 4, 3, 3), "f4")
    with connect(server.address, token=TOKEN, shared_memory=False) as remote, connect(server.address) as stranger:
        for number in range(LOAD_ROUNDS):
            client, x = (server.client, remote)[number % 2], np.ones((2, 4, 16, 16 + number % 3), "f4")
            with client.put(w) as weights:
                y = client.forward(x, weights, padding=1)
            client.backward(y, x, w, padding=1)
            client.softmax(y, axis=1)
            with pytest.raises(InvalidArgumentError):
                client.forward(x, w, algo="unknown")
            with pytest.raises(UnauthenticatedError):
                stranger.info()
    assert server.client.submit("forward", [x, x, w[0, 0]], w, padding=1).wait().failed == 1
    eventually(lambda: server.metric("convserve_jobs", state="done"))


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    """It has seen a worker killed, and then the load."""
    folder = tmp_path_factory.mktemp("monitoring")
    (folder / "tokens").write_text(f"test {TOKEN}\n")
    flags = {"engine": "cpu", "tuning_seconds": 0.05, "token_file": folder / "tokens"}
    with (
        Server(folder / "state", credentials={"token": TOKEN}, **flags) as server,
        scraping(server, folder / "prometheus") as prometheus,
    ):
        prometheus.await_scrape()
        os.kill(server.worker_pid, signal.SIGKILL)
        eventually(lambda: server.metric("convserve_worker_restarts_total") and server.metric("convserve_serving"))
        put_under_load(server)
        eventually(lambda: "convserve_device_utilization_ratio{" in server.metrics_page())
        prometheus.await_scrape()
        yield prometheus


def filled_in(expression, instance):
    for variable, value in {"$instance": instance, "$__rate_interval": "5m", "$__range": "1h"}.items():
        expression = expression.replace(variable, value)
    return expression


def selectors_in(expression):
    return re.findall(r"\b(?:convserve_\w+|up\b)(?:\{[^}]*\})?", expression)


def unknown_names(prometheus, expression):
    """A result does not show these: `or` hides a selector that matches nothing, and `by` takes any label."""
    found = {selector: prometheus.query(selector) for selector in selectors_in(expression)}
    labels = {label for series in found.values() for each, _ in series for label in each}
    lists = re.findall(r"\b(?:by|without|on|ignoring|group_left|group_right) ?\(([^)]*)\)", expression)
    return {selector for selector, series in found.items() if not series} | (
        set(re.findall(r"\w+", " ".join(lists))) - labels
    )


def test_the_configuration_and_the_rules_are_valid():
    assert f"{len(alert_rules())} rules found" in promtool("check", "config", "prometheus.yml")
    promtool("check", "rules", "--lint=all", "--lint-fatal", "alerts.yml")


def test_the_rules_pass_their_unit_tests():
    promtool("test", "rules", "alerts.test.yml")


@pytest.mark.slow
def test_promtool_accepts_the_metrics(prometheus):
    page = prometheus.server.metrics_page()
    assert 'code="UNAUTHENTICATED"' in page
    promtool("check", "metrics", input=page)


@pytest.mark.slow
def test_the_instance_variable_finds_the_server(prometheus):
    (variable,) = (each for each in dashboard()["templating"]["list"] if each["name"] == "instance")
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
    assert prometheus.get(f"label/{label}/values", **{"match[]": metric}) == [prometheus.server.metrics_address]


@pytest.mark.slow
def test_every_dashboard_query_returns_data(prometheus):
    for title, target in dashboard_targets():
        expression = filled_in(target["expr"], prometheus.server.metrics_address)
        assert not unknown_names(prometheus, expression), title
        series = prometheus.query(expression)
        assert series, f"{title}: {expression}"
        for labels, value in series:
            assert math.isfinite(value), f"{title}: {labels}"
            assert set(re.findall(r"{{(\w+)}}", target.get("legendFormat", ""))) <= labels.keys(), title
        assert not prometheus.query(filled_in(target["expr"], "another")), f"{title} ignores the chosen instance"


@pytest.mark.slow
def test_the_dashboard_shows_every_metric(prometheus):
    shown = {name for _, target in dashboard_targets() for name in re.findall(r"convserve_\w+", target["expr"])}
    exported = set(re.findall(r"# TYPE (\w+)", prometheus.server.metrics_page()))
    assert {name.removesuffix("_bucket") for name in shown} == exported


@pytest.mark.slow
def test_every_rule_has_the_metrics_and_labels_that_it_names(prometheus):
    for rule in alert_rules():
        assert not unknown_names(prometheus, rule["expr"]), rule["alert"]
        if not rule["expr"].startswith("absent("):
            # With `bool`, a comparison keeps the series that it would drop.
            series = prometheus.query(re.sub(r" (==|>=|>) ", r" \1 bool ", rule["expr"]))
            assert series, rule["alert"]
            named = set(re.findall(r"\$labels\.(\w+)", rule["annotations"]["summary"]))
            assert all(named <= labels.keys() for labels, _ in series), rule["alert"]


@pytest.mark.slow
def test_what_happened_raises_its_alerts_and_no_others(prometheus):
    expected = {("ConvserveWorkerRestarted", "killed"), ("ConvserveAuthenticationFailures", None)}

    def firing():
        found = prometheus.query('ALERTS{alertstate="firing"}')
        return {(labels["alertname"], labels.get("cause")) for labels, _ in found}

    eventually(lambda: firing() >= expected, 10)
    assert firing() == expected
