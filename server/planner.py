"""From a problem to a built plan: the cache, and on a miss the tuner."""

import logging
import time
from collections import OrderedDict
from collections.abc import Generator
from dataclasses import dataclass, replace

from convserve.core.options import Policy, Precision, Tuning
from convserve.core.problem import Problem
from convserve.server.algo_cache import AlgoCache, Entry, Trial
from convserve.server.engines.base import DeviceLostError, Engine, Plan
from convserve.server.engines.rewrites import recipes
from convserve.server.metrics import Metrics
from convserve.server.searches import Search, Searches
from convserve.server.signature import Signature
from convserve.server.tasks import Ranking
from convserve.server.tuner import Tuner, needs_audit

_MOST_PLANS = 1024

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Choice:
    signature: Signature
    entry: Entry
    cache_hit: bool
    tuning_seconds: float = 0.0


class Planner:
    """Device thread only: vendor plans are not safe to share. The generators yield the search that they wait for."""

    def __init__(self, engine: Engine, tuner: Tuner, cache: AlgoCache, metrics: Metrics, workspace_limit: int) -> None:
        self._engine = engine
        self._fingerprint = engine.identity.fingerprint
        self._tuner = tuner
        self._cache = cache
        self._metrics = metrics
        self._workspace_limit = workspace_limit
        self._plans: OrderedDict[tuple[Problem, str], Plan] = OrderedDict()
        self.searches = Searches()

    def choose(self, problem: Problem, policy: Policy) -> Generator[Search, None, Choice]:
        signature = self._signature(problem, policy)
        entry = self._cached(signature)
        if entry is None and signature.timed and policy.tuning is not Tuning.WAIT:
            if policy.tuning is Tuning.BACKGROUND:
                timed = signature
                self.searches.queue_for_idle_time(timed, lambda: self._search(timed))
            signature = replace(signature, timed=False)
            entry = self._cached(signature)
        if entry is not None:
            self._metrics.cache_hits.inc()
            return Choice(signature, entry, cache_hit=True)
        self._metrics.cache_misses.inc()
        started = time.perf_counter()
        entry = yield from self._await_search(signature)
        return Choice(signature, entry, cache_hit=False, tuning_seconds=time.perf_counter() - started)

    def rank(self, problem: Problem, policy: Policy) -> Generator[Search, None, Ranking]:
        choice = yield from self.choose(problem, replace(policy, tuning=Tuning.WAIT))
        # A deterministic choice is not timed, but its rivals are reported all the same.
        signature = replace(choice.signature, timed=True)
        entry = choice.entry
        if signature != choice.signature:
            entry = self._cached(signature) or (yield from self._await_search(signature))
        if any(map(needs_audit, entry.trials)):
            search = self.searches.join((signature, "audit"), lambda: self._audit(signature, entry), quick=False)
            yield search
            entry = search.result()
        return Ranking(entry.trials, choice.entry.chosen.algorithm_id, choice.cache_hit)

    def plan(self, problem: Problem, trial: Trial) -> Plan:
        """Valid until the next call."""
        key = (problem, trial.algorithm_id)
        if key not in self._plans:
            self._keep(key, recipes.build(self._engine, problem, trial.recipe))
            self._metrics.plans_built.inc()
        self._plans.move_to_end(key)
        return self._plans[key]

    def forget(self, choice: Choice) -> None:
        """The next request for this signature tunes again."""
        self._cache.discard(choice.signature)

    def close(self) -> None:
        self.searches.close()
        while self._plans:
            self._plans.popitem()[1].close()

    def _signature(self, problem: Problem, policy: Policy) -> Signature:
        limit = self._workspace_limit
        return Signature(
            problem,
            # Integer results are exact.
            Precision.DIRECT if problem.dtype.is_integer else policy.precision,
            policy.deterministic,
            limit if policy.workspace_limit is None else min(policy.workspace_limit, limit),
            self._fingerprint,
            timed=not (policy.deterministic or policy.algo),
            pin=policy.algo,
        )

    def _cached(self, signature: Signature) -> Entry | None:
        entry = self._cache.get(signature)
        try:
            if entry is not None:
                self.plan(signature.problem, entry.chosen)
        except DeviceLostError:
            raise
        except Exception as error:
            log.warning("the cached algorithm for %s cannot be rebuilt: %r", signature.problem, error)
            self._cache.discard(signature)
            return None
        return entry

    def _await_search(self, signature: Signature) -> Generator[Search, None, Entry]:
        search = self.searches.join(signature, lambda: self._search(signature), quick=not signature.timed)
        yield search
        return search.result()

    def _search(self, signature: Signature) -> Generator[None, None, Entry]:
        # Another server may have stored it while this search was queued.
        if entry := self._cached(signature):
            return entry
        entry, plan = yield from self._tuner.search(signature)
        self._keep((signature.problem, entry.chosen.algorithm_id), plan)
        self._cache.put(signature, entry)
        if signature.timed:
            self._metrics.tunings.inc()
        log.info("chose %s for %s", entry.chosen.name, signature.problem)
        return entry

    def _audit(self, signature: Signature, entry: Entry) -> Generator[None, None, Entry]:
        entry = yield from self._tuner.audit(signature, entry)
        self._cache.put(signature, entry)
        return entry

    def _keep(self, key: tuple[Problem, str], plan: Plan) -> None:
        if key in self._plans:
            self._plans.pop(key).close()
        self._plans[key] = plan
        if len(self._plans) > _MOST_PLANS:
            self._plans.popitem(last=False)[1].close()
