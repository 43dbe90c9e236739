"""Keeps the tables of docs/engines.md and docs/migration.md true."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.special

from convserve.client import NoAlgorithmError, output_shape
from tests.support.docs import table
from tests.support.oracle import OPS, Case, assert_close, random_array, to_layout, wide

pytestmark = pytest.mark.conformance

BASE = Case((2, 16, 10, 10), (16, 16, 3, 3), "float32")


def forward(**changes):
    return [("forward", replace(BASE, **changes))]


FEATURES = {
    "2-D and 3-D, in three directions": [
        (op, case) for op in OPS for case in (BASE, Case((1, 4, 5, 5, 5), (4, 4, 3, 3, 3)))
    ],
    "1-D": forward(x=(2, 16, 10), w=(16, 16, 3)),
    "float16, bfloat16, float32": forward() + forward(dtype="float16") + forward(dtype="bfloat16"),
    **{dtype: forward(dtype=dtype) for dtype in ("float64", "complex64", "complex128")},
    "int8": forward(dtype="int8", layout="channels_last"),
    "Wider `out_dtype`": forward(dtype="float16", out_dtype="float32"),
    "Stride, dilation, groups": forward(w=(16, 8, 3, 3), stride=2, dilation=2, groups=2),
    "Uneven padding": forward(padding=((0, 1), (2, 1))),
    "Channels-first and channels-last": forward() + forward(layout="channels_last"),
    "Another layout for the filter": forward(filter_layout="channels_last"),
    "NCHW_VECT_C": forward(dtype="int8", layout=4),
    "`flip`": forward(flip=True),
    "Bias and ReLU on forward": forward(bias=True, relu=True),
    "Bias and ReLU on dgrad": [("dgrad", replace(BASE, dtype="float16", layout="channels_last", bias=True, relu=True))],
    "Batch past 65,535": forward(x=(65536, 1, 2, 2), w=(1, 1, 2, 2)),
}
SOFTMAXES = {
    "softmax in float32": [("softmax", "float32")],
    "softmax in float16 and bfloat16, log_softmax": [
        ("softmax", "float16"),
        ("softmax", "bfloat16"),
        ("log_softmax", "float32"),
    ],
}
ENGINES, *SUPPORT = table("docs/engines.md", "Feature")


def convolution_support(client, op, case):
    try:
        case.check(client, op)
    except NoAlgorithmError:
        return "refused"
    return "rewrite" if all(" > " in candidate.algorithm for candidate in case.tune(client, op)) else "native"


def softmax_support(client, op, dtype):
    x, reports = random_array(np.random.default_rng(0), (2, 3), dtype), []
    assert_close(getattr(client, op)(x, on_stats=reports.append), getattr(scipy.special, op)(wide(x), -1), dtype)
    return "host" if reports[0].algorithm == "on the host" else "native"


@pytest.mark.parametrize("row", SUPPORT, ids=lambda row: row[0])
def test_engine_support(client, engine, row):
    support, trials = (softmax_support, SOFTMAXES) if row[0] in SOFTMAXES else (convolution_support, FEATURES)
    assert {support(client, *trial) for trial in trials[row[0]]} == {row[ENGINES.index(engine)]}


PLAIN = Case((2, 4, 8, 8), (4, 4, 3, 3))
X, W, DY = PLAIN.operands()
X, W, B = np.round(X * 8), np.round(W * 8), np.arange(4, dtype="f4")
Y = PLAIN.expected("forward", X, W, DY)

# What an option gives, where that is not the plain forward convolution.
RESULTS = {
    "Forward with bias": PLAIN.expected("forward", X, W, DY, B),
    "Backward data, with or without bias": PLAIN.expected("dgrad", X, W, DY, B),
    "Backward filter": PLAIN.expected("wgrad", X, W, DY),
    "Padding, stride, dilation, groups": replace(PLAIN, padding=2, stride=2, dilation=2, groups=2).expected(
        "forward", X, W[:, :2], DY
    ),
    "Convolution mode": PLAIN.expected("forward", X, W[:, :, ::-1, ::-1], DY),
    "NHWC": to_layout(Y, "channels_last"),
    "Separate layouts for data and filter": to_layout(Y, "channels_last"),
    "NCHW_VECT_C": to_layout(Y, 4),
    "Softmax": scipy.special.softmax(wide(X), 1),
    "Log-softmax": scipy.special.log_softmax(wide(X), 1),
}


@pytest.mark.parametrize(
    ("option", "code"), table("docs/migration.md", "In the wrappers")[1:], ids=lambda text: text[:40]
)
def test_migration(client, engine, option, code):
    helpers = {"nhwc": lambda a: to_layout(a, "channels_last"), "vect": lambda a: to_layout(a.astype("i1"), 4)}
    result = eval(
        code.strip("`"), {"c": client, "x": X, "w": W, "dy": DY, "b": B, "output_shape": output_shape, **helpers}
    )
    if option == "A verbose ranking of algorithms":
        assert result[0].chosen and result[0].seconds and result[1].algorithm
    elif option == "Output shapes without running":
        assert result == (2, 4, 3, 3)
    elif option == "A probe for whether cuDNN is usable":
        assert result == engine
    else:
        assert_close(result, RESULTS.get(option, Y), "int32" if option == "NCHW_VECT_C" else "float32")
