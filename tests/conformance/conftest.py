from contextlib import ExitStack, nullcontext
from functools import cache

import pytest

from convserve.client import NoAlgorithmError, connect, embedded
from tests.support.docs import table
from tests.support.gpu_arrays import library_named, with_gpu_arrays
from tests.support.transports import TRANSPORTS, connect_by, replaying

ENGINES, *SUPPORT = table("docs/engines.md", "Feature")


@pytest.fixture(scope="package")
def clients(server, pytestconfig):
    """On lanes, what a test sees is a replay. To keep the quick tests short, they do that only for small calls."""
    max_bytes = 2**26 if pytestconfig.getoption("every_transport") else 2**14
    with ExitStack() as opened:
        made = {each: opened.enter_context(connect_by(each, server.address, timeout=280)) for each in TRANSPORTS}
        yield {name: each if name == "grpc" else replaying(each, max_bytes) for name, each in made.items()}


@pytest.fixture
def route():
    """`--routes` replaces this."""


@pytest.fixture(scope="package")
def by_route(server, engine):
    """Opens each route's client once. An embedded one shares the server's state."""

    @cache
    def open_route(route):
        transport, _, library = route.partition("-")
        settings = {"engine": engine, "state_dir": server.state_dir, "tuning_seconds": 0.3}
        made = embedded(**settings) if transport == "embedded" else connect(server.address, timeout=280)
        opened.enter_context(made)
        return with_gpu_arrays(made, opened.enter_context(library_named(library)), transport) if library else made

    with ExitStack() as opened:
        yield open_route


@pytest.fixture
def client(clients, transport, by_route, route):
    return by_route(route) if route else clients[transport]


@pytest.fixture
def any_client(server, by_route, route):
    """For a test that is too slow to run over every transport."""
    return by_route(route) if route else server.client


@pytest.fixture
def served_or_refused(engine):
    """A context for work in a dtype. If the manual says that the engine lacks that, the work must be refused."""
    (support,) = (row[ENGINES.index(engine)] for row in SUPPORT if row[0] == "float64")

    def context(dtype):
        if support == "refused" and str(dtype).removeprefix("torch.") in ("float64", "complex128"):
            return pytest.raises(NoAlgorithmError, match=f"the {engine} engine .*does not compute in float64")
        return nullcontext()

    return context


@pytest.fixture
def widest(served_or_refused):
    """The widest real and complex dtypes that the engine serves."""
    has_float64 = isinstance(served_or_refused("float64"), nullcontext)
    return ("float64", "complex128") if has_float64 else ("float32", "complex64")
