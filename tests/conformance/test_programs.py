"""Programs against the same networks in PyTorch float64."""

import numpy as np
import pytest

from convserve.client import RemoteTensor
from tests.support.graphs import Twin, block, random_network

pytestmark = pytest.mark.conformance

DTYPES = ("float32", "float16", "float16", "bfloat16", "float64")


@pytest.mark.parametrize("seed", range(20))
def test_random_network_at_changing_sizes(client, load, served_or_refused, seed):
    twin, rank = random_network(seed, dtype := DTYPES[seed % 5])
    with served_or_refused(dtype):
        program = load(
            client, twin.graph, tuning="off" if seed % 4 else "wait", precision="direct" * (seed == 6) or None
        )
        # The third call replays what the first recorded, on other values.
        for batch, size in ((2, (6, 5, 4)), (1, (4, 7, 5)), (2, (6, 5, 4))):
            twin.check(program, (batch, 3, *size[:rank]))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(
    "activation",
    [("relu",), ("clip", 0, 6), ("leaky_relu", 0.1), ("sigmoid",), ("silu",), ("gelu",), ("hard_swish",)],
    ids=lambda each: each[0],
)
def test_bias_residual_and_activation_are_one_step_and_keep_a_nan(client, load, dtype, activation):
    twin, reports = Twin(dtype), []
    x, other = twin.input(16), twin.input(16)
    total = twin.op("add", twin.layer("conv", x, (16, 16, 1, 1)), other)
    program = load(
        client, twin.output(twin.op(activation[0], total, *activation[1:])).graph, precision="direct", tuning="wait"
    )
    arrays = [twin.array((2, 16, 1, 1), scale=4) for _ in range(2)]
    twin.assert_right(program(*arrays, on_stats=reports.append), *arrays)
    assert [(each.op, each.algorithm.split(",")[0]) for each in reports] == [("program", "1 step")]
    arrays[0][0, 3], arrays[1][1, 5] = np.nan, np.nan
    np.testing.assert_array_equal(np.isnan(program(*arrays)), np.isnan(*twin.expected(*arrays)))


@pytest.mark.parametrize("seed", range(12))
def test_random_poolings(client, load, seed):
    twin, rank, channels = Twin(DTYPES[seed % 4], seed), 1 + seed % 3, (1, 6, 16, 3, 8)[seed % 5]
    rng, x = twin.rng, twin.input(channels, rank)
    for kind in ("max_pool", "average_pool") * 6:
        window, stride = (tuple(map(int, rng.integers(1, most, rank))) for most in (8, 5))
        padding = tuple(int(rng.integers(taps // 2 + 1)) for taps in window)
        more = {"dilation": int(rng.integers(1, 3))} if kind == "max_pool" else {"count_padding": rng.random() < 0.5}
        twin.output(twin.op(kind, x, window, stride=stride, padding=padding, ceil_mode=rng.random() < 0.5, **more))
    twin.output(twin.op("global_max_pool", x), twin.op("global_average_pool", x))
    twin.check(load(client, twin.graph), (3, channels, *(14, 17, 13)[:rank]))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_pooling_keeps_nan_and_infinity_and_a_long_mean_does_not_drift(client, load, dtype):
    twin = Twin(dtype)
    x = twin.input(8)
    program = load(client, twin.output(twin.op("max_pool", x, 2), twin.op("global_average_pool", x)).graph)
    array = np.full((1, 8, 600, 600), 0.1, dtype)
    twin.assert_right(program(array), array)
    array[0, 0, 0, 0], array[0, 1, 3, 3], array[0, 2, :2, :2] = np.nan, np.nan, -np.inf
    for actual, expected in zip(program(array), twin.expected(array), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-3)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_resident_tensors_out_arrays_and_an_empty_batch(client, load, dtype):
    twin = Twin(dtype)
    x = twin.input(8)
    y = twin.op("relu", twin.layer("conv", x, (8, 8, 3, 3), padding=1))
    program, array = load(client, twin.output(y, twin.op("max_pool", y, 2)).graph), twin.array((2, 8, 6, 6))
    # The server may hold this one in a layout of its own.
    resident = client.forward(array, np.eye(8, dtype=dtype)[:, :, None, None], keep=True)
    kept = program(resident, keep=True)
    assert [type(each) for each in kept] == [RemoteTensor] * 2
    first = kept[0].numpy()
    twin.assert_right(program({"in0": kept[0]}), first)
    twin.assert_right(tuple(each.numpy() for each in kept), array)
    out = client.empty(array.shape, dtype)
    results = program(array, out=(out, None))
    assert results[0] is out
    twin.assert_right(results, array)
    assert [each.shape for each in program(array[:0])] == [(0, 8, 6, 6), (0, 8, 3, 3)]


@pytest.mark.gpu
def test_mean_of_millions_of_equal_terms_does_not_drift(client, load):
    twin = Twin()
    program = load(client, twin.output(twin.op("global_average_pool", twin.input(1, 3))).graph)
    np.testing.assert_allclose(program(np.full((1, 1, 256, 256, 256), 0.1, "f4")), 0.1, rtol=3e-5)


@pytest.mark.gpu
def test_on_cuda_a_program_replays_as_one_graph(client, load):
    twin, reports = block("float16"), []
    program = load(client, twin.graph)
    for _ in range(3):
        twin.check(program, (2, 3, 8, 8), on_stats=reports.append)
    assert reports[-1].algorithm == "5 steps, as one graph"


def test_deterministic_program_gives_the_same_bits(client, load):
    twin = block("float16")
    program, x = load(client, twin.graph, deterministic=True), twin.array((4, 3, 9, 9))
    results = [program(x) for _ in range(3)]
    twin.assert_right(results[0], x)
    assert len({each.tobytes() for each in results}) == 1
