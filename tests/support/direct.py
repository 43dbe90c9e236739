"""Random problems for each of our own kernels, with PyTorch's results."""

import math
from dataclasses import replace

import numpy as np
import torch

from convserve.server.engines.base import Note
from convserve.server.engines.direct.template import Gpu
from tests.support.graphs import ACTIVATIONS
from tests.support.inprocess import inputs_of, problem_of
from tests.support.nonfinite import assert_confined
from tests.support.oracle import FLOATS, Case, random_array, wide

ON_TENSOR_CORES = ("mma", "mma_wgrad")
TEMPLATES = ("grouped", "tiled", "wgrad", *ON_TENSOR_CORES)
# The emulated one has few processors, so that a block of wgrad takes several rounds.
SMALL_GPU, H200 = Gpu(2, 90, 227 * 2**10), Gpu(132, 90, 227 * 2**10)


def template_case(name, seed):
    """A case that the template takes, and its direction. Sizes are mostly odd, but aligned for every third seed."""
    rng = np.random.default_rng([seed, TEMPLATES.index(name)])
    drawn = ((_tensor_core_case if name in ON_TENSOR_CORES else _random_case)(name, seed, rng) for _ in range(9))
    return next(each for each in drawn if every_recipe(name, problem_of(*each), SMALL_GPU))


