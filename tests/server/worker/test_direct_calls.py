"""Calls that repeat go to the worker by a handle and are replayed, and still see every change on the server."""

import os
import random
import secrets
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np
import pytest

from convserve.client import (
    DeadlineExceededError,
    NoAlgorithmError,
    ProgramNotFoundError,
    TensorNotFoundError,
    UnavailableError,
)
from tests.support.graphs import block
from tests.support.oracle import OPS, Case, assert_close
from tests.support.servers import eventually, frozen
from tests.support.transports import CALLS_BEFORE_A_REPLAY, NAMES, connect_by

LANES = ("tcp", "shared")
CASE = Case((7, 4, 9, 8), (4, 4, 3, 3), padding=1, policy={"tuning": "off"})


@pytest.fixture
def lanes():
    """Gives a client of each kind of lane."""
    with ExitStack() as opened:
        yield lambda server, **more: [opened.enter_context(connect_by(each, server.address, **more)) for each in LANES]


@contextmanager
def counting(server, expected, name, **labels):
    before = server.metric(f"convserve_{name}", **labels)
    yield
    eventually(lambda: server.metric(f"convserve_{name}", **labels) - before == expected, 5)


def check(client, w, resident, seed, case=CASE, **more):
    x, _, dy = case.operands(seed)
    assert_close(case.call(client, "forward", x, resident, dy, **more), case.expected("forward", x, w, dy), case.dtype)


def warm(client, case=CASE):
    """Returns a filter and its resident twin, with which the next call is a replay."""
    w = case.operands()[1]
    resident = client.put(w)
    for seed in range(CALLS_BEFORE_A_REPLAY):
        check(client, w, resident, seed, case)
    return w, resident


@pytest.mark.parametrize("transport", LANES)
def test_replays_are_right_and_counted_like_any_request(start_server, connect_to, transport):
    # Another test's background tuning would have the call recorded again.
    server, (x, _, dy) = start_server(), CASE.operands()
    with connect_to(server) as client, ExitStack() as counts:
        w, resident = warm(client)
        # The last of those calls is counted after its reply.
        time.sleep(0.05)
        for expected, name, labels in (
            (9, "tensor_requests_total", {"route": f"{NAMES[transport]}_direct"}),
            (9, "requests_total", {"op": "forward", "code": "OK"}),
            (9, "request_duration_seconds_count", {"op": "forward"}),
            (9, "compute_duration_seconds_count", {}),
            (9, "algo_cache_hits_total", {}),
            (9 * x.nbytes, "tensor_bytes_total", {"direction": "received"}),
            (9 * dy.nbytes, "tensor_bytes_total", {"direction": "sent"}),
            (9 * 2 * dy.size * w[0].size, "flops_total", {}),
        ):
            counts.enter_context(counting(server, expected, name, **labels))
        replays = server.metric("convserve_replays_total")
        for seed in range(9):
            # Neither a timeout nor the spelling of a keyword makes another kind of call.
            check(client, w, resident, 10 + seed, timeout=60 + seed, keep=(False, np.False_, None)[seed % 3])
        assert server.metric("convserve_replays_total") > replays


@pytest.mark.parametrize("transport", LANES)
def test_chain_of_kept_results_is_one_kind_of_call(server, connect_to, transport):
    expected, w, dy = CASE.operands()
    with connect_to(server) as client:
        x, weights = client.put(expected), client.put(w)
        with counting(server, 1, "tensor_requests_total", route=NAMES[transport]):
            for _ in range(6):
                x = CASE.call(client, "forward", x, weights, dy, keep=True)
                expected = CASE.expected("forward", expected, w, dy)
        assert_close(x.numpy(), expected, "float32")


@pytest.mark.parametrize("transport", LANES)
def test_replay_does_not_outlast_its_filter_or_its_program(server, connect_to):
    with connect_to(server) as client:
        w, resident = warm(client)
        resident.free()
        # This takes the freed memory.
        other = client.put(-w)
        with pytest.raises(TensorNotFoundError):
            check(client, w, resident, 0)
        check(client, -w, other, 0)

        first, second = block(seed=1), block(seed=2)
        program = client.load_program(first.graph, name=secrets.token_hex(8), tuning="off")
        pinned = client.program(program.name, version=program.info.version)
        for _ in range(CALLS_BEFORE_A_REPLAY + 1):
            first.check(program, (1, 3, 6, 5))
        server.client.load_program(second.graph, name=program.name, tuning="off")
        with pytest.raises(ProgramNotFoundError):
            first.check(pinned, (1, 3, 6, 5))
        for _ in range(CALLS_BEFORE_A_REPLAY + 1):
            second.check(program, (1, 3, 6, 5))
        server.client.remove_program(program.name)
        with pytest.raises(ProgramNotFoundError):
            second.check(program, (1, 3, 6, 5))


