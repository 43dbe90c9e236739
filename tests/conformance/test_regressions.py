"""Inputs on which other convolution libraries have gone wrong. Each is named after that project's bug report."""

from dataclasses import replace

import numpy as np
import pytest

from convserve.client import InvalidArgumentError
from tests.support.oracle import Case, relative_error, wide

pytestmark = pytest.mark.conformance

DIRECT = {"precision": "direct"}
UNEVEN = Case((1, 2, 7, 8), (3, 2, 4, 2), padding=((1, 2), (0, 1)))
ROW_LEFT_OVER = Case((1, 2, 8, 7), (3, 2, 3, 3), stride=2)

ON_RANDOM_DATA = {
    "tvm-19524": ("dgrad", Case((1, 3, 14, 14), (16, 3, 3, 3), stride=2, padding=1)),
    "hipdnn-8617-wgrad": ("wgrad", ROW_LEFT_OVER),
    "pytorch-31690": ("dgrad", Case((1028, 64, 12, 12), (128, 64, 3, 3), stride=2, padding=1)),
    "tvm-9465": ("dgrad", Case((1, 32, 224, 224), (32, 1, 3, 3), padding=1, groups=32)),
    "xla-49123": ("forward", Case((1, 4, 1, 1), (4, 2, 1, 1), "int8", groups=2)),
    "miopen-4998": ("forward", Case((1, 64, 32, 32), (64, 32, 3, 3), "float16", padding=1, groups=2)),
    "chainer-3874": ("dgrad", Case((2, 3, 4, 3), (2, 3, 3, 3), padding=2, dilation=2, policy={"deterministic": True})),
    "miopen-942": ("wgrad", Case((8, 32, 4, 9, 9), (32, 32, 1, 1, 1), "float16")),
    "ort-4627-forward": ("forward", UNEVEN),
    "ort-4627-dgrad": ("dgrad", UNEVEN),
    "sigpy-87": ("forward", Case((1, 1, 3), (1, 1, 3), "float64", padding=2)),
    "triton-4972": ("forward", Case((1, 3, 640, 640), (1, 3, 1, 1))),
    "triton-1776": ("forward", Case((43, 1, 256, 256), (3, 1, 1, 1))),
}


@pytest.mark.parametrize("name", ON_RANDOM_DATA)
def test_agrees_with_float64(client, served_or_refused, name):
    op, case = ON_RANDOM_DATA[name]
    with served_or_refused(case.dtype):
        case.check(client, op)


@pytest.mark.parametrize("op", ["forward", "dgrad", "wgrad"])
@pytest.mark.parametrize(
    "case",
    [
        Case((1, 8, 10, 3), (16, 8, 5, 5), "float16", padding=((1, 1), (0, 3))),
        Case((1, 4, 3), (4, 2, 3), "bfloat16", 2, ((0, 5),), 3, groups=2, layout="channels_last"),
        Case((3, 3, 14, 2), (2, 3, 5, 5), padding=((2, 2), (1, 3)), bias=True, relu=True),
    ],
)
def test_uneven_padding_that_crashes_cudnn_or_makes_it_write_out_of_bounds(client, case, op):
    case.check(client, op)


def test_hipdnn_8617_row_that_no_window_reaches_is_zero(client):
    dx = replace(ROW_LEFT_OVER, policy=DIRECT).check(client, "dgrad")
    assert not dx[:, :, -1].any()


def test_pytorch_105941_strided_pointwise_half(client):
    x, w = np.arange(1, 9, dtype="f2").reshape(1, 2, 2, 2), np.array([1, 2], "f2").reshape(1, 2, 1, 1)
    assert client.forward(x, w, stride=2, **DIRECT).tolist() == [[[[11]]]]


def test_cupy_10303_reversed_view(client, widest):
    case = Case((1, 1, 31), (1, 1, 31), widest[0], padding=30)
    x, w, dy = case.operands()
    case.check(client, "forward", (x[..., ::-1], w, dy))


def test_pytorch_4500_broadcast_filter(client, widest):
    x = np.ones((1, 1, 3), widest[0])
    assert client.forward(x, np.broadcast_to(x[0, 0, 0], (1, 1, 2)), **DIRECT).tolist() == [[[2, 2]]]


def test_tvm_10177_half_sum_passes_2048(client):
    ones = np.ones((8, 32, 32, 8), "f2")
    assert (client.wgrad(ones, ones, (8, 1, 1, 8), layout="NHWC", **DIRECT) == 8192).all()


