import pytest

from convserve.client import local_server
from tests.support import simulated_gpu
from tests.support.gpu_arrays import library_named
from tests.support.servers import Server


def pytest_generate_tests(metafunc):
    if "gpu" in metafunc.fixturenames:
        names = ["cupy", "torch"] if metafunc.config.getoption("engine") == "cudnn" else ["simulated"]
        metafunc.parametrize("gpu", names, indirect=True, scope="module")


@pytest.fixture(scope="module")
def gpu(request):
    """A library of arrays on the GPU."""
    with library_named(request.param) as library:
        yield library


@pytest.fixture(scope="session")
def on_the_gpu(engine):
    """The keywords for a server on the same GPU as those arrays."""
    return {} if engine == "cudnn" else {"environment": simulated_gpu.ENVIRONMENT}


@pytest.fixture(scope="module")
def gpu_server(engine, on_the_gpu, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("state"), engine=engine, tuning_seconds=0.3, **on_the_gpu) as server:
        yield server


@pytest.fixture
def default_clients(engine, tmp_path, monkeypatch):
    """Those that the adapters open during the test."""
    monkeypatch.setattr(local_server, "_default_clients", opened := {})
    for name, value in {"STATE_DIR": tmp_path, "ENGINE": engine, "TUNING_SECONDS": 0.3}.items():
        monkeypatch.setenv(f"CONVSERVE_{name}", str(value))
    yield opened
    for each in opened.values():
        each.close()