@pytest.mark.parametrize("transport", LANES)
def test_replay_does_not_write_to_a_tensor_that_has_taken_its_device_buffers(server, connect_to):
    """On a GPU, where x and y have buffers."""
    with connect_to(server) as client:
        w, resident = warm(client)
        arrays = [CASE.operands(seed)[0] for seed in range(20, 24)]
        tensors = list(map(client.put, arrays))
        for seed in range(25):
            check(client, w, resident, seed)
        for tensor, array in zip(tensors, arrays, strict=True):
            np.testing.assert_array_equal(tensor.numpy(), array)


def test_random_calls_of_several_clients_while_memory_plans_and_layouts_change(start_server, lanes):
    server = start_server(release_seconds=0.3, program_shapes=1, tuning_seconds=0.05)
    half = Case((2, 8, 10, 10), (8, 8, 3, 3), "float16", padding=1, policy={"tuning": "background"})
    cases, network = (CASE, half, replace(CASE, x=(2, 4, 40, 30))), block()
    server.client.load_program(network.graph, name="net", tuning="off")

    def work(client, seed):
        rng, program = random.Random(seed), client.program("net")
        given = {each.x: each.operands(seed) for each in cases}
        resident = {shape: list(map(client.put, arrays)) for shape, arrays in given.items()}
        for _ in range(30):
            case, op, kept = rng.choice(cases), rng.choice(OPS), rng.sample(range(3), rng.randint(0, 2))
            for _ in range(rng.choice((1, 6))):
                fresh = case.operands(rng.getrandbits(32))
                arrays = [given[case.x][index] if index in kept else fresh[index] for index in range(3)]
                operands = [resident[case.x][index] if index in kept else fresh[index] for index in range(3)]
                keep = rng.random() < 0.1
                result = np.asarray(case.call(client, op, *operands, keep=keep))
                assert_close(result, case.expected(op, *arrays), case.dtype)
            if rng.random() < 0.3:
                given[case.x] = case.operands(rng.getrandbits(32))
                resident[case.x] = list(map(client.put, given[case.x]))
            shape = (1, 3, 5, rng.choice((4, 4, 4, 5)))
            for _ in range(rng.choice((0, 4))):
                x = np.random.default_rng(rng.getrandbits(32)).standard_normal(shape, "f4")
                network.assert_right(program(x), x)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [*lanes(server), *lanes(server)], range(4)))
    assert server.metric("convserve_replays_total") > 20
    assert server.metric("convserve_request_failures_total") == 0


def test_replays_that_wait_together_each_get_their_own_result(server, lanes):
    clients = [*lanes(server), *lanes(server), *lanes(server)]
    cases = [CASE] * 4 + [replace(CASE, x=(3, 4, 30, 30))] * 2
    filters = [warm(client, case) for client, case in zip(clients, cases, strict=True)]
    with ThreadPoolExecutor(len(clients)) as pool:
        for turn in range(3):
            with frozen(server.worker_pid):
                calls = [
                    pool.submit(check, client, *filters[index], 10 * turn + index, cases[index])
                    for index, client in enumerate(clients)
                ]
                time.sleep(0.1)
            for call in calls:
                call.result()


def test_replay_is_recorded_again_as_it_ages_and_allocates_nothing(start_server):
    server = start_server()
    (w, resident), (x, _, dy) = warm(server.client), CASE.operands()
    with counting(server, 0, "device_allocations_total"), counting(server, 1099, "replays_total"):
        for _ in range(1099):
            CASE.call(server.client, "forward", x, resident, dy)
        check(server.client, w, resident, 5)


