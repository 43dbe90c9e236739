"""Real servers on loopback."""

import json
import os
import signal
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from convserve.client import connect

COMMAND = [sys.executable, "-P", "-m", "convserve.cli"]


class Server:
    def __init__(self, state_dir, **flags):
        self.state_dir = Path(state_dir)
        flags = {"listen": 0, "metrics_listen": 0, "state_dir": state_dir, "log_level": "warning", **flags}
        arguments = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        self.process = subprocess.Popen(
            [*COMMAND, "serve", "--managed", *arguments], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        report = json.loads(self.process.stdout.readline() or "{}")
        if "listen" not in report:
            self.process.communicate()
            raise RuntimeError(report.get("error", "the server did not start"))
        self.address, self.metrics_address = report["listen"], report["metrics_listen"]
        self.client = connect(self.address, timeout=280)

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self.metrics_address}/metrics", timeout=10) as page:
            families = list(text_string_to_metric_families(page.read().decode()))
        assert any(name.startswith(family.name) for family in families), f"there is no metric {name}"
        samples = (sample for family in families for sample in family.samples if sample.name == name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    @property
    def worker_pid(self):
        (pid,) = children_of(self.process.pid)
        return pid

    @property
    def frontend_pids(self):
        return children_of(self.worker_pid)

    def kill(self):
        """kill -9, of every process."""
        others = [self.worker_pid, *self.frontend_pids]
        self.process.kill()
        for pid in others:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.wait()
        eventually(lambda: not any(map(is_running, others)))

    def stop(self):
        self.client.close()
        if not self.process.stdout.closed:
            self.process.terminate()
            self.process.communicate(timeout=30)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()


def run_command(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=200, **options)


def children_of(pid):
    listed = subprocess.run(["ps", "-o", "pid=", "--ppid", str(pid)], capture_output=True).stdout
    return [int(child) for child in listed.split()]


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result
