import os
from contextlib import ExitStack

import pytest
from hypothesis import settings

from tests.support.servers import Server

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Several servers and test processes share the cores, and the idle threads of BLAS spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
for name in [name for name in os.environ if name.startswith("CONVSERVE_")]:
    del os.environ[name]


def pytest_addoption(parser):
    parser.addoption("--engine", default="cpu", help="the engine of the servers under test")


def pytest_collection_modifyitems(config, items):
    # Asked for cuDNN, nothing is skipped: without a GPU the servers fail to start.
    if config.getoption("engine") != "cudnn":
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU: make test-gpu"))


@pytest.fixture(scope="session")
def engine(request):
    return request.config.getoption("engine")


@pytest.fixture(scope="session")
def server(engine, tmp_path_factory):
    """Shared by the tests of one process, so they must not count on an empty cache."""
    with Server(tmp_path_factory.mktemp("state"), engine=engine, tuning_seconds=0.3) as shared:
        yield shared


@pytest.fixture(scope="session")
def client(server):
    return server.client


@pytest.fixture
def start_server(engine, tmp_path):
    """Starts servers of the test's own, which share a state folder unless given another."""
    with ExitStack() as running:

        def start(state_dir=tmp_path / "state", **flags):
            return running.enter_context(Server(state_dir, **{"engine": engine, "tuning_seconds": 0.3, **flags}))

        yield start
