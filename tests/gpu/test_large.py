"""Tensors of gigabytes, checked against PyTorch in float64 on windows at both ends and in between."""

import numpy as np
import pytest
import scipy.special

from convserve.client import Graph
from tests.support.oracle import Case, assert_close, random_array, wide

pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.timeout(1800)]


def repeating(shape, dtype, period=1_000_003):
    pattern = random_array(np.random.default_rng(period), period, dtype)
    return (
        np.tile(pattern.view(f"u{pattern.itemsize}"), np.prod(shape) // period + 1)
        .view(pattern.dtype)[: np.prod(shape)]
        .reshape(shape)
    )


def positions(size, count=5):
    return sorted({0, size - 1, *np.random.default_rng(size).integers(size, size=count).tolist()})


@pytest.fixture
def client(start_server):
    return start_server().client


def test_pytorch_163539_past_two_gigabytes(client):
    x, w = repeating((1, 16, 124, 1282, 722), "bfloat16"), repeating((16, 16, 1, 3, 3), "bfloat16")
    y = client.forward(x, w)
    assert y.shape == (1, 16, 124, 1280, 720)
    for depth in positions(124):
        for row in positions(1280):
            window = x[:, :, depth : depth + 1, row : row + 3]
            expected = Case(window.shape, w.shape).expected("forward", window, w, w)
            assert_close(y[:, :, depth : depth + 1, row : row + 1], expected, "bfloat16")


def test_pytorch_117736_past_two_to_the_31_elements(client):
    x, w = repeating((1, 514, 2048, 2048), "float16"), repeating((1, 514, 3, 3), "float16")
    resident = client.put(x)
    y = client.forward(resident, w, padding=1)
    for row in positions(2048, 12):
        window = x[:, :, max(row - 1, 0) : row + 2]
        case = Case(window.shape, w.shape, padding=((int(row == 0), int(row == 2047)), (1, 1)))
        assert_close(y[:, :, row : row + 1], case.expected("forward", window, w, w), "float16")

    dy = repeating(y.shape, "float16", 999_983)
    dx, dw, _ = client.backward(dy, resident, w, padding=1, wrt=("x", "w"))
    for channel in positions(514, 2):
        part = np.s_[:, channel : channel + 1]
        case = Case(x[part].shape, w[part].shape, padding=1)
        assert_close(dx[part], case.expected("dgrad", x[part], w[part], dy), "float16")
        assert_close(dw[part], case.expected("wgrad", x[part], w[part], dy), "float16")


def test_pytorch_31500_deterministic_within_the_workspace_limit(client):
    dy, w = repeating((1024, 1, 1024, 1024), "float16"), np.full((1, 1, 1, 1), 0.7, "f2")
    dx = client.dgrad(dy, w, dy.shape, deterministic=True)
    for sample in positions(1024):
        assert_close(dx[sample], wide(dy[sample]) * wide(w[0]), "float16")


def test_softmax_past_two_to_the_31_elements(client):
    x = repeating((2**21 + 3, 1024), "float16")
    y, rows = client.softmax(x), positions(len(x), 200)
    assert_close(y[rows], scipy.special.softmax(wide(x[rows]), -1), "float16")


def test_generated_kernels_past_two_billion_elements(server, load):
    graph, rows = Graph("float16"), 2**14 + 8
    x, ramp = np.random.default_rng(0).standard_normal((1, 8, 1, 2**14)).astype("f2"), np.arange(rows)[:, None] % 7
    # The pooling makes the sum a stored tensor.
    large = graph.max_pool(graph.add(graph.input("x", 8), ramp), 1)
    graph.output("corner", graph.slice(large, (2, 3), -5))
    graph.output("mean", graph.mean(large, (2, 3)))
    corner, mean = load(server.client, graph)(x)
    np.testing.assert_allclose(corner, x[..., -5:] + ramp[-5:], 1e-3)
    np.testing.assert_allclose(mean, x.mean((2, 3), "f8") + ramp.mean(), 1e-3)
