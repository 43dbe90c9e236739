"""The tuner on an engine whose candidates differ in time by thousands, as a GPU's do on a large filter."""

from concurrent.futures import Future
from dataclasses import replace
from types import SimpleNamespace

import pytest

from convserve.core.options import Policy, Tuning
from convserve.core.problem import Role
from convserve.server.algo_cache import CacheFolder
from convserve.server.common.config import Config
from convserve.server.engines.base import Candidate, EngineError, Note, Traits
from convserve.server.engines.kernel_cache import KernelCache
from convserve.server.engines.provider import build_one
from convserve.server.engines.rewrites import recipes
from convserve.server.engines.rewrites.routes import follow, tiers
from convserve.server.metrics.registry import DeviceMetrics
from convserve.server.runtime.runtime import Runtime
from convserve.server.runtime.scheduler import Scheduler
from convserve.server.tasks import Tune
from convserve.server.tuning.compile_costs import is_losing_own_kernel
from convserve.server.tuning.probes import probe_of
from tests.server.tuning.test_tuner import search
from tests.support.inprocess import GPU_TRAITS, CpuEngine, problem_of
from tests.support.oracle import OPS, Case, random_case

CASE = Case((64, 1, 8, 8), (1, 1, 3, 3), padding=1)
PROBLEM = problem_of(CASE, "forward")


def kernel(name, seconds, estimate, **more):
    return Candidate(name, {"name": name, "seconds": seconds}, estimate=estimate, **more)


def fft(seconds, estimate):
    return kernel("fft", seconds, estimate, notes=frozenset({Note.FFT}), plans_slowly=True)


class SimulatedEngine(CpuEngine):
    """A run moves its clock by the recipe's seconds, in proportion to its work. `runs` has each name and time."""

    def __init__(self, *listed):
        super().__init__()
        self.listed, self.now, self.runs, self.open_plans = listed, 0.0, [], 0
        self.device.record_event, self.compiling = lambda: self.now, []

    def clock(self):
        self.now += 1e-4
        return self.now

    def candidates(self, problem, workspace_limit, purposes=None):
        return list(self.listed)

    def precompile(self, problem, recipe):
        """Only a second attempt ends."""
        self.compiling.append(future := Future())
        if len(self.compiling) > 1:
            future.set_result(None)
        return future

    def build(self, problem, recipe):
        if recipe["seconds"] is None:
            raise EngineError(f"{recipe['name']} is broken")
        plan = super().build(problem, {"algorithm": "im2col", "tile": (64, 8, 8)})
        run, seconds = plan.run, recipe["seconds"] * problem.operations / PROBLEM.operations

        def timed(*addresses):
            self.now += seconds
            self.runs.append((recipe["name"], seconds))
            run(*addresses)

        plan.run = timed
        return plan

    def search(self, budget=3, **policy):
        return search(self, case=CASE, budget=budget, clock=self.clock, **policy)


@pytest.mark.parametrize("policy", [{}, {"budget": 0}, {"deterministic": True}])
def test_family_that_is_far_slower_by_its_estimate_never_runs(policy):
    engine = SimulatedEngine(kernel("direct", 1.6, 0.8), fft(0.001, 0.002), kernel("other", 1.7, 0.8))
    entry = engine.search(**policy)
    assert (entry.chosen.name, entry.is_final) == ("fft", True)
    assert {name for name, _ in engine.runs} == {"fft"}


def test_slow_family_still_serves_where_the_policy_forbids_the_fast_one():
    engine = SimulatedEngine(kernel("direct", 1.6, 0.8), fft(0.001, 0.002))
    assert engine.search(precision="direct").chosen.name == "direct"


def test_plausible_family_is_timed_though_a_wrong_estimate_used_up_the_budget():
    entry = SimulatedEngine(kernel("direct", 5, 0.001), kernel("other", 5, 0.001), fft(0.01, 0.01)).search()
    assert (entry.chosen.name, entry.is_final) == ("fft", True)


@pytest.mark.parametrize(("seconds", "chosen"), [(0.001, "tight"), (1, "fft")])
def test_other_length_of_a_leading_fft_is_timed_past_the_budget_if_that_is_quick(seconds, chosen):
    tight = kernel("tight", 0.9 * seconds, seconds, notes=frozenset({Note.FFT}))
    assert SimulatedEngine(fft(seconds, seconds), tight).search(budget=0).chosen.name == chosen


def own(seconds, estimate, **more):
    return kernel("own", seconds, estimate, compiles=True, compile_seconds=0.2, **more)


