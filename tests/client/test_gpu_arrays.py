"""Arrays on a GPU, by each route. Without a GPU, they are on a simulated one."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
import scipy.special
import sigpy
import torch

from convserve.client import InvalidArgumentError, connect, connect_async, embedded, signal
from convserve.client.gpu.libraries import library_of
from convserve.server.common.errors import DeviceFullError
from convserve.server.embedded import launch
from convserve.server.memory.pool import MemoryPool
from tests.support.gpu_arrays import BUSY_CYCLES, CALLS_BEFORE_A_GRAPH
from tests.support.graphs import Twin
from tests.support.oracle import OPS, Case, assert_close, random_array, wide

CASE = Case((2, 8, 9, 7), (16, 8, 3, 3), padding=1)
# The last is a server that shares no memory, as one on another host.
ROUTES = {"embedded": {"embedded"}, "cuda_ipc": {"cuda_ipc"}, "host": {"grpc", "tcp"}}
REPEATS = CALLS_BEFORE_A_GRAPH + 2


@pytest.fixture(scope="module")
def by_route(gpu_server, gpu, engine):
    with ExitStack() as opened:
        clients = {
            "embedded": embedded(engine=engine, state_dir=gpu_server.state_dir, tuning_seconds=0.3),
            "cuda_ipc": connect(gpu_server.address),
            "host": connect(gpu_server.address, shared_memory=False),
        }
        yield {route: opened.enter_context(each) for route, each in clients.items()}


@pytest.fixture(params=ROUTES)
def client(request, by_route):
    return by_route[request.param]


def run(client, op, x, w, dy, **more):
    arguments = {"forward": (x, w), "dgrad": (dy, w, x.shape), "wgrad": (dy, x, w.shape)}[op]
    return getattr(client, op)(*arguments, padding=1, **more)


def channels_last(gpu, array):
    return gpu.permute(gpu.put(np.moveaxis(array, 1, -1)), (0, 3, 1, 2))


@pytest.mark.parametrize("route", ROUTES)
def test_repeated_calls_give_their_own_arrays_by_the_expected_route(by_route, gpu, route):
    client, reports, results = by_route[route], [], []
    for op in OPS:
        for seed in range(REPEATS):
            operands = CASE.operands(seed)
            results.append((run(client, op, *map(gpu.put, operands)), CASE.expected(op, *operands)))
        run(client, op, *map(gpu.put, operands), on_stats=reports.append)
    for actual, expected in results:
        assert_close(gpu.get(actual), expected, "float32")
    assert {each.transport for each in reports} <= ROUTES[route]
    assert all(each.compute_seconds > 0 for each in reports)


@pytest.mark.parametrize("dtype", ["bfloat16", "complex64"])
def test_any_strides(client, gpu, dtype):
    case = Case((2, 4, 6, 5), (4, 4, 3, 3), dtype, padding=1)
    x, w, dy = case.operands()
    forms = [
        (gpu.put(np.repeat(x, 2, 3))[..., ::2], x),
        (gpu.permute(gpu.put(x.T), (3, 2, 1, 0)), x),
        (gpu.broadcast(gpu.put(x[:1, :, :1]), x.shape), np.broadcast_to(x[:1, :, :1], x.shape)),
        (gpu.put(x), x),
        # It has the strides of the one before, and an odd address.
        (gpu.put(np.concatenate([x.ravel()[:1], x.ravel()]))[1:].reshape(x.shape), x),
    ]
    if gpu.type is torch.Tensor:
        forms += [(gpu.put(x).conj(), x.conj()), (gpu.put(x).requires_grad_(), x), (torch._neg_view(gpu.put(x)), -x)]
    else:
        forms.append((gpu.put(x)[:, :, ::-1], x[:, :, ::-1]))
    for given, meant in forms:
        for _ in range(2):
            assert_close(
                gpu.get(client.forward(given, gpu.put(w), padding=1)), case.expected("forward", meant, w, dy), dtype
            )


@pytest.mark.parametrize("filter_too", [False, True])
def test_channels_last_arrays_stay_so(client, gpu, filter_too):
    x, w, dy = operands = CASE.operands()
    given = channels_last(gpu, x), channels_last(gpu, w) if filter_too else gpu.put(w), channels_last(gpu, dy)
    for _ in range(2):
        for op in OPS:
            result = run(client, op, *given)
            assert gpu.strides(result)[1] == 1
            assert_close(gpu.get(result), CASE.expected(op, *operands), "float32")
        for wrt in (("x", "w", "bias"), ("x", "w")):
            dx, dw, db = client.backward(given[2], *given[:2], padding=1, wrt=wrt)
            assert_close(gpu.get(dx), CASE.expected("dgrad", *operands), "float32")
            assert_close(gpu.get(dw), CASE.expected("wgrad", *operands), "float32")
            if "bias" in wrt:
                assert_close(gpu.get(db), wide(dy).sum((0, 2, 3)), "float32")
        up = client.conv_transpose(given[2], given[1], padding=1)
        assert_close(gpu.get(up), CASE.expected("dgrad", *operands), "float32")
    with pytest.raises(InvalidArgumentError, match=r"x of shape \(2, 8, 9, 7\) has 8 channels"):
        client.forward(given[0], given[1], groups=2)


@pytest.mark.parametrize("lay_out", [lambda gpu, array: gpu.put(array), channels_last], ids=["first", "last"])
def test_out_may_be_anywhere(client, gpu, lay_out):
    case = Case((2, 8, 6, 8), (8, 8, 3, 3), padding=1)
    x, w, dy = case.operands()
    expected, nans = case.expected("forward", x, w, dy), np.full_like(x, np.nan)
    for _ in range(2):
        given = lay_out(gpu, x)
        for out in (gpu.put(nans), channels_last(gpu, nans), gpu.put(np.repeat(nans, 2, 3))[..., ::2], given):
            assert client.forward(given, gpu.put(w), padding=1, out=out) is out
            assert_close(gpu.get(out), expected, "float32")
    assert_close(client.forward(lay_out(gpu, x), w, padding=1, out=nans.copy()), expected, "float32")
    assert_close(gpu.get(client.forward(x, w, padding=1, out=lay_out(gpu, nans))), expected, "float32")
    dx, dw, _ = client.backward(lay_out(gpu, dy), x, w, padding=1, out={"w": np.empty_like(w)})
    assert_close(gpu.get(dx), case.expected("dgrad", x, w, dy), "float32")
    assert_close(dw, case.expected("wgrad", x, w, dy), "float32")


def test_refusals_name_their_cause(by_route, gpu):
    x, w, dy = map(gpu.put, CASE.operands())
    client = by_route["embedded"]
    for _ in range(2):
        client.forward(x, w, padding=1)
        client.forward(x, w, padding=(1, 1))
    for cause, keywords in (
        ("padding is 1.0", {"padding": 1.0}),
        (r"padding\[1\] is True", {"padding": (1, True)}),
        (r"out is float32 of shape \(2, 8, 9, 7\)", {"padding": 1, "out": x}),
        ("out is read-only", {"padding": 1, "out": gpu.broadcast(dy[:1], dy.shape)}),
        ("out and keep", {"padding": 1, "out": dy, "keep": True}),
    ):
        with pytest.raises(InvalidArgumentError, match=cause):
            client.forward(x, w, **keywords)
    ones = gpu.put(np.ones((1, 4, 3, 3), "i1"))
    for _ in range(2):
        assert gpu.get(client.forward(ones, ones, gpu.put(np.array([1], "i4")))).item() == 37
    with pytest.raises(InvalidArgumentError, match="can overflow int32"):
        client.forward(ones, ones, gpu.put(np.array([2**31 - 1], "i4")))


def test_resident_tensors_programs_softmax_and_empty_batches(client, gpu, load):
    x, w, dy = operands = CASE.operands()
    with client.put(gpu.put(w)) as resident, client.forward(gpu.put(x), resident, padding=1, keep=True) as kept:
        assert_close(gpu.get(kept.numpy(out=gpu.put(dy))), CASE.expected("forward", *operands), "float32")
        assert_close(
            gpu.get(client.dgrad(gpu.put(dy), resident, x.shape, padding=1)),
            CASE.expected("dgrad", *operands),
            "float32",
        )
    np.testing.assert_array_equal(client.put(gpu.put(x), restore=True).numpy(), x)
    for _ in range(2):
        assert_close(gpu.get(client.softmax(gpu.put(x), 1)), scipy.special.softmax(wide(x), 1), "float32")
        assert gpu.get(client.forward(gpu.put(x[:0]), gpu.put(w))).shape == (0, 16, 7, 5)
        assert not gpu.get(client.wgrad(gpu.put(dy[:0]), gpu.put(x[:0]), w.shape, padding=1)).any()
    twin = small_network()
    program = load(client, twin.graph, tuning="off")
    for batch in (2, 3, 3, 3, 3):
        twin.assert_right(gpu.get(program(channels_last(gpu, x := twin.array((batch, 3, 8, 8))))), x)


def small_network():
    twin = Twin()
    return twin.output(twin.op("relu", twin.layer("conv", twin.input(3), (8, 3, 3, 3), padding=1)))


@pytest.mark.parametrize("way", ["plain", "resident", "program", "shared"])
def test_calls_are_in_order_with_a_busy_side_stream(client, gpu, load, way):
    """The operand is written, and later spoilt, behind a long kernel. Only the stream itself is ever waited for."""
    _, w, dy = CASE.operands()
    twin = small_network()
    program = load(client, twin.graph, tuning="off") if way == "program" else None
    shape = (2, 3, 8, 8) if program else CASE.x
    with gpu.side_stream() as stream:
        nans = gpu.put(np.full(shape, np.nan, "f4"))
        x = client.empty(shape, like=nans) if way == "shared" else gpu.put(np.zeros(shape, "f4"))
        weights = client.put(w) if way == "resident" else gpu.put(w)
        for seed in range(REPEATS):
            source = gpu.put(values := random_array(np.random.default_rng(seed), shape, "float32"))
            stream.occupy()
            x[...] = source
            y = program(x) if program else client.forward(x, weights, padding=1)
            x[...] = nans
            assert stream.is_busy() or not seed or client.address != "embedded"
            if program:
                twin.assert_right(gpu.get(y), values)
            else:
                assert_close(gpu.get(y), CASE.expected("forward", values, w, dy), "float32")
            del y


def test_asyncio_follows_the_tasks_stream(gpu_server, gpu):
    x, w, dy = CASE.operands()

    async def main():
        async with connect_async(gpu_server.address) as client:
            with gpu.side_stream() as stream:
                given, source = gpu.put(np.zeros_like(x)), gpu.put(x)
                await client.forward(given, w, padding=1)
                stream.occupy()
                given[...] = source
                return gpu.get(await client.forward(given, w, padding=1))

    assert_close(asyncio.run(main()), CASE.expected("forward", x, w, dy), "float32")


def test_threads_with_streams_of_their_own(client, gpu):
    operands = [CASE.operands(seed) for seed in range(4)]
    resident = client.put(operands[0][1])

    def work(seed):
        x, w, dy = operands[seed]
        with gpu.side_stream():
            given = list(map(gpu.put, (x, w, dy)))
            results = [run(client, op, *given) for _ in range(5) for op in OPS]
            shared = [client.forward(given[0], resident, padding=1) for _ in range(5)]
            for op, result in zip(OPS * 5, results, strict=True):
                assert_close(gpu.get(result), CASE.expected(op, x, w, dy), "float32")
            for result in shared:
                assert_close(gpu.get(result), CASE.expected("forward", x, operands[0][1], dy), "float32")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_signal_gives_arrays_of_the_same_kind(by_route, gpu):
    client, rng = by_route["embedded"], np.random.default_rng(0)
    data, filt = random_array(rng, (2, 9, 8), "float32"), random_array(rng, (3, 4), "complex64")
    actual = signal.convolve(gpu.put(data), gpu.put(filt), client=client)
    assert_close(gpu.get(actual), sigpy.convolve(wide(data) + 0j, wide(filt)), "complex64")
    back = signal.convolve_data_adjoint(actual, filt, data.shape, client=client)
    assert_close(gpu.get(back), sigpy.convolve_data_adjoint(wide(gpu.get(actual)), wide(filt), data.shape), "complex64")
    for data in (np.array([1, 2, 3], "i4"), np.array([1, np.inf, 3, 4], "f4")):
        actual = signal.convolve(gpu.put(data), gpu.put(data[:1]), client=client)
        np.testing.assert_array_equal(gpu.get(actual), data, strict=True)


def test_job_takes_them(gpu_server, gpu):
    x, w, dy = CASE.operands()
    (y,) = gpu_server.client.submit("forward", [gpu.put(x)], gpu.put(w), padding=1).results()
    assert_close(y, CASE.expected("forward", x, w, dy), "float32")


@pytest.mark.gpu
def test_cpu_engine_takes_them_through_host_memory(gpu, tmp_path):
    operands = CASE.operands()
    with embedded(engine="cpu", state_dir=tmp_path) as client:
        assert_close(
            gpu.get(run(client, "forward", *map(gpu.put, operands))), CASE.expected("forward", *operands), "float32"
        )


@pytest.mark.gpu
def test_busy_stream_does_not_hold_up_another(by_route, gpu):
    client, given = by_route["embedded"], list(map(gpu.put, operands := CASE.operands()))
    torch.cuda.synchronize()
    with gpu.side_stream() as busy:
        gpu.get(run(client, "forward", *given))
        with gpu.side_stream():
            gpu.get(run(client, "forward", *map(gpu.put, operands)))
        for _ in range(10):
            busy.occupy()
        run(client, "forward", *given)
        with gpu.side_stream():
            assert_close(gpu.get(run(client, "forward", *given)), CASE.expected("forward", *operands), "float32")
        assert busy.is_busy()


@pytest.mark.gpu
def test_call_on_the_same_addresses_becomes_a_graph_on_the_callers_stream(by_route, gpu, monkeypatch):
    from convserve.server.engines.cuda.graph import CudaGraph

    replays, replay = [], CudaGraph.replay
    monkeypatch.setattr(launch, "_has_other_threads", lambda: False)
    monkeypatch.setattr(CudaGraph, "replay", lambda graph: replays.append(replay(graph)))
    x, w, out = map(gpu.put, CASE.operands())
    torch.cuda.synchronize()
    with gpu.side_stream() as stream:
        source = gpu.put(CASE.operands()[0])
        for seed in range(2 * REPEATS):
            source[...] = gpu.put(values := CASE.operands(seed)[0])
            stream.occupy()
            x[...] = source
            by_route["embedded"].forward(x, w, padding=1, out=out)
            assert_close(gpu.get(out), CASE.expected("forward", values, *CASE.operands()[1:]), "float32")
    assert replays


@pytest.mark.gpu
def test_another_thread_may_wait_for_the_whole_device(by_route, gpu):
    def synchronize():
        while not ended:
            torch.cuda.synchronize()

    client, (x, w, _), ended, held = by_route["embedded"], map(gpu.put, CASE.operands()), False, []
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(synchronize)
        try:
            for _ in range(50):
                # Each new address would get a graph.
                held += [client.forward(x, w, padding=1) for _ in range(REPEATS)][-1:]
                for _ in range(REPEATS):
                    client.forward(x, w, padding=1)
        finally:
            ended = True
        waiting.result()


@pytest.mark.gpu
def test_autograd_sees_that_out_was_written(by_route):
    x, w, out = (torch.from_numpy(each).cuda() for each in CASE.operands())
    for _ in range(2):
        loss = (torch.ones(1, device="cuda", requires_grad=True) * out).sum()
        by_route["embedded"].forward(x, w, padding=1, out=out)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    with torch.inference_mode():
        assert_close(
            by_route["embedded"].forward(x, w, padding=1, out=out * 0).cpu().numpy(), wide(out.cpu().numpy()), "float32"
        )


def test_shortage_empties_the_librarys_cache(by_route, gpu, monkeypatch):
    def refuse_once(pool, nbytes):
        monkeypatch.undo()
        raise DeviceFullError("the device is full")

    # Each library needs a shape that has yet to be tuned.
    case, emptied = Case((1, 2, 5, 23 + (gpu.type is torch.Tensor)), (3, 2, 2, 2)), []
    x, w, dy = case.operands()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(library_of(gpu.put(x))), "empty_cache", lambda library, ordinal: emptied.append(ordinal))
        monkeypatch.setattr(MemoryPool, "acquire", refuse_once)
        monkeypatch.setattr(MemoryPool, "allocate", refuse_once)
        y = by_route["embedded"].forward(gpu.put(x), gpu.put(w))
    assert_close(gpu.get(y), case.expected("forward", x, w, dy), "float32")
    assert emptied == [0]


@pytest.mark.gpu
def test_calls_can_be_captured_into_a_cuda_graph(by_route):
    client, graph = by_route["embedded"], torch.cuda.CUDAGraph()
    given = [torch.zeros(each.shape, device="cuda") for each in CASE.operands()]
    resident = client.put(given[1])
    for op in OPS * REPEATS:
        run(client, op, *given)
    with torch.cuda.graph(graph):
        results = [run(client, op, *given) for op in OPS]
        with pytest.raises(InvalidArgumentError, match="make one before the capture"):
            client.forward(*given[:2], padding=(7, 5))
        with pytest.raises(InvalidArgumentError, match=r"cannot hold a program, a resident tensor"):
            client.forward(given[0], resident, padding=1)
    for tensor, array in zip(given, operands := CASE.operands(), strict=True):
        tensor.copy_(torch.from_numpy(array))
    graph.replay()
    for op, result in zip(OPS, results, strict=True):
        assert_close(result.cpu().numpy(), CASE.expected(op, *operands), "float32")


@pytest.mark.gpu
def test_libraries_on_different_streams_mix(client):
    cupy, (x, w, dy) = pytest.importorskip("cupy"), CASE.operands()
    source, weights = torch.from_numpy(w).cuda(), torch.zeros(w.shape, device="cuda")
    client.forward(cupy.asarray(x), weights, padding=1)
    with cupy.cuda.Stream(non_blocking=True), torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(BUSY_CYCLES)
        weights.copy_(source)
        y = client.forward(cupy.asarray(x), weights, padding=1)
        assert_close(y.get(), CASE.expected("forward", x, w, dy), "float32")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_jax(client, load, monkeypatch, dtype):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax, case = pytest.importorskip("jax"), Case(CASE.x, CASE.w, dtype, padding=1)
    x, w, dy = operands = case.operands()
    # x is ready only after a long product.
    delay = jax.jit(lambda x, big: x + (big @ big @ big).sum().astype(x.dtype))
    big = jax.numpy.zeros((8192, 8192))
    for op in OPS * 2:
        result = run(
            client, op, delay(jax.numpy.asarray(x), big), jax.numpy.asarray(w), delay(jax.numpy.asarray(dy), big)
        )
        assert isinstance(result, jax.Array) and result.device == big.device
        assert_close(np.asarray(result * 1), case.expected(op, *operands), dtype)
    with pytest.raises(InvalidArgumentError, match="out is read-only"):
        client.forward(x, w, padding=1, out=jax.numpy.asarray(dy))
    if dtype == "float32":
        with pytest.raises(InvalidArgumentError, match="jax_enable_x64"):
            client.forward(jax.numpy.asarray(x), w, out_dtype="float64")
        twin = small_network()
        twin.assert_right(
            np.asarray(load(client, twin.graph, tuning="off")(jax.numpy.asarray(x := twin.array((2, 3, 8, 8))))), x
        )
