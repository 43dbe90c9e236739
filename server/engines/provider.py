"""A kernel provider: one library of algorithms. It lists and builds candidates, and never times or stores them."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from concurrent.futures import Future

from convserve.core.problem import Problem
from convserve.server.engines.base import NO_PURPOSE, Candidate, EngineError, Plan, Recipe

log = logging.getLogger(__name__)


class KernelProvider(ABC):
    # Stored in recipes, and so in algorithm ids: it must never change.
    name: str
    # All that decides which algorithms exist and what they compute. A change has every problem tuned again.
    versions: Mapping[str, str]
    # It is not asked for candidates behind a route that has one of these purposes.
    gains_nothing_from = NO_PURPOSE

    def start(self, fingerprint: str) -> None:  # noqa: B027
        """Called once, before any other method. Raises EngineUnavailableError if the provider cannot work here.

        `fingerprint` is that of the whole engine, for the keys of compiled kernels.
        """

    @abstractmethod
    def candidates(self, problem: Problem, workspace_limit: int) -> list[Candidate]:
        """Lists algorithms, the likely fastest first, or none if the problem needs a rewrite.

        Only candidates noted as nondeterministic may vary from call to call, or come in another order.
        """

    @abstractmethod
    def build(self, problem: Problem, recipe: Recipe) -> Plan: ...

    def variations(self, problem: Problem, recipe: Recipe) -> list[Candidate]:
        """Near neighbours of a candidate that did well, which would be too many for `candidates`."""
        return []

    def precompile(self, problem: Problem, recipe: Recipe) -> Future[None]:
        """Does the slow part of `build` on another thread, for a candidate whose `compiles` is set."""
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def close(self) -> None:  # noqa: B027
        """Called while the device is idle, and before it is closed."""


def build_one(provider: KernelProvider, problem: Problem, candidates: Iterable[Candidate]) -> None:
    """A smoke test for `start`. Raises only if no candidate builds, since any one may be broken on a good GPU."""
    failure = EngineError("it has no algorithm for a plain convolution")
    for candidate in candidates:
        try:
            provider.build(problem, candidate.recipe).close()
        except EngineError as error:
            log.debug("%s cannot be built: %s", candidate.name, error)
            failure = error
        else:
            return
    raise failure
