"""The CPU engine's FFT on NaNs and infinities, against PyTorch's sums of products."""

from dataclasses import replace

import pytest

from convserve.server.engines.base import Note
from convserve.server.engines.rewrites import recipes
from convserve.server.engines.tiles import whole
from tests.support.inprocess import CpuEngine, inputs_of, problem_of, run_plan
from tests.support.nonfinite import LARGE_FILTERS, assert_confined, poisoned
from tests.support.oracle import OPS, random_case

RANDOM = [replace(random_case(seed, ("float32", "float64")), relu=False) for seed in range(20)]


@pytest.mark.parametrize("case", LARGE_FILTERS + RANDOM)
def test_fft_confines_them_to_the_results_that_depend_on_them(case):
    engine = CpuEngine()
    for op in OPS:
        problem = problem_of(case, op)
        recipe = next(
            each for each in next(recipes.candidate_tiers(engine, problem, 2**30)) if Note.FFT in each.notes
        ).recipe
        halved = {**recipe, "kernel": {**recipe["kernel"], "tile": [-(-size // 2) for size in whole(problem)]}}
        for which in ([0], [1], [0, 1]):
            operands, expected = poisoned(case, op, which)
            inputs = inputs_of(case, op, *operands, case.bias_for(op))
            for each in (recipe, halved):
                assert_confined(run_plan(recipes.build(engine, problem, each), problem, inputs), expected, case.dtype)