@pytest.mark.parametrize("own_seconds", [None, 0.008])
def test_fft_is_tried_after_all_if_our_own_kernel_fails_or_is_slow(own_seconds):
    engine = SimulatedEngine(kernel("library", 0.016, 0.016), fft(0.003, 0.003), own(own_seconds, 0.001))
    engine.compiling.append(None)
    assert engine.search().chosen.name == "fft"


def test_change_of_layout_does_not_keep_our_own_kernel_from_being_tried_for_resident_tensors():
    engine = SimulatedEngine(kernel("library", 50e-6, 50e-6), own(40e-6, 40e-6))
    engine.traits = GPU_TRAITS
    problem = problem_of(Case((64, 96, 56, 56), (96, 1, 3, 3), "float16", groups=96), "forward")
    listed = next(recipes.candidate_tiers(engine, problem, 2**30))
    transposed = next(each for each in listed if each.name == "channels-last > own")
    assert transposed.estimate > 10 * 50e-6
    assert not is_losing_own_kernel(transposed, 50e-6)
    assert is_losing_own_kernel(transposed, 10e-6)


def test_kernel_that_cannot_be_captured_is_timed_without_a_graph():
    def capture_graph(work):
        raise EngineError("not permitted in a capture")

    engine = SimulatedEngine(kernel("slow", 300e-6, 1e-5), kernel("quick", 10e-6, 1e-5))
    engine.device.capture_graph = capture_graph
    assert engine.search(uses_graphs=True).chosen.name == "quick"


@pytest.mark.parametrize(("estimate", "tried"), [(0.001, {"library", "own"}), (0.003, {"library", "own", "fft"})])
def test_fft_is_not_planned_where_a_kernel_of_our_own_should_be_far_faster(estimate, tried):
    engine = SimulatedEngine(kernel("library", 0.008, 0.004), fft(0.004, 0.004), own(0.001, estimate))
    engine.compiling.append(None)
    assert engine.search().chosen.name == "own"
    assert {name for name, _ in engine.runs} == tried


@pytest.mark.parametrize(("library_seconds", "compiled"), [(0.001, 0), (0.004, 1)])
def test_own_kernel_is_compiled_only_if_it_may_beat_what_was_measured(library_seconds, compiled):
    engine = SimulatedEngine(kernel("library", library_seconds, 0.001), own(0.003, 0.003))
    engine.compiling.append(None)
    assert engine.search().chosen.name == ["library", "own"][compiled]
    assert len(engine.compiling) == 1 + compiled


@pytest.mark.parametrize(("uses_graphs", "chosen"), [(False, "steady"), (True, "slow to launch")])
def test_short_kernels_are_ranked_as_a_graph_runs_them(uses_graphs, chosen):
    engine = SimulatedEngine(kernel("steady", 4.2e-6, 4e-6), kernel("slow to launch", 4.4e-6, 4e-6))
    engine.clock, open_graphs = lambda: engine.now, []

    def capture_graph(work):
        def replay():
            before = len(engine.runs)
            work()
            engine.now -= 1e-6 * [name for name, _ in engine.runs[before:]].count("slow to launch")

        open_graphs.append(work)
        return SimpleNamespace(replay=replay, close=open_graphs.pop)

    engine.device.capture_graph = capture_graph
    assert engine.search(uses_graphs=uses_graphs).chosen.name == chosen
    assert not open_graphs


def test_kernel_that_is_far_slower_than_its_estimate_runs_only_on_a_small_part():
    engine = SimulatedEngine(
        *(kernel(name, seconds, 0.001, worst_case=10) for name, seconds in (("slow", 2), ("fast", 0.001), ("poor", 1)))
    )
    entry = engine.search()
    assert entry.chosen.name == "fast"
    assert max(seconds for _, seconds in engine.runs) == pytest.approx(2 / 64)
    assert entry.trials[1].rejection == "not tried: it should take about 2.00 s, far more than another"


def test_kernel_for_which_even_that_part_would_be_long_runs_only_on_a_smaller_one():
    engine = SimulatedEngine(kernel("fast", 0.001, 0.001, worst_case=100), kernel("slow", 64, 0.001, worst_case=100))
    assert engine.search().chosen.name == "fast"
    assert max(seconds for _, seconds in engine.runs) == pytest.approx(64 / 64 / 8)