def _random_case(name, seed, rng):
    def pick(*options):
        return options[rng.integers(len(options))]

    rank, op = pick(1, 2, 2, 2, 3), "wgrad" if name == "wgrad" else pick("forward", "dgrad")
    layout = "channels_last" if name == "grouped" else pick("channels_first", "channels_last")
    taps = [pick(1, 2, 3, 3, *(4, 5, 7)[: 9 - 3 * rank]) for _ in range(rank)]
    stride, dilation = ([pick(1, 1, 1, 2, 3 if rank < 3 else 1) for _ in range(rank)] for _ in range(2))
    groups, sources, results = pick(2, 3, 8, 24, 35), *pick((1, 1), (1, 1), (1, 2), (2, 1), (3, 3), (4, 4), (2, 4))
    if name == "tiled" and layout == "channels_last":
        groups = 4 // max(sources, results) // pick(1, 1, 4) or 1
    elif name != "tiled" and np.prod(taps) <= 16 and pick(True, False):
        groups, sources, results = 1, pick(1, 3), pick(6, 16, 35)
    if name != "grouped" and rank < 3 and seed % 4 == 1:
        taps[-1], dilation[-1] = pick(32, 37, 70), pick(1, 1, 2)
    padding = [pick((0, 0), (size // 2,) * 2, (pick(0, 1, 4), pick(0, 3))) for size in taps]
    size = [max(d * (k - 1) + 1 - sum(pair), 1) for k, d, pair in zip(taps, dilation, padding, strict=True)]
    extra = rng.integers({1: [1500], 2: [45, 150], 3: [7, 12, 40]}[rank]) // (3 if groups > 3 else 1)
    size = [int(each) for each in size + extra]
    size[-1] += -size[-1] % (1 if seed % 3 else 8)
    channels, filters = (results, sources) if op == "dgrad" else (sources, results)
    shapes = (pick(1, 2, 3), groups * channels, *size), (groups * filters, channels, *taps)
    geometry = tuple(stride), tuple(padding), tuple(dilation), groups
    return Case(*shapes, FLOATS[seed // 2 % 4], *geometry, layout, bias=pick(True, False)), op


def _tensor_core_case(name, seed, rng):
    """By turns, the source's channels are whole chunks, are few, or the result's are few."""

    def pick(*options):
        return options[rng.integers(len(options))]

    rank, op = pick(1, 2, 2, 2, 3), "wgrad" if name == "mma_wgrad" else pick("forward", "dgrad")
    taps = [pick(1, 2, 3, 3, *(4, 5, 7)[: 9 - 3 * rank]) for _ in range(rank)]
    stride, dilation = ([pick(1, 1, 1, 2, 2, 3 if rank < 3 else 1) for _ in range(rank)] for _ in range(2))
    groups, sources, results = pick(1, 1, 1, 3), pick(8, 16, 24, 40, 72), pick(8, 16, 24, 40, 72)
    if seed % 4 == 1:
        sources = pick(1, 2, 3, 5)
    elif seed % 4 == 2 and op != "wgrad":
        results = pick(1, 1, 2, 3, 4, 5, 35)
    padding = [pick((0, 0), (size // 2,) * 2, (pick(0, 1, 4), pick(0, 3))) for size in taps]
    size = [max(d * (k - 1) + 1 - sum(pair), 1) for k, d, pair in zip(taps, dilation, padding, strict=True)]
    size = [int(each) for each in size + rng.integers({1: [700], 2: [20, 45], 3: [4, 9, 20]}[rank])]
    channels, filters = (results, sources) if op == "dgrad" else (sources, results)
    shapes = (pick(1, 2, 3), groups * channels, *size), (groups * filters, channels, *taps)
    geometry = tuple(stride), tuple(padding), tuple(dilation), groups
    dtype = ("float16", "float32", "bfloat16")[seed % 3]
    return Case(*shapes, dtype, *geometry, "channels_last", bias=pick(True, False)), op


def dot_products_case(seed):
    rng = np.random.default_rng(seed)
    channels, filters, size = int(rng.choice([20, 200])), int(rng.choice([6, 16, 35])), rng.integers(3, 6, 2).tolist()
    return Case((2, channels, *size), (filters, channels, 1, 1), FLOATS[seed % 3], layout="channels_last", bias=True)


def with_epilogue(case, op, seed):
    """The problem, with any activation and perhaps a residual; its inputs; and its result."""
    problem, (x, w, dy) = problem_of(case, op), case.operands()
    operands = x, (wide(w) * problem.reduction_length**-0.5).astype(w.dtype), dy, case.bias_for(op)
    inputs, expected = inputs_of(case, op, *operands), case.expected(op, *operands)
    if op == "wgrad":
        return problem, inputs, expected
    activation, residual = list(ACTIVATIONS)[seed % len(ACTIVATIONS)], op == "forward" and seed % 2 == 1
    if residual:
        inputs.append(random_array(np.random.default_rng(seed), expected.shape, case.dtype))
        expected = expected + wide(inputs[-1])
    expected = ACTIVATIONS[activation](torch.from_numpy(np.ascontiguousarray(expected))).numpy()
    return replace(problem, residual=residual, activation=activation), inputs, expected


def every_recipe(name, problem, gpu):
    """Also the tilings that the provider would rank too low to list."""
    from convserve.server.engines.direct.provider import TEMPLATES

    return [{"template": name, "tiling": list(each)} for each in TEMPLATES[name].tilings(problem, gpu)]


def notes_of(problem, recipe):
    from convserve.server.engines.direct.provider import TEMPLATES

    return TEMPLATES[recipe["template"]].notes(problem, tuple(recipe["tiling"]))


def assert_nans_as_noted(actual, expected, dtype, notes):
    """Zero taps may carry a NaN further, but no NaN is lost and every other result is right."""
    if Note.ZERO_TAPS in notes:
        assert not np.isfinite(actual[~np.isfinite(expected)]).any()
        expected = np.where(np.isfinite(actual), expected, np.nan)
    assert_confined(actual, expected, dtype)


def separable_case(seed):
    """A case whose filter is an outer product, rounded; its direction; and x, w and dy."""
    rng = np.random.default_rng(seed)
    size, taps = [((40, 150), (7, 9)), ((9, 20, 31), (2, 7, 8)), ((31, 70), (12, 37))][seed % 3]
    groups, layout = ((1, "channels_first"), (3, "channels_last"))[seed // 3 % 2]
    dtype, stride = ("float32", "float64")[seed % 5 == 4], 1 + (seed % 4 == 3)
    case = Case((2, groups, *size), (groups, 1, *taps), dtype, stride, 3, groups=groups, layout=layout)
    x, w, dy = case.operands()
    factors = [
        rng.standard_normal((groups, 1, *[1] * axis, n, *[1] * (len(taps) - axis - 1))) for axis, n in enumerate(taps)
    ]
    # As in a derivative.
    factors[-1][..., (taps[-1] - 1) // 2] *= seed % 2
    return case, ("forward", "dgrad")[seed // 2 % 2], [x, math.prod(factors).astype(w.dtype), dy]
