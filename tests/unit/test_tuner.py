"""The tuner, given an engine whose fastest candidate has a planted fault."""

import time
from dataclasses import replace

import numpy as np
import pytest

from convserve.core.errors import NoAlgorithmError, TooLargeError
from convserve.core.options import Precision
from convserve.server.engines.base import Candidate, DeviceLostError, EngineError, Note, OutOfMemoryError
from convserve.server.engines.cpu.arrays import dense_array
from convserve.server.engines.cpu.engine import CpuEngine
from convserve.server.memory import DeviceMemory
from convserve.server.metrics import Metrics
from convserve.server.reference import Reference
from convserve.server.signature import Signature
from convserve.server.tuner import Tuner
from tests.support.inprocess import problem_of
from tests.support.oracle import OPS, Case, random_case

CASE = Case((4, 6, 30, 30), (6, 6, 3, 3), padding=1)


class PlantedEngine(CpuEngine):
    """Lists a right kernel, slowed down, after a quick one whose run `fault` replaces."""

    def __init__(self, fault, notes=()):
        super().__init__()
        self.fault, self.notes, self.open_plans = fault, frozenset(notes), 0

    def candidates(self, problem, workspace_limit):
        right = next(each for each in super().candidates(problem, workspace_limit) if not each.notes)
        return [Candidate("planted", {**right.recipe, "planted": True}, self.notes), replace(right, name="right")]

    def build(self, problem, recipe):
        plan = super().build(problem, recipe)
        run = plan.run

        def planted(inputs, output, workspace):
            x, y = dense_array(inputs[0], problem.inputs[0]), dense_array(output, problem.output)
            self.fault(lambda: run(inputs, output, workspace), x=x, y=y, end=workspace + plan.workspace_bytes)

        def slowed(*addresses):
            time.sleep(0.05)
            run(*addresses)

        def close():
            self.open_plans -= 1

        plan.run, plan.close = planted if "planted" in recipe else slowed, close
        self.open_plans += 1
        return plan


def search(engine, precision="full", deterministic=False, case=CASE):
    problem = problem_of(case, "forward")
    signature = Signature(problem, Precision(precision), deterministic, 2**30, "test", timed=not deterministic)
    steps = Tuner(engine, DeviceMemory(engine, Metrics()), budget_seconds=60).search(signature)
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value
    finally:
        assert (engine.open_plans, engine._blocks) == (0, {})


def skips_one_element(run, y, **_):
    before = y.flat[12345]
    run()
    y.flat[12345] = before


def wrong_last_column(run, y, **_):
    run()
    y[..., -1] *= 1.01


def rounds_like_tf32(run, y, **_):
    run()
    y[...] = y.astype("f2")


def adds_to_the_output(run, y, **_):
    before = y.copy()
    run()
    y += 0 * before


def writes_past_the_output(run, y, **_):
    run()
    CpuEngine().fill(y.ctypes.data + y.nbytes, 0, 1)


def writes_past_the_workspace(run, end, **_):
    run()
    CpuEngine().fill(end + 100, 0, 1)


def reads_past_the_input(run, x, y, **_):
    run()
    y.flat[777] += 0 * np.lib.stride_tricks.as_strided(x.reshape(-1), (x.size + 1,))[-1]


def overwrites_the_input(run, x, **_):
    run()
    x[...] = 1


def loses_nans(run, y, **_):
    run()
    y[np.isnan(y)] = -np.inf


def spreads_nans(run, y, **_):
    run()
    y += 0 * y.sum()


def jitters(run, y, **_):
    run()
    y.flat[5] += 1e-4 * np.random.default_rng().random()


def fails(run, **_):
    raise EngineError("no such kernel")


