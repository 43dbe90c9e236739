"""The tuner, given an engine whose fastest candidate has a planted fault."""

import itertools
import os
import time
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from convserve.core.errors import InvalidArgumentError, NoAlgorithmError, TooLargeError
from convserve.core.options import Policy, Precision
from convserve.core.problem import StorageOrder
from convserve.server.common.config import Config
from convserve.server.engines.base import Candidate, DeviceLostError, EngineError, Note, OutOfMemoryError, Traits
from convserve.server.engines.cpu.arrays import dense_array
from convserve.server.engines.kernel_cache import KernelCache
from convserve.server.faults.guard import FaultGuards
from convserve.server.memory.pool import MemoryPool
from convserve.server.metrics.registry import DeviceMetrics
from convserve.server.runtime.runtime import Runtime
from convserve.server.runtime.scheduler import Scheduler
from convserve.server.signature import Signature
from convserve.server.tasks import Tune
from convserve.server.tuning.reference import Reference
from convserve.server.tuning.tuner import Tuner
from tests.support.inprocess import CpuEngine, problem_of
from tests.support.oracle import OPS, Case, random_case

CASE = Case((4, 6, 30, 30), (6, 6, 3, 3), padding=1)


class PlantedEngine(CpuEngine):
    """Lists a right kernel, slowed down, after a quick one whose run `fault` replaces."""

    def __init__(self, fault, notes=()):
        super().__init__()
        self.fault, self.notes, self.open_plans = fault, frozenset(notes), 0

    def candidates(self, problem, workspace_limit, purposes=None):
        right = next(each for each in super().candidates(problem, workspace_limit) if not each.notes)
        return [Candidate("planted", {**right.recipe, "planted": True}, self.notes), replace(right, name="right")]

    def build(self, problem, recipe):
        plan = super().build(problem, recipe)
        run = plan.run

        def planted(inputs, output, workspace):
            x, w, y = map(dense_array, (*inputs, output), (*problem.inputs, problem.output))
            self.fault(lambda: run(inputs, output, workspace), x=x, w=w, y=y, end=workspace + plan.workspace_bytes)

        def slowed(*addresses):
            time.sleep(0.05)
            run(*addresses)

        def close():
            self.open_plans -= 1

        plan.run, plan.close = planted if "planted" in recipe else slowed, close
        self.open_plans += 1
        return plan


def search(engine, precision="full", deterministic=False, case=CASE, budget=60, clock=time.perf_counter, **more):
    problem = problem_of(case, "forward")
    signature = Signature(problem, Precision(precision), deterministic, 2**30, "test", timed=not deterministic)
    metrics = DeviceMetrics()
    guards = FaultGuards(engine, Path(os.devnull), 1e13, metrics.heartbeat)
    steps = Tuner(engine, MemoryPool(engine.device, metrics), guards, budget, clock, **more).search(signature)
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value
    finally:
        assert (engine.open_plans, engine.device._blocks) == (0, {})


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
    CpuEngine().device.fill(y.ctypes.data + y.nbytes, 0, 1)


def writes_past_the_workspace(run, end, **_):
    run()
    CpuEngine().device.fill(end + 100, 0, 1)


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


# The offsets pass the error check, and differ between any two runs in a row.
JITTER = itertools.cycle((0, 5e-5, 1e-4))


def jitters(run, y, **_):
    run()
    y.flat[5] += next(JITTER)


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
        (spreads_nans, {}, "spreads a NaN"),
        (spreads_nans, {"precision": "direct"}, "spreads a NaN"),
        (jitters, {"deterministic": True}, "other bits"),
        (fails, {}, "no such kernel"),
    ],
)
def test_faulty_candidate_is_rejected_with_its_cause(fault, policy, cause):
    right, planted = search(PlantedEngine(fault), **policy).trials
    assert (right.name, right.passed) == ("right", True)
    assert cause in planted.rejection


def overwrites_the_filter(run, w, **_):
    run()
    w[...] = 1


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (overwrites_the_input, "changes its inputs"),
        (writes_past_the_output, "writes outside"),
        (overwrites_the_filter, "changes its filter"),
    ],
)
def test_fault_that_staged_copies_would_hide_from_resident_tensors(fault, cause):
    engine = PlantedEngine(fault)
    listing, engine.traits = engine.candidates, Traits(StorageOrder.CHANNELS_LAST)
    engine.candidates = lambda problem, limit, _: (
        listing(problem, limit) * (problem.data_storage is StorageOrder.CHANNELS_LAST)
    )
    right, planted = search(engine).trials
    assert (right.name, right.passed) == ("channels-last > right", True)
    assert cause in planted.rejection


def test_route_that_cannot_be_listed_leaves_the_others():
    engine = PlantedEngine(lambda run, **_: run())
    listing, engine.traits = engine.candidates, Traits(StorageOrder.CHANNELS_LAST)
    engine.candidates = lambda problem, limit, _: (
        fails(None) if problem == problem_of(CASE, "forward") else listing(problem, limit)
    )
    assert search(engine).chosen.name == "channels-last > planted"


@pytest.mark.parametrize(("fault", "precision"), [(rounds_like_tf32, "fast"), (spreads_nans, "fast")])
def test_the_same_candidate_wins_where_the_policy_allows_it(fault, precision):
    assert search(PlantedEngine(fault), precision).chosen.name == "planted"