def test_pytorch_107514_sample_is_the_same_alone_and_in_a_batch(client):
    case = Case((8, 64, 16, 16), (128, 64, 1, 1))
    x, w, _ = case.operands()
    assert relative_error(client.forward(x[:1], w), wide(case.check(client, "forward")[:1])) < 1e-5


def test_pytorch_35655_disjoint_supports_give_zero(client):
    x = np.zeros((1, 640, 5, 5), "f4")
    x[..., 2:, 2:] = 1
    assert client.forward(x, 1 - x, **DIRECT).tolist() == [[[[0]]]]


def test_pytorch_30934_sums_of_positives_are_not_negative(client):
    case = Case((16, 64, 32, 32), (64, 64, 3, 3), padding=1, policy=DIRECT)
    rng = np.random.default_rng(0)
    x = (rng.random(case.x) * 0.02 * (rng.random(case.x) < 0.002)).astype("f4")
    w = (10 ** rng.uniform(-8, 8, case.w)).astype("f4")
    assert case.check(client, "forward", (x, w, x)).min() >= 0


@pytest.mark.parametrize("op", ["forward", "dgrad", "wgrad"])
def test_tf_9870_batch_past_65535(client, op):
    case = Case((65537, 1, 80), (2, 1, 3))
    x, w, dy = case.operands()
    result = case.check(client, op)
    if op != "wgrad":
        assert relative_error(result[-2:], case.expected(op, x[-2:], w, dy[-2:])) < 1e-4


def test_pytorch_19599_empty_batch(client):
    y = client.forward(np.empty((0, 3, 3, 3), "f4"), np.ones((3, 3, 3, 3), "f4"))
    assert (y.shape, y.dtype) == ((0, 3, 1, 1), np.float32)


def test_theano_3715_gradients_of_an_empty_batch(client):
    x, w, dy = np.empty((0, 5, 6, 8), "f4"), np.ones((3, 5, 5, 6), "f4"), np.empty((0, 3, 2, 3), "f4")
    # Leaves other numbers in the buffers that the zeros will reuse.
    client.wgrad(np.ones((1, 3, 2, 3), "f4"), np.ones((1, 5, 6, 8), "f4"), w.shape)
    assert client.dgrad(dy, w, x.shape).shape == x.shape
    np.testing.assert_array_equal(client.wgrad(dy, x, w.shape), np.zeros_like(w), strict=True)
    np.testing.assert_array_equal(client.backward(dy, x, w)[2], np.zeros(3, "f4"), strict=True)


LAYER = Case((2, 16, 14, 14), (16, 16, 3, 3), "float16", padding=1)
SPARSE = Case((2, 8, 12, 12), (8, 8, 2, 2), stride=4)


@pytest.mark.parametrize(
    "pair",
    [(LAYER, replace(LAYER, layout="channels_last")), (SPARSE, replace(SPARSE, dilation=2))],
    ids=["pytorch-81418", "dlib-2531"],
)
def test_near_twins_get_their_own_cache_entries(start_server, pair):
    client, reports = start_server().client, []
    for case in pair * 2:
        case.check(client, "forward", on_stats=reports.append)
    assert [report.cache_hit for report in reports] == [False, False, True, True]


def test_pytorch_3659_deterministic_after_ordinary_tuning(client):
    case = Case((32, 16, 28, 28), (16, 16, 3, 3), padding=1)
    case.check(client, "wgrad")
    assert len({case.check(client, "wgrad", deterministic=True).tobytes() for _ in range(4)}) == 1


def test_pytorch_4607_filter_longer_than_input_is_refused(client):
    with pytest.raises(InvalidArgumentError, match=r"w spans \(3,\).*x is only \(2,\)"):
        client.forward(np.ones((1, 1, 2), "f4"), np.ones((1, 1, 3), "f4"), stride=2)


def test_pytorch_88647_input_with_no_pixels_is_refused(client):
    ones = np.ones((1, 1, 2, 2), "f4")
    with pytest.raises(InvalidArgumentError, match="only its batch axis may be empty"):
        client.dgrad(ones, ones, (1, 1, 0, 0), stride=2, padding=2)


def test_lux_141_zero_dilation_is_refused(client):
    with pytest.raises(InvalidArgumentError, match=r"dilation is \(0, 0\); each value must be from 1"):
        client.dgrad(np.ones((1, 1, 6, 6), "f4"), np.ones((1, 1, 3, 3), "f4"), (1, 1, 8, 8), dilation=(0, 0))
