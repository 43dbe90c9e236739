"""The runtime in the caller's process. The conformance suite runs through it too, by `make test-embedded`."""

import gc
import multiprocessing
import os
import pickle
import signal as signals
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import sigpy
import sigpy.mri

from convserve.client import (
    CancelledError,
    DeadlineExceededError,
    InvalidArgumentError,
    TensorNotFoundError,
    TooLargeError,
    UnavailableError,
    embedded,
    signal,
)
from convserve.server.engines.cpu.threads import thread_count
from convserve.server.tuning.harness import Harness
from tests.support.graphs import Twin
from tests.support.oracle import OPS, Case, relative_error
from tests.support.servers import eventually

CASE = Case((2, 8, 9, 7), (16, 8, 3, 3), padding=1)


@pytest.fixture
def start(engine, tmp_path):
    return partial(embedded, engine=engine, state_dir=tmp_path, tuning_seconds=0.3)


def stats_of(client, case=CASE, **more):
    reports = []
    case.check(client, "forward", on_stats=reports.append, **more)
    return reports[0]


@pytest.mark.slow
def test_shares_a_servers_cache_and_programs(start_server, start):
    # The number of BLAS's threads is part of the CPU engine's signatures.
    server = start_server(environment={"OPENBLAS_NUM_THREADS": str(thread_count())})
    ours, theirs = (Case((1, 3, size, 31), (5, 3, 2, 3)) for size in (17, 19))
    twin = Twin()
    twin.output(twin.layer("conv", twin.input(3), (4, 3, 3, 3)))
    with start(state_dir=server.state_dir) as client:
        first, second = stats_of(client, ours), stats_of(server.client, ours)
        assert (first.transport, first.cache_hit, second.cache_hit) == ("embedded", False, True)
        assert first.algorithm_id == second.algorithm_id
        assert [stats_of(each, theirs).cache_hit for each in (server.client, client)] == [False, True]
        program, reports = client.load_program(twin.graph, name="net", warm=[(2, 3, 8, 8)]), []
        twin.check(program, (2, 3, 8, 8), on_stats=reports.append)
        assert reports[0].cache_hit
        twin.check(server.client.program(program.name), (2, 3, 8, 8))
        client.remove_program(program.name)
        assert program.name not in [each.name for each in client.programs()]


def test_sdk_alone_imports_no_runtime_and_no_library_of_arrays():
    code = "import sys, convserve.client; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True).stdout.split()
    assert "convserve.client.gpu.driver" in modules
    assert not [each for each in modules if each.startswith(("convserve.server", "cuda", "cupy", "torch", "jax"))]


def test_jobs_need_a_server(start):
    x, w, _ = CASE.operands()
    with start() as client:
        for call in (lambda: client.submit("forward", [x], w), client.jobs, lambda: client.job("a")):
            with pytest.raises(InvalidArgumentError, match="jobs need a server"):
                call()


def test_settings(start, monkeypatch):
    for cause, settings in (
        ("no keyword 'engin'", {"engin": "cpu"}),
        ("engine is 'gpu': use one of", {"engine": "gpu"}),
        ("device is 'all': use the number of one GPU", {"device": "all"}),
        ("workspace_limit is 'much': .*like 1048576", {"workspace_limit": "much"}),
        ("tuning_seconds is nan", {"tuning_seconds": float("nan")}),
    ):
        with pytest.raises(InvalidArgumentError, match=cause):
            start(**settings)
    with pytest.raises(UnavailableError, match="did not start"):
        start(engine="cudnn", device=99)
    monkeypatch.setenv("CONVSERVE_TENSOR_BYTES", "1KiB")
    with start(log_level="debug", workspace_limit="1MiB") as client:
        assert client.info().limits["workspace_limit"] == 2**20
        with pytest.raises(TooLargeError, match="tensor_bytes limit is 1 KiB"):
            CASE.check(client, "forward")


def test_cpu_engine_works_in_place(start):
    x, w = np.ones((64, 1, 2**14), "f4"), np.ones((1, 1, 1), "f4")
    with start(engine="cpu") as client:
        call = partial(client.forward, x, w, stride=2**13, tuning="off")
        call()
        tracemalloc.start()
        assert call().tolist() == [[[1, 1]]] * 64
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < x.nbytes


