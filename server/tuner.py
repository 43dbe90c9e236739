"""Filters, times, checks and chooses, for every engine.

A search is a generator that pauses between trials, so that its thread can serve other requests meanwhile.
"""

import random
import statistics
import time
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from convserve.core.errors import InvalidArgumentError, NoAlgorithmError, TooLargeError
from convserve.core.options import Precision
from convserve.core.units import format_bytes
from convserve.server.algo_cache import Entry, Trial
from convserve.server.bench import Bench
from convserve.server.engines.base import Candidate, Engine, EngineError, Note, OutOfMemoryError, Plan
from convserve.server.engines.rewrites import recipes
from convserve.server.memory import DeviceMemory
from convserve.server.signature import Signature

_NEVER = {Note.DOWN_CONVERTS}
_FORBIDDEN_NOTES = {
    Precision.FAST: _NEVER,
    Precision.FULL: _NEVER | {Note.TF32, Note.REDUCED_PRECISION},
    Precision.DIRECT: _NEVER | {Note.TF32, Note.REDUCED_PRECISION, Note.FFT, Note.WINOGRAD},
}

# Shares of the time budget. First trials stop in time for the finals and the check, and those of
# precompiled kernels stop earlier still when compiled ones are waiting.
_FIRST_TRIALS_SHARE, _PRECOMPILED_SHARE = 0.8, 0.5
_FINALISTS, _FINAL_ROUNDS, _CLOSE_CALL = 4, 5, 1.5
# A first run this slow owes little to loading the kernel, and is not worth repeating.
_SLOW_RUN_SECONDS = 0.5
_SHORTEST_TIMING_SECONDS = 300e-6
_MOST_RUNS_PER_TIMING = 8


class Tuner:
    def __init__(self, engine: Engine, memory: DeviceMemory, budget_seconds: float) -> None:
        self._engine = engine
        self._memory = memory
        self._budget_seconds = budget_seconds

    def search(self, signature: Signature) -> Generator[None, None, tuple[Entry, Plan]]:
        """Returns the entry, and the chosen plan, which the caller then owns."""
        with self._contest(signature, self._budget_seconds) as contest:
            yield from contest.prepare()
            for tier in recipes.candidate_tiers(self._engine, signature.problem, signature.workspace_limit):
                if winner := (yield from contest.run_tier(tier)):
                    return contest.entry(winner), contest.plans.pop(winner)
            raise contest.refusal()

    def audit(self, signature: Signature, entry: Entry) -> Generator[None, None, Entry]:
        """Checks the candidates that were timed but lost, so that each can be reported with its error."""
        with self._contest(signature, float("inf")) as contest:
            yield from contest.prepare()
            contest.trials = {trial.algorithm_id: trial for trial in entry.trials}
            for trial in entry.trials:
                if needs_audit(trial):
                    yield from contest.check(trial.algorithm_id)
            audited = contest.entry(entry.chosen.algorithm_id)
            return replace(audited, lasting=audited.lasting and entry.lasting)

    @contextmanager
    def _contest(self, signature: Signature, budget_seconds: float) -> Iterator["_Contest"]:
        started = time.perf_counter()
        with Bench(self._engine, self._memory, signature) as bench:
            contest = _Contest(self._engine, bench, signature, budget_seconds, started)
            try:
                yield contest
            finally:
                for plan in contest.plans.values():
                    plan.close()


def needs_audit(trial: Trial) -> bool:
    return trial.rejection is None and trial.error is None