def test_direct_call_that_expires_while_it_waits_never_runs(server, lanes):
    for client in lanes(server):
        w, resident = warm(client)
        late = {"op": "forward", "code": "DEADLINE_EXCEEDED"}
        with counting(server, 0, "flops_total"), counting(server, 1, "requests_total", **late):
            with frozen(server.worker_pid):
                with pytest.raises(DeadlineExceededError):
                    check(client, w, resident, 0, timeout=0.1)
                # The server's clock for the call starts a little later than the client's.
                time.sleep(0.1)
            time.sleep(0.1)
        check(client, w, resident, 1)
    eventually(lambda: server.metric("convserve_queue_depth") + server.metric("convserve_inflight_bytes") == 0)


@pytest.mark.slow
def test_worker_that_dies_under_direct_calls_and_a_front_end_that_does(start_server, lanes):
    server = start_server(frontends=1)
    clients, hasty, (x, w, dy) = lanes(server), lanes(server, retry_seconds=0), CASE.operands()
    out = clients[1].empty(dy.shape)

    def call(client):
        out[...] = np.nan if client is clients[1] else out
        y = CASE.call(client, "forward", x, w, dy, out=out if client is clients[1] else None)
        assert_close(y, CASE.expected("forward", x, w, dy), "float32")

    for client in (*clients, *hasty) * CALLS_BEFORE_A_REPLAY:
        call(client)
    with ThreadPoolExecutor(4) as pool:
        with frozen(server.worker_pid):
            calls = [pool.submit(call, client) for client in (*clients, *hasty)]
            time.sleep(0.2)
            os.kill(server.worker_pid, signal.SIGKILL)
        assert [type(each.exception()) for each in calls] == [type(None)] * 2 + [UnavailableError] * 2
    for victim in (lambda: None, lambda: os.kill(*server.frontend_pids, signal.SIGKILL)):
        victim()
        for client, transport in zip(clients, LANES, strict=True):
            labels = {"route": f"{NAMES[transport]}_direct"}
            before = server.metric("convserve_tensor_requests_total", **labels)
            eventually(lambda: call(client) or server.metric("convserve_tensor_requests_total", **labels) > before)  # noqa: B023
    assert server.metric("convserve_queue_depth") == 0


def test_drain_finishes_the_direct_calls_that_wait_and_takes_no_more(start_server, lanes):
    server = start_server()
    clients, idle = lanes(server, retry_seconds=0), lanes(server, retry_seconds=0)
    filters = [warm(client) for client in (*clients, *idle)]
    with ThreadPoolExecutor(2) as pool:
        with frozen(server.worker_pid):
            calls = [pool.submit(check, client, *given, 1) for client, given in zip(clients, filters, strict=False)]
            time.sleep(0.2)
            server.process.terminate()
            eventually(lambda: server.metric("convserve_serving") == 0)
            time.sleep(0.2)
            with pytest.raises(UnavailableError, match="stopping"):
                check(idle[0], *filters[2], 2)
        for call in calls:
            call.result()
    with pytest.raises(UnavailableError):
        check(idle[1], *filters[3], 2)
    assert server.process.wait(30) == 0


@pytest.mark.slow
def test_crash_in_a_replay_is_blamed_on_its_problem(start_server, saboteur):
    """On the CPU engine, since a GPU's graph does not pass through the planted fault."""
    server = start_server(engine="cpu", environment=saboteur.environment)
    for _ in range(CALLS_BEFORE_A_REPLAY):
        CASE.check(server.client, "forward")
    saboteur.order(fault="segfault", batch=7)
    with pytest.raises(NoAlgorithmError, match="crashed or hung the server's worker 3 times"):
        CASE.check(server.client, "forward")
    assert len(saboteur.victims()) == 3


def test_with_several_devices_only_calls_on_resident_tensors_are_direct(start_server, lanes):
    server = start_server(engine="cpu", device="0,1")
    clients = lanes(server)
    with counting(server, 4, "tensor_requests_total", route="tcp"):
        for _ in range(4):
            CASE.check(clients[0], "forward")
    assert all(server.metric("convserve_flops_total", device=device) for device in "01")
    filters = [warm(client) for client in clients]
    assert [server.metric("convserve_resident_tensors", device=device) for device in "01"] == [1, 1]
    with counting(server, 2, "replays_total"):
        for client, given in zip(clients, filters, strict=True):
            check(client, *given, 1)
    for client in clients * 2:
        for given in filters:
            check(client, *given, 2)
