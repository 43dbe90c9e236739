"""A convserve server on loopback."""

import json
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple


class Running(NamedTuple):
    address: str
    pid: int
    metrics_address: str

    def metric(self, name: str) -> float:
        """The sum over its labels."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self.metrics_address}/metrics", timeout=10) as page:
            lines = page.read().decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith((f"{name} ", f"{name}{{")))

    def wait_until_tuned(self) -> None:
        while self.metric("convserve_program_untuned_shapes"):
            time.sleep(0.2)

    def processes(self) -> dict[int, str]:
        """The name of the supervisor and of each of its children, by process id."""
        children = (
            child
            for task in Path(f"/proc/{self.pid}/task").iterdir()
            for child in (task / "children").read_text().split()
        )
        return {pid: Path(f"/proc/{pid}/comm").read_text().strip() for pid in (self.pid, *map(int, children))}


@contextmanager
def convserve(**flags: object) -> Iterator[Running]:
    """With its defaults, and an empty state folder unless it is given one."""
    with tempfile.TemporaryDirectory() as state:
        given = {name: value for name, value in flags.items() if value is not None}
        flags = {"listen": 0, "metrics_listen": 0, "log_level": "warning", "state_dir": state, **given}
        arguments = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        command = [sys.executable, "-P", "-m", "convserve.cli", "serve", "--managed", *arguments]
        # It stops when its input closes.
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            report = json.loads((process.stdout and process.stdout.readline()) or "{}")
            if "listen" not in report:
                sys.exit(f"the server did not start: {report.get('error')}")
            yield Running(report["listen"], process.pid, report["metrics_listen"])
