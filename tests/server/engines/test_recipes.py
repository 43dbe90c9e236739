"""Every rewrite and CPU algorithm against PyTorch, with no tuner to pass over a wrong one."""

import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import scipy.special

from convserve.core import geometry
from convserve.core.dtypes import DType, TensorSpec
from convserve.core.options import ConvSettings
from convserve.core.problem import Softmax
from convserve.server.engines.base import Note, Traits
from convserve.server.engines.rewrites import recipes
from convserve.server.engines.rewrites.repack import Repack
from convserve.server.engines.rewrites.routes import follow, tiers
from convserve.server.engines.rewrites.simple import Epilogue
from convserve.server.engines.rewrites.space_to_depth import SpaceToDepth
from convserve.server.engines.tiles import whole
from tests.support.inprocess import GPU_TRAITS, CpuEngine, inputs_of, problem_of, run_plan
from tests.support.oracle import FLOATS, OPS, Case, assert_close, random_array, random_case, relative_error, wide

DTYPES = (*FLOATS, "complex64", "complex128", "int8")


def check_all(engine, case, op, candidates):
    problem, operands = problem_of(case, op), [*case.operands(), case.bias_for(op)]
    expected, inputs = case.expected(op, *operands), inputs_of(case, op, *operands)
    must_be_exact = case.dtype == "int8" or not expected.any()
    candidates = [each for each in candidates if not (must_be_exact and Note.FFT in each.notes)]
    assert candidates
    for candidate in candidates:
        plan = recipes.build(engine, problem, json.loads(json.dumps(candidate.recipe)))
        assert_close(run_plan(plan, problem, inputs), expected, case.result_dtype)


def directions(case):
    return ("forward",) if case.dtype == "int8" else OPS


@pytest.mark.parametrize("seed", range(56))
def test_every_route_that_a_gpu_would_take(seed):
    engine, case = CpuEngine(), random_case(seed, DTYPES)
    engine.traits = GPU_TRAITS
    for op in directions(case):
        tiers = recipes.candidate_tiers(engine, problem_of(case, op), 2**30)
        check_all(engine, case, op, [each for tier in tiers for each in tier if "im2col" in each.name])


