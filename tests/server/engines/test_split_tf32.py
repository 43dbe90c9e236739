"""float32 as three TF32 products, on the CPU engine with kernels that drop the bits that a tensor core drops."""

from dataclasses import replace

import numpy as np
import pytest

from convserve.core.dtypes import DType
from convserve.core.options import Precision
from convserve.server.engines.base import Note
from convserve.server.engines.cpu.arrays import dense_array
from convserve.server.engines.rewrites import recipes
from convserve.server.memory.pool import MemoryPool
from convserve.server.metrics.registry import DeviceMetrics
from convserve.server.signature import Signature
from convserve.server.tuning.harness import Harness
from tests.server.tuning.test_tuner import search
from tests.support.inprocess import GPU_TRAITS, CpuEngine, inputs_of, problem_of, run_plan
from tests.support.oracle import OPS, Case, random_case, relative_error


class Tf32Engine(CpuEngine):
    """Its first kernel comes twice, once for TF32, whose results are `scale` times what they should be."""

    open_plans = 0

    def __init__(self, scale=1.0):
        super().__init__()
        self.traits, self.scale = replace(GPU_TRAITS, splits_tf32=True), scale

    def candidates(self, problem, workspace_limit, purposes=None):
        plain = super().candidates(problem, workspace_limit)[:1]
        tf32 = [replace(each, recipe={**each.recipe, "tf32": True}, notes=frozenset({Note.TF32})) for each in plain]
        return plain + tf32 * (problem.dtype is DType.FLOAT32)

    def build(self, problem, recipe):
        plan = super().build(problem, recipe)
        return Tf32Plan(plan, problem, self.scale) if "tf32" in recipe else plan


class Tf32Plan:
    def __init__(self, plan, problem, scale):
        self.plan, self.problem, self.scale = plan, problem, scale
        self.workspace_bytes, self.close = plan.workspace_bytes, plan.close

    def run(self, inputs, output, workspace):
        cut = [
            dense_array(*each).view("u4") & 0xFFFFE000 for each in zip(inputs[:2], self.problem.inputs, strict=False)
        ]
        self.plan.run([*(each.ctypes.data for each in cut), *inputs[2:]], output, workspace)
        dense_array(output, self.problem.output)[...] *= self.scale


@pytest.fixture(autouse=True)
def small_layers_too(monkeypatch):
    for name in ("_MIN_OPERATIONS_PER_BYTE", "_MIN_OPERATIONS", "_MIN_CHANNELS"):
        monkeypatch.setattr(f"convserve.server.engines.rewrites.split_tf32.{name}", 0)


def results(case, op, operands, note):
    engine, problem = Tf32Engine(), problem_of(case, op)
    listed = [each for each in next(recipes.candidate_tiers(engine, problem, 2**30)) if note in each.notes]
    assert listed
    return [
        run_plan(recipes.build(engine, problem, each.recipe), problem, inputs_of(case, op, *operands))
        for each in listed
    ]


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("seed", range(12))
def test_keeps_the_bits_that_tf32_loses(seed, op):
    case = random_case(seed, ("float32", "float32", "complex64"))
    operands = [*case.operands(), case.bias_for(op)]
    expected = case.expected(op, *operands)
    assert all(relative_error(each, expected) < 2e-6 for each in results(case, op, operands, Note.SPLIT_TF32))
    assert relative_error(results(case, op, operands, Note.TF32)[0], expected) > 1e-5 or not expected.any()


def test_infinities_nans_and_the_largest_number_come_through():
    case = Case((1, 1, 1, 6), (1, 1, 1, 1))
    x = np.array([np.inf, -np.inf, np.nan, np.nan, np.finfo("f4").max, 0], "f4").reshape(case.x)
    x.view("u4").flat[3] = 0x7F800001
    for weight in (1.0, -0.7):
        w = np.full(case.w, weight, "f4")
        for actual in results(case, "forward", [x, w, x, None], Note.SPLIT_TF32):
            with np.errstate(invalid="ignore"):
                np.testing.assert_allclose(actual, x.astype("f8") * w, 2e-6)


def split_trials(engine, precision):
    trials = search(engine, precision, case=Case((2, 4, 9, 9), (4, 4, 3, 3))).trials
    return [each for each in trials if Note.SPLIT_TF32 in each.notes]


def test_only_full_precision_tries_it():
    assert [each.rejection for each in split_trials(Tf32Engine(), "full")] == [None]
    assert not split_trials(Tf32Engine(), "fast") + split_trials(Tf32Engine(), "direct")


@pytest.mark.parametrize(("scale", "passes"), [(1 + 5e-6, True), (1 + 1.9e-5, False)])
def test_check_allows_it_less_error_than_other_kernels(scale, passes):
    engine, problem = Tf32Engine(scale), problem_of(Case((2, 4, 9, 9), (4, 4, 3, 3)), "forward")
    split = next(
        each for each in next(recipes.candidate_tiers(engine, problem, 2**30)) if Note.SPLIT_TF32 in each.notes
    )
    signature = Signature(problem, Precision.FULL, False, 2**30, "test", timed=True)
    with Harness(engine.device, MemoryPool(engine.device, DeviceMetrics()), signature) as harness:
        list(harness.compute_reference())
        plan = recipes.build(engine, problem, split.recipe)
        assert harness.check(plan, ()).failure is None
        assert (harness.check(plan, split.notes).failure is None) == passes
