"""Workers that crash, hang, fault or run out of memory, and what clients and operators see of it."""

import json
import os
import resource
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from convserve.client import (
    InvalidArgumentError,
    NoAlgorithmError,
    TensorLostError,
    TensorNotFoundError,
    TooLargeError,
    UnavailableError,
    connect,
)
from convserve.server.algo_cache import UNFINISHED, CacheFolder, Record, TuningResult
from tests.support.faults import health_of
from tests.support.oracle import OPS, Case, assert_close
from tests.support.servers import children_of, eventually, is_running, run_command
from tests.support.transports import TRANSPORTS, connect_by

CASE, STREAMED = Case((2, 8, 20, 20), (8, 8, 3, 3), padding=1), Case((2, 3, 400, 300), (4, 3, 3, 3))
# Faults are planted by the size of the batch.
VICTIM = replace(CASE, x=(7, 8, 20, 20))


def restarts(server, cause):
    return server.metric("convserve_worker_restarts_total", cause=cause)


@contextmanager
def eight_busy_clients(server):
    """Yields how many right results each has had. A failed call or a wrong result fails the test."""
    counts, stop = [0] * 8, threading.Event()

    def work(turn):
        case, op = STREAMED if turn < 3 else CASE, OPS[(turn + turn // 3) % 3]
        x, w, dy = case.operands(turn)
        expected = case.expected(op, x, w, dy)
        with connect_by(TRANSPORTS[turn % 3], server.address) as client:
            w = client.put(w, restore=True) if turn > 5 else w
            while not stop.is_set():
                assert_close(case.call(client, op, x, w, dy), expected, "float32")
                counts[turn] += 1

    with ThreadPoolExecutor(8) as pool:
        clients = [pool.submit(work, turn) for turn in range(8)]
        try:
            eventually(lambda: all(counts) or any(each.done() for each in clients), 120)
            yield counts
        finally:
            stop.set()
            for each in clients:
                each.result()


def wait_until_all_are_served_again(server, counts, number, since):
    eventually(lambda: server.metric("convserve_worker_restarts_total") == number)
    before = list(counts)
    eventually(lambda: all(now > then for now, then in zip(counts, before, strict=True)))
    print(f"every client was served {time.monotonic() - since:.1f} s after the fault")


@pytest.mark.slow
def test_eight_clients_notice_neither_kill_9_nor_a_device_fault(start_server, saboteur):
    server = start_server(frontends=2, environment=saboteur.environment)
    with eight_busy_clients(server) as counts:
        for number in (1, 2):
            os.kill(server.worker_pid, signal.SIGKILL)
            wait_until_all_are_served_again(server, counts, number, time.monotonic())
        saboteur.order(fault="device", batch=2, once=True)
        wait_until_all_are_served_again(server, counts, 3, time.monotonic())
    assert (restarts(server, "killed"), restarts(server, "device_fault")) == (2, 1)
    assert server.metric("convserve_request_failures_total", reason="UNAVAILABLE") > 0
    assert server.metric("convserve_request_failures_total", reason="INTERNAL") == 0
    eventually(lambda: server.metric("convserve_inflight_bytes") + server.metric("convserve_queue_depth") == 0)


@pytest.mark.slow
def test_dead_front_end_and_monitor_are_replaced_and_cost_no_tensor(start_server):
    server = start_server(frontends=2, staging_bytes="64MiB")
    resident, worker = server.client.put(np.arange(3.0)), server.worker_pid
    with eight_busy_clients(server) as counts:
        victims = [*server.frontend_pids, *server.pids("mon")]
        for pid in victims:
            os.kill(pid, signal.SIGKILL)
        eventually(lambda: len(set(server.pids()) - set(victims)) == 5)
        wait_until_all_are_served_again(server, counts, 0, time.monotonic())
    assert (resident.numpy().tolist(), server.worker_pid) == ([0, 1, 2], worker)
    assert server.metric("convserve_frontend_restarts_total") == 2
    eventually(lambda: server.metric("convserve_inflight_bytes") + server.metric("convserve_queue_depth") == 0)


@pytest.mark.slow
def test_hang_turns_health_and_names_the_request(start_server, saboteur, channel_for, tmp_path):
    flags = {"hang_seconds": 2, "health_listen": 0, "log_format": "json", "log": tmp_path / "log"}
    server = start_server(environment=saboteur.environment, **flags)
    VICTIM.check(server.client, "forward", tuning="off")
    watch = health_pb2_grpc.HealthStub(channel_for(server)).Watch(health_pb2.HealthCheckRequest(), timeout=60)
    statuses = (health_pb2.HealthCheckResponse.ServingStatus.Name(reply.status) for reply in watch)
    assert next(statuses) == health_of(server.health_address) == "SERVING"
    saboteur.order(fault="hang", batch=7, once=True)
    with connect(server.address, retry_seconds=0) as hasty, pytest.raises(UnavailableError, match="no progress") as end:
        VICTIM.check(hasty, "forward", tuning="off")
    # Its replacement is held up, so that there is time to look.
    (replacement,) = eventually(
        lambda: set(children_of(server.process.pid)) - {*server.pids("f"), *server.pids("m"), *server.pids("j")}
    )
    os.kill(replacement, signal.SIGSTOP)
    for address in (server.address, server.health_address):
        assert [health_of(address, name) for name in ("", "liveness")] == ["NOT_SERVING", "SERVING"]
    assert "is not serving" in run_command("health", "--address", server.address).stderr
    assert (server.metric("convserve_serving"), server.metric("convserve_worker_up")) == (0, 0)
    os.kill(replacement, signal.SIGCONT)
    assert [next(statuses), next(statuses)] == ["NOT_SERVING", "SERVING"]
    watch.cancel()
    VICTIM.check(server.client, "forward", tuning="off")
    assert restarts(server, "hang") == 1
    (line,) = (json.loads(line) for line in (tmp_path / "log").read_text().splitlines() if "starting another" in line)
    assert (line["request_id"], line["level"]) == (end.value.request_id, "error")
    assert "x=7x8x20x20" in line["problem"]


def test_pausing_the_whole_server_is_no_hang(start_server):
    server = start_server(hang_seconds=1)
    family = [server.process.pid, *server.pids()]
    for number in (signal.SIGSTOP, signal.SIGCONT):
        for pid in family:
            os.kill(pid, number)
        time.sleep(1.2 if number == signal.SIGSTOP else 0.2)
    assert server.client.info().restarts == 0


@pytest.mark.slow
def test_candidate_that_crashes_the_tuner_is_never_tried_again(start_server, saboteur, client):
    case = replace(VICTIM, policy={"deterministic": True})
    (first,) = (each for each in case.tune(client, "forward") if each.chosen)
    saboteur.order(fault="segfault", batch=7, algorithm_id=first.algorithm_id)
    with start_server(environment=saboteur.environment) as server:
        case.check(server.client, "forward")
        assert restarts(server, "crash") == 1
    server = start_server(environment=saboteur.environment)
    ranking = VICTIM.tune(server.client, "forward")
    assert [each.algorithm_id for each in ranking if "crashed or hung" in str(each.rejection)] == [first.algorithm_id]
    with pytest.raises(InvalidArgumentError, match="crashed or hung"):
        VICTIM.check(server.client, "forward", algo=first)
    assert saboteur.victims() == [first.algorithm_id]
    assert "lifted the bars" in run_command("cache", "clear", "--state-dir", server.state_dir).stdout


@pytest.mark.slow
def test_request_that_keeps_crashing_workers_is_refused_alone(start_server, saboteur):
    server = start_server(environment=saboteur.environment)
    VICTIM.check(server.client, "forward")
    saboteur.order(fault="segfault", batch=7)
    for _ in range(3):
        with pytest.raises(NoAlgorithmError, match="crashed or hung the server's worker 3 times"):
            VICTIM.check(server.client, "forward")
    CASE.check(server.client, "forward")
    assert restarts(server, "crash") == len(saboteur.victims()) == 3
    # The cached algorithm had a second chance, and was then barred.
    assert saboteur.victims()[0] == saboteur.victims()[1] != saboteur.victims()[2]


def test_shape_that_crashes_the_warming_does_not_stop_the_start(start_server, saboteur, tmp_path):
    (tmp_path / "shapes.csv").write_text("x,w\n7x2x9,2x2x3\n2x2x9,2x2x3\n")
    saboteur.order(fault="device", batch=7, once=True)
    server = start_server(environment=saboteur.environment, warm=tmp_path / "shapes.csv")
    assert (restarts(server, "device_fault"), server.metric("convserve_tunings_total")) == (1, 2)


def test_lost_tensor_has_its_own_error_or_is_restored(start_server, connect_to):
    server, (x, w, dy) = start_server(), CASE.operands()
    expected, given = CASE.expected("forward", x, w, dy), w.copy()
    with connect_to(server) as client:
        shared = client.empty(x.shape)
        shared[...] = x
        plain, restored, freed = client.put(w), client.put(given, restore=True), client.put(w, restore=True)
        given[...] = 0
        freed.free()
        assert_close(client.forward(shared, restored, padding=1), expected, "float32")
        os.kill(server.worker_pid, signal.SIGKILL)
        with ThreadPoolExecutor(4) as pool:
            for y in pool.map(lambda _: client.forward(shared, restored, padding=1), range(4)):
                assert_close(y, expected, "float32")
        assert server.metric("convserve_requests_total", op="put", code="OK") == 4
        for use in (plain.numpy, lambda: client.wgrad(restored, plain, (8, 8, 1, 1))):
            with pytest.raises(TensorLostError, match="restore=True"):
                use()
        with pytest.raises(TensorNotFoundError):
            freed.numpy()
        np.testing.assert_array_equal(restored.numpy(), w)
    assert server.metric("convserve_resident_bytes") == 0


@pytest.mark.parametrize("ending", ["its front end dies", "the drain runs out"])
@pytest.mark.slow
def test_call_with_a_shared_out_is_not_repeated_while_its_worker_may_write(start_server, saboteur, ending):
    server = start_server(environment=saboteur.environment, frontends=1, drain_seconds=0)
    x, w, dy = VICTIM.operands()
    # With statistics, a call goes through the front end.
    keywords = {"padding": 1, "out": server.client.empty(dy.shape), "tuning": "off", "on_stats": print}
    server.client.forward(x, w, **keywords)
    saboteur.order(fault="slow", batch=7, once=True)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(server.client.forward, x, w, **keywords)
        eventually(saboteur.victims)
        os.kill(*server.frontend_pids, signal.SIGKILL) if "dies" in ending else server.process.terminate()
        with pytest.raises(UnavailableError, match="may still write"):
            call.result()


def test_short_of_memory_it_releases_then_takes_a_leaner_algorithm_then_refuses(start_server, saboteur):
    server = start_server(environment=saboteur.environment, shared_bytes=0, tuning_seconds=2)
    client, case, reports = server.client, Case((2, 16, 64, 64), (16, 16, 7, 7), padding=3), []
    usable = (each for each in case.tune(client, "forward") if not each.rejection)
    hungriest = max(usable, key=lambda each: each.workspace_bytes)
    assert hungriest.workspace_bytes > 5e6

    def make_it_the_cached_choice():
        (path,) = (server.state_dir / "algorithms").iterdir()
        record = Record.from_json(json.loads(path.read_text()))
        # An unfinished search would go on, and choose anew.
        finished = (trial for trial in record.entry.trials if trial.rejection != UNFINISHED)
        trials = sorted(finished, key=lambda trial: trial.algorithm_id != hungriest.algorithm_id)
        CacheFolder(server.state_dir).write(Record(record.signature, TuningResult(tuple(trials))))

    make_it_the_cached_choice()
    os.kill(server.worker_pid, signal.SIGKILL)
    case.check(client, "forward", on_stats=reports.append)
    held = server.metric("convserve_device_allocated_bytes")

    saboteur.order(memory=held)
    with client.put(np.zeros(int(held * 0.8), "i1")):
        assert server.metric("convserve_device_memory_shortages_total") == 1
    saboteur.order(memory=hungriest.workspace_bytes - 1)
    case.check(client, "forward", on_stats=reports.append)
    with pytest.raises(TooLargeError, match="cannot spare"):
        case.check(client, "forward", algo=hungriest)
    saboteur.order(memory=300_000)
    with pytest.raises(TooLargeError, match="cannot spare"):
        case.check(client, "forward")
    Case((1, 1, 9), (1, 1, 3)).check(client, "forward")
    saboteur.order()
    case.check(client, "forward", on_stats=reports.append)
    assert [report.algorithm_id == hungriest.algorithm_id for report in reports] == [True, False, True]
    assert client.info().restarts == 1


def test_unneeded_device_memory_is_given_back(start_server):
    server = start_server(release_seconds=0.3)
    STREAMED.check(server.client, "forward", tuning="off")
    with server.client.put(np.ones(2**20, "i1")):
        server.client.put(np.ones(2**22, "i1")).free()
        eventually(lambda: server.metric("convserve_device_allocated_bytes") == 2**20)
    STREAMED.check(server.client, "forward", tuning="off")


@pytest.mark.parametrize("trouble", ["full", "read-only"])
def test_state_folder_that_takes_nothing_does_not_stop_serving_or_barring(start_server, saboteur, tmp_path, trouble):
    saboteur.order(fault="segfault", batch=7, once=True)
    # Permissions would not stop root.
    state_dir = "/proc/sys/convserve" if trouble == "read-only" else tmp_path / "state"
    server = start_server(state_dir, environment=saboteur.environment)
    if trouble == "full":
        server.client.info()
        fill_disk_for(server)
    for _ in range(2):
        VICTIM.check(server.client, "forward")
    rejected = [each.algorithm_id for each in VICTIM.tune(server.client, "forward") if "crashed" in str(each.rejection)]
    assert rejected == saboteur.victims()
    assert server.metric("convserve_state_write_failures_total") >= 1
    assert [path for path in tmp_path.glob("state/[ab]*/*") if path.is_file()] == []


def fill_disk_for(server):
    """From now on its processes can write no more than a few bytes to a file."""
    for pid in (server.process.pid, server.worker_pid):
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (40, 40))


@pytest.mark.parametrize("whole_group", [False, True])
@pytest.mark.slow
def test_sigterm_drains(start_server, saboteur, whole_group):
    # A front end with no request exits at once, and would end a health check that it had just accepted.
    server = start_server(environment=saboteur.environment, health_listen=0, frontends=1)
    VICTIM.check(server.client, "forward", tuning="off")
    family = server.pids()
    saboteur.order(fault="slow", batch=7)
    with ThreadPoolExecutor(2) as pool, connect(server.address, retry_seconds=0) as hasty:
        hasty.info()
        # With statistics they are relayed, and so in the queue even while the worker is busy.
        calls = [pool.submit(VICTIM.check, server.client, "forward", tuning="off", on_stats=print) for _ in range(2)]
        eventually(lambda: server.metric("convserve_queue_depth") == 2)
        for pid in (server.process.pid, *family * whole_group):
            os.kill(pid, signal.SIGTERM)
        eventually(lambda: health_of(server.address) == health_of(server.health_address) == "NOT_SERVING")
        with pytest.raises(UnavailableError, match="stopping"):
            CASE.check(hasty, "forward")
        for call in calls:
            call.result()
    assert server.process.wait(30) == 0
    assert not any(map(is_running, family))


def test_not_even_a_stopped_process_outlives_its_supervisor(start_server):
    server = start_server(frontends=2)
    family = server.pids()
    for pid in family:
        os.kill(pid, signal.SIGSTOP)
    server.process.kill()
    assert len(family) == 5
    eventually(lambda: not any(map(is_running, family)))
