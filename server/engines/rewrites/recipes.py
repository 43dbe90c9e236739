"""A recipe is a route of rewrites plus one of the engine's kernels, as plain JSON."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

from convserve.core.problem import Problem
from convserve.server.engines.base import Candidate, Engine, Plan, Recipe
from convserve.server.engines.rewrites.complex_as_real import ComplexAsReal
from convserve.server.engines.rewrites.repack import Repack
from convserve.server.engines.rewrites.routes import Route, follow, tiers
from convserve.server.engines.rewrites.script import Script, ScriptPlan
from convserve.server.engines.rewrites.simple import AddAxis, Epilogue, Unvector
from convserve.server.engines.rewrites.split import Split, SplitSoftmax

# These names are stored in the algorithm cache.
_REWRITES: dict[str, Any] = {
    "add_axis": AddAxis,
    "complex_as_real": ComplexAsReal,
    "epilogue": Epilogue,
    "repack": Repack,
    "split": Split,
    "split_softmax": SplitSoftmax,
    "unvector": Unvector,
}
_NAMES = {kind: name for name, kind in _REWRITES.items()}


def candidate_tiers(engine: Engine, problem: Problem, workspace_limit: int) -> Iterator[list[Candidate]]:
    """Within a tier, every route's first kernel comes before any route's second."""
    for routes in tiers(problem, engine.traits, workspace_limit):
        ranked = [
            ranked_candidate
            for route in routes
            for ranked_candidate in enumerate(route_candidates(engine, problem, route, workspace_limit))
        ]
        ranked.sort(key=lambda pair: (pair[1].compiles, pair[0]))
        yield [candidate for _, candidate in ranked]


def route_candidates(engine: Engine, problem: Problem, route: Route, workspace_limit: int) -> list[Candidate]:
    inner, scratch_bytes = follow(problem, route)
    rewrites = [{"name": _NAMES[type(rewrite)], **asdict(rewrite)} for rewrite in route]  # type: ignore[call-overload]
    return [
        replace(
            kernel,
            name=" > ".join([*map(str, route), kernel.name]),
            recipe={"rewrites": rewrites, "kernel": kernel.recipe},
        )
        for kernel in engine.candidates(inner, max(workspace_limit - scratch_bytes, 0))
    ]


def build(engine: Engine, problem: Problem, recipe: Recipe) -> Plan:
    def build_from(rewrites: Sequence[Recipe], problem: Problem) -> Plan:
        if not rewrites:
            return engine.build(problem, recipe["kernel"])
        fields = dict(rewrites[0])
        script = Script(problem)
        _REWRITES[fields.pop("name")](**fields).write(problem, script)
        return ScriptPlan(engine, script, lambda inner: build_from(rewrites[1:], inner))

    return build_from(recipe["rewrites"], problem)


def algorithm_id(recipe: Recipe) -> str:
    return hashlib.sha256(json.dumps(recipe, sort_keys=True).encode()).hexdigest()[:12]