@pytest.mark.parametrize(
    ("fault", "policy", "cause"),
    [
        (skips_one_element, {}, "leaves 1 numbers unwritten"),
        (wrong_last_column, {}, "its error is"),
        (rounds_like_tf32, {}, "its error is"),
        (adds_to_the_output, {}, "not finite"),
        (writes_past_the_output, {}, "writes outside"),
        (writes_past_the_workspace, {}, "writes outside"),
        (reads_past_the_input, {}, "not finite"),
        (overwrites_the_input, {}, "changes its inputs"),
        (loses_nans, {}, "turns a NaN"),
        (spreads_nans, {"precision": "direct"}, "spreads a NaN"),
        (jitters, {"deterministic": True}, "other bits"),
        (fails, {}, "no such kernel"),
    ],
)
def test_faulty_candidate_is_rejected_with_its_cause(fault, policy, cause):
    right, planted = search(PlantedEngine(fault), **policy).trials
    assert (right.name, right.passed) == ("right", True)
    assert cause in planted.rejection


@pytest.mark.parametrize(("fault", "precision"), [(rounds_like_tf32, "fast"), (spreads_nans, "full")])
def test_the_same_candidate_wins_where_the_policy_allows_it(fault, precision):
    assert search(PlantedEngine(fault), precision).chosen.name == "planted"


@pytest.mark.parametrize(
    ("note", "policy", "admitted"),
    [
        (Note.TF32, {}, False),
        (Note.TF32, {"precision": "fast"}, True),
        (Note.REDUCED_PRECISION, {}, False),
        (Note.DOWN_CONVERTS, {"precision": "fast"}, False),
        (Note.WINOGRAD, {}, True),
        (Note.WINOGRAD, {"precision": "direct"}, False),
        (Note.NONDETERMINISTIC, {}, True),
        (Note.NONDETERMINISTIC, {"deterministic": True}, False),
    ],
)
def test_policy_filters_by_note(note, policy, admitted):
    assert (search(PlantedEngine(lambda run, **_: run(), [note]), **policy).chosen.name == "planted") == admitted


def test_nothing_is_served_when_every_candidate_is_wrong():
    engine = PlantedEngine(skips_one_element)
    engine.candidates = lambda *arguments: PlantedEngine.candidates(engine, *arguments)[:1]
    with pytest.raises(NoAlgorithmError, match=r"rejected: leaves \d+ numbers unwritten"):
        search(engine)


def test_trial_that_would_overrun_the_budget_is_not_begun():
    engine = PlantedEngine(lambda run, **_: pytest.fail("it was run"))
    listing = engine.candidates
    engine.candidates = lambda *given: [replace(listing(*given)[1], cost=1), replace(listing(*given)[0], cost=10**4)]
    assert search(engine).trials[1].rejection == "not tried: the tuning time would run out"


def test_passing_shortage_of_memory_decides_nothing_for_good():
    def runs_short(run, **_):
        raise OutOfMemoryError

    entry = search(PlantedEngine(runs_short))
    assert (entry.chosen.name, entry.lasting) == ("right", False)
    with pytest.raises(TooLargeError):
        search(PlantedEngine(runs_short), deterministic=True)


def test_lost_device_ends_the_search():
    def loses_the_device(run, **_):
        raise DeviceLostError

    with pytest.raises(DeviceLostError):
        search(PlantedEngine(loses_the_device))


@pytest.mark.parametrize("seed", range(12))
def test_reference_samples_are_pytorchs(seed):
    case = replace(random_case(seed, ("float64", "complex128")), layout="channels_first", filter_layout=None)
    case = replace(case, x=(case.x[0] * 40, *case.x[1:]))
    for op in OPS:
        problem = problem_of(case, op)
        reference = Reference(problem)
        given = [
            np.resize(pattern, spec.shape) for pattern, spec in zip(reference.patterns, problem.inputs, strict=True)
        ]
        operands = dict(zip("xwy", case.operands(), strict=True)) | dict(zip(problem.input_roles, given, strict=True))
        expected = case.expected(op, operands["x"], operands["w"], operands["y"], operands.get("bias")).ravel()
        samples = list(reference.samples())
        assert {0, expected.size - 1} <= {sample.index for sample in samples}
        np.testing.assert_allclose(
            [each.value for each in samples], expected[[each.index for each in samples]], atol=1e-12
        )
