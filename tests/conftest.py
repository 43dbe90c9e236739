import os
import secrets
import zlib
from contextlib import ExitStack

import grpc
import pytest
from hypothesis import HealthCheck, settings

from convserve.client import Graph
from convserve.protos.v1.convserve_pb2_grpc import ConvServiceStub
from tests.support.faults import Saboteur
from tests.support.servers import Server
from tests.support.transports import TRANSPORTS, connect_by

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")

# Several servers and test processes share the cores, and the idle threads of BLAS spin.
# This process has loaded BLAS already, so a run without `-n` keeps its threads.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
for name in [name for name in os.environ if name.startswith("CONVSERVE_")]:
    del os.environ[name]


def pytest_addoption(parser):
    parser.addoption("--engine", default="cpu", help="the engine of the servers under test")
    parser.addoption("--every-transport", action="store_true", help="run each conformance test over every transport")
    parser.addoption(
        "--routes",
        help="run each conformance test by these instead: embedded, and embedded- or cuda_ipc- with cupy or torch",
    )


def pytest_generate_tests(metafunc):
    """Otherwise a test gets one transport, by its name, so that each is covered at no cost in time."""
    marked = metafunc.definition.get_closest_marker
    if marked("conformance") and (routes := metafunc.config.getoption("routes")):
        if "route" in metafunc.fixturenames:
            metafunc.parametrize("route", routes.split(","))
        return
    everywhere = marked("every_transport") or (marked("conformance") and metafunc.config.getoption("every_transport"))
    if everywhere and "transport" in metafunc.fixturenames:
        metafunc.parametrize("transport", TRANSPORTS)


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
    """Shared by the tests of one process, and its state by every process, so they cannot count on an empty cache."""
    folder = tmp_path_factory.getbasetemp()
    with Server(
        (folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder) / "state", engine=engine, tuning_seconds=0.3
    ) as shared:
        yield shared


@pytest.fixture(scope="session")
def clients(server):
    with ExitStack() as opened:
        yield {each: opened.enter_context(connect_by(each, server.address, timeout=280)) for each in TRANSPORTS}


@pytest.fixture
def transport(request):
    return TRANSPORTS[(zlib.crc32(request.node.name.encode()) >> 8) % len(TRANSPORTS)]


@pytest.fixture
def client(clients, transport):
    return clients[transport]


@pytest.fixture
def load():
    """Loads a graph or an ONNX model under a name of its own, until the test ends."""
    with ExitStack() as loaded:

        def load(client, source, **keywords):
            method = client.load_program if isinstance(source, Graph) else client.load_onnx
            program = method(source, name=secrets.token_hex(8), **keywords)
            loaded.callback(client.remove_program, program.name)
            return program

        yield load


@pytest.fixture
def connect_to(transport):
    return lambda server, **more: connect_by(transport, server.address, **more)


@pytest.fixture
def start_server(engine, tmp_path):
    """Starts servers of the test's own, which share a state folder unless given another."""
    with ExitStack() as running:

        def start(state_dir=tmp_path / "state", **flags):
            return running.enter_context(Server(state_dir, **{"engine": engine, "tuning_seconds": 0.3, **flags}))

        yield start


@pytest.fixture
def channel_for():
    with ExitStack() as channels:
        options = [("grpc.max_receive_message_length", -1)]
        yield lambda server: channels.enter_context(grpc.insecure_channel(server.address, options))


@pytest.fixture
def stub_for(channel_for):
    """The generated stub and the stock codec, as a client in any other language has them."""
    return lambda server: ConvServiceStub(channel_for(server))


@pytest.fixture
def stub(stub_for, server):
    return stub_for(server)


@pytest.fixture
def saboteur(tmp_path):
    return Saboteur(tmp_path)


@pytest.fixture
def sigpy_restored(monkeypatch):
    """Undoes `signal.install`, after which SigPy would be no independent reference."""
    import sigpy

    for module in (sigpy, sigpy.conv):
        for name in sigpy.conv.__all__:
            monkeypatch.setattr(module, name, getattr(module, name))
