"""The check that a GPU engine makes of itself at start-up, while `auto` can still choose another."""

import logging
from collections.abc import Iterable

from convserve.core.problem import Problem
from convserve.server.engines.base import Candidate, Engine, EngineError

log = logging.getLogger(__name__)


def build_one(engine: Engine, problem: Problem, candidates: Iterable[Candidate]) -> None:
    """Raises only if none can be built: any one candidate may be broken on a GPU that works."""
    failure = EngineError("it has no algorithm for a plain convolution")
    for candidate in candidates:
        try:
            engine.build(problem, candidate.recipe).close()
        except EngineError as error:
            log.debug("%s cannot be built: %s", candidate.name, error)
            failure = error
        else:
            return
    raise failure
