from contextlib import ExitStack, nullcontext

import pytest

from convserve.client import NoAlgorithmError
from tests.support.docs import table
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