def spreads_nans_to_a_neighbour(run, y, **_):
    run()
    y[..., 1:] += 0 * y[..., :-1]


@pytest.mark.parametrize(
    ("fault", "notes", "admitted"),
    [
        (spreads_nans_to_a_neighbour, [Note.WINOGRAD], True),
        (spreads_nans_to_a_neighbour, [Note.ZERO_TAPS], True),
        (spreads_nans_to_a_neighbour, [Note.FFT], False),
        (spreads_nans, [Note.WINOGRAD], False),
    ],
)
def test_only_a_tile_or_a_fold_may_carry_a_nan_and_not_far(fault, notes, admitted):
    assert (search(PlantedEngine(fault, notes)).chosen.name == "planted") == admitted


@pytest.mark.parametrize(
    ("note", "policy", "admitted"),
    [
        (Note.TF32, {}, False),
        (Note.TF32, {"precision": "fast"}, True),
        (Note.REDUCED_PRECISION, {}, False),
        (Note.DOWN_CONVERTS, {"precision": "fast"}, False),
        (Note.SPREADS_NAN, {}, False),
        (Note.SPREADS_NAN, {"precision": "fast"}, True),
        (Note.WINOGRAD, {}, True),
        (Note.WINOGRAD, {"precision": "direct"}, False),
        (Note.ZERO_TAPS, {}, True),
        (Note.ZERO_TAPS, {"precision": "direct"}, False),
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
    engine.candidates = lambda *given: [
        replace(listing(*given)[1], estimate=1e-6),
        replace(listing(*given)[0], estimate=1e-2),
    ]
    assert search(engine).trials[1].rejection == "not tried: the tuning time would run out"


class TimedEngine(CpuEngine):
    """Its clock moves only as its recipes say: by `load` when one is built, and by `seconds` on each run."""

    def __init__(self, listed, near=()):
        super().__init__()
        self.listed, self.near, self.now, self.compiled = listed, dict(near), 0.0, []
        self.open_plans, self.device.record_event = 0, lambda: self.now

    def candidates(self, problem, workspace_limit, purposes=None):
        self.kernel = next(each for each in super().candidates(problem, workspace_limit) if not each.notes).recipe
        return self.offered(self.listed)

    def variations(self, problem, recipe):
        return self.offered({"seconds": seconds} for seconds in self.near.get(recipe["seconds"], ()))

    def offered(self, recipes):
        return [Candidate(str(each["seconds"]), self.kernel | each, compiles="compiles" in each) for each in recipes]

    def precompile(self, problem, recipe):
        self.compiled.append(future := Future())
        if recipe["compiles"] == "fails":
            future.set_exception(EngineError("the compiler gave up"))
        elif recipe["compiles"] == "ends":
            future.set_result(None)
        return future

    def build(self, problem, recipe):
        plan = super().build(problem, recipe)
        run, self.now = plan.run, self.now + recipe.get("load", 0)

        def timed(*addresses):
            self.now += recipe["seconds"]
            run(*addresses)

        plan.run = timed
        return plan


def test_tuner_climbs_through_variations_and_keeps_only_those_that_gain():
    engine = TimedEngine([{"seconds": 0.004}], near={0.004: (0.005, 0.003), 0.003: (0.004, 0.002, 0.00299)})
    assert [trial.name for trial in search(engine).trials] == ["0.002", "0.003", "0.004"]


def test_compiler_that_fails_or_lags_holds_nothing_up():
    outcomes = zip((0.001, 0.002, 0.003), ("never ends", "fails", "ends"), strict=True)
    engine = TimedEngine([{"seconds": 0.004}, *({"seconds": time, "compiles": how} for time, how in outcomes)])
    entry = search(engine, budget=1, clock=itertools.count(step=0.001).__next__)
    assert [(trial.name, trial.rejection) for trial in entry.trials] == [
        ("0.003", None),
        ("0.004", None),
        ("0.001", "not tried: the tuning time would run out"),
        ("0.002", "the compiler gave up"),
    ]
    assert engine.compiled[0].cancelled()


@pytest.mark.parametrize(("load", "chosen"), [(2.8, "0.001"), (4, "0.004")])
def test_loading_a_library_stretches_the_budget_up_to_a_point(load, chosen):
    engine = TimedEngine([{"seconds": 0.004, "load": load}, {"seconds": 0.001}])
    assert search(engine, budget=3, clock=engine.device.record_event).chosen.name == chosen


def test_pin_can_name_a_variation_only_once_a_search_has_found_it(tmp_path):
    engine, problem = TimedEngine([{"seconds": 0.004}], near={0.004: (0.002,)}), problem_of(CASE, "forward")
    pin = Policy(Precision.DIRECT, algo=search(engine).chosen.algorithm_id)
    scheduler = Scheduler(Runtime(engine, KernelCache(), Config(state_dir=tmp_path), DeviceMetrics()))
    with pytest.raises(InvalidArgumentError, match="does not list it"):
        scheduler.complete(Tune(problem, pin, chosen_only=True))
    scheduler.complete(Tune(problem, Policy(), chosen_only=True))
    assert scheduler.complete(Tune(problem, pin, chosen_only=True)).chosen_id == pin.algo


def test_passing_shortage_of_memory_decides_nothing_for_good():
    def runs_short(run, **_):
        raise OutOfMemoryError

    entry = search(PlantedEngine(runs_short))
    assert (entry.chosen.name, entry.persistent) == ("right", False)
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
