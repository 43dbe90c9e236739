"""Lists MIOpen's solvers for a convolution, in two ways.

Find 2.0 times the solvers and keeps the fastest of each family, so what it returns may vary, and a saved solution
forgets that it was to be deterministic. Deterministic solvers therefore come from the heuristics of immediate mode,
which time nothing.
"""

from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p, create_string_buffer
from typing import NamedTuple

from convserve.core.problem import Convolution, Direction
from convserve.server.engines.hip.device import HipDevice
from convserve.server.engines.miopen.constants import ProblemDirection
from convserve.server.engines.miopen.descriptors import ARGUMENTS, ConvolutionDescriptors
from convserve.server.engines.miopen.library import ConvSolution, Library, Objects

_MAX_SOLVERS = 64
_DIRECTIONS = {
    Direction.FORWARD: ProblemDirection.FORWARD,
    Direction.DGRAD: ProblemDirection.BACKWARD,
    Direction.WGRAD: ProblemDirection.BACKWARD_WEIGHTS,
}


class FindResult(NamedTuple):
    solver: int
    family: int
    saved_solution: bytes


def find(
    device: HipDevice, library: Library, handle: int, problem: Convolution, workspace_limit: int
) -> list[FindResult]:
    """Runs Find, and returns its solutions, the fastest first. There are none for a problem that it cannot solve."""
    with Objects(library) as objects:
        descriptors = ConvolutionDescriptors(objects, problem, deterministic=False)
        find_problem = objects.make(
            library.miopenCreateConvProblem,
            library.miopenDestroyProblem,
            descriptors.convolution,
            _DIRECTIONS[problem.direction],
        )
        # Left to allocate for itself, Find would report a shortage like any other failure, or use host memory.
        options = objects.make(library.miopenCreateFindOptions, library.miopenDestroyFindOptions)
        for role, argument in ARGUMENTS.items():
            library.miopenSetProblemTensorDescriptor(find_problem, argument, descriptors.tensors[role])
            zeros = _zeros(device, objects, problem.spec(role).nbytes)
            library.miopenSetFindOptionPreallocatedTensor(options, argument, zeros)
        wanted, count = c_size_t(), c_size_t()
        descriptors.call("GetWorkSpaceSize", handle, byref(wanted))
        nbytes = min(wanted.value, workspace_limit)
        library.miopenSetFindOptionPreallocatedWorkspace(options, _zeros(device, objects, nbytes), nbytes)

        objects.callback(device.synchronize)
        solutions = (c_void_p * _MAX_SOLVERS)()
        library.miopenFindSolutions(handle, find_problem, options, solutions, byref(count), len(solutions))
        found = [solution or 0 for solution in solutions[: count.value]]
        for solution in found:
            objects.callback(library.miopenDestroySolution, solution)
        return [_find_result(library, solution) for solution in found]


def suggest(descriptors: ConvolutionDescriptors, handle: int) -> list[ConvSolution]:
    """Lists the heuristics' solvers, best first. The order depends only on the problem, the GPU and the library."""
    solutions, count = (ConvSolution * _MAX_SOLVERS)(), c_size_t()
    descriptors.call("GetSolution", handle, len(solutions), byref(count), solutions)
    return list(solutions[: count.value])


def _find_result(library: Library, solution: int) -> FindResult:
    solver, family, size = c_uint64(), c_int(), c_size_t()
    library.miopenGetSolutionSolverId(solution, byref(solver))
    library.miopenGetSolverIdConvAlgorithm(solver, byref(family))
    library.miopenGetSolutionSize(solution, byref(size))
    saved = create_string_buffer(size.value)
    library.miopenSaveSolution(solution, saved)
    return FindResult(solver.value, family.value, saved.raw)


def _zeros(device: HipDevice, objects: Objects, nbytes: int) -> int | None:
    if not nbytes:
        return None
    address = device.allocate(nbytes)
    objects.callback(device.free, address)
    device.fill(address, 0, nbytes)
    return address
