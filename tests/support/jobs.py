"""A small forward job, and its check."""

from tests.support.oracle import Case, assert_close

CASE = Case((2, 3, 9, 8), (4, 3, 3, 3), stride=2, padding=1)
GEOMETRY = {"stride": 2, "padding": 1, "tuning": "off"}
W = CASE.operands()[1]


def inputs(count, case=CASE):
    return [case.operands(seed)[0] for seed in range(count)]


def assert_forward(results, xs, case=CASE, w=W):
    for y, x in zip(results, xs, strict=True):
        assert_close(y, case.expected("forward", x, w, x), "float32")
