import pytest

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
