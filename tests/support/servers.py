"""Real servers on loopback."""

import json
import os
import re
import signal
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

from convserve.client import connect

COMMAND = [sys.executable, "-P", "-m", "convserve.cli"]


class Server:
    def __init__(self, state_dir, *, environment=None, log=None, credentials=None, **flags):
        """`credentials` are keywords for its own client."""
        self.state_dir = Path(state_dir)
        flags = {"listen": 0, "metrics_listen": 0, "state_dir": state_dir, "log_level": "warning", **flags}
        arguments = [f"--{name.replace('_', '-')}" + f"={value}" * (value is not True) for name, value in flags.items()]
        with open(log, "ab") if log else nullcontext() as errors:
            self.process = subprocess.Popen(
                [*COMMAND, "serve", "--managed", *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                env=os.environ | (environment or {}),
            )
        report = json.loads(self.process.stdout.readline() or "{}")
        if "listen" not in report:
            self.process.communicate()
            raise RuntimeError(report.get("error", "the server did not start"))
        self.address, self.metrics_address = report["listen"], report["metrics_listen"]
        self.health_address = report["health_listen"]
        self.client = connect(self.address, timeout=280, **credentials or {})

    def metrics_page(self):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self.metrics_address}/metrics", timeout=10) as page:
            return page.read().decode()

    def metric(self, name, /, **labels):
        """The sum of the samples that have these labels."""
        page = self.metrics_page()
        assert any(name.startswith(each) for each in re.findall(r"# TYPE (\w+)", page)), f"there is no metric {name}"
        lines = "\n".join(line for line in page.splitlines() if line.startswith((f"{name} ", f"{name}{{")))
        samples = (sample for family in text_string_to_metric_families(lines) for sample in family.samples)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def pids(self, role=""):
        """Of the live children whose names start with this, such as w, w1, f or mon."""
        command = ["ps", "-o", "comm=,stat=,pid=", "--ppid", str(self.process.pid)]
        rows = sorted(line.split() for line in subprocess.run(command, capture_output=True).stdout.splitlines())
        return [int(row[-1]) for row in rows if row[0].startswith(f"convserve-{role}".encode()) and b"Z" not in row[-2]]

    @property
    def worker_pid(self):
        (pid,) = self.pids("w")
        return pid

    @property
    def frontend_pids(self):
        return self.pids("f")

    def kill(self):
        """kill -9, of every process."""
        others = children_of(self.process.pid)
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
            self.process.communicate(timeout=40)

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


@contextmanager
def frozen(*pids):
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        eventually(lambda: all(psutil.Process(pid).status() == psutil.STATUS_STOPPED for pid in pids))
        yield
    finally:
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result
