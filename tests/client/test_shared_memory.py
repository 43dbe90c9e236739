"""Shared memory as the SDK uses it, and what the server refuses on a lane."""

import gc
import mmap
import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from convserve.client import CancelledError, InvalidArgumentError, TooLargeError, connect
from convserve.client.transport import shared_memory, shm_pool
from convserve.client.transport.channel import GrpcChannel
from convserve.client.transport.shm_lane import ShmLane
from convserve.core.chunks import encode_head
from convserve.core.framing import framed
from convserve.protos.v1 import convserve_pb2 as pb
from tests.support.oracle import Case, assert_close
from tests.support.servers import eventually

CASE = Case((4, 3, 64, 64), (3, 3, 3, 3), padding=1)
MIB = 2**20


def shared_copy(client, array):
    shared = client.empty(array.shape, array.dtype)
    shared[...] = array
    return shared


def shared_bytes(server):
    return server.metric("convserve_shared_bytes")


def test_only_ordinary_arrays_need_a_bounce_buffer_and_all_is_given_back(start_server):
    server, (x, w, dy) = start_server(), CASE.operands()
    with connect(server.address, shared_memory=False) as remote:
        weights = remote.put(w)
        CASE.check(remote, "forward", (shared_copy(remote, x), w, dy))
        assert shared_bytes(server) == 0
        with connect(server.address) as client:
            given, out = shared_copy(client, x), client.empty(dy.shape)
            client.forward(torch.from_numpy(given)[2:], weights, padding=1, out=out[:2])
            assert_close(out[:2], CASE.expected("forward", x, w, dy)[2:], "float32")
            assert shared_bytes(server) == 2 * MIB
            CASE.check(client, "forward")
            assert shared_bytes(server) == 3 * MIB
            del given
            gc.collect()
            eventually(lambda: shared_bytes(server) == 2 * MIB)
        eventually(lambda: shared_bytes(server) == 0)
    assert_close(out[:2], CASE.expected("forward", x, w, dy)[2:], "float32")


@pytest.mark.parametrize(
    "view",
    [
        lambda flat: flat[1:],
        lambda flat: flat[::2],
        lambda flat: flat[::-1],
        lambda flat: flat.byteswap(inplace=True).view(">f4"),
    ],
    ids=["unaligned", "strided", "reversed", "big-endian"],
)
def test_any_view_of_a_shared_array(clients, view):
    client, (x, w, dy) = clients["shared"], CASE.operands()
    given, out = (view(client.empty(2 * x.size))[: x.size].reshape(x.shape) for _ in range(2))
    given[...] = x
    client.forward(given, w, padding=1, out=out)
    assert_close(out.astype("f4"), CASE.expected("forward", x, w, dy), "float32")


@pytest.mark.parametrize("shape", [(2**23 + 5,), (1, 3, 2**21)])
def test_arrays_that_several_threads_copy(clients, shape):
    array = np.arange(np.prod(shape), dtype="f4").reshape(shape)[..., ::-1]
    with clients["shared"].put(array) as resident:
        np.testing.assert_array_equal(resident.numpy(), array)


def test_shared_out_may_be_an_operand(clients):
    client, (x, w, dy) = clients["shared"], CASE.operands()
    both = shared_copy(client, x)
    assert_close(client.forward(both, w, padding=1, out=both), CASE.expected("forward", x, w, dy), "float32")


def test_past_the_limit_calls_go_over_tcp_and_arrays_are_ordinary(start_server):
    server = start_server(shared_bytes="2MiB")
    client, (x, w, dy) = server.client, CASE.operands()
    arrays = [shared_copy(client, x) for _ in range(3)]
    for given in arrays:
        CASE.check(client, "forward", (given, w, dy))
    assert shared_bytes(server) == client.info().limits["shared_bytes"] == 2 * MIB


@pytest.mark.parametrize("impostor", [False, True])
def test_server_on_another_host_is_reached_over_tcp(server, monkeypatch, impostor):
    name, heard = f"convserve-lanes-test-{os.getpid()}", []
    unary = GrpcChannel.unary

    def elsewhere(self, method, *arguments):
        reply = unary(self, method, *arguments)
        if method == "Attach":
            reply.socket = name
        return reply

    def answer():
        with listener.accept()[0] as lane:
            heard.append(lane.recv(4096))
            lane.sendall(framed(bytes(32)))
            heard.append(lane.recv(4096))

    monkeypatch.setattr(GrpcChannel, "unary", elsewhere)
    with socket.socket(socket.AF_UNIX) as listener, connect(server.address) as client:
        if impostor:
            listener.bind(f"\0{name}")
            listener.listen()
            threading.Thread(target=answer, daemon=True).start()
        CASE.check(client, "forward")
        if impostor:
            eventually(lambda: heard[1:] == [b""])


def softmax_request(*spans):
    named = [{"region": region, "offset": offset} for region, offset in spans]
    x = {"dtype": pb.DTYPE_FLOAT32, "shape": [128], "chunked": True}
    return pb.Request(softmax={"x": x}, operands=named[:1], results=named[1:])


def mapped(lane):
    region, descriptor = lane.map(4096, None)
    with open(descriptor, "r+b", buffering=0) as file:
        for size in (0, 8192):
            with pytest.raises(PermissionError):
                file.truncate(size)
        return region, np.frombuffer(mmap.mmap(descriptor, 4096), "f4")


