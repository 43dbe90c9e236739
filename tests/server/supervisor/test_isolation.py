"""One part that is stuck, or one client that is greedy, does not stop the rest."""

import fcntl
import json
import os
import signal
import socket
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import grpc
import numpy as np
import pytest

from convserve.client import InvalidArgumentError, UnavailableError, connect
from convserve.protos.v1 import convserve_pb2 as pb
from convserve.protos.v1.convserve_pb2_grpc import ConvServiceStub
from convserve.server.ipc.arena import Arena
from tests.support.faults import health_of
from tests.support.oracle import Case
from tests.support.servers import eventually, frozen

CASE = Case((7, 2, 9, 8), (4, 2, 3, 3), policy={"tuning": "off"})


def doubling(value, length=4):
    def tensor(array):
        return pb.Tensor(dtype=pb.DTYPE_FLOAT32, shape=array.shape, data=array.tobytes())

    return pb.ForwardRequest(x=tensor(np.full((1, 1, length), value, "f4")), w=tensor(np.full((1, 1, 1), 2, "f4")))


def first_element(reply):
    return np.frombuffer(reply.result.data, "f4")[0]


def open_files(pid):
    files = {}
    for file in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            files[os.readlink(file)] = file
    return files


def stubs_by_front_end(server, channels):
    """A front end is known by the socket of its lanes."""
    stubs, pids = {}, server.frontend_pids
    while len(stubs) < len(pids):
        channel = grpc.insecure_channel(server.address, [("grpc.use_local_subchannel_pool", 1)])
        stub = ConvServiceStub(channels.enter_context(channel))
        name = stub.Attach(pb.AttachRequest()).socket
        (inode,) = (line.split()[6] for line in Path("/proc/net/unix").read_text().splitlines() if name in line)
        stubs[next(pid for pid in pids if f"socket:[{inode}]" in open_files(pid))] = stub
    return stubs


def test_frozen_front_end_does_not_block_the_worker_and_loses_no_reply(start_server, saboteur):
    server = start_server(frontends=2, hang_seconds=600, environment=saboteur.environment)
    with ExitStack() as channels:
        (victim, busy), (_, bystander) = stubs_by_front_end(server, channels).items()
        bystander.Forward(doubling(0))
        with frozen(server.worker_pid):
            calls = [busy.Forward.future(doubling(number), timeout=120) for number in range(600)]
            eventually(lambda: server.metric("convserve_queue_depth") == 600)
            # The worker then reads the requests far sooner than it answers them.
            saboteur.order(fault="lag", batch=1)
        eventually(lambda: len(saboteur.victims()) >= 20)
        with frozen(victim):
            saboteur.order()
            # A socket holds 278 short messages.
            eventually(lambda: server.metric("convserve_queue_duration_seconds_count") > 400)
            assert round(first_element(bystander.Forward(doubling(21), timeout=30))) == 42
        assert [round(first_element(call.result())) for call in calls] == list(range(0, 1200, 2))


def test_frozen_holder_of_the_arena_lock_blocks_nobody():
    arena = Arena(2**18)
    taken = arena.allocate(2**18)
    hold = f"import fcntl; fcntl.lockf({arena.descriptor}, fcntl.LOCK_EX); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "pass_fds": [arena.descriptor]}
    with ThreadPoolExecutor(1) as pool, subprocess.Popen([sys.executable, "-S", "-c", hold], **pipes) as holder:
        holder.stdout.readline()
        pool.submit(arena.free, taken, 2**18).result(30)
        assert pool.submit(arena.allocate, 1).result(30) is None
        holder.communicate(b"\n")
    assert arena.allocate(2**18) == 0


def test_new_shapes_of_one_identity_do_not_hold_up_anothers(start_server, stub_for, tmp_path):
    (tmp_path / "tokens").write_text(f"alice {'a' * 32}\nbob {'b' * 32}\n")
    server = start_server(token_file=tmp_path / "tokens", frontends=1, log=tmp_path / "log", log_level="info")
    stub, calls = stub_for(server), []
    with frozen(server.worker_pid):
        for letter, lengths in (("a", range(101, 109)), ("b", [777])):
            token = [("authorization", f"Bearer {letter * 32}")]
            calls += [stub.Forward.future(doubling(1, length), metadata=token) for length in lengths]
            eventually(lambda: server.metric("convserve_queue_depth") == len(calls))  # noqa: B023
    assert [round(first_element(call.result())) for call in calls] == [2] * 9
    is_bobs = ["x777" in line for line in (tmp_path / "log").read_text().splitlines() if " chose " in line]
    assert is_bobs.index(True) <= 2


@pytest.mark.slow
def test_every_call_of_a_burst_is_answered_and_counted(start_server, stub_for):
    server = start_server(frontends=1)
    stub, request = stub_for(server), doubling(1)
    stub.Forward(request)
    with frozen(*server.frontend_pids):
        calls = [stub.Forward.future(request, timeout=200) for _ in range(3500)]
    codes = Counter(call.code().name for call in calls)
    assert set(codes) <= {"OK", "RESOURCE_EXHAUSTED"}
    eventually(lambda: server.metric("convserve_requests_total", op="forward") == 3501)


