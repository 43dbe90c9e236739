"""Filters, times, checks and chooses, for every engine.

A search is a generator that pauses between trials, so that its thread can serve other requests meanwhile.
"""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace

from convserve.server.algo_cache import Entry, Trial
from convserve.server.engines.base import Candidate, Engine
from convserve.server.engines.rewrites import recipes
from convserve.server.faults.guard import BARRED, Dossiers
from convserve.server.memory.pool import DeviceMemory
from convserve.server.signature import Signature
from convserve.server.tuning.budget import Budget
from convserve.server.tuning.candidates import Roster
from convserve.server.tuning.harness import Bench
from convserve.server.tuning.strategy import Race

_LAST_SEARCH_SECONDS = 60.0


class Tuner:
    def __init__(
        self,
        engine: Engine,
        memory: DeviceMemory,
        dossiers: Dossiers,
        budget_seconds: float,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._engine = engine
        self._memory = memory
        self._dossiers = dossiers
        self._budget_seconds = budget_seconds
        self._clock = clock

    def search(
        self, signature: Signature, found_earlier: Sequence[Candidate] = (), last: bool = False
    ) -> Generator[None, None, Entry]:
        """`found_earlier` are variations that another search of this problem reached, which a pin may name.

        The `last` search follows one that ran out of time. It has more, and its result is final.
        """
        seconds = max(self._budget_seconds, _LAST_SEARCH_SECONDS) if last else self._budget_seconds
        with self._contest(signature, seconds) as contest:
            yield from contest.prepare()
            for tier in recipes.candidate_tiers(self._engine, signature.problem, signature.workspace_limit):
                if winner := (yield from contest.run_tier([*tier, *found_earlier], last)):
                    return contest.roster.entry(winner)
            raise contest.roster.refusal()

    def audit(self, signature: Signature, entry: Entry) -> Generator[None, None, Entry]:
        """Checks the candidates that were timed but lost, so that each can be reported with its error."""
        with self._contest(signature, float("inf")) as contest:
            yield from contest.prepare()
            contest.roster.trials = {trial.algorithm_id: trial for trial in entry.trials}
            for trial in filter(needs_audit, entry.trials):
                if self._dossiers.of(signature.problem).bars(trial.algorithm_id):
                    contest.roster.record(trial.algorithm_id, rejection=BARRED)
                else:
                    yield from contest.check(trial.algorithm_id)
            audited = contest.roster.entry(entry.chosen.algorithm_id)
            return replace(audited, lasting=audited.lasting and entry.lasting)

    @contextmanager
    def _contest(self, signature: Signature, seconds: float) -> Iterator["_Contest"]:
        budget = Budget(seconds, self._clock)
        roster = Roster(self._engine, signature, self._dossiers.of(signature.problem))
        with closing(roster), Bench(self._engine, self._memory, signature) as bench:
            yield _Contest(self._engine, bench, roster, signature, budget)


def needs_audit(trial: Trial) -> bool:
    return trial.rejection is None and trial.error is None


class _Contest:
    def __init__(self, engine: Engine, bench: Bench, roster: Roster, signature: Signature, budget: Budget) -> None:
        self.roster = roster
        self._bench = bench
        self._signature = signature
        self._budget = budget
        self._race = Race(engine, bench, roster, signature.problem, budget)

    def prepare(self) -> Generator[None, None, None]:
        for _ in self._bench.compute_reference():
            yield from self._budget.pause()

    def run_tier(self, candidates: Sequence[Candidate], last: bool) -> Generator[None, None, str | None]:
        roster, timed = self.roster, self._signature.timed
        admitted = {key: candidate for candidate in candidates if (key := roster.admit(candidate))}
        if timed:
            yield from self._race.run(admitted)
        # Past the budget, untimed candidates are tried only until one passes.
        untimed = [key for key in admitted if roster.trials[key].seconds is None]
        winner = yield from self._first_to_pass([*self._race.fastest_first(), *untimed])
        if winner is None:
            return None
        for key in untimed:
            if needs_audit(roster.trials[key]):
                reason = self._race.why_untimed(key, last) if timed else "not tried: an earlier one passed"
                roster.record(key, rejection=reason)
        if resident := (yield from self._first_to_pass(self._race.fastest_on_resident_tensors())):
            roster.record(resident, chosen_for_resident=True)
        return winner

    def check(self, key: str) -> Generator[None, None, bool]:
        roster = self.roster
        yield from self._budget.pause()
        with roster.rejecting_on_failure(key):
            if plan := roster.plan(key):
                verdict = self._bench.check(plan, roster.trials[key].notes)
                roster.record(key, error=verdict.error, rejection=verdict.failure)
                if self._signature.timed and roster.trials[key].passed and roster.trials[key].seconds is None:
                    roster.record(key, seconds=self._bench.time(plan))
        return roster.trials[key].passed

    def _first_to_pass(self, keys: Sequence[str]) -> Generator[None, None, str | None]:
        for key in keys:
            trial = self.roster.trials[key]
            if needs_audit(trial) and (yield from self.check(key)):
                yield from self._check_on_resident_tensors(key)
            if self.roster.trials[key].passed:
                return key
        return None

    def _check_on_resident_tensors(self, key: str) -> Generator[None, None, None]:
        if own := self.roster.resident_problem(key):
            yield from self._budget.pause()
            with self.roster.rejecting_on_failure(key):
                failure = self._bench.misconduct_on_resident_tensors(self.roster.built(key, own))
                self.roster.record(key, rejection=failure)
