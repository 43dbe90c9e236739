"""Keeps the tables of docs/engines.md and docs/migration.md true."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.special

from convserve.client import output_shape
from tests.support.docs import table
from tests.support.oracle import FLOATS, OPS, Case, assert_close, to_layout, wide

pytestmark = pytest.mark.conformance

BASE = Case((2, 16, 10, 10), (16, 16, 3, 3), "float32")


def forward(**changes):
    return [("forward", replace(BASE, **changes))]


FEATURES = {
    "2-D and 3-D, in three directions": [
        (op, case) for op in OPS for case in (BASE, Case((1, 4, 5, 5, 5), (4, 4, 3, 3, 3)))
    ],
    "1-D": forward(x=(2, 16, 10), w=(16, 16, 3)),
    "float16, bfloat16, float32, float64": [("forward", replace(BASE, dtype=dtype)) for dtype in FLOATS],
    "complex64, complex128": forward(dtype="complex64") + forward(dtype="complex128"),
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
ENGINES, *SUPPORT = table("docs/engines.md", "Feature")


@pytest.mark.parametrize("row", SUPPORT, ids=lambda row: row[0])
def test_engine_support(client, engine, row):
    names = []
    if row[0] == "softmax, log_softmax":
        for call in (client.softmax, client.log_softmax):
            call(np.ones((2, 3), "f4"), on_stats=lambda stats: names.append([stats.algorithm]))
    else:
        for op, case in FEATURES[row[0]]:
            case.check(client, op)
            names.append([candidate.algorithm for candidate in case.tune(client, op)])
    found = {"rewrite" if all(" > " in name for name in listed) else "native" for listed in names}
    assert found == {row[ENGINES.index(engine)]}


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
