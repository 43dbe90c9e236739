"""Decides which candidate to time next, within a budget.

A candidate is timed in two modes: on the problem as it was asked, and, if it shows promise, on resident tensors, which
already have its layout and its transformed filter. The closest are then timed again, in finals.
"""

import itertools
import math
import random
import statistics
from collections.abc import Callable, Collection, Generator, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress

from convserve.core.problem import Convolution, Problem
from convserve.core.units import format_seconds
from convserve.server.algo_cache import UNFINISHED
from convserve.server.engines.base import Candidate, EngineError, Note, Plan, Recipe
from convserve.server.engines.engine import Engine
from convserve.server.engines.rewrites import recipes
from convserve.server.tuning.budget import TimeBudget
from convserve.server.tuning.candidates import CandidateSet
from convserve.server.tuning.compile_costs import (
    compiles_quickly,
    is_losing_fft,
    is_losing_own_kernel,
    may_repay_compiling,
)
from convserve.server.tuning.harness import Harness
from convserve.server.tuning.probes import FAR_SLOWER, LONG_TRIAL_SECONDS, is_hopeless, may_win_by_far, probes_of

Steps = Generator[None, None, None]
# Candidates that tend to be fast or slow together: their rewrites, whether they are FFTs, and whether they compile.
Family = tuple[str, bool, bool]

# Shares of the budget by which each stage ends. The rest is for the finals and the check.
_LISTED_SHARE, _VARIATIONS_SHARE, _COMPILED_SHARE = 0.55, 0.7, 0.8
_OVERRUN_SHARE = 1.2
_OPENING_TRIALS = 3
_FINALISTS, _FINAL_ROUNDS, _CLOSE_RATIO = 4, 5, 1.5
# Unless it has to load something, a trial takes about this many runs, plus this many seconds.
_RUNS_PER_TRIAL, _USUAL_TRIAL_SECONDS = 4, 0.02
# A first run this slow is not worth repeating.
_SLOW_RUN_SECONDS = 0.5
_MIN_TIMING_SECONDS = 200e-6
_MAX_RUNS_PER_TIMING = 8
_COMPILER_POLL_SECONDS = 0.002
# A candidate this much slower than the best of its family is not timed on resident tensors.
_PROMISING_RATIO = 1.25
_VARIED_LEADERS, _VARIED_FAMILIES, _VARIATION_ROUNDS, _IMPROVEMENT_RATIO = 2, 3, 3, 0.98
# A layout other than the preferred one would cost the neighbouring layers a transposition.
_UNUSUAL_LAYOUT_PENALTY = 1.05


