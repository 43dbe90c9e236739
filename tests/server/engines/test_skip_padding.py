"""Dilations that put most of a filter in the padding."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from convserve.core.dtypes import DType
from convserve.core.problem import Convolution, Direction
from convserve.server.engines.base import Candidate
from convserve.server.engines.rewrites import recipes
from convserve.server.engines.rewrites.routes import follow, tiers
from convserve.server.engines.rewrites.skip_padding import SkipPadding
from tests.server.engines.test_recipes import DTYPES, check_all, directions
from tests.support.inprocess import GPU_TRAITS, CpuEngine, problem_of
from tests.support.oracle import OPS, Case, random_case


def meetings(problem):
    """Each position of y, with each position of x that it takes and the tap that it takes it by."""
    (size,), (stride,), (dilation,), ((before, _),) = problem.x_size, problem.stride, problem.dilation, problem.padding
    pairs = itertools.product(range(problem.y_size[0]), range(problem.w_size[0]))
    return [(y, x, tap) for y, tap in pairs if 0 <= (x := y * stride + tap * dilation - before) < size]


def test_same_products_remain_in_a_bounded_span():
    rng, tried = np.random.default_rng(0), 0
    for size, taps, stride, dilation, before, spare in rng.integers(1, (6, 7, 5, 30, 80, 12), (6000, 6)).tolist():
        after = (taps - 1) * dilation + spare - size - before + 1
        shapes = (size,), (taps,), (stride,), ((before - 1, after),), (dilation,)
        problem = Convolution(Direction.DGRAD, DType.FLOAT32, DType.FLOAT32, 1, 1, 1, 1, *shapes)
        # Only a transposed convolution has negative padding, and never more than a stride or a dilation of it.
        if after <= -min(size, max(stride, dilation)):
            continue
        inner, tried = SkipPadding().inner(problem), tried + 1
        given, kept = meetings(problem), meetings(inner)
        assert inner.y_size == problem.y_size
        assert inner.padding[0][0] >= 0
        assert inner.padding[0][1] >= min(after, 0)
        assert [pair[:2] for pair in kept] == [pair[:2] for pair in given]
        assert len({old[2] - new[2] for old, new in zip(given, kept, strict=True)}) <= 1
        assert inner.span[0] <= 3 * (size + problem.y_size[0] * stride) + 1
    assert tried > 2000


@pytest.mark.parametrize("seed", range(21))
def test_results_are_pytorchs(seed):
    engine, rng, case = CpuEngine(), np.random.default_rng(seed), random_case(seed, DTYPES)
    size, dilation = rng.integers(2, 5, len(case.x) - 2).tolist(), rng.integers(3, 14, len(case.x) - 2).tolist()
    befores = [int(rng.integers(k)) * d + int(rng.integers(2)) for k, d in zip(case.w[2:], dilation, strict=True)]
    padding = [(each, max((k - 1) * d - each, 0)) for each, k, d in zip(befores, case.w[2:], dilation, strict=True)]
    case = replace(case, x=(*case.x[:2], *size), dilation=tuple(dilation), padding=tuple(padding))
    for op in directions(case):
        problem = problem_of(case, op)
        routes = next(tiers(SkipPadding().inner(problem), engine.traits, 2**30))
        listed = (recipes.route_candidates(engine, problem, (SkipPadding(), *route), 2**30) for route in routes)
        check_all(engine, case, op, [each for each in itertools.chain(*listed) if "im2col" in each.name])


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(("taps", "padding"), [(3, 5000), (3, 4999), (2, 2500), (31, 75_000)])
def test_tiny_input_takes_a_tiny_workspace(op, taps, padding):
    engine, case = CpuEngine(), Case((1, 2, 4, 4), (2, 2, taps, taps), padding=padding, dilation=5000)
    problem = problem_of(case, op)
    for candidate in next(recipes.candidate_tiers(engine, problem, 2**32)):
        assert recipes.build(engine, problem, candidate.recipe).workspace_bytes < 2**17


@pytest.mark.parametrize("seed", range(12))
def test_clipped_taps_equal_pytorch(seed):
    engine, case = CpuEngine(), replace(random_case(seed), flip=False)
    for op in OPS:
        case = case if op == "forward" else replace(case, bias=False, relu=False)
        check_all(engine, case, op, [Candidate("", {"rewrites": [], "kernel": {"algorithm": "clipped"}})])


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(("rank", "stride"), [(2, 5000), (3, 4999)])
def test_huge_stride_as_well_takes_a_tiny_workspace(op, rank, stride):
    case = Case((1, 1, *[4] * rank), (1, 1, *[3] * rank), stride=stride, dilation=5000, padding=10_000)
    engine, problem = CpuEngine(), problem_of(case, op)
    first = next(recipes.candidate_tiers(engine, problem, 2**32))[0]
    assert recipes.build(engine, problem, first.recipe).workspace_bytes < 2**12


def test_ordinary_dilation_is_left_alone():
    problem = problem_of(Case((1, 256, 65, 65), (256, 256, 3, 3), padding=12, dilation=12), "forward")
    assert {follow(problem, route).problem.w_size for route in next(tiers(problem, GPU_TRAITS, 2**30))} == {(3, 3)}
