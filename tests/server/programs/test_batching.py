"""Dynamic batching and ready batch sizes, on real servers."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
import scipy.signal
import tritonclient.grpc as triton

from convserve.client import DeadlineExceededError, Graph, InvalidArgumentError, UnavailableError
from tests.support.graphs import Twin, block
from tests.support.oracle import relative_error
from tests.support.servers import eventually, frozen
from tests.support.transports import CALLS_BEFORE_A_REPLAY, TRANSPORTS, connect_by

NET, SAMPLE = block(seed=3), (3, 6, 5)
WARM = {"warm": [(1, *SAMPLE)], "tuning": "off"}


def together(server, calls, queued=None):
    """Makes the calls while the worker is stopped, so that they all wait. Returns their futures, which are done."""
    with ThreadPoolExecutor(len(calls)) as pool, frozen(server.worker_pid):
        futures = [pool.submit(call) for call in calls]
        eventually(lambda: server.metric("convserve_queue_depth") >= (len(calls) if queued is None else queued))
        if queued is not None:
            # A direct call on this host is counted only once the worker reads it.
            time.sleep(0.3)
    return futures


def runs_of(server, name):
    with triton.InferenceServerClient(server.address) as client:
        (statistics,) = client.get_inference_statistics(name).model_stats
    return statistics.execution_count, statistics.inference_count


def infer(server, name, x):
    with triton.InferenceServerClient(server.address) as client:
        given = triton.InferInput("in0", x.shape, "FP32").set_data_from_numpy(x)
        return client.infer(name, [given]).as_numpy("out0")


def test_waiting_calls_share_a_batch_however_they_came(server, load):
    name = load(server.client, NET.graph, max_batch=4, **WARM).name
    arrays = [NET.array((1, *SAMPLE)) for _ in range(4)]
    arrays[1][0, 0, 2, 2] = np.nan
    with ExitStack() as opened:
        programs = [opened.enter_context(connect_by(each, server.address)).program(name) for each in TRANSPORTS]
        for program in programs * CALLS_BEFORE_A_REPLAY:
            program(arrays[0])
        before = runs_of(server, name)
        calls = [*programs, lambda x: infer(server, name, x)]
        futures = together(server, [lambda call=call, x=x: call(x) for call, x in zip(calls, arrays, strict=True)], 3)
    assert np.isnan(futures[1].result()).all()
    for at in (0, 2, 3):
        NET.assert_right(futures[at].result(), arrays[at])
    assert np.subtract(runs_of(server, name), before).tolist() == [1, 4]


@pytest.mark.parametrize(
    ("keywords", "sizes"),
    [({"max_batch": 2}, {2}), ({"max_batch": 1}, {1}), ({"deterministic": True}, {0})],
    ids=["at most 2", "off", "deterministic"],
)
def test_settings_bound_a_batch(server, clients, load, keywords, sizes):
    program, reports = load(clients["grpc"], NET.graph, **keywords, **WARM), []
    assert program.info.max_batch == keywords.get("max_batch", 32)
    arrays = [NET.array((1, *SAMPLE)) for _ in range(4)]
    futures = together(server, [lambda x=x: program(x, on_stats=reports.append) for x in arrays])
    for future, x in zip(futures, arrays, strict=True):
        NET.assert_right(future.result(), x)
    assert {each.batch_size for each in reports} == sizes


def test_program_that_mixes_samples_is_never_batched_padded_or_split(server, clients, load):
    graph = Graph("float32")
    x = graph.input("x", 3, 2)
    graph.output("y", graph.subtract(x, graph.mean(x, 0, keepdims=True)))
    program = load(clients["grpc"], graph, warm=[(2, *SAMPLE)])
    arrays = [NET.array((batch, *SAMPLE)) for batch in (2, 2, 1, 5)]
    for future, x in zip(together(server, [lambda x=x: program(x) for x in arrays]), arrays, strict=True):
        assert np.allclose(future.result(), x - x.mean(0), atol=1e-5)


def test_one_callers_deadline_or_mistake_is_its_own(server, clients, load):
    program, x = load(clients["grpc"], NET.graph, max_batch=4, **WARM), NET.array((1, *SAMPLE))
    lost = clients["grpc"].put(x)
    lost.free()
    calls = [lambda: program(x), lambda: program(x, timeout=0.1), lambda: program(x[:, :2]), lambda: program(-x)]
    first, late, wrong, last = together(server, calls, 2)
    NET.assert_right(first.result(), x), NET.assert_right(last.result(), -x)
    assert (type(late.exception()), type(wrong.exception())) == (DeadlineExceededError, InvalidArgumentError)


def two_in_two_out():
    twin = Twin(seed=5)
    total = twin.op("add", twin.layer("conv", twin.input(3), (4, 3, 3, 3), padding=1), twin.input(4))
    return twin.output(total, twin.op("global_max_pool", total))


@pytest.mark.parametrize("first", [1, 5])
def test_new_batch_size_is_padded_or_split_with_no_wait(client, load, first):
    twin, reports = two_in_two_out(), []
    program = load(client, twin.graph, tuning="off")
    for batch in (first, 3, 1, 12, 40, 2):
        arrays = [twin.array((batch, channels, 6, 5)) for channels in (3, 4)]
        twin.assert_right(program(*arrays, on_stats=reports.append), *arrays)
        kept = program(client.put(arrays[0]), arrays[1], keep=True)
        twin.assert_right(tuple(map(client.fetch, kept)), *arrays)
    assert [each.tuning_seconds for each in reports[1:]] == [0] * 5
    assert [each.shape for each in program(*(each[:0] for each in arrays))] == [(0, 4, 6, 5), (0, 4, 1, 1)]


def test_steady_batch_size_gets_its_own_executable_and_load_brings_the_sizes_for_batching(server, clients, load):
    program, reports = load(clients["grpc"], NET.graph, tuning="off"), []

    def batch_size(batch):
        NET.check(program, (batch, *SAMPLE), on_stats=reports.append)
        return reports[-1].batch_size

    def largest_of_four():
        reports.clear()
        for future in together(server, [lambda: batch_size(1)] * 4):
            future.result()
        return max(each.batch_size for each in reports)

    assert (batch_size(1), largest_of_four()) == (1, 1)
    eventually(lambda: largest_of_four() == 4)
    assert batch_size(45) < 45
    eventually(lambda: batch_size(45) == 45)


def test_fft_is_not_shared_between_callers(server, clients, load):
    twin, reports = Twin(seed=6), []
    twin.output(twin.op("conv", twin.input(1, 1), w := twin.array((1, 1, 20_001)), None))
    program = load(clients["grpc"], twin.graph, max_batch=2, warm=[(1, 1, 300_001)], tuning="off")
    arrays = twin.array((1, 1, 300_001)), twin.array((1, 1, 300_001), 1e20)
    quiet, _ = together(server, [lambda x=x: program(x, on_stats=reports.append) for x in arrays])
    assert (
        relative_error(quiet.result(), scipy.signal.correlate(arrays[0].astype("f8"), w.astype("f8"), "valid")) < 1e-4
    )
    assert [each.batch_size for each in reports] == [1, 1]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2, 3))])
@pytest.mark.slow
def test_results_are_right_under_cancellations_and_a_killed_worker(start_server, seed):
    server, twin, sample = start_server(), block(seed=seed, channels=16), (3, 24, 24)
    server.client.load_program(twin.graph, name="net", max_batch=8, warm=[(1, *sample)])
    arrays, done = [twin.array((1 + number % 3 // 2, *sample)) for number in range(60)], []

    def keep_calling(caller):
        rng, results, timeouts = np.random.default_rng([seed, caller]), [], 0
        with connect_by(TRANSPORTS[caller % 3], server.address, timeout=60) as client:
            program = client.program("net")
            while not done:
                number, action = rng.integers(len(arrays)), rng.integers(8)
                try:
                    if action == 0:
                        assert np.isnan(program(np.full_like(arrays[number], np.nan))).all()
                    else:
                        results.append((number, program(arrays[number], timeout=60 if action > 1 else 0.002)))
                except (DeadlineExceededError, UnavailableError):
                    assert action == 1
                    timeouts += 1
        return results, timeouts

    def wait_for_calls(count):
        goal = server.metric("convserve_program_samples_total") + count
        eventually(
            lambda: server.metric("convserve_program_samples_total") > goal or any(map(type(runs[0]).done, runs))
        )

    with ThreadPoolExecutor(9) as pool:
        runs = [pool.submit(keep_calling, caller) for caller in range(9)]
        try:
            for _ in range(2 if seed else 1):
                wait_for_calls(600 if seed else 200)
                os.kill(server.worker_pid, signal.SIGKILL)
                eventually(lambda: not server.metric("convserve_worker_up"))
            wait_for_calls(200)
        finally:
            done.append(True)
    expected = [twin.expected(x)[0] for x in arrays]
    for number, y in (each for run in runs for each in run.result()[0]):
        assert np.allclose(y, expected[number], atol=1e-4)
    assert sum(run.result()[1] for run in runs)
    batches, small = (server.metric("convserve_program_batch_size_bucket", le=bound) for bound in ("8.0", "2.0"))
    assert small < batches == server.metric("convserve_program_batch_size_count")


def test_huge_batch_is_not_split_into_single_samples(server, load):
    twin, reports = Twin(seed=7), []
    program = load(server.client, twin.output(twin.layer("dense", twin.input(4, 0), (3, 4))).graph, tuning="off")
    for batch in (1, 5000):
        twin.check(program, (batch, 4), on_stats=reports.append)
    assert reports[-1].batch_size == 5000


@pytest.mark.slow
def test_small_call_gets_its_own_size_though_the_cache_is_full(start_server):
    server = start_server(resident_bytes="4MiB")
    program = server.client.load_program(NET.graph, name="net", tuning="off")
    for batch in (64, 1):
        NET.check(program, (batch, 3, 40, 40))
    assert server.metric("convserve_program_allocated_bytes") > 2**21
    eventually(lambda: server.metric("convserve_program_builds_total") == 2)
