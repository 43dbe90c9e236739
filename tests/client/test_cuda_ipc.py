"""The memory that a server exports: its limits, its owners, and what a death on either side leaves."""

import gc
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from convserve.client import InvalidArgumentError, TooLargeError, connect
from convserve.client.transport import shm_pool
from convserve.client.transport.shm_lane import ShmLane
from convserve.protos.v1 import convserve_pb2 as pb
from tests.support.oracle import Case, assert_close
from tests.support.servers import eventually

MIB = 2**20
CASE = Case((2, 8, 9, 7), (8, 8, 3, 3), padding=1)
X, W, DY = CASE.operands()

HOLDS_MEMORY = """
import sys, numpy as np
from convserve.client import connect
from tests.support.gpu_arrays import library_named
with library_named(sys.argv[2]) as gpu, connect(sys.argv[1]) as client:
    x = client.empty((2, 8, 9, 7), like=(w := gpu.put(np.ones((8, 8, 3, 3), "f4"))))
    client.forward(x, w, padding=1)
    print(flush=True)
    while True:
        client.forward(x, w, padding=1)
"""


def held(server):
    return server.metric("convserve_resident_bytes")


def check(client, gpu, x=None, **more):
    """Returns the transport."""
    reports = []
    for keywords in ({}, {}, {}, {}, {"on_stats": reports.append}):
        y = client.forward(gpu.put(X) if x is None else x, gpu.put(W), padding=1, **keywords, **more)
        assert_close(gpu.get(y), CASE.expected("forward", X, W, DY), "float32")
    return reports[0].transport


def test_shared_arrays_are_zeroed_counted_and_used_in_place(gpu_server, gpu):
    eventually(lambda: not held(gpu_server))
    direct = gpu_server.metric("convserve_tensor_requests_total", route="cuda_ipc_direct")
    with connect(gpu_server.address) as client:
        x, w, y = (client.empty(each.shape, like=gpu.put(X)) for each in (X, W, DY))
        assert not gpu.get(x).any()
        x[...], w[...] = gpu.put(X), gpu.put(W)
        for _ in range(5):
            y[...] = gpu.put(DY)
            client.forward(x, w, padding=1, out=y)
            assert_close(gpu.get(y), CASE.expected("forward", X, W, DY), "float32")
        # There is no bounce buffer.
        assert held(gpu_server) == 3 * 2 * MIB
        assert gpu_server.metric("convserve_tensor_requests_total", route="cuda_ipc_direct") == direct + 4
        del w
        gc.collect()
        eventually(lambda: held(gpu_server) == 2 * 2 * MIB)
    eventually(lambda: not held(gpu_server))
    np.testing.assert_array_equal(gpu.get(x), X)


def test_call_past_the_bounce_limit_gets_a_buffer_for_itself(gpu_server, gpu, monkeypatch):
    monkeypatch.setattr(shm_pool, "MAX_BOUNCE_BYTES", 1000)
    with connect(gpu_server.address) as client:
        assert check(client, gpu) == "cuda_ipc"
        eventually(lambda: not held(gpu_server))


def test_lane_reaches_only_its_own_clients_regions(gpu_server, stub_for):
    stub = stub_for(gpu_server)
    owner, other = (ShmLane(offer := stub.Attach(pb.AttachRequest()), None) for _ in range(2))
    (uuid,) = offer.gpus
    for nbytes, gpu, cause in ((MIB, uuid, "a multiple of 2097152"), (2 * MIB, bytes(16), "none of the gpus")):
        with pytest.raises(InvalidArgumentError, match=cause):
            owner.map(nbytes, None, gpu)
    with pytest.raises(TooLargeError, match="resident_bytes"):
        owner.map(2**60, None, uuid)
    region, descriptor = owner.map(2 * MIB, None, uuid)
    os.close(descriptor)

    def softmax(lane, offset):
        x = pb.Tensor(dtype=pb.DTYPE_FLOAT32, shape=[128], chunked=True)
        spans = {"operands": [pb.Span(region=region)], "results": [pb.Span(region=region, offset=offset)]}
        return lane.exchange(pb.Request(softmax=pb.SoftmaxRequest(x=x), **spans).SerializeToString(), None)

    assert softmax(owner, 512).HasField("reply")
    with pytest.raises(InvalidArgumentError, match="has not mapped"):
        softmax(other, 512)
    with pytest.raises(InvalidArgumentError, match="end within its region"):
        softmax(owner, 2 * MIB - 256)
    owner.abort()


@pytest.mark.slow
def test_past_the_limit_arrays_go_through_host_memory(start_server, on_the_gpu, gpu):
    client = start_server(resident_bytes="3MiB", **on_the_gpu).client
    shared, ordinary = (client.empty(X.shape, like=gpu.put(X)) for _ in range(2))
    ordinary[...] = gpu.put(X)
    assert check(client, gpu, ordinary) == "shared_memory"
    with pytest.raises(TooLargeError, match="resident_bytes"):
        client.put(np.zeros(2 * MIB, "i1"))
    del shared
    gc.collect()
    eventually(lambda: check(client, gpu) == "cuda_ipc")


@pytest.mark.slow
def test_bounce_buffer_gives_way_to_a_resident_tensor(start_server, on_the_gpu, gpu):
    array = np.arange(17 * MIB // 4, dtype="f4")
    np.testing.assert_array_equal(start_server(resident_bytes="32MiB", **on_the_gpu).client.put(gpu.put(array)), array)


@pytest.mark.slow
def test_server_on_another_device_gets_them_through_host_memory(start_server, gpu):
    assert check(start_server(engine="cpu").client, gpu) == "shared_memory"


@pytest.mark.slow
def test_killed_client_leaves_nothing(gpu_server, gpu, request):
    command = [sys.executable, "-c", HOLDS_MEMORY, gpu_server.address, request.node.callspec.params["gpu"]]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        try:
            child.stdout.readline()
            assert held(gpu_server) == 2 * 2 * MIB
        finally:
            child.kill()
    eventually(lambda: not held(gpu_server))
    with connect(gpu_server.address) as client:
        assert check(client, gpu) == "cuda_ipc"
        assert client.info().restarts == 0


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["worker", "frontend"])
def test_arrays_outlast_a_killed_process_of_the_server(start_server, on_the_gpu, gpu, victim):
    server = start_server(frontends=1, **on_the_gpu)
    client = server.client
    x, y = (client.empty(X.shape, like=gpu.put(X)) for _ in range(2))
    x[...] = gpu.put(X)
    check(client, gpu, x, out=y)
    (before,) = server.pids(victim[0])
    os.kill(before, signal.SIGKILL)
    eventually(lambda: server.pids(victim[0]) not in ([], [before]), 60)
    y[...] = gpu.put(DY)
    assert check(client, gpu, x, out=y) == "cuda_ipc"
    # Only the new bounce buffer is left.
    eventually(lambda: held(server) == 2 * MIB)
    server.kill()
    np.testing.assert_array_equal(gpu.get(x), X)
