"""The candidates of one signature: which the policy admits, their built plans, and what is known of each."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from convserve.core.errors import InvalidArgumentError, NoAlgorithmError, TooLargeError
from convserve.core.options import Precision
from convserve.core.problem import Problem
from convserve.core.units import format_bytes
from convserve.server.algo_cache import Trial, TuningResult
from convserve.server.common.errors import DeviceFullError
from convserve.server.engines.base import Candidate, EngineError, Note, OutOfMemoryError, Plan, TwoStagePlan
from convserve.server.engines.engine import Engine
from convserve.server.engines.rewrites import recipes
from convserve.server.faults.guard import FaultGuard
from convserve.server.signature import Signature

_NEVER = {Note.DOWN_CONVERTS}
_ROUNDING = {Note.TF32, Note.REDUCED_PRECISION}
_FORBIDDEN_NOTES = {
    Precision.FAST: _NEVER,
    Precision.FULL: _NEVER | _ROUNDING | {Note.SPREADS_NAN},
    Precision.DIRECT: _NEVER | _ROUNDING | {Note.FFT, Note.SPREADS_NAN, Note.WINOGRAD, Note.ZERO_TAPS, Note.SPLIT_TF32},
}


class CandidateSet:
    """Candidates are keyed by their algorithm id."""

    def __init__(self, engine: Engine, signature: Signature, guard: FaultGuard) -> None:
        self._guard = guard
        self._engine = engine
        self._signature = signature
        self._plans: dict[tuple[str, Problem], Plan] = {}
        self._short_of_memory = False
        self.trials: dict[str, Trial] = {}

    def admit(self, candidate: Candidate) -> str | None:
        """Records the candidate, and returns its id if it is new and the policy allows it."""
        key = recipes.algorithm_id(candidate.recipe)
        if key in self.trials or self._signature.pin not in (None, key):
            return None
        notes = tuple(sorted(map(str, candidate.notes)))
        rejection = rejection_of(candidate, self._signature, self._guard, key)
        self.trials[key] = Trial(key, candidate.name, candidate.recipe, notes, rejection=rejection)
        return None if rejection else key

    def record(self, key: str, **findings: Any) -> None:
        self.trials[key] = replace(self.trials[key], **findings)

    def plan(self, key: str) -> Plan | None:
        """The plan for the problem as it was asked. None if it needs more workspace than is allowed."""
        plan, limit = self.built(key, self._signature.problem), self._signature.workspace_limit
        self.record(key, workspace_bytes=plan.workspace_bytes)
        if plan.workspace_bytes <= limit:
            return plan
        needed = format_bytes(plan.workspace_bytes)
        self.record(key, rejection=f"needs {needed} of workspace, and workspace_limit is {format_bytes(limit)}")
        return None

    def plan_for_probe(self, key: str, probe: Problem) -> Plan | None:
        """None if the candidate cannot solve this part of the problem, which says nothing about the whole."""
        try:
            plan = self.built(key, probe)
        except EngineError:
            return None
        return plan if plan.workspace_bytes <= self._signature.workspace_limit else None

    def resident_problem(self, key: str) -> Problem | None:
        """The problem that the candidate solves on resident tensors. None if the work is the same there."""
        asked = self._signature.problem
        plan, own = self.built(key, asked), recipes.in_own_layout(asked, self.trials[key].recipe)
        return own if own != asked or (isinstance(plan, TwoStagePlan) and plan.filter_bytes) else None

    def built(self, key: str, problem: Problem) -> Plan:
        if (key, problem) not in self._plans:
            self._plans[key, problem] = recipes.build(self._engine, problem, self.trials[key].recipe)
        return self._plans[key, problem]

    @contextmanager
    def rejecting_on_failure(self, key: str) -> Iterator[None]:
        """Wraps all that builds or runs a candidate. The code inside must end by waiting for the device."""
        self._guard.begin(key, is_trial=True)
        try:
            yield
        except (EngineError, TooLargeError) as error:
            # Raises in turn if the failure has left the device unusable.
            self._engine.device.synchronize()
            if isinstance(error, OutOfMemoryError | TooLargeError):
                # A shortage is temporary, and must not decide a choice that is promised to be the same everywhere.
                if self._signature.pin or self._signature.deterministic:
                    raise DeviceFullError(str(error)) from error
                self._short_of_memory = True
            self.record(key, rejection=str(error)[:200])
        self._guard.begin()

    def entry(self, winner: str) -> TuningResult:
        def place(trial: Trial) -> tuple[bool, bool, float]:
            return trial.algorithm_id != winner, trial.rejection is not None, trial.seconds or float("inf")

        # Nothing builds a rejected recipe again, and together they are most of an entry's size.
        trials = (replace(trial, recipe={}) if trial.rejection else trial for trial in self.trials.values())
        return TuningResult(tuple(sorted(trials, key=place)), persistent=not self._short_of_memory)

    def error(self) -> Exception:
        """The error that tells a client why no candidate passed."""
        signature, pin = self._signature, self._signature.pin
        if pin is not None:
            why = self.trials[pin].rejection if pin in self.trials else "the engine does not list it; see tune()"
            return InvalidArgumentError(f"algo {pin!r} does not fit {signature.problem}: {why}")
        if self._short_of_memory:
            return DeviceFullError(f"the device has too little free memory for any algorithm of {signature.problem}")
        limit = signature.workspace_limit
        needs = [trial.workspace_bytes for trial in self.trials.values() if (trial.workspace_bytes or 0) > limit]
        causes = Counter(trial.rejection for trial in self.trials.values() if (trial.workspace_bytes or 0) <= limit)
        reasons = [f"{count} rejected: {cause}" for cause, count in causes.most_common(3)]
        if needs:
            reasons.insert(
                0,
                f"workspace_limit is {limit} bytes, and the leanest algorithm needs {min(filter(None, needs))}",
            )
        name = self._engine.info.name
        return NoAlgorithmError(
            f"the {name} engine cannot solve {signature.problem}: {'; '.join(reasons) or 'it lists no algorithm'}"
        )

    def close(self) -> None:
        while self._plans:
            self._plans.popitem()[1].close()


def rejection_of(candidate: Candidate, signature: Signature, guard: FaultGuard, key: str = "") -> str | None:
    """Why the candidate may not even be built. `key` is its algorithm id, if that is at hand."""
    forbidden = _forbidden_by_policy(candidate, signature)
    return forbidden or guard.rejection_reason(key or recipes.algorithm_id(candidate.recipe), candidate)


def _forbidden_by_policy(candidate: Candidate, signature: Signature) -> str | None:
    if signature.deterministic and Note.NONDETERMINISTIC in candidate.notes:
        return "deterministic forbids nondeterministic"
    forbidden = candidate.notes & _FORBIDDEN_NOTES[signature.precision]
    return f"precision {signature.precision} forbids {', '.join(sorted(forbidden))}" if forbidden else None