def foldable_case(seed):
    rng = np.random.default_rng(seed)
    rank = 1 + seed % 3
    taps, stride = (tuple(map(int, rng.integers(1, most, rank))) for most in (6, 4))
    padding = tuple((int(each),) * 2 for each in rng.integers(0, 4, rank))
    # Half of them have rows that fold with no copy.
    size = [k + int(rng.integers(24 // rank)) for k in taps[:-1]] + [48 if seed % 2 else int(rng.integers(5, 40))]
    channels, filters = (int(rng.choice([1, 2, 3, 8])) for _ in range(2))
    layout, dtype = ("channels_last", "channels_first")[seed % 5 == 0], ("float32", "float16")[seed % 4 == 3]
    shapes = (2, channels, *size), (filters, channels, *taps)
    return Case(*shapes, dtype, stride, padding, layout=layout, flip=seed % 7 == 0, bias=seed % 3 == 1, relu=seed < 9)


@pytest.mark.parametrize("seed", range(48))
def test_every_fold(seed):
    engine, case = CpuEngine(), foldable_case(seed)
    for op in OPS:
        problem = problem_of(case, op)
        first = (*[Epilogue()] * (op == "dgrad" and problem.has_epilogue), Repack("channels_last"))
        outer = [(seed >> axis) % 2 for axis in range(problem.rank - 1)]
        routes = [
            (*first, SpaceToDepth((*outer, outputs), vector_width))
            for outputs, vector_width in ((1, 8), (2, 1), (8, 8), (0, 4))
        ]
        candidates = [recipes.route_candidates(engine, problem, route, 2**30)[0] for route in routes]
        assert all(Note.ZERO_TAPS in each.notes for each in candidates)
        check_all(engine, case, op, candidates)


@pytest.mark.parametrize(
    ("case", "offered"),
    [
        (Case((2, 3, 32, 32), (64, 3, 7, 7), "float16", 2, 3), {"1x1", "0x1", "0x4", "1x4", "0x16", "1x16"}),
        (Case((2, 128, 8, 8), (128, 128, 3, 3), "float16", 1, 1), set()),
        (Case((2, 8, 8, 8), (8, 1, 3, 3), "float16", 2, 1, groups=8), set()),
    ],
)
def test_folds_are_offered_for_few_channels_only(case, offered):
    routes = next(tiers(problem_of(case, "forward"), GPU_TRAITS, 2**30))
    assert {str(each).split()[-1] for route in routes for each in route if isinstance(each, SpaceToDepth)} == offered


@pytest.mark.parametrize("seed", range(100, 142))
def test_every_algorithm_in_blocks_and_under_tiles(seed):
    engine, case = CpuEngine(), replace(random_case(seed, DTYPES), bias=False, relu=False)
    for op in directions(case):
        problem = problem_of(case, op)
        tile = [int(np.random.default_rng(seed).integers(-(-size // 3), size + 1)) for size in whole(problem)]
        candidates = next(recipes.candidate_tiers(engine, problem, 2**30))
        blocked = [{**each.recipe, "kernel": {**each.recipe["kernel"], "tile": tile}} for each in candidates]
        split = [
            {**each.recipe, "rewrites": [{"name": "split", "tile": tile}, *each.recipe["rewrites"]]}
            for each in candidates
        ]
        assert {each.name.split(" in ")[0].split()[-1] for each in candidates} == {"im2col", "taps", "fft"}
        variants = [replace(each, recipe=recipe) for each, recipe in zip(candidates * 2, blocked + split, strict=True)]
        check_all(engine, case, op, variants)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("limits", [{"max_elements": 300}, {"max_batch": 2}])
def test_problem_past_the_engines_limits_is_only_offered_in_tiles(op, limits):
    engine, case = CpuEngine(), Case((5, 4, 11, 9), (6, 2, 3, 2), "float16", (2, 1), 1, groups=2, bias=True, relu=True)
    engine.traits = Traits(**limits)
    offered = []
    listing = engine.candidates
    engine.candidates = lambda problem, limit, _: offered.append(problem) or listing(problem, limit)
    check_all(engine, case, op, next(recipes.candidate_tiers(engine, problem_of(case, op), 2**30)))
    for problem in offered:
        assert problem.batch <= engine.traits.max_batch
        assert max(spec.size for spec in (*problem.inputs, problem.output)) <= engine.traits.max_elements


@pytest.mark.parametrize(
    ("op", "case"),
    [
        ("wgrad", Case((8, 1, 512, 512), (1, 1, 1, 1))),
        ("forward", Case((1, 1, 16_100), (1, 1, 16_000))),
        ("dgrad", Case((1, 1, 17_000), (1, 1, 8500))),
    ],
)
def test_long_float32_sums_of_equal_terms_do_not_drift(op, case):
    engine, problem = CpuEngine(), problem_of(case, op)
    operands = [np.full_like(array, value) for array, value in zip(case.operands(), (0.3, 0.7, 0.1), strict=True)]
    expected = case.expected(op, *operands)
    for candidate in next(recipes.candidate_tiers(engine, problem, 2**30)):
        actual = run_plan(
            recipes.build(engine, problem, candidate.recipe), problem, inputs_of(case, op, *operands, None)
        )
        assert relative_error(actual, expected) < 3e-5, candidate.name


def test_tiles_of_dgrad_are_no_smaller_than_their_halo():
    problem = problem_of(Case((1, 1, 256, 256), (1, 1, 31, 31), padding=30), "dgrad")
    assert min(min(each.recipe["tile"][1:]) for each in CpuEngine().candidates(problem, 2**30)) >= 29


def test_vectors_under_tiles():
    engine, case = CpuEngine(), Case((3, 8, 9, 7), (12, 8, 3, 3), "int8", padding=1, layout=4, bias=True)
    engine.traits = Traits(max_elements=400)
    check_all(engine, case, "forward", next(recipes.candidate_tiers(engine, problem_of(case, "forward"), 2**30)))


@pytest.mark.parametrize("shape", [(7, 10, 1), (3, 10, 11), (9, 5, 2)])
def test_softmax_in_pieces(shape):
    engine, problem = CpuEngine(), Softmax(DType.FLOAT32, *shape, log=True)
    engine.traits = Traits(max_elements=40)
    (candidate,) = next(recipes.candidate_tiers(engine, problem, 2**30))
    assert "pieces of" in candidate.name
    x = random_array(np.random.default_rng(0), shape, "float32")
    actual = run_plan(recipes.build(engine, problem, candidate.recipe), problem, [x])
    assert_close(actual, scipy.special.log_softmax(wide(x), 1), "float32")


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_cpu_algorithms_keep_to_their_workspace(op, dtype):
    engine, case = CpuEngine(), Case((4, 8, 200, 200), (8, 8, 3, 3), dtype, padding=1, bias=True, relu=True)
    problem, limit = problem_of(case, op), 8 * 2**20
    inputs = inputs_of(case, op, *case.operands(), case.bias_for(op))
    for candidate in next(recipes.candidate_tiers(engine, problem, limit)):
        plan = recipes.build(engine, problem, candidate.recipe)
        tracemalloc.start()
        run_plan(plan, problem, inputs)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert plan.workspace_bytes <= limit
        # NumPy casts through a few fixed buffers of its own.
        assert peak - problem.output.nbytes - plan.workspace_bytes < 2**18, candidate.name


def test_no_kernel_gets_a_bias_whose_result_is_cropped():
    """The rows that only output padding adds lie outside what a kernel writes, and must get the bias too."""
    specs = (TensorSpec(DType.FLOAT32, shape) for shape in ((2, 4, 5, 6), (4, 3, 2, 2), (3,)))
    problem = geometry.conv_transpose(*specs, (1,), ConvSettings(dilation=(2,))).problem
    inner = [follow(problem, route).problem for tier in tiers(problem, GPU_TRAITS, 2**30) for route in tier]
    assert {(each.x_size, each.bias) for each in inner} == {((7, 8), False)}
