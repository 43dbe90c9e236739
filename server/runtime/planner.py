"""From a problem to a built plan: looks in the algorithm cache, and on a miss starts a search."""

import itertools
import logging
import time
from collections import OrderedDict
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple, cast

from convserve.core.conversion import Conversion
from convserve.core.options import Policy, Precision, Tuning
from convserve.core.problem import Problem
from convserve.server.algo_cache import AlgoCache, Trial, TuningResult
from convserve.server.common.errors import DeviceFullError
from convserve.server.engines.base import Candidate, DeviceLostError, Note, OutOfMemoryError, Plan
from convserve.server.engines.engine import Engine
from convserve.server.engines.kernel_cache import KernelCache
from convserve.server.engines.rewrites import recipes
from convserve.server.faults.guard import FaultGuard, FaultGuards
from convserve.server.metrics.registry import DeviceMetrics
from convserve.server.signature import Signature
from convserve.server.tasks import Ranking, Tune
from convserve.server.tuning.queue import Search, SearchQueue
from convserve.server.tuning.tuner import Tuner, needs_audit

_MAX_PLANS = 1024
_LAYERS_AHEAD = 10

log = logging.getLogger(__name__)


class Choice(NamedTuple):
    signature: Signature
    entry: TuningResult
    trial: Trial
    # The problem that the plan solves. For resident tensors, it has the recipe's own layout.
    problem: Problem
    guard: FaultGuard
    cache_hit: bool = True
    tuning_seconds: float = 0.0