class _Contest:
    """The candidates of one signature, by algorithm id."""

    def __init__(self, engine: Engine, bench: Bench, signature: Signature, budget: float, started: float) -> None:
        self._engine = engine
        self._bench = bench
        self._signature = signature
        self._budget = budget
        # Moves forward by the length of each pause, which the budget does not pay for.
        self._started = started
        self._short_of_memory = False
        self.trials: dict[str, Trial] = {}
        self.plans: dict[str, Plan] = {}

    def prepare(self) -> Generator[None, None, None]:
        for _ in self._bench.compute_reference():
            yield from self._pause()

    def run_tier(self, candidates: Sequence[Candidate]) -> Generator[None, None, str | None]:
        admitted = {key: candidate for candidate in candidates if (key := self._admit(candidate))}
        if self._signature.timed:
            yield from self._time_within_budget(admitted)
            yield from self._run_finals()
        # Past the budget, untimed candidates are tried only until one passes.
        untimed = [key for key in admitted if self.trials[key].seconds is None]
        for key in (*self._fastest_first(), *untimed):
            if self.trials[key].rejection is None and (yield from self.check(key)):
                reason = "the tuning time would run out" if self._signature.timed else "an earlier one passed"
                for other in untimed:
                    if needs_audit(self.trials[other]):
                        self._record(other, rejection=f"not tried: {reason}")
                return key
        return None

    def check(self, key: str) -> Generator[None, None, bool]:
        yield from self._pause()
        with self._rejecting_on_failure(key):
            if plan := self._plan(key):
                verdict = self._bench.check(plan)
                self._record(key, error=verdict.error, rejection=verdict.failure)
                if self._signature.timed and self.trials[key].passed and self.trials[key].seconds is None:
                    self._record(key, seconds=self._bench.time(plan))
        return self.trials[key].passed

    def entry(self, winner: str) -> Entry:
        def place(trial: Trial) -> tuple[bool, bool, float]:
            return trial.algorithm_id != winner, trial.rejection is not None, trial.seconds or float("inf")

        # Nothing builds a rejected recipe again, and together they are most of an entry's size.
        trials = (replace(trial, recipe={}) if trial.rejection else trial for trial in self.trials.values())
        return Entry(tuple(sorted(trials, key=place)), lasting=not self._short_of_memory)

    def refusal(self) -> Exception:
        signature, pin = self._signature, self._signature.pin
        if pin is not None:
            why = self.trials[pin].rejection if pin in self.trials else "the engine does not list it; see tune()"
            return InvalidArgumentError(f"algo {pin!r} does not fit {signature.problem}: {why}")
        if self._short_of_memory:
            return TooLargeError(f"the device has too little free memory for any algorithm of {signature.problem}")
        limit = signature.workspace_limit
        needs = [trial.workspace_bytes for trial in self.trials.values() if (trial.workspace_bytes or 0) > limit]
        causes = Counter(trial.rejection for trial in self.trials.values() if (trial.workspace_bytes or 0) <= limit)
        reasons = [f"{count} rejected: {cause}" for cause, count in causes.most_common(3)]
        if needs:
            reasons.insert(
                0,
                f"workspace_limit is {limit} bytes, and the leanest algorithm needs {min(filter(None, needs))}",
            )
        name = self._engine.identity.name
        return NoAlgorithmError(
            f"the {name} engine cannot solve {signature.problem}: {'; '.join(reasons) or 'it lists no algorithm'}"
        )

    def _admit(self, candidate: Candidate) -> str | None:
        """Records the candidate, and returns its id if the policy allows it."""
        key = recipes.algorithm_id(candidate.recipe)
        if key in self.trials or self._signature.pin not in (None, key):
            return None
        notes = tuple(sorted(map(str, candidate.notes)))
        rejection = _forbidden_by_policy(candidate, self._signature)
        self.trials[key] = Trial(key, candidate.name, candidate.recipe, notes, rejection=rejection)
        return None if rejection else key

    def _time_within_budget(self, admitted: dict[str, Candidate]) -> Generator[None, None, None]:
        compiled_wait = any(candidate.compiles for candidate in admitted.values())
        for key, candidate in admitted.items():
            share = _PRECOMPILED_SHARE if compiled_wait and not candidate.compiles else _FIRST_TRIALS_SHARE
            if self._spent() + self._expected_seconds(candidate, admitted) >= share * self._budget:
                continue
            yield from self._pause()
            with self._rejecting_on_failure(key):
                if plan := self._plan(key):
                    seconds = self._bench.time(plan)
                    if seconds < _SLOW_RUN_SECONDS:
                        seconds = self._bench.time(plan)
                    if seconds < _SHORTEST_TIMING_SECONDS:
                        seconds = min(seconds, self._time_again(plan, seconds))
                    self._record(key, seconds=seconds)

    def _expected_seconds(self, candidate: Candidate, admitted: dict[str, Candidate]) -> float:
        """Judged from the fastest so far. A trial cannot be interrupted, so one that would overrun must not begin."""
        fastest = next(iter(self._fastest_first()), "") if candidate.cost else ""
        if fastest not in admitted or not (candidate.cost and (known_cost := admitted[fastest].cost)):
            return 0.0
        return (self.trials[fastest].seconds or 0.0) * candidate.cost / known_cost

    def _run_finals(self) -> Generator[None, None, None]:
        """Times the close rivals in shuffled rounds, so that a drifting clock rate favours none."""
        first_times = {key: self.trials[key].seconds or 0.0 for key in self._fastest_first()[:_FINALISTS]}
        times = {key: [t] for key, t in first_times.items() if t <= _CLOSE_CALL * min(first_times.values())}
        for _ in range(_FINAL_ROUNDS if len(times) > 1 else 0):
            if self._spent() + sum(each[0] for each in times.values()) > self._budget:
                break
            for key in random.sample(list(times), len(times)):
                yield from self._pause()
                with self._rejecting_on_failure(key):
                    times[key].append(self._time_again(self.plans[key], times[key][0]))
                    self._record(key, seconds=statistics.median(times[key]))

    def _time_again(self, plan: Plan, estimate: float) -> float:
        runs = min(int(_SHORTEST_TIMING_SECONDS / max(estimate, 1e-6)) + 1, _MOST_RUNS_PER_TIMING)
        return self._bench.time(plan, runs)

    def _fastest_first(self) -> list[str]:
        timed = [trial for trial in self.trials.values() if trial.seconds is not None and not trial.rejection]
        return [trial.algorithm_id for trial in sorted(timed, key=lambda trial: trial.seconds or 0.0)]

    def _plan(self, key: str) -> Plan | None:
        """None if it needs more workspace than is allowed."""
        if key not in self.plans:
            self.plans[key] = recipes.build(self._engine, self._signature.problem, self.trials[key].recipe)
        plan, limit = self.plans[key], self._signature.workspace_limit
        self._record(key, workspace_bytes=plan.workspace_bytes)
        if plan.workspace_bytes <= limit:
            return plan
        needed = format_bytes(plan.workspace_bytes)
        self._record(key, rejection=f"needs {needed} of workspace, and workspace_limit is {format_bytes(limit)}")
        return None

    @contextmanager
    def _rejecting_on_failure(self, key: str) -> Iterator[None]:
        try:
            yield
        except (EngineError, TooLargeError) as error:
            # Raises in turn if the failure has left the device unusable.
            self._engine.synchronize()
            if isinstance(error, OutOfMemoryError | TooLargeError):
                # A shortage passes, and must not decide a choice that is promised to be the same everywhere.
                if self._signature.pin or self._signature.deterministic:
                    raise TooLargeError(str(error)) from error
                self._short_of_memory = True
            self._record(key, rejection=str(error)[:200])

    def _record(self, key: str, **findings: object) -> None:
        self.trials[key] = replace(self.trials[key], **findings)  # type: ignore[arg-type]

    def _spent(self) -> float:
        return time.perf_counter() - self._started

    def _pause(self) -> Generator[None, None, None]:
        paused = time.perf_counter()
        yield
        self._started += time.perf_counter() - paused


def _forbidden_by_policy(candidate: Candidate, signature: Signature) -> str | None:
    if signature.deterministic and Note.NONDETERMINISTIC in candidate.notes:
        return "deterministic forbids nondeterministic"
    forbidden = candidate.notes & _FORBIDDEN_NOTES[signature.precision]
    return f"precision {signature.precision} forbids {', '.join(sorted(forbidden))}" if forbidden else None
