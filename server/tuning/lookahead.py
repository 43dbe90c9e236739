"""Lists the candidates of a program's layers ahead of their searches, so that their kernels compile side by side."""

from collections import OrderedDict
from collections.abc import Generator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace

from convserve.core.errors import ConvError
from convserve.core.problem import Problem
from convserve.server.engines.base import Candidate, EngineError, Recipe
from convserve.server.engines.engine import Engine
from convserve.server.engines.rewrites import recipes
from convserve.server.faults.guard import FaultGuards
from convserve.server.signature import Signature
from convserve.server.tuning.candidates import rejection_of
from convserve.server.tuning.shortlist import Listed, SimilarProblems, by_kind, for_first_choice, worth_compiling_ahead

_MAX_LISTINGS, _MAX_COMPILATIONS = 256, 1024


class Lookahead:
    def __init__(self, engine: Engine, guards: FaultGuards) -> None:
        self._engine = engine
        self._guards = guards
        self.similar = SimilarProblems()
        # Listing is most of a first choice's time, and the layer's tuning needs the same list.
        self._listings: OrderedDict[Signature, list[Listed]] = OrderedDict()
        self._compilations: OrderedDict[tuple[Problem, str], Future[None]] = OrderedDict()

    def shortlist(self, signature: Signature) -> Generator[None, None, list[Candidate]]:
        listed = yield from self._listing(signature)
        if signature.timed:
            self._listings.pop(signature, None)
        chosen = self.similar.shortlist(signature, listed) if signature.timed else for_first_choice(listed)
        return [each.candidate for each in chosen]

    def start_compiling(self, signatures: Sequence[Signature]) -> Generator[None, None, None]:
        """For the searches that are about to run in this order. It leaves any failure for them to report."""
        with suppress(ConvError, EngineError):
            layers = []
            for signature in signatures:
                layers.append((signature, (yield from self._listing(signature))))
                if not signature.timed:
                    yield from self._compile_all(signature, for_first_choice(layers[-1][1]))
                elif len(layers) == 1:
                    yield from self._compile_all(signature, self.similar.shortlist(*layers[0]))
            timed = [layer for layer in layers if layer[0].timed]
            for (signature, _), shortlist in zip(timed, self.similar.expected_shortlists(timed), strict=True):
                yield from self._compile_all(signature, shortlist)

    def precompile(self, problem: Problem, recipe: Recipe) -> Future[None]:
        """Hands over the compilation that was started ahead, or starts one."""
        started = self._compilations.pop((problem, recipes.algorithm_id(recipe)), None)
        return started or recipes.precompile(self._engine, problem, recipe)

    def _compile_all(self, signature: Signature, shortlist: Sequence[Listed]) -> Generator[None, None, None]:
        problem = signature.problem
        for recipe in (each.candidate.recipe for each in worth_compiling_ahead(shortlist)):
            if (key := (problem, recipes.algorithm_id(recipe))) not in self._compilations:
                self._guards.of(problem).begin()
                self._compilations[key] = recipes.precompile(self._engine, problem, recipe)
                if len(self._compilations) > _MAX_COMPILATIONS:
                    self._compilations.popitem(last=False)
                yield

    def _listing(self, signature: Signature) -> Generator[None, None, list[Listed]]:
        key, guard = replace(signature, timed=True), self._guards.of(signature.problem)
        if (listed := self._listings.get(key)) is None:
            guard.check_not_quarantined()
            tier, problem, limit = [], signature.problem, signature.workspace_limit
            for route in next(recipes.route_tiers(self._engine, problem, limit, signature.wants_split_tf32)):
                guard.begin()
                tier.append(recipes.route_candidates(self._engine, problem, route, limit))
                yield
            allowed = [each for each in recipes.by_estimate(tier) if not rejection_of(each, signature, guard)]
            listed = self._listings[key] = by_kind(allowed)
            if len(self._listings) > _MAX_LISTINGS:
                self._listings.popitem(last=False)
        return listed
