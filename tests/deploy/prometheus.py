"""A real Prometheus that scrapes a server, and answers the dashboard's queries."""

import json
import re
import shutil
import socket
import subprocess
import time
import urllib.error
import urllib.parse
import urllib.request
from contextlib import contextmanager
from datetime import datetime

import yaml

from tests.deploy.files import DEPLOY, dashboard, dashboard_panels, read_yaml
from tests.support.servers import eventually


def promtool(*arguments, **options):
    command = ["promtool", *arguments]
    done = subprocess.run(command, cwd=DEPLOY / "prometheus", capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Prometheus:
    """Records periods by name, and answers queries as of their end."""

    def __init__(self, address, instance, silent_instance):
        self.address, self.instance, self.silent_instance = address, instance, silent_instance
        self.periods = {}
        # Kept from the server, which has stopped by the time that the tests run.
        self.page = self.stored_bytes = None

    def get(self, path, **parameters):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self.address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}", None, 10) as page:
            return json.load(page)["data"]

    def query(self, expression, moment=None):
        """The labels and the value of each series."""
        found = self.get("query", query=expression, time=f"{moment or time.time():.3f}")["result"]
        return [(each["metric"], float(each["value"][1])) for each in found]

    def await_scrape(self, up=1):
        """Returns the time of the next scrape that has this outcome, as had the one before it."""
        target, now = f'up{{instance="{self.instance}"}}', time.time()

        def scraped():
            try:
                found = self.query(f"timestamp({target}) > {now} and {target} == {up}")
            except urllib.error.URLError:
                return None
            return found and self.query(f"{target} == {up}", found[0][1] - 0.001) and found[0][1]

        return eventually(scraped)

    def await_rules(self):
        """Until every rule has seen what the server has done so far."""
        # An evaluation reads the series as of the time for which it was scheduled, which is before it starts.
        moment = self.await_scrape() + 1

        def evaluated():
            return min(datetime.fromisoformat(each["lastEvaluation"]) for each in self.get("rules")["groups"])

        eventually(lambda: evaluated().timestamp() > moment)

    @contextmanager
    def period(self, name, up=(1, 1)):
        """From one scrape to another, so that rate() has nothing to extrapolate."""
        start = self.await_scrape(up[0]) - 0.001
        yield
        self.periods[name] = start, self.await_scrape(up[1])

    def seconds(self, period):
        start, end = self.periods[period]
        return end - start

    def filled_in(self, expression, period, instance=None):
        window = f"{round(1000 * self.seconds(period))}ms"
        values = {"$instance": instance or self.instance, "$job": variable("job")["query"]}
        for name, value in (values | {"$__rate_interval": window, "$__range": window}).items():
            expression = expression.replace(name, value)
        return expression

    def answer(self, target, period, instance=None):
        return self.query(self.filled_in(target["expr"], period, instance), self.periods[period][1])

    def shown(self, title, period, instance=None):
        """A panel's values, by their names in its legend."""
        (panel,) = (each for each in dashboard_panels() if each["title"] == title)
        return {
            legend(target, labels): value
            for target in panel["targets"]
            for labels, value in self.answer(target, period, instance)
        }

    def alerts(self, period):
        found = self.query(f'ALERTS{{instance="{self.instance}"}}', self.periods[period][1])
        return {labels["alertname"]: labels for labels, _ in found}


def variable(name):
    (found,) = (each for each in dashboard()["templating"]["list"] if each["name"] == name)
    return found


def legend(target, labels):
    return re.sub(r"{{(\w+)}}", lambda match: labels[match[1]], target.get("legendFormat", ""))


@contextmanager
def scraping(server, folder):
    """With the shipped configuration, but for its pace and its targets: the server, and one that never answers."""
    with socket.create_server(("127.0.0.1", 0)) as spare, socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address, silent_address = (f"127.0.0.1:{each.getsockname()[1]}" for each in (spare, silent))
        config = read_yaml("prometheus/prometheus.yml")
        config["global"] |= {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
        config["scrape_configs"][0]["static_configs"][0]["targets"] = [server.metrics_address, silent_address]
        shutil.copytree(DEPLOY / "prometheus", folder)
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
        spare.close()
        with subprocess.Popen(["prometheus", "--log.level=warn", *flags], cwd=folder) as process:
            try:
                yield Prometheus(address, server.metrics_address, silent_address)
            finally:
                process.kill()
