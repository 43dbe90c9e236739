import pytest

from convserve.server.engines.registry import open_engine


@pytest.fixture(scope="module")
def gpu():
    engine, _ = open_engine("cudnn", 0)
    yield engine
    engine.close()
