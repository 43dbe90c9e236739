"""Every rewrite and CPU algorithm against PyTorch, with no tuner to pass over a wrong one."""

import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import scipy.special

from convserve.core.dtypes import DType
from convserve.core.problem import Softmax
from convserve.server.engines.base import Note, Traits
from convserve.server.engines.rewrites import recipes
from convserve.server.engines.tiles import whole
from tests.support.inprocess import cpu_engine, inputs_of, problem_of, run_plan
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
    engine, case = cpu_engine(), random_case(seed, DTYPES)
    engine.traits = Traits("channels_last", channel_alignment=16, min_rank=2, takes_uneven_padding=False)
    for op in directions(case):
        tiers = recipes.candidate_tiers(engine, problem_of(case, op), 2**30)
        check_all(engine, case, op, [each for tier in tiers for each in tier if "im2col" in each.name])


@pytest.mark.parametrize("seed", range(100, 142))
def test_every_algorithm_in_blocks_and_under_tiles(seed):
    engine, case = cpu_engine(), replace(random_case(seed, DTYPES), bias=False, relu=False)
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
    engine, case = cpu_engine(), Case((5, 4, 11, 9), (6, 2, 3, 2), "float16", (2, 1), 1, groups=2, bias=True, relu=True)
    engine.traits = Traits(**limits)
    offered = []
    listing = engine.candidates
    engine.candidates = lambda problem, limit: offered.append(problem) or listing(problem, limit)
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
    engine, problem = cpu_engine(), problem_of(case, op)
    operands = [np.full_like(array, value) for array, value in zip(case.operands(), (0.3, 0.7, 0.1), strict=True)]
    expected = case.expected(op, *operands)
    for candidate in next(recipes.candidate_tiers(engine, problem, 2**30)):
        actual = run_plan(
            recipes.build(engine, problem, candidate.recipe), problem, inputs_of(case, op, *operands, None)
        )
        assert relative_error(actual, expected) < 3e-5, candidate.name


def test_tiles_of_dgrad_are_no_smaller_than_their_halo():
    problem = problem_of(Case((1, 1, 256, 256), (1, 1, 31, 31), padding=30), "dgrad")
    assert min(min(each.recipe["tile"][1:]) for each in cpu_engine().candidates(problem, 2**30)) >= 29


def test_vectors_under_tiles():
    engine, case = cpu_engine(), Case((3, 8, 9, 7), (12, 8, 3, 3), "int8", padding=1, layout=4, bias=True)
    engine.traits = Traits(max_elements=400)
    check_all(engine, case, "forward", next(recipes.candidate_tiers(engine, problem_of(case, "forward"), 2**30)))


@pytest.mark.parametrize("shape", [(7, 10, 1), (3, 10, 11), (9, 5, 2)])
def test_softmax_in_pieces(shape):
    engine, problem = cpu_engine(), Softmax(DType.FLOAT32, *shape, log=True)
    engine.traits = Traits(max_elements=40)
    (candidate,) = next(recipes.candidate_tiers(engine, problem, 2**30))
    assert "pieces of" in candidate.name
    x = random_array(np.random.default_rng(0), shape, "float32")
    actual = run_plan(recipes.build(engine, problem, candidate.recipe), problem, [x])
    assert_close(actual, scipy.special.log_softmax(wide(x), 1), "float32")


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_cpu_algorithms_keep_to_their_workspace(op, dtype):
    engine, case = cpu_engine(), Case((4, 8, 200, 200), (8, 8, 3, 3), dtype, padding=1, bias=True, relu=True)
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