def test_unread_standard_error_blocks_no_process(start_server, saboteur, tmp_path):
    os.mkfifo(tmp_path / "log")
    with open(os.open(tmp_path / "log", os.O_RDONLY | os.O_NONBLOCK), "rb") as log:
        fcntl.fcntl(log, fcntl.F_SETPIPE_SZ, 4096)
        flags = {"log": tmp_path / "log", "log_level": "debug", "log_format": "json"}
        server = start_server(environment=saboteur.environment, **flags)

        def drops_after_noise():
            saboteur.order(fault="noise", batch=7, once=True)
            CASE.check(server.client, "forward", timeout=30)
            with pytest.raises(InvalidArgumentError):
                CASE.check(server.client, "forward", algo="unlisted", timeout=30)
            return server.metric("convserve_log_dropped_lines_total")

        eventually(drops_after_noise)
        with frozen(server.process.pid):
            drops_after_noise()
        # The supervisor logs before it replaces a worker.
        os.kill(server.worker_pid, signal.SIGKILL)
        eventually(lambda: server.metric("convserve_worker_restarts_total"))
        CASE.check(server.client, "forward", timeout=30)
        dropped = server.metric("convserve_log_dropped_lines_total")
        os.set_blocking(log.fileno(), True)
        server.process.terminate()
        lines = [json.loads(line) for line in log.read().splitlines() if not line.startswith(b"noise")]
    assert any(line["message"].startswith("serving on") for line in lines)
    assert sum(line.get("dropped_lines", 0) for line in lines) >= dropped > 0
    assert server.process.wait(30) == 0


@pytest.mark.slow
def test_server_stops_although_its_log_is_not_read(start_server, tmp_path):
    os.mkfifo(tmp_path / "log")
    with open(os.open(tmp_path / "log", os.O_RDONLY | os.O_NONBLOCK), "rb") as log:
        fcntl.fcntl(log, fcntl.F_SETPIPE_SZ, 4096)
        server = start_server(log=tmp_path / "log", log_level="debug")
        for _ in range(100):
            server.client.info(timeout=30)
        server.process.terminate()
        assert server.process.wait(30) == 0


@pytest.mark.slow
def test_hung_monitor_is_replaced_and_an_idle_one_is_not(start_server, tmp_path):
    server = start_server(hang_seconds=5, health_listen=0, log=tmp_path / "log")
    others = [start_server(hang_seconds=5, health_listen=0, metrics_listen="off"), start_server(hang_seconds=5)]
    idle, (monitor,) = [other.pids("mon") for other in others], server.pids("mon")
    with frozen(monitor):
        eventually(lambda: set(server.pids("mon")) - {monitor}, 60)
    assert server.metric("convserve_serving") == 1
    host, port = server.health_address.split(":")

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex((host, int(port))) == 0

    eventually(is_listening)
    assert health_of(server.health_address) == "SERVING"
    assert "the monitor made no progress" in (tmp_path / "log").read_text()
    assert [other.pids("mon") for other in others] == idle


@pytest.mark.slow
def test_worker_that_outlasts_sigkill_keeps_its_buffers_until_it_has_gone(start_server, saboteur, tmp_path):
    flags = {"device": "0,1", "frontends": 1, "hang_seconds": 3, "staging_bytes": "1MiB", "log": tmp_path / "log"}
    server = start_server(engine="cpu", environment=saboteur.environment, **flags)
    x, w, dy = CASE.operands(seed=99)
    resident, out = server.client.put(w), server.client.empty(dy.shape)
    device = int(server.metric("convserve_resident_tensors", device="1"))
    (worker,) = server.pids(f"w{device}")
    arena = next(file for name, file in open_files(server.process.pid).items() if "staging" in name)

    def check_the_other_device():
        with connect(server.address, shared_memory=False, timeout=60) as client:
            eventually(lambda: health_of_front_end() == "SERVING")
            CASE.check(client, "forward")
        assert x.tobytes() in arena.read_bytes()

    def health_of_front_end():
        with suppress(grpc.RpcError):
            return health_of(server.address)

    saboteur.order(unkillable=worker)
    with ThreadPoolExecutor(2) as pool, frozen(worker), connect(server.address, shared_memory=False) as remote:
        request = pb.ForwardRequest(x={"dtype": pb.DTYPE_FLOAT32, "shape": x.shape, "data": x.tobytes()})
        request.w.id = resident.id
        with grpc.insecure_channel(server.address) as channel:
            on_lane = pool.submit(server.client.forward, x, resident, out=out, timeout=60)
            with pytest.raises(grpc.RpcError, match=r"(?s)UNAVAILABLE.*has not exited"):
                ConvServiceStub(channel).Forward(request, timeout=60)
        with pytest.raises(UnavailableError, match="may still write"):
            on_lane.result()
        assert f"until process {worker} has gone" in (tmp_path / "log").read_text()
        assert remote.info().serving_devices == (1 - device,)
        check_the_other_device()
        (front_end,) = server.frontend_pids
        os.kill(front_end, signal.SIGKILL)
        eventually(lambda: set(server.frontend_pids) - {front_end})
        check_the_other_device()
        assert (server.pids(f"w{device}"), server.metric("convserve_worker_up")) == ([worker], 1)
        os.kill(worker, signal.SIGKILL)
        eventually(lambda: server.metric("convserve_worker_up") == 2)
        CASE.check(remote, "forward")
        assert x.tobytes() not in arena.read_bytes()
    assert server.metric("convserve_worker_restarts_total", cause="hang") == 1
