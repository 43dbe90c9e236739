from contextlib import ExitStack

import grpc
import pytest

from convserve.protos.v1.convserve_pb2_grpc import ConvServiceStub
from tests.support.faults import Saboteur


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
