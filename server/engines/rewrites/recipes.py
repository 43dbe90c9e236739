"""A recipe is a route of rewrites plus one of the engine's kernels, as plain JSON."""

import hashlib
import json
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from convserve.core.conversion import Conversion
from convserve.core.dtypes import DType
from convserve.core.errors import NoAlgorithmError
from convserve.core.problem import Convolution, Direction, Problem, StorageOrder
from convserve.server.engines.base import (
    NO_PURPOSE,
    Candidate,
    EngineError,
    Note,
    OutOfMemoryError,
    Plan,
    Recipe,
    Traits,
)
from convserve.server.engines.engine import Engine
from convserve.server.engines.rewrites.complex_as_real import ComplexAsReal
from convserve.server.engines.rewrites.conversion import script_of
from convserve.server.engines.rewrites.repack import Repack
from convserve.server.engines.rewrites.routes import RewrittenProblem, Route, follow, purposes_of, tiers
from convserve.server.engines.rewrites.script import Script, ScriptPlan
from convserve.server.engines.rewrites.simple import AddAxis, Epilogue, Residual, Unvector
from convserve.server.engines.rewrites.skip_padding import SkipPadding
from convserve.server.engines.rewrites.space_to_depth import SpaceToDepth
from convserve.server.engines.rewrites.split import Split, SplitSoftmax
from convserve.server.engines.rewrites.split_tf32 import SplitTf32

# Each rewrite's stored name and stored fields. They make an algorithm's id, by which it is pinned or barred.
_REWRITES: dict[str, tuple[Any, tuple[str, ...]]] = {
    "add_axis": (AddAxis, ()),
    "complex_as_real": (ComplexAsReal, ()),
    "epilogue": (Epilogue, ()),
    "fold": (SpaceToDepth, ("outputs", "channel_multiple")),
    "repack": (Repack, ("storage", "channel_multiple", "dtype", "pad_x")),
    "residual": (Residual, ()),
    "skip_padding": (SkipPadding, ()),
    "split": (Split, ("tile",)),
    "split_softmax": (SplitSoftmax, ("outer", "inner")),
    "split_tf32": (SplitTf32, ("storage", "channel_multiple", "dtype", "pad_x")),
    "unvector": (Unvector, ()),
}
_NAMES = {kind: name for name, (kind, _) in _REWRITES.items()}
_TRANSPOSITIONS = [Repack(storage, pad_x=pads) for storage in StorageOrder for pads in (False, True)]
# Estimates within this factor say nothing about which is faster.
_SIMILAR_FACTOR = 2.0
# An untimed choice should be quick, so it waits for a compiler only if the kernel is faster by this factor.
_COMPILE_PENALTY = 4.0

log = logging.getLogger(__name__)


def candidate_tiers(
    engine: Engine, problem: Problem, workspace_limit: int, splits_tf32: bool = True, for_pin: bool = False
) -> Iterator[list[Candidate]]:
    """Yields each tier's candidates, best estimate first. An untimed or deterministic choice is the first to pass."""
    for routes in route_tiers(engine, problem, workspace_limit, splits_tf32):
        yield by_estimate(route_candidates(engine, problem, route, workspace_limit, for_pin) for route in routes)


def route_tiers(engine: Engine, problem: Problem, workspace_limit: int, splits_tf32: bool) -> Iterator[list[Route]]:
    if problem.output.dtype.real is DType.FLOAT64 and not engine.traits.computes_float64:
        raise NoAlgorithmError(
            f"the {engine.info.name} engine cannot solve {problem}: it does not compute in float64 or "
            "complex128. Use float32 or complex64, or a server with another engine"
        )
    return tiers(problem, engine.traits if splits_tf32 else replace(engine.traits, splits_tf32=False), workspace_limit)


def by_estimate(by_route: Iterable[Sequence[Candidate]]) -> list[Candidate]:
    """Sorts by estimate. Among similar estimates, every route's first kernel comes before any route's second."""
    ranked = [pair for candidates in by_route for pair in enumerate(candidates)]
    cheapest = min((each.estimate for _, each in ranked if each.estimate), default=1.0)

    def place(rank: int, candidate: Candidate) -> tuple[int, bool, int]:
        ratio = (candidate.estimate or cheapest) / cheapest * (_COMPILE_PENALTY if candidate.compiles else 1)
        return int(math.log(ratio, _SIMILAR_FACTOR)), candidate.compiles, rank

    return [candidate for _, candidate in sorted(ranked, key=lambda pair: place(*pair))]


