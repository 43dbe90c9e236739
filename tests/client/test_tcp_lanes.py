"""TCP lanes as the SDK finds, uses and does without them."""

import errno
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import psutil
import pytest

from convserve.client import connect
from convserve.client.transport import tcp
from convserve.client.transport.channel import GrpcChannel
from convserve.protos.v1 import convserve_pb2 as pb
from tests.support.oracle import OPS, Case, assert_close
from tests.support.servers import eventually
from tests.support.transports import NAMES, connect_by, open_lanes, tcp_transports

SMALL = Case((2, 3, 9, 8), (4, 3, 3, 3), policy={"tuning": "off"})
LARGE = Case((13, 3, 201, 199), (4, 3, 1, 1), bias=True)


def transport_of(client, case=SMALL, **more):
    stats = []
    case.check(client, "forward", on_stats=stats.append, **more)
    return stats[0].transport


@pytest.fixture
def change_offers(monkeypatch):
    unary = GrpcChannel.unary

    def change_with(change):
        def changed(self, method, *arguments):
            reply = unary(self, method, *arguments)
            if method == "Attach":
                change(reply)
            return reply

        monkeypatch.setattr(GrpcChannel, "unary", changed)

    return change_with


@pytest.mark.every_transport
def test_stats_name_the_transport(client, transport):
    assert transport_of(client) == NAMES[transport]


@pytest.mark.slow
def test_client_finds_the_lanes_of_its_own_front_end_by_itself(start_server):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = start_server(frontends=3, lane_port=port)
    listening = [each.laddr for each in psutil.Process(server.process.pid).net_connections() if each.laddr.port == port]
    assert listening == [("127.0.0.1", port)]
    with ExitStack() as opened:
        for _ in range(9):
            client = opened.enter_context(
                connect(server.address.replace("127.0.0.1", "localhost"), shared_memory=False)
            )
            assert transport_of(client) == "grpc"
            eventually(lambda: transport_of(client) == "tcp", 10)  # noqa: B023
        eventually(lambda: transport_of(client, LARGE) == "tcp", 10)
    for taken, cause in ((port, f"port {port}.*--lane-port"), ("65536", "--lane-port is '65536'")):
        with pytest.raises(RuntimeError, match=cause):
            start_server(lane_port=taken)


def test_lanes_can_be_turned_off(start_server, stub_for):
    server = start_server(lane_port="off")
    assert not stub_for(server).Attach(pb.AttachRequest()).HasField("tcp")
    with connect(server.address, shared_memory=False) as client:
        assert {transport_of(client) for _ in range(20)} == {"grpc"}
    assert server.metric("convserve_requests_total", op="attach") <= 3


@pytest.mark.parametrize("listener", ["silent", "impostor"])
def test_port_that_leads_elsewhere_delays_no_call_and_gets_no_ticket(server, change_offers, listener):
    with socket.create_server(("127.0.0.1", 0)) as other, connect(server.address, shared_memory=False) as client:
        change_offers(lambda offer: setattr(offer.tcp, "port", other.getsockname()[1]))
        other.settimeout(20)
        assert {transport_of(client) for _ in range(2)} == {"grpc"}
        with other.accept()[0] as connection:
            assert len(connection.recv(4096)) == 26
            if listener == "impostor":
                connection.sendall(bytes(32))
                assert connection.recv(4096) == b""
            # A handshake has 5 s.
            assert {transport_of(client, timeout=3) for _ in range(5)} == {"grpc"}


def test_no_lane_where_tls_ends_at_a_proxy(server, change_offers):
    change_offers(lambda offer: setattr(offer.tcp, "tls", True))
    with connect(server.address) as client, pytest.raises(ConnectionRefusedError, match="proxy"):
        open_lanes(client)


@pytest.mark.parametrize("stripes", [1, 3])
def test_large_calls_on_stripes(server, monkeypatch, stripes):
    monkeypatch.setattr(tcp, "CORES", stripes * 4)
    x, w, dy = LARGE.operands()
    with connect_by("tcp", server.address) as client:
        before = server.metric("convserve_tensor_requests_total", route="grpc")
        for op in OPS * 2:
            LARGE.check(client, op)
        odd = x.transpose(0, 1, 3, 2).copy().transpose(0, 1, 3, 2).astype(">f4", order="K")
        out = np.empty((2, *dy.shape), "f4")[1, ::-1]
        assert_close(client.forward(odd, w, out=out), LARGE.expected("forward", x, w, dy), "float32")
        with client.put(dy) as resident:
            np.testing.assert_array_equal(resident.numpy(), dy)
        assert server.metric("convserve_tensor_requests_total", route="grpc") == before


def test_tensors_past_the_staging_memory(start_server, monkeypatch):
    monkeypatch.setattr(tcp, "CORES", 8)
    server = start_server(staging_bytes="1MiB")
    array = np.arange(19 * 2**20 + 3, dtype="i4")
    with connect_by("tcp", server.address) as client:
        with client.put(array) as resident:
            np.testing.assert_array_equal(resident.numpy(), array)
        assert server.metric("convserve_tensor_requests_total", route="tcp") == 2
        # Each part of a transfer is a task of its own.
        assert server.metric("convserve_queue_duration_seconds_count") >= 5
        # The arena has no room for this lane's buffers, so its calls are relayed.
        for _ in range(3):
            Case((1, 1, 2**18), (1, 1, 1), policy={"tuning": "off"}).check(client, "forward")
    eventually(lambda: server.metric("convserve_inflight_bytes") == 0)


@pytest.mark.parametrize("broken", [0, 1, 2])
def test_call_on_a_lane_that_has_broken_unnoticed_goes_over_grpc(server, broken):
    with connect_by("tcp", server.address, retry_seconds=0) as client:
        (transport,) = tcp_transports(client)
        transport._idle[True][0]._sockets[broken].abort()
        time.sleep(0.02)
        assert transport_of(client, LARGE) == "grpc"
        eventually(lambda: transport_of(client, LARGE) == "tcp")


def test_lane_that_a_failed_keepalive_has_ended_is_no_timeout(server, monkeypatch):
    with connect_by("tcp", server.address, retry_seconds=0) as client:
        tcp_transports(client)[0]._idle[False][0].abort()

        def time_out(*arguments):
            raise OSError(errno.ETIMEDOUT, "Connection timed out")

        monkeypatch.setattr(socket.socket, "sendmsg", time_out)
        assert transport_of(client) == "grpc"


def test_backward_whose_own_tensors_just_fit_a_lane_without_stripes(clients):
    case = Case((1, 1, 400, 400), (4, 1, 1, 1))
    x, w, dy = case.operands()
    dx, _, db = clients["tcp"].backward(dy, x, w, tuning="off")
    assert_close(dx, case.expected("dgrad", x, w, dy), "float32")
    assert_close(db, dy.astype("f8").sum((0, 2, 3)), "float32")


def test_threads_get_lanes_of_their_own_and_closing_ends_them(server):
    def threads():
        return server.metric("convserve_process_threads", role="frontend")

    with connect(server.address, shared_memory=False) as client, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda seed: SMALL.check(client, "forward", SMALL.operands(seed)), range(200)))
        lanes, before = len(tcp_transports(client)[0]._lanes[False]), threads()
        assert 1 < lanes <= 5
    eventually(lambda: threads() <= before - lanes)
