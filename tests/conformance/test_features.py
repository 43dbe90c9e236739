import numpy as np
import pytest
import scipy.signal
import scipy.special
import torch
import torch.nn.functional as F

from convserve.client import output_shape
from tests.support.oracle import FLOATS, OPS, Case, assert_close, random_array, random_case, to_layout, wide

pytestmark = pytest.mark.conformance


@pytest.mark.parametrize(
    ("padding", "pairs"),
    [
        ("valid", ((0, 0), (0, 0))),
        ("full", ((6, 6), (1, 1))),
        ("SAME", ((2, 3), (0, 1))),
        ((2, 1), ((2, 2), (1, 1))),
        ([1, 2, 3, 0], ((1, 3), (2, 0))),
        (np.array([[1, 3], [2, 0]]), ((1, 3), (2, 0))),
    ],
)
def test_padding_forms(client, padding, pairs):
    case = Case((1, 2, 10, 7), (3, 2, 4, 2), stride=(2, 1), padding=pairs, dilation=(2, 1), flip=True)
    for op in OPS:
        case.check(client, op, padding=padding)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_flip_is_scipys_convolution(client, widest, rank):
    rng, dtype = np.random.default_rng(rank), widest[1]
    x, w = random_array(rng, (7, 6, 5)[:rank], dtype), random_array(rng, (2, 3, 4)[:rank], dtype)
    y = client.forward(x[None], w[None, None], flip=True, padding="full")
    assert_close(y[0], scipy.signal.convolve(wide(x), wide(w), method="direct"), dtype)


@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
def test_input_with_no_batch_axis(client, layout):
    case = Case((1, 3, 8, 6), (4, 3, 3, 2), layout=layout, stride=2)
    operands = case.operands()
    x, w, dy = to_layout(operands[0], layout)[0], case.w_form(operands[1]), to_layout(operands[2], layout)[0]
    assert_close(client.forward(x, w, **case.keywords), case.expected("forward", *operands)[0], "float32")
    dx, dw, db = client.backward(dy, x, w, **case.keywords)
    assert_close(dx, case.expected("dgrad", *operands)[0], "float32")
    assert_close(dw, case.expected("wgrad", *operands), "float32")
    assert_close(db, wide(operands[2]).sum((0, 2, 3)), "float32")


@pytest.mark.parametrize("seed", range(500, 530))
def test_conv_transpose_agrees_with_pytorch(client, served_or_refused, seed):
    case = random_case(seed, (*FLOATS, "complex64"))
    rng, rank = np.random.default_rng(seed), len(case.stride)
    x = random_array(rng, (case.x[0], case.w[0], *rng.integers(4, 8, rank)), case.dtype)
    w, bias = random_array(rng, case.w, case.dtype), random_array(rng, case.x[1], case.dtype)
    keywords = {
        "stride": case.stride,
        "dilation": case.dilation,
        "groups": case.groups,
        "padding": rng.integers(2, size=rank).tolist(),
        "output_padding": rng.integers(np.maximum(case.stride, case.dilation)).tolist(),
    }
    expected = getattr(F, f"conv_transpose{rank}d")(*(torch.from_numpy(wide(a)) for a in (x, w, bias)), **keywords)
    x, w, expected = (to_layout(array, case.layout) for array in (x, w, expected.numpy()))
    with served_or_refused(case.dtype):
        assert_close(client.conv_transpose(x, w, bias, layout=case.layout, **keywords), expected, case.dtype)
    assert output_shape(x.shape, w.shape, transposed=True, layout=case.layout, **keywords) == expected.shape


def test_output_padding_past_the_stride(client):
    rng = np.random.default_rng(0)
    x, w = random_array(rng, (2, 3, 4, 5), "float32"), random_array(rng, (3, 2, 2, 3), "float32")
    keywords = {"stride": (1, 2), "dilation": (3, 4), "output_padding": (2, 3), "padding": (0, 1)}
    expected = F.conv_transpose2d(torch.from_numpy(wide(x)), torch.from_numpy(wide(w)), **keywords)
    assert_close(client.conv_transpose(x, w, **keywords), expected.numpy(), "float32")


@pytest.mark.parametrize(
    "case",
    [
        Case((2, 8, 7, 6), (12, 8, 3, 3), "int8", padding=1, layout=4, bias=True, relu=True),
        Case((2, 64, 7, 6), (32, 64, 3, 3), "int8", stride=2, layout=32),
        Case((2, 24, 7, 6), (12, 8, 3, 3), "int8", groups=3, layout=4, flip=True),
        Case((2, 32, 7, 6), (32, 1, 3, 3), "int8", groups=32, layout=32, filter_layout="channels_first"),
        Case((2, 32, 7, 6), (5, 32, 1, 1), "int8", layout="channels_last", filter_layout=4),
        Case((2, 16, 9, 9), (16, 16, 3, 3), "int8", layout="channels_last"),
    ],
)
def test_int8_layouts(client, case):
    case.check(client, "forward")


@pytest.mark.parametrize("channels", [116, 512])
def test_int8_sums_past_float32s_integers_are_exact(client, channels):
    case = Case((2, channels, 5, 5), (16, channels, 3, 3), "int8", layout="channels_last")
    x, w, dy = case.operands()
    y = case.check(client, "forward", (x % 2 + -128, w % 2 + -128, dy))
    assert y.min() > 2**24


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(("dtype", "wider"), [("float16", "float32"), ("bfloat16", "float32"), ("float32", "float64")])
def test_out_dtype_gives_the_wider_accuracy(client, served_or_refused, op, dtype, wider):
    with served_or_refused(wider):
        Case((2, 8, 9, 9), (8, 8, 3, 3), dtype, bias=True, out_dtype=wider).check(client, op)


