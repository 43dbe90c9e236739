"""Padding modes and camera data."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from convserve.client import Graph, InvalidArgumentError
from tests.support.oracle import OPS, PADDING_MODES, Case, assert_close, random_case, to_layout, wide

pytestmark = pytest.mark.conformance

MODES = list(PADDING_MODES)
CAMERA = ("uint8", "uint16", "int16")


def camera_data(shape, dtype):
    limits = np.iinfo(dtype)
    return np.random.default_rng(2).integers(limits.min, limits.max, shape, dtype, endpoint=True)


@pytest.mark.parametrize("seed", range(500, 540))
def test_padding_mode_on_a_random_problem(client, served_or_refused, seed):
    case = random_case(seed, ("float32", "float16", "complex64", "bfloat16", "float64"))
    case = replace(case, padding_mode=MODES[seed % 4])
    for op in OPS:
        with served_or_refused(case.dtype):
            case.check(client, op)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("size", [(1, 2), (3, 5)])
def test_padding_wider_than_x(client, mode, size):
    case = Case((2, 2, *size), (3, 2, 4, 3), padding=((9, 4), (17, 23)), bias=True, relu=True, padding_mode=mode)
    for op in OPS:
        case.check(client, op)


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_same_padding_equals_pytorchs_module(client, mode):
    layer = torch.nn.Conv2d(2, 3, (4, 3), padding="same", padding_mode=mode).double().requires_grad_(False)
    x = torch.randn(2, 2, 7, 6, dtype=torch.float64)
    operands = (each.float().numpy() for each in (x, layer.weight, layer.bias))
    assert_close(client.forward(*operands, padding="same", padding_mode=mode), layer(x).numpy(), "float32")


@pytest.mark.parametrize("layout", ["channels_first", 4])
def test_padding_mode_in_int8(client, layout):
    Case((2, 4, 5, 6), (8, 4, 3, 3), "int8", padding=2, layout=layout, padding_mode="reflect").check(client, "forward")


@pytest.mark.parametrize("mode", MODES)
def test_padding_mode_on_resident_tensors_and_in_backward(client, mode):
    case = Case((2, 8, 9, 7), (16, 8, 3, 3), "float16", padding=2, padding_mode=mode)
    x, w, dy = case.operands()
    with client.put(x) as kept_x, client.put(w) as kept_w:
        # A plain call may leave x in another layout, and w transformed.
        client.forward(kept_x, kept_w, keep=True).free()
        for _ in range(2):
            y = client.forward(kept_x, kept_w, keep=True, **case.keywords)
            assert_close(y.numpy(), case.expected("forward", x, w, dy), "float16")
        dx, dw, db = client.backward(dy, kept_x, kept_w, **case.keywords)
    assert_close(dx, case.expected("dgrad", x, w, dy), "float16")
    assert_close(dw, case.expected("wgrad", x, w, dy), "float16")
    assert_close(db, wide(dy).sum((0, 2, 3)), "float16")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("stride", "dilation", "extra"), [(2, 1, 1), (1, 3, 2)])
def test_transposed_convolution_adds_its_padding_back(client, mode, stride, dilation, extra):
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((2, 3, 6), np.float32), rng.standard_normal((3, 2, 3), np.float32)
    whole = torch.conv_transpose1d(*map(torch.from_numpy, (wide(x), wide(w))), None, stride, 0, extra, 1, dilation)
    expected = np.zeros((2, 2, whole.shape[2] - 2))
    np.add.at(expected, (..., np.pad(np.arange(expected.shape[2]), 1, PADDING_MODES[mode])), whole.numpy())
    y = client.conv_transpose(
        x, w, stride=stride, dilation=dilation, padding=1, output_padding=extra, padding_mode=mode
    )
    assert_close(y, expected, "float32")


@pytest.mark.parametrize("mode", MODES)
def test_padding_mode_in_a_graph(any_client, load, mode):
    case = Case((2, 2, 7, 6), (3, 2, 4, 3), padding=((1, 2), (1, 1)), padding_mode=mode)
    x, w, dy = case.operands()
    graph = Graph()
    graph.output("y", graph.conv(graph.input("x", 2), w, padding="same", padding_mode=mode))
    assert_close(load(any_client, graph)(x), case.expected("forward", x, w, dy), "float32")


@pytest.mark.parametrize("seed", range(600, 612))
def test_camera_data_is_widened(client, seed):
    case = replace(random_case(seed, ("float32",)), padding_mode=[None, *MODES][seed % 5])
    x, w, dy = case.operands()
    for op in OPS:
        data = camera_data((dy if op == "dgrad" else x).shape, CAMERA[seed % 3])
        case.check(client, op, (x, w, data) if op == "dgrad" else (data, w, dy))


def test_uint8_goes_with_a_float16_filter(client):
    case = Case((1, 3, 9, 9), (4, 3, 3, 3), "float16", padding=1, layout="channels_last")
    _, w, dy = case.operands()
    case.check(client, "forward", (camera_data(case.x, "uint8"), w, dy))


@pytest.mark.parametrize("dtype", CAMERA)
@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
def test_integer_result_drops_its_fraction_and_wraps(client, served_or_refused, dtype, layout):
    case = Case((2, 2, 11, 12), (3, 2, 3, 3), "float64", padding=1, layout=layout, padding_mode="symmetric")
    _, w, dy = case.operands()
    x = camera_data(case.x, dtype)
    with served_or_refused("float64"):
        y = case.call(client, "forward", x, w, dy, out_dtype=dtype)
        assert y.dtype == dtype
        np.testing.assert_array_equal(y, case.expected("forward", x, w, dy).astype(np.int64).astype(dtype))
        # In float64, ten tenths of 7 may add up to just under 7.
        flat, mean = to_layout(np.full((1, 1, 30), 7, dtype), layout), to_layout(np.full((1, 1, 10), 0.1), layout)
        assert (client.forward(flat, mean, layout=layout, out_dtype=dtype) == 7).all()


@pytest.mark.parametrize(
    ("x", "w", "cure"),
    [
        ("uint16", "uint16", {"w": "float32"}),
        ("uint16", "float16", {"w": "float32"}),
        ("float32", "float64", {"w": "float32"}),
        ("float32", "uint8", {"w": "float32"}),
        ("int32", "int32", {"x": "float32", "w": "float32"}),
        ("uint16", "complex64", {"x": "complex64"}),
        ("int8", "float32", {"x": "float32"}),
        ("int64", "float32", {"x": "float32"}),
        ("uint32", "float32", {"x": "float32"}),
    ],
)
def test_a_dtype_error_names_a_cure_that_works(server, x, w, cure):
    operands = {"x": np.ones((1, 1, 4), x), "w": np.ones((1, 1, 3), w)}
    with pytest.raises(InvalidArgumentError) as raised:
        server.client.forward(**operands)
    for name, dtype in cure.items():
        assert f"astype('{dtype}')" in str(raised.value)
        operands[name] = operands[name].astype(dtype)
    assert (server.client.forward(**operands) == 3).all()


@pytest.mark.parametrize(
    ("x", "w"),
    [((20, 30), (3, 3)), ((9, 20, 30), (5, 5, 5)), ((9, 20, 30), (1, 1, 3, 3)), ((9, 20, 30), (1, 1, 3, 3, 3))],
)
def test_a_bare_image_gets_a_hint_about_axes(server, x, w):
    with pytest.raises(InvalidArgumentError, match=r"lacks its batch and channel axes: pass x\[None, None\]"):
        server.client.forward(np.ones(x, "f4"), np.ones(w, "f4"))