def test_lane_refuses_spans_that_are_not_wholly_its_own(stub):
    lane, stranger = (ShmLane(stub.Attach(pb.AttachRequest()), None) for _ in range(2))
    (own, memory), (other, _), (given_up, _) = mapped(lane), mapped(stranger), mapped(lane)
    lane.unmap(given_up)
    refusals = [
        *((((own, 0), (region, 0)), "has not mapped") for region in (0, other, given_up)),
        (((other, 0), (own, 0)), "has not mapped"),
        *((((own, 0), (own, offset)), "must start at a multiple") for offset in (1000, 3840, 2**64 - 256)),
        (((own, 0), (own, 256)), "overlaps"),
        (((own, 0),), "takes a span"),
    ]
    for spans, message in refusals:
        with pytest.raises(InvalidArgumentError, match=message):
            lane.exchange(softmax_request(*spans).SerializeToString(), None)
    with pytest.raises(TooLargeError, match="shared_bytes"):
        lane.map(2**63, None)
    request = softmax_request((own, 0), (own, 3584))
    lane.exchange(request.SerializeToString(), None)
    assert memory.tolist() == pytest.approx([0] * 896 + [1 / 128] * 128)
    (refusal,) = stub.Exchange(iter([pb.ClientFrame(request=request)]))
    assert "only a lane allows" in refusal.error.message


def test_lane_that_closes_during_its_greeting_holds_no_memory(start_server, stub_for):
    server = start_server(frontends=1)
    offer, (frontend,) = stub_for(server).Attach(pb.AttachRequest()), server.frontend_pids
    lane = ShmLane(offer, None)
    mapped(lane)
    os.kill(frontend, signal.SIGSTOP)
    try:
        with pytest.raises(TimeoutError):
            ShmLane(offer, time.monotonic() + 0.05)
        gc.collect()
    finally:
        os.kill(frontend, signal.SIGCONT)
    ShmLane(offer, None).abort()
    lane.abort()
    eventually(lambda: shared_bytes(server) == 0)


def test_aborted_lane_is_not_reused_even_if_its_answer_had_come(stub, monkeypatch):
    lane = ShmLane(stub.Attach(pb.AttachRequest()), None)
    ask = lane._round_trip
    monkeypatch.setattr(lane, "_round_trip", lambda *given: (ask(*given), lane.abort())[0])
    mapped(lane)
    assert not lane.reusable


def test_client_that_closes_while_it_attaches_stays_closed(server, monkeypatch):
    client, pool = connect(server.address), shared_memory.LanePool
    monkeypatch.setattr(shared_memory, "LanePool", lambda *given: client.close() or pool(*given))
    for _ in range(2):
        with pytest.raises(CancelledError):
            CASE.check(client, "forward")


def test_bounce_buffers_of_many_threads_keep_to_their_limit(start_server, monkeypatch):
    monkeypatch.setattr(shm_pool, "MAX_BOUNCE_BYTES", 3 * MIB)
    server = start_server()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: CASE.check(server.client, "forward"), range(8)))
    assert 0 < shared_bytes(server) <= 3 * MIB


def test_lane_needs_a_ticket(stub):
    offer = stub.Attach(pb.AttachRequest())
    for ticket in (b"", offer.ticket[:-1], bytes(16) + offer.ticket[16:]):
        with pytest.raises(ConnectionResetError):
            ShmLane(pb.AttachReply(socket=offer.socket, ticket=ticket), None)


@pytest.mark.parametrize("farewell", ["unmap", "close"])
def test_region_stays_mapped_while_the_worker_may_use_it(start_server, stub_for, farewell):
    server = start_server()
    lane = ShmLane(stub_for(server).Attach(pb.AttachRequest()), None)
    (region, memory), worker = mapped(lane), server.worker_pid
    head = softmax_request((region, 0), (region, 512)).SerializeToString()
    os.kill(worker, signal.SIGSTOP)
    try:
        lane._socket.sendall(framed(encode_head(9, head)))
        lane.unmap(region)
        # Its refusal shows that the front end has seen all that went before.
        with pytest.raises(InvalidArgumentError, match="has not mapped"):
            lane.exchange(head, None)
        if farewell == "close":
            lane.abort()
    finally:
        os.kill(worker, signal.SIGCONT)
    eventually(lambda: shared_bytes(server) == 0)
    if farewell == "unmap":
        assert memory[128:256].tolist() == pytest.approx([1 / 128] * 128)
    assert server.worker_pid == worker


def test_region_that_came_too_late_is_given_up(start_server):
    server = start_server(frontends=1)
    client, (frontend,) = server.client, server.frontend_pids
    first = client.empty(MIB, "int8")
    os.kill(frontend, signal.SIGSTOP)
    try:
        with pytest.raises(TimeoutError):
            client.empty(8 * MIB, "int8", timeout=0.05)
    finally:
        os.kill(frontend, signal.SIGCONT)
    eventually(lambda: shared_bytes(server) == 9 * MIB)
    second = client.empty(MIB, "int8")
    eventually(lambda: shared_bytes(server) == first.nbytes + second.nbytes)
