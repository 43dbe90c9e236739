"""Filters, times, checks and chooses, for every engine.

A search is a generator that pauses between trials, so that its thread can serve other requests meanwhile.
"""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace

from convserve.server.algo_cache import Trial, TuningResult
from convserve.server.engines.base import Candidate
from convserve.server.engines.engine import Engine
from convserve.server.engines.rewrites import recipes
from convserve.server.faults.guard import BARRED, FaultGuards
from convserve.server.memory.pool import MemoryPool
from convserve.server.signature import Signature
from convserve.server.tuning.budget import TimeBudget
from convserve.server.tuning.candidates import CandidateSet
from convserve.server.tuning.harness import Harness
from convserve.server.tuning.lookahead import Lookahead
from convserve.server.tuning.strategy import SearchStrategy

_LAST_SEARCH_SECONDS = 60.0
# The layers of a program share the compilers, so each may wait for this many budgets beyond its own.
_LAYER_WAITING_BUDGETS = 3


class Tuner:
    def __init__(
        self,
        engine: Engine,
        memory: MemoryPool,
        guards: FaultGuards,
        budget_seconds: float,
        clock: Callable[[], float] = time.perf_counter,
        uses_graphs: bool = False,
    ) -> None:
        self._uses_graphs = uses_graphs
        self._engine = engine
        self._memory = memory
        self._guards = guards
        self._budget_seconds = budget_seconds
        self._clock = clock
        self.lookahead = Lookahead(engine, guards)

    def search(
        self, signature: Signature, found_earlier: Sequence[Candidate] = (), last: bool = False, is_layer: bool = False
    ) -> Generator[None, None, TuningResult]:
        """Finds the best algorithm for the signature.

        `found_earlier` are variations that another search of this problem reached, which a pin may name. A `last`
        search follows one that ran out of time: it gets a larger budget, and its result is final. A layer of a program
        is one of many, so its search begins with a shortlist, and ends there if one of those passes.
        """
        seconds = max(self._budget_seconds, _LAST_SEARCH_SECONDS) if last else self._budget_seconds
        shortlist = (yield from self.lookahead.shortlist(signature)) if is_layer else []
        with self._start(signature, seconds, _LAYER_WAITING_BUDGETS * seconds if is_layer else 0) as run:
            yield from run.prepare()
            if winner := (yield from run.run_tier(shortlist, last, is_layer=True)):
                return run.candidates.entry(winner)
            limit, splits_tf32 = signature.workspace_limit, signature.wants_split_tf32
            for tier in recipes.candidate_tiers(
                self._engine, signature.problem, limit, splits_tf32, bool(signature.pin)
            ):
                if winner := (yield from run.run_tier([*tier, *found_earlier], last)):
                    return run.candidates.entry(winner)
            raise run.candidates.error()

    def audit(self, signature: Signature, entry: TuningResult) -> Generator[None, None, TuningResult]:
        """Checks the candidates that were timed but lost, so that each can be reported with its error."""
        with self._start(signature, float("inf")) as run:
            yield from run.prepare()
            run.candidates.trials = {trial.algorithm_id: trial for trial in entry.trials}
            for trial in filter(needs_audit, entry.trials):
                if self._guards.of(signature.problem).bars(trial.algorithm_id):
                    run.candidates.record(trial.algorithm_id, rejection=BARRED)
                else:
                    yield from run.check(trial.algorithm_id)
            audited = run.candidates.entry(entry.chosen.algorithm_id)
            return replace(audited, persistent=audited.persistent and entry.persistent)

    @contextmanager
    def _start(self, signature: Signature, seconds: float, waiting_seconds: float = 0.0) -> Iterator["_TuningRun"]:
        budget = TimeBudget(seconds, self._clock, waiting_seconds)
        candidates = CandidateSet(self._engine, signature, self._guards.of(signature.problem))
        with closing(candidates), Harness(self._engine.device, self._memory, signature, self._uses_graphs) as harness:
            yield _TuningRun(self._engine, harness, candidates, signature, budget, self.lookahead)


def needs_audit(trial: Trial) -> bool:
    return trial.rejection is None and trial.error is None


class _TuningRun:
    def __init__(
        self,
        engine: Engine,
        harness: Harness,
        candidates: CandidateSet,
        signature: Signature,
        budget: TimeBudget,
        lookahead: Lookahead,
    ) -> None:
        self.candidates = candidates
        self._harness = harness
        self._signature = signature
        self._budget = budget
        self._similar = lookahead.similar
        self._strategy = SearchStrategy(engine, harness, candidates, signature.problem, budget, lookahead.precompile)

    def prepare(self) -> Generator[None, None, None]:
        for _ in self._harness.compute_reference():
            yield from self._budget.pause()

    def run_tier(
        self, tier: Sequence[Candidate], last: bool, is_layer: bool = False
    ) -> Generator[None, None, str | None]:
        """A layer's shortlist is timed even for a first choice, though not varied."""
        if not tier:
            return None
        candidates, timed = self.candidates, self._signature.timed
        admitted = {key: candidate for candidate in tier if (key := candidates.admit(candidate))}
        if timed or (is_layer and len(admitted) > 1):
            yield from self._strategy.run(admitted, with_variations=timed, is_layer=is_layer)
        # Past the budget, untimed candidates are tried only until one passes.
        untimed = [key for key in admitted if candidates.trials[key].seconds is None]
        winner = yield from self._first_to_pass([*self._strategy.fastest_first(), *untimed])
        if winner is None:
            return None
        if timed:
            self._similar.add(self._signature, candidates.trials.values())
        for key in untimed:
            if needs_audit(candidates.trials[key]):
                reason = self._strategy.why_untimed(key, last) if timed else "not tried: an earlier one passed"
                candidates.record(key, rejection=reason)
        if resident := (yield from self._first_to_pass(self._strategy.fastest_on_resident_tensors())):
            candidates.record(resident, chosen_for_resident=True)
        return winner

    def check(self, key: str) -> Generator[None, None, bool]:
        candidates = self.candidates
        yield from self._budget.pause()
        with candidates.rejecting_on_failure(key):
            if plan := candidates.plan(key):
                result = self._harness.check(plan, candidates.trials[key].notes)
                candidates.record(key, error=result.error, rejection=result.failure)
                if self._signature.timed and candidates.trials[key].passed and candidates.trials[key].seconds is None:
                    candidates.record(key, seconds=self._harness.time(plan))
        return candidates.trials[key].passed

    def _first_to_pass(self, keys: Sequence[str]) -> Generator[None, None, str | None]:
        for key in keys:
            trial = self.candidates.trials[key]
            if needs_audit(trial) and (yield from self.check(key)):
                yield from self._check_on_resident_tensors(key)
            if self.candidates.trials[key].passed:
                return key
        return None

    def _check_on_resident_tensors(self, key: str) -> Generator[None, None, None]:
        if own := self.candidates.resident_problem(key):
            yield from self._budget.pause()
            with self.candidates.rejecting_on_failure(key):
                failure = self._harness.memory_errors_on_resident_tensors(self.candidates.built(key, own))
                self.candidates.record(key, rejection=failure)
