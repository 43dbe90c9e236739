"""Operands with NaNs and infinities, and the results that depend on them."""

from dataclasses import replace

import numpy as np

from tests.support.oracle import Case, assert_close

# Positions among x, w and dy.
INPUTS = {"forward": (0, 1), "dgrad": (2, 1), "wgrad": (2, 0)}

# Each has enough taps for cuFFT.
LARGE_FILTERS = [
    Case((2, 1, 300), (1, 1, 65), padding=32),
    Case((2, 3, 700), (2, 3, 97), "float64", 3, ((5, 40),), flip=True),
    Case((3, 4, 40, 37), (6, 2, 9, 8), "float16", (2, 1), ((3, 3), (1, 1)), (1, 2), 2, "channels_last"),
    Case((1, 2, 30, 45), (3, 2, 6, 7), "complex64", padding=2),
    Case((2, 1, 13, 14, 15), (2, 1, 4, 3, 5), padding=1, dilation=(2, 1, 1)),
]

# Cases for an FFT in blocks, each with the size of a block.
BLOCKS = [
    (Case((2, 1, 1, 1001), (1, 1, 1, 65), padding=((0, 0), (32, 32))), (1, 256)),
    (Case((1, 4, 70, 61), (6, 2, 9, 8), "float16", 1, ((3, 12), (11, 1)), (1, 2), 2, "channels_last"), (32, 48)),
    (Case((2, 2, 30, 145), (3, 2, 6, 7), "complex64", padding=2, layout="channels_last"), (40, 32)),
    (Case((1, 1, 23, 34, 45), (2, 1, 4, 3, 5), "float64", padding=1), (8, 36, 32)),
]


def poisoned(case, op, which, seed=0):
    """x, w and dy with three non-finite values in each of these inputs of `op`, and the result with NaNs for them."""
    rng, operands = np.random.default_rng(seed), case.operands()
    plain, dependents = replace(case, dtype="float64", relu=False), False
    expected = case.expected(op, *operands, case.bias_for(op))
    for position in (INPUTS[op][each] for each in which):
        places = [0, *rng.integers(operands[position].size, size=2)]
        operands[position].flat[places] = np.nan, np.inf, -np.inf
        marks = [np.ones(each.shape) for each in operands]
        marks[position][~np.isfinite(operands[position])] = np.nan
        dependents |= np.isnan(plain.expected(op, *marks))
    return operands, np.where(dependents, np.nan, expected)


def assert_confined(actual, expected, dtype):
    np.testing.assert_array_equal(np.isfinite(actual), np.isfinite(expected))
    finite = np.isfinite(expected)
    if finite.any():
        assert_close(actual[finite], expected[finite], dtype)
