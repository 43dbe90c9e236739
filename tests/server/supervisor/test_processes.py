import os
import queue
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest

from convserve.protos.v1 import convserve_pb2 as pb
from convserve.protos.v1.convserve_pb2_grpc import ConvServiceStub
from tests.support.oracle import Case, assert_close
from tests.support.servers import COMMAND, children_of, eventually
from tests.support.transports import TRANSPORTS, connect_by

STREAMED = Case((2, 3, 400, 300), (4, 3, 3, 3))


def test_front_ends_share_tensors_tuning_limits_and_metrics(start_server):
    server = start_server(frontends=3, staging_bytes="4MiB", queue_length=24)
    (_, w, _), operands = STREAMED.operands(), [STREAMED.operands(seed) for seed in range(4)]
    weights, expected = server.client.put(w), [STREAMED.expected("forward", x, w, dy) for x, _, dy in operands]

    def work(turn):
        with connect_by(TRANSPORTS[turn % 3], server.address) as client:
            assert_close(client.forward(operands[turn % 4][0], weights), expected[turn % 4], "float32")
        with grpc.insecure_channel(server.address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
            return ConvServiceStub(channel).Attach(pb.AttachRequest()).socket

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(work, range(48)))) == 3
    eventually(lambda: server.metric("convserve_requests_total", op="forward", code="OK") == 48)
    assert server.metric("convserve_request_duration_seconds_bucket", op="forward", le="+Inf") == 48
    assert (server.metric("convserve_tunings_total"), server.metric("convserve_inflight_bytes")) == (1, 0)


@pytest.mark.parametrize("flag", ["listen", "metrics_listen"])
def test_port_in_use_is_an_error_not_a_silent_share(start_server, server, flag):
    address = server.address if flag == "listen" else server.metrics_address
    with pytest.raises(RuntimeError, match=f"{address}.*--{flag.replace('_', '-')}"):
        start_server(**{flag: address})


@pytest.mark.parametrize(
    ("address", "cause"), [("::1:0", r"\[IPv6\]:PORT"), ("unix:/absent/socket", "no folder /absent")]
)
def test_unusable_address_is_explained(start_server, address, cause):
    with pytest.raises(RuntimeError, match=cause):
        start_server(listen=address)


def test_ctrl_c_while_the_worker_starts_is_quiet(tmp_path):
    command = [*COMMAND, "serve", "--engine=cpu", "--listen=0", "--metrics-listen=off", f"--state-dir={tmp_path}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as server:
        (worker,) = eventually(lambda: children_of(server.pid))
        eventually(lambda: "worker" in Path(f"/proc/{worker}/cmdline").read_text())
        eventually(lambda: "numpy" in Path(f"/proc/{worker}/maps").read_text())
        os.killpg(server.pid, signal.SIGINT)
        assert "Traceback" not in server.communicate(timeout=30)[1]
    assert server.returncode == 0


def test_unix_socket_is_not_taken_from_a_live_server(start_server, tmp_path_factory):
    address = f"unix:{tmp_path_factory.mktemp('s')}/socket"
    first = start_server(listen=address)
    with pytest.raises(RuntimeError, match="another server is listening"):
        start_server(listen=address)
    first.kill()
    STREAMED.check(start_server(listen=address).client, "forward")


def test_only_the_worker_loads_a_gpu_library_and_it_no_pytorch(server):
    STREAMED.check(server.client, "forward")
    pids = (server.process.pid, server.worker_pid, server.frontend_pids[0])
    supervisor, worker, frontend = (Path(f"/proc/{pid}/maps").read_text() for pid in pids)
    assert "libcud" not in supervisor + frontend
    assert "libtorch" not in worker
    assert "memfd:convserve-staging" in worker


def test_tensors_larger_than_the_staging_arena(start_server):
    server = start_server(staging_bytes="1MiB", shared_bytes=0)
    for op in ("forward", "dgrad", "wgrad"):
        STREAMED.check(server.client, op)
    eventually(lambda: server.metric("convserve_inflight_bytes") == 0)


@pytest.mark.slow
def test_large_tensor_is_put_and_fetched_without_being_held_twice(start_server, stub_for):
    server = start_server(staging_bytes="1MiB", shared_bytes=0)
    array = np.resize(np.arange(251).astype("i1"), 100 * 2**20 + 12345)
    with server.client.put(array) as resident:
        assert np.array_equal(resident.numpy(), array)

    def staged_bytes():
        files = Path(f"/proc/{server.frontend_pids[0]}/fd").iterdir()
        return sum(512 * file.stat().st_blocks for file in files if "overflow" in os.path.realpath(file))

    server, outbox = start_server(staging_bytes="1MiB", frontends=1), queue.SimpleQueue()
    outbox.put(pb.ClientFrame(request={"put": {"tensor": {"dtype": pb.DTYPE_INT8, "shape": [2**27], "chunked": True}}}))
    outbox.put(pb.ClientFrame(chunk=array.tobytes()))
    call = stub_for(server).Exchange(iter(outbox.get, None))
    eventually(lambda: server.client.info().resident_bytes == 2**27 and staged_bytes() < 2**20)
    call.cancel()
    outbox.put(None)
    eventually(lambda: server.client.info().resident_bytes == 0)


def test_auto_says_what_it_chose_and_why(start_server, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    info = start_server(engine="auto").client.info()
    assert info.engine == "cpu"
    assert info.engine_reason.startswith("cudnn is unusable: ")
