"""What one client may ask for, and for how long it may hold anything."""

import os
import queue
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import numpy as np
import pytest
import scipy.signal

from convserve.client import DeadlineExceededError, InvalidArgumentError, TooLargeError, connect
from convserve.protos.v1 import convserve_pb2 as pb
from tests.support.frames import F32, chunked, inline, outcomes, start
from tests.support.oracle import Case, assert_close
from tests.support.servers import eventually, frozen
from tests.support.transports import TRANSPORTS, connect_by

CASE = Case((7, 3, 9, 8), (4, 3, 3, 3))


def header(x, w, **more):
    x, w = (pb.Tensor(dtype=F32, shape=shape, chunked=True) for shape in (x, w))
    return pb.ClientFrame(request={"forward": {"x": x, "w": w, **more}})


def test_default_limits_refuse_from_the_header_alone(stub, client):
    hours = ((1, 4096, 64, 64), (4096, 4096, 3, 3))
    for frame, limit in (
        (header((1, 1, 1, 1), (1, 1, 1, 1), convolution={"padding": [10**6]}), "tensor_bytes"),
        (
            header(
                (1, 1, 10**7),
                (1, 1, 10**7),
                convolution={"padding_mode": "PADDING_MODE_FULL"},
                policy={"precision": "PRECISION_DIRECT"},
            ),
            "request_operations",
        ),
        (
            header(*hours, convolution={"padding": [400]}, policy={"precision": "PRECISION_DIRECT"}),
            "request_operations",
        ),
    ):
        outbox = queue.SimpleQueue()
        outbox.put(frame)
        error = next(stub.Exchange(iter(outbox.get, None), timeout=20)).error
        outbox.put(None)
        assert (error.reason, f"{limit} limit" in error.message) == ("TOO_LARGE", True)
    with pytest.raises(TooLargeError, match="request_operations limit"):
        client.tune("wgrad", *hours, padding=400, precision="direct")
    with pytest.raises(TooLargeError, match="tensor_bytes limit"):
        client.tune("dgrad", (10**6, 1, 10**7), (1, 1, 1), stride=10**7)


@pytest.mark.every_transport
@pytest.mark.parametrize("padding", [10**6, 10**8])
def test_result_that_the_client_could_not_hold_either_is_the_servers_to_refuse(server, connect_to, padding):
    with connect_to(server) as client, pytest.raises(TooLargeError, match="tensor_bytes limit"):
        client.forward(np.ones((1, 1, 1, 1)), np.ones((1, 1, 1, 1)), padding=padding)


def test_configured_limits_are_exact_and_an_fft_counts_as_what_it_takes(start_server):
    server = start_server(request_operations=2 * 4097 * 4096 - 1, tensor_bytes=2**16)
    client, (x, w, _) = server.client, Case((1, 1, 8192), (1, 1, 4096)).operands()
    assert client.info().limits["tensor_bytes"] == server.metric("convserve_limit", name="tensor_bytes") == 2**16
    with pytest.raises(TooLargeError, match=r"takes 3.36e\+07 operations"):
        client.forward(x, w, precision="direct")
    client.forward(x[..., 1:], w, precision="direct", tuning="off")
    expected = scipy.signal.correlate(x[0, 0].astype("f8"), w[0, 0].astype("f8"), "valid")
    assert_close(client.forward(x, w)[0, 0], expected, "float32")
    ranking = client.tune("forward", x.shape, w.shape)
    assert all("fft" in each.notes or each.rejection for each in ranking)
    too_long = next(each for each in ranking if "request_operations" in str(each.rejection))
    with pytest.raises(InvalidArgumentError, match="request_operations"):
        client.forward(x, w, algo=too_long)
    client.put(np.zeros(2**16, "i1"))
    with pytest.raises(TooLargeError, match="tensor_bytes limit is 64 KiB"):
        client.put(np.zeros(2**16 + 1, "i1"))


def test_overload_is_shed_and_the_sdk_rides_it_out(start_server):
    """Each client's first call is relayed, and its later ones are direct."""
    server, refusals = start_server(queue_length=2), 0
    with ExitStack() as opened, ThreadPoolExecutor(6) as pool:
        for transport in TRANSPORTS:
            clients = [opened.enter_context(connect_by(transport, server.address)) for _ in range(6)]
            for _ in range(2):
                with frozen(server.worker_pid):
                    calls = [pool.submit(CASE.check, client, "forward", tuning="off") for client in clients]
                    time.sleep(0.2)
                    assert server.metric("convserve_queue_depth") <= 2
                for call in calls:
                    call.result()
            earlier, refusals = refusals, server.metric("convserve_request_failures_total", reason="OVERLOADED")
            assert refusals >= earlier + 4
    assert server.metric("convserve_queue_depth") == 0