@pytest.mark.parametrize(("slow_estimate", "compiled_seconds"), [(0.001, 0.001), (0.004, 0.03)])
def test_long_trial_waits_for_a_compiled_kernel_that_should_be_far_faster(slow_estimate, compiled_seconds):
    compiled = kernel("compiled", compiled_seconds, compiled_seconds, compiles=True)
    engine = SimulatedEngine(kernel("slow", 2, slow_estimate, worst_case=10), compiled)
    engine.compiling.append("the first attempt")
    assert engine.search().chosen.name == "compiled"
    assert max(seconds for _, seconds in engine.runs) < 0.1


def test_least_slow_is_taken_when_every_probe_is_slow():
    engine = SimulatedEngine(*(kernel(str(seconds), seconds, 0.1, worst_case=10) for seconds in (9, 3, 4)))
    assert engine.search().chosen.name == "3"
    assert {name for name, seconds in engine.runs if seconds > 1} == {"3"}


def test_search_that_missed_a_plausible_family_goes_on_when_idle_also_after_a_restart(tmp_path):
    engine = SimulatedEngine(kernel("plain", 0.001, 1e-4), kernel("compiled", 1e-4, 1e-4, compiles=True))

    def start():
        config = Config(state_dir=tmp_path, tuning_seconds=0.05)
        return Scheduler(Runtime(engine, KernelCache(), config, DeviceMetrics(), engine.clock))

    def chosen(scheduler):
        return scheduler.complete(Tune(PROBLEM, Policy(), chosen_only=True)).trials[0].name

    def stored():
        (record,) = CacheFolder(tmp_path).records()
        return record.entry.chosen.name, record.entry.is_final

    assert (chosen(start()), stored()) == ("plain", ("plain", False))
    restarted = start()
    next(restarted.runtime.planner.choose(PROBLEM, Policy(tuning=Tuning.OFF)), None)
    assert not restarted.runtime.searches
    assert chosen(restarted) == "plain"
    while restarted.runtime.searches:
        restarted.run_next()
    assert (chosen(restarted), stored()) == ("compiled", ("compiled", True))
    assert not restarted.runtime.searches


def test_untimed_choice_counts_a_rewrites_copies_and_a_fallback_kernel():
    case = replace(CASE, bias=True, relu=True)

    def first(fused):
        engine = SimulatedEngine()
        engine.candidates = lambda problem, *_: [kernel("k", 1, fused if problem.has_epilogue else 1e-5)]
        return next(recipes.candidate_tiers(engine, problem_of(case, "forward"), 2**30))[0].name

    assert (first(fused=3e-5), first(fused=3e-4)) == ("k", "separate epilogue > k")


@pytest.mark.parametrize("op", OPS)
def test_large_filter_is_also_offered_in_tiles_that_an_fft_can_take(op):
    problem = problem_of(Case((1, 1, 1024, 1024, 1024), (1, 1, 31, 31, 31), padding=15), op)
    whole, more = (next(tiers(problem, replace(GPU_TRAITS, has_fft_route=each), 2**32)) for each in (False, True))
    (route,) = (each for each in more if each not in whole)
    reached = follow(problem, route)
    assert 5 * reached.problem.spec(Role.X).nbytes < 2**32
    assert reached.solves * reached.problem.operations < 3 * problem.operations
    assert len(next(tiers(problem, Traits(has_fft_route=True), 2**36))) == 1


@pytest.mark.parametrize("seed", range(30))
def test_probe_is_a_smaller_problem_of_the_same_kind(seed):
    problem = problem_of(random_case(seed), OPS[seed % 3])
    problem = replace(problem, x_size=tuple(size * 40 + 1000 for size in problem.x_size))
    probe, scale = probe_of(problem)
    assert replace(probe, batch=problem.batch, x_size=problem.x_size) == problem
    assert min(*probe.y_size, *probe.x_size) >= 1
    assert 6 <= scale <= 90
    assert 0.5 < scale * probe.operations / problem.operations < 2


def test_one_broken_candidate_at_start_up_does_not_disable_the_engine():
    engine = SimulatedEngine(kernel("first", None, None), kernel("second", 1, None))
    build_one(engine, PROBLEM, engine.listed)
    with pytest.raises(EngineError, match="first is broken"):
        build_one(engine, PROBLEM, engine.listed[:1])


@pytest.mark.parametrize(("estimate", "chosen"), [(0.015, "own"), (0.021, "ready")])
def test_own_kernel_that_may_win_is_timed_although_another_trial_used_up_the_budget(estimate, chosen):
    own = kernel("own", 0.007, estimate, compiles=True, compile_seconds=0.2)
    engine = SimulatedEngine(kernel("ready", 0.5, 0.012), own)
    engine.compiling.append(Future())
    assert engine.search(budget=0.2).chosen.name == chosen