class Planner:
    """Its generators yield each search that they must wait for."""

    def __init__(
        self,
        engine: Engine,
        kernels: KernelCache,
        tuner: Tuner,
        cache: AlgoCache,
        guards: FaultGuards,
        metrics: DeviceMetrics,
        workspace_limit: int,
        has_background: bool,
    ) -> None:
        self._engine = engine
        self._fingerprint = engine.info.fingerprint
        self._kernels = kernels
        self._tuner = tuner
        self._cache = cache
        self._guards = guards
        self._metrics = metrics
        self._workspace_limit = workspace_limit
        self._plans: OrderedDict[tuple[Problem | Conversion, str], Plan] = OrderedDict()
        self._signature_and_guard = lru_cache(maxsize=_MAX_PLANS)(self._make_signature_and_guard)
        self.searches = SearchQueue()
        # Raised when a plan is closed, or a cached choice changes.
        self.revision = 0
        # Whether anyone runs the searches that no call waits for.
        self._has_background = has_background

    def choose(
        self, problem: Problem, policy: Policy, resident: bool = False, is_layer: bool = False
    ) -> Generator[Search, None, Choice]:
        signature, guard = self._signature_and_guard(problem, policy)
        guard.check_not_quarantined()
        choice = self._cached(signature, guard, resident)
        if choice is None and signature.timed and policy.tuning is not Tuning.WAIT:
            if policy.tuning is Tuning.BACKGROUND:
                timed = signature
                self.searches.add_background(timed, lambda: self._guarded(timed, self._search(timed)))
            signature = replace(signature, timed=False)
            choice = self._cached(signature, guard, resident)
        if choice is not None:
            self._metrics.cache_hits.add(1)
        else:
            self._metrics.cache_misses.add(1)
            started = time.perf_counter()
            entry = yield from self._await_search(signature, is_layer)
            seconds = time.perf_counter() - started
            choice = _choice(signature, entry, guard, resident)._replace(cache_hit=False, tuning_seconds=seconds)
        if choice.entry.is_final or policy.tuning is Tuning.OFF or is_layer:
            return choice
        if not self._has_background:
            entry = yield from self._await_search(signature, last=True)
            return _choice(signature, entry, guard, resident)._replace(cache_hit=False)
        self.searches.add_background(
            (signature, "last"), lambda: self._guarded(signature, self._search(signature, last=True))
        )
        return choice

    def choose_layers(
        self, problems: Sequence[Problem], policy: Policy, resident: bool, is_final: bool = False
    ) -> Generator[Search | None, None, dict[Problem, Choice]]:
        """For a program's layers, of which it leaves none to be tuned in the background. With `is_final`, it tunes all.

        It also yields None, between steps of its own.
        """
        waits = is_final or policy.tuning is Tuning.WAIT
        policy = replace(policy, tuning=Tuning.WAIT if waits else Tuning.OFF)
        # A deterministic choice must be the one that a single call would get.
        is_layer, missing, chosen = not policy.deterministic, {}, {}
        for problem in problems if is_layer else ():
            timed, _ = self._signature_and_guard(problem, policy)
            if not (self._cache.get(timed) or self._cache.get(wanted := replace(timed, timed=waits))):
                missing[problem] = wanted
            yield None
        for problem in problems:
            if problem in missing:
                yield from self._tuner.lookahead.start_compiling(list(missing.values())[:_LAYERS_AHEAD])
                del missing[problem]
            chosen[problem] = choice = yield from self.choose(problem, policy, resident, is_layer)
            if is_final and not choice.entry.is_final:
                entry = yield from self._await_search(choice.signature, last=True)
                chosen[problem] = _choice(choice.signature, entry, choice.guard, resident)
            yield None
        return chosen

    def rank(self, task: Tune) -> Generator[Search, None, Ranking]:
        if task.problem.is_empty:
            return Ranking((), "", "", cache_hit=False)
        choice = yield from self.choose(task.problem, replace(task.policy, tuning=Tuning.WAIT))
        chosen_ids = (choice.entry.chosen.algorithm_id, choice.entry.chosen_for_resident.algorithm_id)
        if task.chosen_only:
            return Ranking((choice.entry.chosen,), *chosen_ids, choice.cache_hit)
        # A deterministic choice is not timed, but the other candidates' times are reported all the same.
        signature = replace(choice.signature, timed=True)
        entry = choice.entry
        if signature != choice.signature:
            timed = self._cached(signature, choice.guard)
            entry = timed.entry if timed else (yield from self._await_search(signature))
        if any(map(needs_audit, entry.trials)):
            key = (signature, "audit")
            search = self.searches.join(key, lambda: self._guarded(signature, self._audit(signature, entry)), False)
            yield search
            entry = search.result()
        return Ranking(entry.trials, *chosen_ids, choice.cache_hit)

    def last_used(self) -> Iterator[list[Choice]]:
        """For each cached signature, latest first, the choices for arrays and for resident tensors."""
        for signature, entry in self._cache.last_used(self._fingerprint):
            with suppress(LookupError, TypeError, ValueError):
                guard = self._guards.of(signature.problem)
                guard.check_not_quarantined()
                choices = [_choice(signature, entry, guard, resident) for resident in (False, True)]
                yield [choice for choice in choices if not guard.bars(choice.trial.algorithm_id)]

    def plan(self, problem: Problem | Conversion, trial: Trial) -> Plan:
        """Returns a cached plan, which is valid until the next call."""
        key = (problem, trial.algorithm_id)
        plan = self._plans.get(key)
        if plan is None:
            plan = self._plans[key] = self.build(problem, trial)
            if len(self._plans) > _MAX_PLANS:
                self._plans.popitem(last=False)[1].close()
                self.revision += 1
        self._plans.move_to_end(key)
        return plan

    def build(self, problem: Problem | Conversion, trial: Trial) -> Plan:
        """Builds a plan that the caller owns and must close."""
        with self._kernels.persisting():
            if isinstance(problem, Conversion):
                plan = recipes.build_converting(self._engine, problem, trial.recipe)
            else:
                plan = recipes.build(self._engine, problem, trial.recipe)
        self._metrics.plans_built.add(1)
        return plan

    def forget(self, choice: Choice) -> None:
        """Drops the cached choice, so that the next request for its signature tunes again."""
        self._store(choice.signature, None)

    def close(self) -> None:
        self.searches.close()
        while self._plans:
            self._plans.popitem()[1].close()

    def _store(self, signature: Signature, entry: TuningResult | None) -> None:
        self.revision += 1
        if entry is None:
            self._cache.discard(signature)
        else:
            self._cache.put(signature, entry)

    def _make_signature_and_guard(self, problem: Problem, policy: Policy) -> tuple[Signature, FaultGuard]:
        limit = self._workspace_limit
        signature = Signature(
            problem,
            # Integer results are exact.
            Precision.DIRECT if problem.dtype.is_integer else policy.precision,
            policy.deterministic,
            limit if policy.workspace_limit is None else min(policy.workspace_limit, limit),
            self._fingerprint,
            timed=not (policy.deterministic or policy.algo),
            pin=policy.algo,
        )
        return signature, self._guards.of(problem)

    def _cached(self, signature: Signature, guard: FaultGuard, resident: bool = False) -> Choice | None:
        entry = self._cache.get(signature)
        if entry is None:
            return None
        try:
            choice = _choice(signature, entry, guard, resident)
            if guard.bars(choice.trial.algorithm_id):
                self._store(signature, None)
                return None
            guard.begin(choice.trial.algorithm_id)
            self.plan(choice.problem, choice.trial)
        except DeviceLostError:
            raise
        except OutOfMemoryError as error:
            raise DeviceFullError(f"the device has too little free memory to build a plan: {error}") from error
        except Exception as error:
            log.warning("the cached algorithm for %s cannot be rebuilt: %r", signature.problem, error)
            self._store(signature, None)
            return None
        return choice

    def _await_search(
        self, signature: Signature, is_layer: bool = False, last: bool = False
    ) -> Generator[Search, None, TuningResult]:
        key, quick = (signature, "last") if last else signature, not signature.timed
        search = self.searches.join(
            key, lambda: self._guarded(signature, self._search(signature, last, is_layer)), quick
        )
        yield search
        return search.result()

    def _guarded(
        self, signature: Signature, steps: Generator[None, None, TuningResult]
    ) -> Generator[None, None, TuningResult]:
        """Marks each step of a search as this problem's, since other tasks run between the steps."""
        guard = self._guards.of(signature.problem)
        with closing(steps):
            while True:
                guard.check_not_quarantined()
                guard.begin()
                try:
                    next(steps)
                except StopIteration as end:
                    return cast(TuningResult, end.value)
                yield

    def _search(
        self, signature: Signature, last: bool = False, is_layer: bool = False
    ) -> Generator[None, None, TuningResult]:
        started, guard = time.perf_counter(), self._guards.of(signature.problem)
        # Another server may have stored it while this search was queued.
        choice = self._cached(signature, guard) and self._cached(signature, guard, resident=True)
        if choice and (choice.entry.is_final or not last):
            return choice.entry
        guard.begin()
        entry = yield from self._tuner.search(signature, self._found_earlier(signature), last, is_layer)
        # Built now, while their compiled kernels are still in memory.
        for choice in (_choice(signature, entry, guard, resident) for resident in (False, True)):
            self.plan(choice.problem, choice.trial)
        self._store(signature, entry)
        if signature.timed:
            self._metrics.tunings.add(1)
        self._metrics.tuning.observe(time.perf_counter() - started)
        log.info("chose %s for %s", entry.chosen.name, signature.problem)
        return entry

    def _audit(self, signature: Signature, entry: TuningResult) -> Generator[None, None, TuningResult]:
        entry = yield from self._tuner.audit(signature, entry)
        self._store(signature, entry)
        return entry

    def _found_earlier(self, signature: Signature) -> list[Candidate]:
        """A pin may name a variation, which the engine lists only on the way from another candidate."""
        if signature.pin is None:
            return []
        limits = {signature.workspace_limit, self._workspace_limit}
        for precision, deterministic, limit in itertools.product(Precision, (False, True), limits):
            ranked = Signature(signature.problem, precision, deterministic, limit, self._fingerprint, timed=True)
            for trial in entry.trials if (entry := self._cache.get(ranked)) else ():
                if trial.algorithm_id == signature.pin and trial.recipe:
                    return [Candidate(trial.name, trial.recipe, frozenset(map(Note, trial.notes)))]
        return []


def _choice(signature: Signature, entry: TuningResult, guard: FaultGuard, resident: bool) -> Choice:
    if not resident:
        return Choice(signature, entry, entry.chosen, signature.problem, guard)
    trial = entry.chosen_for_resident
    return Choice(signature, entry, trial, recipes.in_own_layout(signature.problem, trial.recipe), guard)
