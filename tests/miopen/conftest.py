import json
import os
import subprocess
import sys
from contextlib import ExitStack, closing
from types import SimpleNamespace
from unittest import mock

import pytest

from convserve.server.engines.kernel_cache import KernelCache
from convserve.server.engines.registry import open_engine
from tests.miopen import reports
from tests.support.docs import ROOT

# Only `make test-miopen` provides the library and the double.
collect_ignore_glob = [] if "HIP_DOUBLE_REPORTS" in os.environ else ["test_*.py"]


@pytest.fixture(scope="session")
def kernel_folder(tmp_path_factory):
    """MIOpen reads its folder's name once in a process."""
    return tmp_path_factory.mktemp("kernels")


@pytest.fixture
def open_miopen(kernel_folder):
    """Opens engines in this process, each with handles of its own, that share a kernel cache."""
    cache = KernelCache(kernel_folder)
    with mock.patch.dict(os.environ), ExitStack() as opened:
        yield lambda: opened.enter_context(closing(open_engine("miopen", 0, cache)[0]))


@pytest.fixture
def own_reports(tmp_path, monkeypatch):
    """For the processes of a test that faults or leaks on purpose."""
    (tmp_path / "reports").mkdir()
    monkeypatch.setenv("HIP_DOUBLE_REPORTS", str(tmp_path / "reports"))
    return tmp_path / "reports"


@pytest.fixture
def experiment(tmp_path):
    """Calls a function of experiments.py in a new process, which may crash, with MIOpen's own defaults."""

    def run(function, *arguments, **environment):
        folder = tmp_path / f"experiment-{len(list(tmp_path.glob('experiment-*')))}"
        folder.mkdir()
        folders = dict.fromkeys(("HIP_DOUBLE_REPORTS", "MIOPEN_USER_DB_PATH", "MIOPEN_CUSTOM_CACHE_DIR"), str(folder))
        command = [sys.executable, "-m", function.__module__, function.__name__, json.dumps(arguments)]
        done = subprocess.run(command, cwd=ROOT, env=os.environ | folders | environment, capture_output=True, text=True)
        print(done.stderr)
        result = json.loads(done.stdout) if done.returncode == 0 else None
        return SimpleNamespace(
            result=result, status=done.returncode, stderr=done.stderr, complaints=reports.complaints(folder)
        )

    return run


@pytest.fixture
def start_with(start_server):
    """Starts a server with these variables in its environment, and time to try every candidate."""

    def start(engine="miopen", **environment):
        return start_server(engine=engine, tuning_seconds=60, environment=environment)

    return start