def test_bias_gradient_of_a_constant_does_not_drift(client):
    dy = np.full((64, 1, 256, 256), 0.1, "f4")
    db = client.backward(dy, dy, dy[:1, :, :1, :1], wrt="bias")[2]
    assert_close(db, wide(dy).sum((0, 2, 3)), "float32")


def test_int8_to_float32(client):
    Case((2, 8, 9, 9), (8, 8, 3, 3), "int8", bias=True, out_dtype="float32").check(client, "forward")


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(("groups", "stride"), [(1, 1), (4, 2), (16, 1)])
def test_direct_keeps_a_nan_local(client, op, dtype, groups, stride):
    case = Case(
        (2, 16, 12, 12), (16, 16 // groups, 3, 3), dtype, stride, 1, groups=groups, policy={"precision": "direct"}
    )
    x, w, dy = case.operands()
    (dy if op == "dgrad" else x)[1, 5, 3, 4] = np.nan
    actual = case.call(client, op, x, w, dy)
    # What depends on an element is what its indicator reaches through operands of ones.
    marks = [np.isnan(array) if np.isnan(array).any() else np.ones(array.shape) for array in (x, w, dy)]
    np.testing.assert_array_equal(np.isnan(actual), case.expected(op, *marks) > 0)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
def test_relu_does_not_hide_a_nan(client, served_or_refused, dtype, layout):
    case = Case((2, 16, 8, 8), (16, 16, 3, 3), dtype, padding=1, layout=layout, bias=True, relu=True)
    x, w, dy = case.operands()
    x[0, 0, 0, 0] = np.nan
    with served_or_refused(dtype):
        assert np.isnan(wide(case.call(client, "forward", x, w, dy, case.bias_for("forward"))[0, 0, 0, 0]))


def test_no_usable_candidate_turns_a_nan_into_an_infinity(client):
    case = Case((2, 8, 14, 14), (8, 8, 3, 3), padding=1)
    x, w, dy = case.operands()
    dy[0, 0, 0, 0] = np.nan
    for candidate in case.tune(client, "dgrad"):
        assert candidate.rejection or np.isnan(case.call(client, "dgrad", x, w, dy, algo=candidate)[0, :, :2, :2]).all()


@pytest.mark.parametrize("op", OPS)
def test_filter_that_meets_only_padding_gives_zeros_with_any_usable_candidate(client, op):
    case = Case((1, 2, 2, 9), (2, 2, 3, 3), stride=(2, 1), padding=((4, 1), (0, 0)), dilation=(3, 1))
    for candidate in case.tune(client, op):
        assert candidate.rejection or not case.check(client, op, algo=candidate).any()


@pytest.mark.parametrize("op", OPS)
def test_huge_dilation_on_a_tiny_input_needs_little_workspace(client, op):
    case = Case((1, 2, 4, 4), (2, 2, 3, 3), padding=5000, dilation=5000, policy={"workspace_limit": 2**20})
    centre = Case(case.x, (2, 2, 1, 1))
    x, w, dy = centre.operands()
    around = [(0, 0), (0, 0), (1, 1), (1, 1)]
    expected = centre.expected(op, x, w, dy)
    actual = case.call(client, op, x, np.pad(w, around, constant_values=7), dy)
    assert_close(actual, np.pad(expected, around) if op == "wgrad" else expected, "float32")


def test_huge_stride_and_padding_wider_than_the_filter(client):
    for op in OPS:
        Case((1, 2, 5, 4), (2, 2, 2, 1), stride=(2**31 - 1, 1), dilation=(1, 2**20), padding=((1, 0), (5, 7))).check(
            client, op
        )


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("axis", [0, 1, -2, -1])
def test_softmax_is_stable_on_any_axis(client, served_or_refused, dtype, axis):
    x = random_array(np.random.default_rng(0), (3, 70, 1, 5), dtype, scale=3)
    x[1] += x.dtype.type(10_000)
    with served_or_refused(dtype):
        assert_close(client.softmax(x, axis), scipy.special.softmax(wide(x), axis), dtype)
        assert_close(client.log_softmax(x, axis), scipy.special.log_softmax(wide(x), axis), dtype)


@pytest.mark.parametrize("shape", [(2, 300_000), (70_000, 3), (1,)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_softmax_of_long_rows_and_many_rows(client, shape, dtype):
    x = random_array(np.random.default_rng(0), shape, dtype)
    for axis in (0, -1):
        assert_close(client.softmax(x, axis), scipy.special.softmax(wide(x), axis), dtype)


@pytest.mark.parametrize(("dtype", "gap"), [("float16", 10), ("bfloat16", 30), ("float32", 30), ("float64", 60)])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_log_probability_near_zero_keeps_its_digits(client, served_or_refused, dtype, gap, axis):
    rng = np.random.default_rng(0)
    x = random_array(rng, (3, 40, 75), dtype, scale=0.3)
    peaks = np.expand_dims(rng.integers(x.shape[axis], size=np.delete(x.shape, axis)), axis)
    np.put_along_axis(x, peaks, gap, axis)
    others = np.where(wide(x) == gap, 0, np.exp(wide(x) - gap)).sum(axis, keepdims=True)
    with served_or_refused(dtype):
        assert_close(np.take_along_axis(client.log_softmax(x, axis), peaks, axis), -np.log1p(others), dtype)


def test_softmax_of_masked_and_empty_input(client):
    x = np.array([[0, -np.inf, 0]], "f4")
    assert client.softmax(x).tolist() == [[0.5, 0, 0.5]]
    assert client.log_softmax(x)[0, 1] == -np.inf
    assert client.softmax(np.empty((0, 4), "f4")).shape == (0, 4)