class SearchStrategy:
    def __init__(
        self,
        engine: Engine,
        harness: Harness,
        candidates: CandidateSet,
        problem: Problem,
        budget: TimeBudget,
        precompile: Callable[[Problem, Recipe], Future[None]],
    ) -> None:
        self._precompile = precompile
        self._engine = engine
        self._harness = harness
        self._candidates = candidates
        self._problem = problem
        self._budget = budget
        self._admitted: dict[str, Candidate] = {}
        self._is_layer = False
        self._best_by_family: dict[Family, float] = {}
        # The problem on resident tensors, for the candidates whose two modes differ.
        self._resident_problems: dict[str, Problem] = {}
        # What the whole problem should take, judged from a run on a part of it.
        self._extrapolated: dict[str, float] = {}

    def run(self, admitted: dict[str, Candidate], with_variations: bool, is_layer: bool) -> Steps:
        self._admitted |= admitted
        self._is_layer = is_layer
        cheapest = min((each.estimate for each in admitted.values() if each.estimate), default=math.inf)
        ready = min((each.estimate or math.inf for each in admitted.values() if not each.compiles), default=math.inf)
        compiling: dict[Future[None], str] = {}
        try:
            self._start_compiling(admitted, compiling, cheapest, ready)
            share = _LISTED_SHARE if compiling else _VARIATIONS_SHARE
            deferred = self._behind_own_kernels(admitted, compiling.values())
            listed = [key for key, each in admitted.items() if not each.compiles and key not in deferred]
            postponed = yield from self._try_listed(listed, share)
            # The cheapest estimate may have proved wrong.
            ready = min([self._best, *map(self._expected, postponed)])
            self._start_compiling(admitted, compiling, ready, ready)
            postponed = yield from self._try_postponed(postponed, compiling.values())
            if with_variations:
                # Where one of our own kernels wins by far, no variation is worth its time.
                yield from self._try_compiled(compiling, only_quick=True)
                yield from self._try_variations(admitted)
            yield from self._try_compiled(compiling)
            postponed += yield from self._try_listed(deferred, _COMPILED_SHARE)
            yield from self._try_postponed(sorted(postponed, key=self._expected), ())
        finally:
            for future in compiling:
                future.cancel()
        yield from self._run_finals(self.fastest_first(), resident=False)
        yield from self._run_finals(self.fastest_on_resident_tensors(), resident=True)

    def why_untimed(self, key: str, last: bool) -> str:
        if is_hopeless(self._expected(key), self._best) or is_losing_fft(self._admitted[key], self._best):
            return f"not tried: it should take about {format_seconds(self._expected(key))}, far more than another"
        if not self._is_worth_compiling(key, self._best, self._best):
            return "not tried: it could gain too little to be worth compiling"
        if self._is_promising_untried_family(key) and not last:
            return UNFINISHED
        return "not tried: the tuning time would run out"

    def fastest_first(self) -> list[str]:
        timed = [trial for trial in self._candidates.trials.values() if trial.seconds and not trial.rejection]
        return [trial.algorithm_id for trial in sorted(timed, key=lambda trial: trial.seconds or 0.0)]

    def fastest_on_resident_tensors(self) -> list[str]:
        """Empty if no candidate's two modes differ."""
        if not self._resident_problems:
            return []
        timed = [key for key in self.fastest_first() if self._candidates.trials[key].resident_seconds]
        return sorted(timed, key=lambda key: self._seconds(key, resident=True) * self._layout_penalty(key))

    @property
    def _best(self) -> float:
        return min((self._seconds(key, resident=False) for key in self._candidates.trials), default=math.inf)

    def _expected(self, key: str) -> float:
        """The candidate's expected seconds, or 0 if nothing is known."""
        return self._extrapolated.get(key) or self._admitted[key].estimate or 0.0

    def _family(self, key: str) -> Family:
        candidate = self._admitted[key]
        return str(candidate.recipe["rewrites"]), Note.FFT in candidate.notes, candidate.compiles

    def _is_promising_untried_family(self, key: str) -> bool:
        """Whether the candidate may win by far, and none of its family has been run."""
        family, estimate = self._family(key), self._admitted[key].estimate
        if not estimate or family in self._best_by_family or family in map(self._family, self._extrapolated):
            return False
        return may_win_by_far(estimate, self._best)

    def _is_other_length_of_best_fft(self, key: str) -> bool:
        """Whether this is the best FFT at its other transform length. A quick one is timed past the budget."""
        leads = self._best_by_family.get(self._family(key)) == self._best
        return leads and self._best < LONG_TRIAL_SECONDS and self._admitted[key].notes == {Note.FFT}

    def _behind_own_kernels(self, admitted: dict[str, Candidate], compiling: Collection[str]) -> list[str]:
        """The costly candidates that wait until our own kernels have shown whether their estimates are right."""
        own = min((self._expected(key) for key in compiling if compiles_quickly(admitted[key])), default=math.inf)
        ready = (key for key, each in admitted.items() if not each.compiles)
        return [key for key in ready if is_losing_fft(admitted[key], own) or is_hopeless(self._expected(key), own)]

    def _is_quick_rival(self, key: str) -> bool:
        """Whether this is a kernel of our own that may win. Its trial is short, so it runs past the budget."""
        is_quick = compiles_quickly(self._admitted[key]) and self._expected(key) < LONG_TRIAL_SECONDS
        return is_quick and not is_losing_own_kernel(self._admitted[key], self._best)

    def _start_compiling(
        self, admitted: dict[str, Candidate], compiling: dict[Future[None], str], best: float, ready: float
    ) -> None:
        for key, candidate in admitted.items():
            is_new = candidate.compiles and key not in compiling.values()
            is_likely = self._is_worth_compiling(key, best, ready) and not is_hopeless(self._expected(key), best)
            if is_new and is_likely and self._budget.allows():
                compiling[self._precompile(self._problem, candidate.recipe)] = key

    def _is_worth_compiling(self, key: str, best: float, ready: float) -> bool:
        """`ready` is the best time among the candidates that need no compiler."""
        candidate = self._admitted[key]
        repays = not (self._is_layer and candidate.compiles) or may_repay_compiling(candidate, ready)
        return repays and not is_losing_own_kernel(candidate, best)

    def _try_listed(self, keys: list[str], share: float) -> Generator[None, None, list[str]]:
        """Times the candidates. Returns, untimed, those whose probe predicts a long trial."""
        postponed = []
        for key in self._likeliest_first(keys):
            if not is_losing_fft(self._admitted[key], self._best) and (
                self._is_worth_a_trial(key, share)
                or self._is_promising_untried_family(key)
                or self._is_other_length_of_best_fft(key)
            ):
                yield from self._run_probes(key)
                if self._extrapolated.get(key, 0.0) > LONG_TRIAL_SECONDS:
                    postponed.append(key)
                else:
                    yield from self._first_trial(key)
        return sorted(postponed, key=self._expected)

    def _try_postponed(self, keys: list[str], untried: Collection[str]) -> Generator[None, None, list[str]]:
        """Times postponed candidates. Returns those that still wait for a far faster, untried one."""
        waiting = []
        for key in keys:
            if any(is_hopeless(self._expected(key), self._expected(other)) for other in untried):
                waiting.append(key)
            elif self._is_worth_a_trial(key, _VARIATIONS_SHARE) or may_win_by_far(self._expected(key), self._best):
                yield from self._first_trial(key)
        return waiting

    def _likeliest_first(self, keys: list[str]) -> Iterator[str]:
        """The first of every family, then a few more of each, and then the rest of those that have done best."""
        families: dict[Family, list[str]] = {}
        for key in keys:
            families.setdefault(self._family(key), []).append(key)
        opening = [
            key for rank in range(_OPENING_TRIALS) for each in families.values() for key in each[rank : rank + 1]
        ]
        yield from opening
        best = {
            resident: min((self._seconds(key, resident) for key in opening), default=0) for resident in (False, True)
        }

        def lag(family: list[str]) -> float:
            times = (
                (self._seconds(key, resident), best[resident]) for key in family[:_OPENING_TRIALS] for resident in best
            )
            return min(1.0 if own == shortest else own / shortest for own, shortest in times)

        # A family that is twice as slow gets an eighth as many trials.
        turns = {key: rank * lag(family) ** 3 for family in families.values() for rank, key in enumerate(family, 1)}
        yield from sorted((key for key in keys if key not in opening), key=turns.__getitem__)

    def _is_worth_a_trial(self, key: str, share: float) -> bool:
        """A trial cannot be interrupted, so one that is hopeless or would overrun the budget must not begin."""
        seconds, fastest = self._expected(key), next(iter(self.fastest_first()), None)
        if is_hopeless(seconds, self._best):
            return False
        if fastest and key not in self._extrapolated and (known := self._admitted[fastest].estimate):
            # Estimates are scaled by how far the fastest one's was off.
            seconds *= self._best / known
        return self._budget.allows(seconds, share)

    def _run_probes(self, key: str) -> Steps:
        """Times growing parts of the problem first: kernels with equal estimates can differ 10,000-fold."""
        probes = probes_of(self._problem, self._admitted[key].worst_case)
        for (probe, scale), (_, next_scale) in itertools.pairwise([*probes, (self._problem, 1.0)]):
            yield from self._budget.pause()
            seconds = self._time_probe(key, probe, scale / next_scale)
            if seconds is None:
                continue
            # A tiny probe leaves most of a device idle, so it counts only if even the next would outlast the best.
            if next_scale == 1 or seconds * scale / next_scale > max(LONG_TRIAL_SECONDS, self._best):
                self._extrapolated[key] = seconds * scale
                return

    def _time_probe(self, key: str, probe: Problem, scale: float) -> float | None:
        started, seconds = self._budget.spent, None
        if not self._candidates.trials[key].rejection:
            with self._candidates.rejecting_on_failure(key):
                if plan := self._candidates.plan_for_probe(key, probe):
                    seconds = self._harness.time(plan)
                    if seconds - self._harness.stalled_seconds < LONG_TRIAL_SECONDS < seconds * scale:
                        # The first run may have loaded the kernel.
                        seconds = min(seconds, self._harness.time(plan))
        self._exclude_loading_time(started, seconds or 0.0)
        return seconds

    def _first_trial(self, key: str) -> Steps:
        if self._candidates.trials[key].rejection:
            return
        yield from self._budget.pause()
        started = self._budget.spent
        with self._candidates.rejecting_on_failure(key):
            if plan := self._candidates.plan(key):
                self._time_both_modes(key, plan)
        self._exclude_loading_time(started, self._candidates.trials[key].seconds or 0.0)

    def _exclude_loading_time(self, started: float, run_seconds: float) -> None:
        self._budget.exclude(self._budget.spent - started - _RUNS_PER_TRIAL * run_seconds - _USUAL_TRIAL_SECONDS)

    def _time_both_modes(self, key: str, plan: Plan) -> None:
        family = self._family(key)
        best = self._best_by_family.get(family, math.inf)
        seconds = self._harness.time(plan)
        if seconds - self._harness.stalled_seconds < min(_SLOW_RUN_SECONDS, _CLOSE_RATIO * best + _USUAL_TRIAL_SECONDS):
            seconds = min(seconds, self._harness.time(plan))
        if seconds < min(_MIN_TIMING_SECONDS, 2 * _CLOSE_RATIO * best):
            seconds = min(seconds, self._harness.time(plan, _runs_for(seconds)))
        self._best_by_family[family] = min(best, seconds)
        self._candidates.record(key, seconds=seconds)
        if seconds <= _PROMISING_RATIO * best:
            if own := self._candidates.resident_problem(key):
                self._resident_problems[key] = own
                # The first of the two runs may load a kernel.
                seconds = min(self._time(key, resident=True) for _ in range(2))
            self._candidates.record(key, resident_seconds=seconds)

    def _try_variations(self, admitted: dict[str, Candidate]) -> Steps:
        """Hill-climbs from the fastest candidates, and keeps only the variations that gain."""
        leaders = [key for key in self.fastest_on_resident_tensors() or self.fastest_first() if key in admitted]
        limit = _CLOSE_RATIO * min((self._seconds(key, resident=True) for key in leaders), default=0)
        leaders = [
            key for key in leaders if self._seconds(key, resident=True) <= limit and not compiles_quickly(admitted[key])
        ]
        varied = leaders[:_VARIED_LEADERS]
        if self._is_layer and leaders:
            # A shortlist has one setting of most kinds, so a family that is close may win at another.
            close = _PROMISING_RATIO * self._seconds(leaders[0], resident=True)
            families = {self._family(key): key for key in reversed(leaders) if self._seconds(key, True) <= close}
            varied = list(
                dict.fromkeys(varied + [key for key in leaders if key in families.values()][:_VARIED_FAMILIES])
            )
        losers: list[str] = []
        for leader in varied:
            for _ in range(_VARIATION_ROUNDS):
                start = leader
                for key in self._variations(start):
                    if self._budget.allows(share=_VARIATIONS_SHARE):
                        yield from self._run_probes(key)
                        if not is_hopeless(self._extrapolated.get(key, 0.0), self._best):
                            yield from self._first_trial(key)
                    if self._seconds(key, resident=True) < _IMPROVEMENT_RATIO * self._seconds(leader, resident=True):
                        leader = key
                    else:
                        losers.append(key)
                if leader == start:
                    break
        for key in losers:
            del self._candidates.trials[key]

    def _variations(self, key: str) -> list[str]:
        if self._budget.allows(share=_VARIATIONS_SHARE):
            with suppress(EngineError):
                near = recipes.variations(self._engine, self._problem, self._candidates.trials[key].recipe)
                admitted = {new: candidate for candidate in near if (new := self._candidates.admit(candidate))}
                self._admitted |= admitted
                return list(admitted)
        return []

    def _try_compiled(self, compiling: dict[Future[None], str], only_quick: bool = False) -> Steps:
        awaited = {each for each, key in compiling.items() if compiles_quickly(self._admitted[key]) or not only_quick}
        while any(self._expected(compiling[each]) <= FAR_SLOWER * self._best for each in awaited):
            with self._budget.waiting():
                ready, _ = wait(awaited, _COMPILER_POLL_SECONDS, FIRST_COMPLETED)
            # A candidate that has finished compiling is worth going over the budget for.
            if not self._budget.allows(share=_OVERRUN_SHARE if ready else _COMPILED_SHARE):
                ready = {each for each in ready if self._is_quick_rival(compiling[each])}
                if not ready:
                    return
            yield from self._budget.pause()
            if ready:
                future = next(each for each in compiling if each in ready)
                key = compiling.pop(future)
                awaited.remove(future)
                with self._candidates.rejecting_on_failure(key):
                    future.result()
                    if not is_hopeless(self._expected(key), self._best):
                        yield from self._first_trial(key)

    def _run_finals(self, ranked: list[str], resident: bool) -> Steps:
        """Times the close rivals in shuffled rounds, so that a drifting clock rate favours none."""
        first_times = {key: self._seconds(key, resident) for key in ranked[:_FINALISTS]}
        times = {key: [t] for key, t in first_times.items() if t <= _CLOSE_RATIO * min(first_times.values())}
        for _ in range(_FINAL_ROUNDS if len(times) > 1 else 0):
            round_seconds = sum(each[0] for each in times.values())
            if round_seconds > _USUAL_TRIAL_SECONDS and not self._budget.allows(round_seconds):
                break
            for key in random.sample(list(times), len(times)):
                yield from self._budget.pause()
                with self._candidates.rejecting_on_failure(key):
                    times[key].append(self._time(key, resident))
                    self._record_time(key, resident, statistics.median(times[key]))

    def _record_time(self, key: str, resident: bool, seconds: float) -> None:
        modes_agree = key not in self._resident_problems and self._candidates.trials[key].resident_seconds is not None
        if resident or modes_agree:
            self._candidates.record(key, resident_seconds=seconds)
        if not resident or modes_agree:
            self._candidates.record(key, seconds=seconds)

    def _time(self, key: str, resident: bool) -> float:
        problem = self._resident_problems.get(key, self._problem) if resident else self._problem
        runs = _runs_for(min(self._seconds(key, resident), self._seconds(key, resident=False)))
        return self._harness.time(self._candidates.built(key, problem), runs, filter_once=resident)

    def _seconds(self, key: str, resident: bool) -> float:
        trial = self._candidates.trials[key]
        return (None if trial.rejection else trial.resident_seconds if resident else trial.seconds) or math.inf

    def _layout_penalty(self, key: str) -> float:
        problem = self._resident_problems.get(key, self._problem)
        unusual = isinstance(problem, Convolution) and problem.data_storage is not self._engine.traits.preferred_storage
        return _UNUSUAL_LAYOUT_PENALTY if unusual else 1.0


def _runs_for(estimate: float) -> int:
    return min(int(_MIN_TIMING_SECONDS / max(estimate, 1e-6)) + 1, _MAX_RUNS_PER_TIMING)
