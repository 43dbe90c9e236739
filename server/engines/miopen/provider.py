"""MIOpen as a kernel provider.

A recipe names a solver. Its saved solution, which may hold GPU code, stays in the kernel cache under the
architecture, the versions and the problem, so none comes from a client, an imported cache or another kind of GPU.
"""

import json
import logging
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import lru_cache

from convserve.core import geometry
from convserve.core.dtypes import DType
from convserve.core.errors import TooLargeError
from convserve.core.options import ConvSettings
from convserve.core.problem import Convolution, Direction, Problem, Softmax
from convserve.server.common.alignment import ALIGNMENT
from convserve.server.common.problem_format import problem_to_json
from convserve.server.engines.base import (
    Candidate,
    DeviceLostError,
    EngineError,
    EngineUnavailableError,
    Note,
    OutOfMemoryError,
    Plan,
    Recipe,
    Traits,
)
from convserve.server.engines.engine import Engine
from convserve.server.engines.hip.device import HipDevice
from convserve.server.engines.hip.host_fallback import HostPlan
from convserve.server.engines.kernel_cache import KernelCache
from convserve.server.engines.miopen import plans, solvers
from convserve.server.engines.miopen.constants import Family
from convserve.server.engines.miopen.descriptors import MAX_ELEMENTS, ConvolutionDescriptors, is_native, survives_saving
from convserve.server.engines.miopen.library import Library, Objects
from convserve.server.engines.miopen.settings import Environment
from convserve.server.engines.provider import KernelProvider, build_one

_FAMILIES: dict[int, tuple[str, set[Note]]] = {
    Family.GEMM: ("GEMM", set()),
    Family.DIRECT: ("direct", set()),
    Family.IMPLICIT_GEMM: ("implicit GEMM", set()),
    Family.WINOGRAD: ("Winograd", {Note.WINOGRAD}),
    Family.FFT: ("FFT", {Note.FFT, Note.SPREADS_NAN}),
}
_SOFTMAX = Candidate("miopenSoftmaxForward", {})
# This estimate is so high that the host takes a softmax only if MIOpen cannot.
_HOST_SECONDS = 1e9
_HOST_SCRATCH_BYTES = 2**26
# The routes of one search often lead to the same convolution.
_MAX_CACHED_FINDS = 16
# A search with no workspace limit from a request may use the device's memory divided by this.
_WORKSPACE_DIVISOR = 4

log = logging.getLogger(__name__)