def route_candidates(
    engine: Engine, problem: Problem, route: Route, workspace_limit: int, for_pin: bool = False
) -> list[Candidate]:
    """A pin may come from an earlier release, which asked every provider behind every route."""
    inner, purposes = follow(problem, route), NO_PURPOSE if for_pin else purposes_of(problem, route)
    try:
        kernels = engine.candidates(inner.problem, max(workspace_limit - inner.workspace_bytes, 0), purposes)
    except OutOfMemoryError:
        # A shortage of memory is temporary, and must not change the order that deterministic choices follow.
        raise
    except EngineError as error:
        log.debug("no algorithm can be listed for %s: %s", inner.problem, error)
        return []
    return _with_route(route, inner, engine.traits, kernels)


def variations(engine: Engine, problem: Problem, recipe: Recipe) -> list[Candidate]:
    route = route_of(recipe)
    inner = follow(problem, route)
    return _with_route(route, inner, engine.traits, engine.variations(inner.problem, recipe["kernel"]))


def precompile(engine: Engine, problem: Problem, recipe: Recipe) -> Future[None]:
    return engine.precompile(follow(problem, route_of(recipe)).problem, recipe["kernel"])


def build(engine: Engine, problem: Problem, recipe: Recipe) -> Plan:
    def build_from(route: Route, problem: Problem) -> Plan:
        if not route:
            return engine.build(problem, recipe["kernel"])
        script = Script(problem)
        route[0].write(problem, script)
        return ScriptPlan(engine.device, script, lambda inner: build_from(route[1:], inner))

    return build_from(route_of(recipe), problem)


def build_converting(engine: Engine, conversion: Conversion, recipe: Recipe) -> Plan:
    """The recipe is for the inner problem."""
    return ScriptPlan(engine.device, script_of(conversion), lambda inner: build(engine, inner, recipe))


def in_own_layout(problem: Problem, recipe: Recipe) -> Problem:
    """The problem with its data laid out as the recipe wants it. The recipe solves it to the same bits."""
    first = next(
        (rewrite for rewrite in route_of(recipe) if not isinstance(rewrite, Epilogue | Residual | SkipPadding)), None
    )
    if not (isinstance(first, Repack) and isinstance(problem, Convolution) and problem.dtype.is_real_float):
        return problem
    storage = StorageOrder(first.storage)
    # An input filter is left to the plan's first stage.
    filter_storage = storage if problem.direction is Direction.WGRAD else problem.filter_storage
    return replace(problem, data_storage=storage, filter_storage=filter_storage)


def route_of(recipe: Recipe) -> Route:
    return tuple(map(_rewrite_from_json, recipe["rewrites"]))


def _rewrite_from_json(data: Recipe) -> Any:
    kind, fields = _REWRITES[data["name"]]
    return kind(**{field: data[field] for field in fields})


def _rewrite_to_json(rewrite: object) -> Recipe:
    name = _NAMES[type(rewrite)]
    return {"name": name, **{field: getattr(rewrite, field) for field in _REWRITES[name][1]}}


def algorithm_id(recipe: Recipe) -> str:
    return hashlib.sha256(json.dumps(recipe, sort_keys=True).encode()).hexdigest()[:12]


def kind_of(recipe: Recipe) -> str:
    """Equal for recipes that differ only in their kernel's knobs or tiling."""
    return f"{recipe['rewrites']} {kernel_of(recipe)}"


def kernel_of(recipe: Recipe) -> str:
    """Equal for recipes that differ only in their rewrites and their kernel's knobs or tiling."""
    return str([item for item in recipe["kernel"].items() if item[0] not in ("knobs", "tiling")])


def _with_route(route: Route, inner: RewrittenProblem, traits: Traits, kernels: Sequence[Candidate]) -> list[Candidate]:
    only_transposes = all(isinstance(each, AddAxis) or each in _TRANSPOSITIONS for each in route)
    rewrites = list(map(_rewrite_to_json, route))
    copying = inner.steps * traits.step_seconds + inner.moved_bytes / traits.bytes_per_second
    if Note.SPLIT_TF32 in inner.notes:
        # TF32 rounds nothing here, and is the only reason for the route.
        kernels = [replace(each, notes=each.notes - {Note.TF32}) for each in kernels if Note.TF32 in each.notes]
    return [
        replace(
            kernel,
            name=" > ".join([*map(str, route), kernel.name]),
            recipe={"rewrites": rewrites, "kernel": kernel.recipe},
            notes=kernel.notes | inner.notes,
            estimate=kernel.estimate and kernel.estimate * inner.solves + copying,
            worst_case=kernel.worst_case * inner.solves,
            layout_seconds=copying * only_transposes,
        )
        for kernel in kernels
    ]