def test_threads_share_one_client(start):
    cases = [Case((2, 4, 9, 5 + at), (4, 4, 3, 3), policy={"tuning": "off"}) for at in range(3)]
    with start() as client, ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda at: cases[at % 3].check(client, OPS[at // 3 % 3], cases[at % 3].operands(at)), range(54)))


def test_resident_tensors_are_freed_and_a_closed_client_says_so(start):
    client = start()
    kept, freed = client.put(np.ones(1000, "f4")), client.put(np.ones(1000, "f4"))
    freed.free()
    with pytest.raises(TensorNotFoundError):
        freed.numpy()
    assert client.info().resident_bytes == kept.nbytes
    del kept
    gc.collect()
    eventually(lambda: not client.info().resident_bytes)
    for _ in range(2):
        client.close()
    with pytest.raises(CancelledError, match="closed"):
        CASE.check(client, "forward")


def test_tuning_in_the_background_is_waited_for(start):
    with start() as client:
        stats_of(client, tuning="background")
        assert stats_of(client, tuning="wait").cache_hit


def test_search_survives_a_timeout_and_an_interrupt(start, monkeypatch):
    def interrupt(*arguments, **keywords):
        raise KeyboardInterrupt

    with start() as client:
        with pytest.raises(DeadlineExceededError):
            CASE.check(client, "forward", timeout=1e-3)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Harness, "check", interrupt)
            CASE.check(client, "forward")
        assert not stats_of(client).cache_hit


@pytest.mark.slow
def test_interrupts_at_any_moment_leave_it_usable_by_other_threads(start):
    x, rng, interrupts = np.zeros(2, "f4"), np.random.default_rng(0), 0
    handlers = {
        signals.SIGINT: signals.default_int_handler,
        signals.SIGVTALRM: lambda *details: signals.raise_signal(signals.SIGINT),
    }
    earlier = {number: signals.signal(number, handler) for number, handler in handlers.items()}
    with start() as client:
        client.forward(x[None], x[None, None], tuning="off")
        try:
            for _ in range(500):
                try:
                    signals.setitimer(signals.ITIMER_VIRTUAL, rng.uniform(1e-4, 1e-3))
                    for _ in range(10_000):
                        client.forward(x[None], x[None, None], tuning="off", timeout=5)
                except KeyboardInterrupt:
                    interrupts += 1
            assert signals.getsignal(signals.SIGINT) is signals.default_int_handler
        finally:
            signals.setitimer(signals.ITIMER_VIRTUAL, 0)
            for number, handler in earlier.items():
                signals.signal(number, handler)
        # Python drops one that comes during a finalizer.
        assert interrupts > 490
        assert ThreadPoolExecutor(1).submit(client.softmax, x).result(10).tolist() == [0.5, 0.5]


def test_finalizer_may_free_a_tensor_during_a_call(start, monkeypatch):
    with start() as client:
        resident, check = client.put(np.ones(1000, "f4")), Harness.check
        monkeypatch.setattr(Harness, "check", lambda *arguments: resident.free() or check(*arguments))
        for _ in range(2):
            CASE.check(client, "forward", tuning="off")
        assert not client.info().resident_bytes


@pytest.mark.filterwarnings("ignore:.*fork")
def test_pickled_and_forked_copies(start, engine):
    with start() as client:
        CASE.check(client, "forward")
        with pickle.loads(pickle.dumps(client)) as copy:
            assert stats_of(copy).cache_hit

        def in_child():
            if engine == "cpu":
                assert client.softmax(np.zeros(2, "f4")).tolist() == [0.5, 0.5]
            else:
                with pytest.raises(UnavailableError, match="forked child"):
                    client.info()

        (child := multiprocessing.get_context("fork").Process(target=in_child)).start()
        child.join(60)
        assert child.exitcode == 0


@pytest.mark.slow
def test_forks_wait_for_other_threads_to_leave_blas(tmp_path):
    """A fork hangs any thread that is inside a threaded OpenBLAS, as the CPU engine is for most of a call."""
    program = f"""
import os, signal, threading
from concurrent.futures import ThreadPoolExecutor
import numpy as np
from convserve.client import embedded
c, stop = embedded(engine="cpu", state_dir={str(tmp_path)!r}), threading.Event()
def call(batch):
    y = c.forward(np.ones((batch, 64, 24, 24), "f4"), np.ones((64, 64, 3, 3), "f4"), tuning="off")
    assert abs(y - 64 * 9).max() < 0.01
def keep_calling(batch):
    while not stop.is_set():
        call(batch)
call(1), call(8)
with ThreadPoolExecutor(2) as pool:
    callers = [pool.submit(keep_calling, batch) for batch in (1, 8)]
    try:
        for _ in range(20):
            if not os.fork():
                signal.alarm(30)
                call(8)
                os._exit(0)
            assert os.wait()[1] == 0
    finally:
        stop.set()
    [each.result() for each in callers]
"""
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "2"}
    subprocess.run([sys.executable, "-P", "-c", program], env=environment, check=True, timeout=90)


def test_sigpys_jsense_runs_here_after_install(start, engine, sigpy_restored):
    image = sigpy.shepp_logan((12, 12, 12))
    kspace = sigpy.fft(sigpy.mri.birdcage_maps((3, *image.shape)) * image, axes=(1, 2, 3)).astype("c16")
    settings = {"mps_ker_width": 4, "ksp_calib_width": 8, "max_iter": 2, "max_inner_iter": 4, "show_pbar": False}
    expected = sigpy.mri.app.JsenseRecon(kspace, **settings).run()
    with start() as client:
        signal.install(client=client)
        maps = sigpy.mri.app.JsenseRecon(kspace, device=0 if engine == "cudnn" else -1, **settings).run()
    assert relative_error(maps, expected) < 1e-8
    # SigPy's operators would still work if they had not been using that client.
    with pytest.raises(RuntimeError) as failure:
        sigpy.linop.ConvolveData((4,), np.ones(2))(np.ones(4))
    assert isinstance(failure.value.__cause__, CancelledError)


def test_adapters_default_to_it_for_gpu_arrays(gpu, gpu_server, default_clients, monkeypatch):
    ones = gpu.put(np.ones(2, "f4"))
    assert gpu.get(signal.convolve(ones, ones)).tolist() == pytest.approx([1, 2, 1])
    monkeypatch.setenv("CONVSERVE_ADDRESS", gpu_server.address)
    assert gpu.get(signal.convolve(ones, ones)).tolist() == pytest.approx([1, 2, 1])
    assert [each.address for each in default_clients.values()] == ["embedded", gpu_server.address]