class MiopenProvider(KernelProvider):
    name = "miopen"
    # No layout is preferred and no channels are padded: such a copy goes through the host, and could not pay.
    traits = Traits(
        min_rank=2, takes_uneven_padding=False, max_elements=MAX_ELEMENTS, max_batch=2**16 - 1, computes_float64=False
    )

    def __init__(self, device: HipDevice, cache: KernelCache, host: Engine) -> None:
        """`host` is an engine on host memory, for the softmaxes that MIOpen lacks."""
        self._device = device
        self._cache = cache
        self._host = host
        self._find = lru_cache(maxsize=_MAX_CACHED_FINDS)(self._find_uncached)
        with ExitStack() as cleanup:
            self._library = Library(cleanup.enter_context(closing(Environment(cache))).check_disk_space)
            self.versions = {"miopen": self._library.version}
            self._cleanup = cleanup.pop_all()

    def start(self, fingerprint: str) -> None:
        self._fingerprint = fingerprint
        device, library = self._device, self._library
        try:
            objects = self._cleanup.enter_context(Objects(library))
            # A handle remembers kernels by problem and solver, whether or not they were to be deterministic.
            self._handle, self._deterministic_handle = (
                objects.make(library.miopenCreateWithStream, library.miopenDestroy, int(device.stream))
                for _ in range(2)
            )
            self._zero = device.allocate(ALIGNMENT)
            self._cleanup.callback(device.free, self._zero)
            device.fill(self._zero, 0, ALIGNMENT)
            # One compiled kernel shows that MIOpen supports this GPU, while `auto` can still choose another engine.
            shapes = (1, 1, 4, 4), (1, 1, 3, 3)
            problem = geometry.describe(Direction.FORWARD, DType.FLOAT32, *shapes, ConvSettings(), False)
            build_one(self, problem, reversed(self._deterministic_candidates(problem)))
        except (EngineError, DeviceLostError) as error:
            raise EngineUnavailableError(
                f"MIOpen {library.version} cannot start on {device.name}, a {device.architecture} ({error}). "
                "It needs a GPU that this release of ROCm supports, and free GPU memory"
            ) from error

    def candidates(self, problem: Problem, workspace_limit: int) -> list[Candidate]:
        if isinstance(problem, Softmax):
            on_host = self._host.candidates(problem, _HOST_SCRATCH_BYTES)[0]
            fallback = Candidate("on the host", {"host": on_host.recipe}, estimate=_HOST_SECONDS)
            return [_SOFTMAX, fallback] if plans.has_native_softmax(problem) else [fallback]
        if not is_native(problem) or (problem.has_epilogue and not plans.has_native_epilogue(problem)):
            return []
        bare = _without_epilogue(problem)
        try:
            found = self._find(bare, workspace_limit)
        except OutOfMemoryError as error:
            raise TooLargeError(f"the device has too little free memory for MIOpen to search {bare}") from error
        except EngineError as error:
            # One solver that does not compile fails the whole search.
            log.warning("only deterministic solvers compete for %s: %s", bare, error)
            found = []
        return [
            *(_candidate(problem, each.solver, each.family, deterministic=False) for each in found),
            *self._deterministic_candidates(problem),
        ]

    def build(self, problem: Problem, recipe: Recipe) -> Plan:
        if "host" in recipe:
            return HostPlan(self._device, self._host.device, problem, self._host.build(problem, recipe["host"]))
        objects = Objects(self._library)
        steps: list[plans.Step] = []
        with ExitStack() as cleanup:
            cleanup.enter_context(objects)
            if isinstance(problem, Softmax):
                steps.append(plans.SoftmaxStep(objects, self._handle, problem))
            else:
                steps.append(
                    self._solver(objects, _without_epilogue(problem), recipe["solver"], recipe["deterministic"])
                )
                if problem.bias:
                    steps.append(plans.BiasStep(objects, self._handle, problem))
                if problem.activation:
                    steps.append(plans.ReluStep(objects, self._handle, problem, self._zero))
            cleanup.pop_all()
        return plans.MiopenPlan(objects, steps)

    def close(self) -> None:
        self._cleanup.close()

    def _deterministic_candidates(self, problem: Convolution) -> list[Candidate]:
        with Objects(self._library) as objects:
            suggested = solvers.suggest(
                ConvolutionDescriptors(objects, problem, deterministic=True), self._deterministic_handle
            )
        return [_candidate(problem, each.solution_id, each.algorithm, deterministic=True) for each in suggested]

    def _find_uncached(self, problem: Convolution, workspace_limit: int) -> list[solvers.FindResult]:
        found = solvers.find(self._device, self._library, self._handle, problem, workspace_limit)
        for each in found:
            self._cache.put(self._key(problem, each.solver), each.saved_solution)
        return found

    def _solver(self, objects: Objects, problem: Convolution, solver: int, deterministic: bool) -> plans.Step:
        if deterministic:
            return plans.ImmediateSolver(objects, self._deterministic_handle, problem, solver, deterministic)
        if survives_saving(problem) and (saved := self._saved_solution(problem, solver)):
            return plans.SavedSolution(objects, self._handle, problem, saved)
        return plans.ImmediateSolver(objects, self._handle, problem, solver, deterministic)

    def _saved_solution(self, problem: Convolution, solver: int) -> bytes | None:
        """Loads or finds the solution. None if Find now prefers another, unchecked solver of the same family."""
        key = self._key(problem, solver)
        if saved := self._cache.get(key):
            return saved
        # The smaller tiles of a split problem have no solution yet, nor has a recipe that was tuned elsewhere.
        self._find(problem, self._device.memory_bytes // _WORKSPACE_DIVISOR)
        return self._cache.get(key)

    def _key(self, problem: Convolution, solver: int) -> str:
        return json.dumps([self._fingerprint, problem_to_json(problem), solver], sort_keys=True)


def _without_epilogue(problem: Convolution) -> Convolution:
    return replace(problem, bias=False, activation=None)


def _candidate(problem: Convolution, solver: int, family: int, deterministic: bool) -> Candidate:
    # An unknown family, from a later release, might be Winograd or FFT.
    label, notes = _FAMILIES.get(family, (f"family {family}", {Note.WINOGRAD, Note.FFT, Note.SPREADS_NAN}))
    name = f"{label} solver {solver}"
    if deterministic:
        name = f"deterministic {name}"
    if problem.bias:
        name += " + bias"
    if problem.activation:
        name += " + ReLU"
    recipe = {"solver": solver, "deterministic": deterministic}
    return Candidate(name, recipe, frozenset(notes if deterministic else {*notes, Note.NONDETERMINISTIC}))