def test_expired_and_cancelled_requests_never_run(start_server, saboteur, stub_for):
    server, (x, w, _) = start_server(environment=saboteur.environment, frontends=1), CASE.operands()
    stub, request = stub_for(server), pb.ForwardRequest(x=inline(x), w=inline(w))
    stub.Forward(request)
    saboteur.order(fault="none", batch=7)
    os.kill(worker := server.worker_pid, signal.SIGSTOP)
    try:
        for transport in TRANSPORTS:
            with connect_by(transport, server.address) as client, pytest.raises(DeadlineExceededError):
                client.forward(x, w, timeout=0.2)
        cancelled, expiring = stub.Forward.future(request), stub.Forward.future(request, timeout=1)
        eventually(lambda: server.metric("convserve_queue_depth") == 5)
        cancelled.cancel()
        eventually(lambda: server.metric("convserve_requests_total", op="forward") >= 5)
        # So the worker must see for itself that this one is late.
        os.kill(frontend := server.frontend_pids[0], signal.SIGSTOP)
        assert expiring.exception().code() is grpc.StatusCode.DEADLINE_EXCEEDED
        time.sleep(0.1)
    finally:
        os.kill(worker, signal.SIGCONT)
    time.sleep(0.3)
    os.kill(frontend, signal.SIGCONT)
    stub.Forward(request)
    assert len(saboteur.victims()) == 1


@pytest.mark.slow
def test_client_that_stalls_holds_nothing_for_long(start_server, stub_for):
    server = start_server(stall_seconds=0.4)
    x, w = np.ones((1, 1, 1000, 1000), "f4"), np.ones((40, 1, 1, 1), "f4")
    trickle, deaf, steady = (queue.SimpleQueue() for _ in range(3))
    calls = [stub_for(server).Exchange(iter(each.get, None), timeout=60) for each in (trickle, deaf, steady)]
    deaf.put(start(1, inline(x), inline(w)))
    assert next(calls[1]).HasField("reply")
    for outbox in (trickle, steady):
        outbox.put(start(1, chunked(x), inline(w[:1])))
    for piece in np.split(x.ravel(), 50):
        time.sleep(0.03)
        trickle.put(pb.ClientFrame(request_id=1, chunk=b"x"))
        steady.put(pb.ClientFrame(request_id=1, chunk=piece.tobytes()))
    steady.put(None)
    assert_close(outcomes(calls[2])[1], x, "float32")
    error = next(calls[0]).error
    assert (error.reason, "stall_seconds" in error.message) == ("DEADLINE_EXCEEDED", True)
    eventually(lambda: server.metric("convserve_inflight_bytes") == 0)
    with pytest.raises(grpc.RpcError, match="read nothing"):
        list(calls[1])
    for outbox in (trickle, deaf):
        outbox.put(None)


@pytest.mark.every_transport
def test_reused_buffers_never_show_an_earlier_clients_bytes(server, client, stub):
    secret = np.full((2, 4, 64, 64), 12345.678, "f4")
    identity, zeros = np.eye(4, dtype="f4").reshape(4, 4, 1, 1), np.zeros_like(secret)
    nothing = zeros[:0]

    def with_a_short_upload():
        frames = [start(1, chunked(secret), inline(identity)), pb.ClientFrame(request_id=1, chunk=bytes(99))]
        assert outcomes(stub.Exchange(iter(frames)))[1].reason == "INVALID_ARGUMENT"
        return zeros

    # Each leaves most or all of its result without a product to write there.
    for call in (
        lambda: client.forward(zeros[..., :1, :1], identity, padding=((0, 63), (0, 63)), precision="direct"),
        lambda: client.dgrad(zeros[..., :1, :1], identity, secret.shape, stride=64, precision="direct"),
        lambda: client.dgrad(zeros[..., :1, :1], identity, secret.shape, stride=64, keep=True).numpy(),
        lambda: client.wgrad(nothing[:, :2, :1, :1], nothing, secret.shape),
        lambda: client.wgrad(nothing[:, :2, :1, :1], nothing, secret.shape, keep=True).numpy(),
        lambda: server.client.empty(secret.shape),
        with_a_short_upload,
    ):
        with connect(server.address, shared_memory=False) as other:
            other.forward(secret, identity, precision="direct", keep=True).numpy()
        assert not call().any()


def test_the_padded_and_widened_copy_counts_as_a_tensor(start_server):
    client = start_server(tensor_bytes="1MiB").client
    x, w = np.ones((1, 1, 2**19), "u1"), np.ones((1, 1, 1), "f4")
    for operand, keywords in ((x, {}), (w, {"padding": 2**19, "padding_mode": "replicate"})):
        with pytest.raises(TooLargeError, match="tensor_bytes"):
            client.forward(operand, w, stride=64, **keywords)
