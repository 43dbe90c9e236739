"""Built MIOpen plans. The objects of each belong to the `Objects` that it is given."""

import math
from collections.abc import Sequence
from ctypes import byref, c_float, c_size_t
from typing import NamedTuple, Protocol

from convserve.core.dtypes import DType
from convserve.core.problem import RELU, Convolution, Softmax, StorageOrder
from convserve.server.engines.base import EngineError
from convserve.server.engines.miopen.constants import SoftmaxOption, TensorOp
from convserve.server.engines.miopen.descriptors import ARGUMENTS, MAX_ELEMENTS, ConvolutionDescriptors, dense_tensor
from convserve.server.engines.miopen.library import Objects, TensorArgument
from convserve.server.engines.miopen.solvers import suggest

_ONE, _ZERO = byref(c_float(1)), byref(c_float(0))
# MIOpen's softmax multiplies indexes in 24 bits.
_MAX_SOFTMAX_AXIS = 2**22


class Step(Protocol):
    @property
    def workspace_bytes(self) -> int: ...

    def run(self, inputs: Sequence[int], output: int, workspace: int) -> None: ...


class MiopenPlan(NamedTuple):
    objects: Objects
    steps: Sequence[Step]

    @property
    def workspace_bytes(self) -> int:
        return max(step.workspace_bytes for step in self.steps)

    def run(self, inputs: Sequence[int], output: int, workspace: int) -> None:
        for step in self.steps:
            step.run(inputs, output, workspace)

    def close(self) -> None:
        self.objects.close()


class SavedSolution:
    """Runs a solution from Find. MIOpen does not check it against the GPU and the buffers, so the caller must."""

    def __init__(self, objects: Objects, handle: int, problem: Convolution, saved: bytes) -> None:
        self._library = library = objects.library
        self._handle = handle
        self._solution = objects.make(library.miopenLoadSolution, library.miopenDestroySolution, saved, len(saved))
        size = c_size_t()
        library.miopenGetSolutionWorkspaceSize(self._solution, byref(size))
        self.workspace_bytes = size.value
        roles = (*problem.input_roles, problem.output_role)
        self._tensors = (TensorArgument * len(roles))(*(TensorArgument(ARGUMENTS[role]) for role in roles))

    def run(self, inputs: Sequence[int], output: int, workspace: int) -> None:
        tensors, nbytes = self._tensors, self.workspace_bytes
        tensors[0].buffer, tensors[1].buffer, tensors[2].buffer = inputs[0], inputs[1], output
        self._library.miopenRunSolution(
            self._handle, self._solution, len(tensors), tensors, workspace if nbytes else None, nbytes
        )


class ImmediateSolver:
    """Runs a solver by its id, in immediate mode."""

    def __init__(self, objects: Objects, handle: int, problem: Convolution, solver: int, deterministic: bool) -> None:
        self._handle = handle
        self._solver = solver
        self._descriptors = descriptors = ConvolutionDescriptors(objects, problem, deterministic)
        # Immediate mode would run a solver on a problem that it does not suit.
        sizes = {each.solution_id: each.workspace_size for each in suggest(descriptors, handle)}
        if solver not in sizes:
            raise EngineError(f"MIOpen does not offer solver {solver} for {problem}")
        self.workspace_bytes: int = sizes[solver]
        descriptors.call("CompileSolution", handle, solver)
        self._enqueue = descriptors.function("Immediate")
        self._order = [problem.input_roles.index(role) for role in descriptors.roles[:2]]
        self._tensors = [descriptors.tensors[role] for role in descriptors.roles]

    def run(self, inputs: Sequence[int], output: int, workspace: int) -> None:
        first, second, result = self._tensors
        nbytes = self.workspace_bytes
        operands = (first, inputs[self._order[0]], second, inputs[self._order[1]])
        scratch = (workspace if nbytes else None, nbytes)
        self._enqueue(self._handle, *operands, self._descriptors.convolution, result, output, *scratch, self._solver)


class BiasStep:
    workspace_bytes = 0

    def __init__(self, objects: Objects, handle: int, problem: Convolution) -> None:
        self._library = objects.library
        self._handle = handle
        _, channels, spatial = problem.extents(problem.output_role)
        inner = math.prod(spatial) if problem.data_storage is StorageOrder.CHANNELS_FIRST else 1
        shape = (problem.output.size // (channels * inner), channels, inner)
        self._result = dense_tensor(objects, problem.out_dtype, shape)
        self._bias = dense_tensor(objects, problem.out_dtype, (1, channels, 1))

    def run(self, inputs: Sequence[int], output: int, workspace: int) -> None:
        result, bias = (self._result, output), (self._bias, inputs[2])
        self._library.miopenOpTensor(self._handle, TensorOp.ADD, _ONE, *result, _ONE, *bias, _ZERO, *result)


class ReluStep:
    """ReLU as max(x, 0). MIOpen's own ReLU multiplies, which turns minus infinity into NaN."""

    workspace_bytes = 0

    def __init__(self, objects: Objects, handle: int, problem: Convolution, zero: int) -> None:
        self._library = objects.library
        self._handle = handle
        self._result = dense_tensor(objects, problem.out_dtype, (problem.output.size, 1, 1))
        self._zero = (dense_tensor(objects, problem.out_dtype, (1, 1, 1)), zero)

    def run(self, inputs: Sequence[int], output: int, workspace: int) -> None:
        result = (self._result, output)
        self._library.miopenOpTensor(self._handle, TensorOp.MAX, _ONE, *result, _ONE, *self._zero, _ZERO, *result)


class SoftmaxStep:
    workspace_bytes = 0

    def __init__(self, objects: Objects, handle: int, problem: Softmax) -> None:
        self._library = objects.library
        self._handle = handle
        self._tensor = dense_tensor(objects, problem.dtype, (*problem.output.shape, 1))

    def run(self, inputs: Sequence[int], output: int, workspace: int) -> None:
        x, y = (self._tensor, inputs[0]), (self._tensor, output)
        options = (SoftmaxOption.ACCURATE, SoftmaxOption.MODE_CHANNEL)
        self._library.miopenSoftmaxForward_V2(self._handle, _ONE, *x, _ZERO, *y, *options)


def has_native_epilogue(problem: Convolution) -> bool:
    """Whether MIOpen can do the epilogue. Its tensor operations lack bfloat16, and a one-element max drops a NaN."""
    is_plain = problem.activation in (None, RELU) and not problem.residual
    return is_plain and problem.dtype in (DType.FLOAT16, DType.FLOAT32) and problem.output.size > 1


def has_native_softmax(problem: Softmax) -> bool:
    """MIOpen's softmax sums float16 in float16, lacks bfloat16, and rounds a log-probability near zero to 0."""
    fits = max(problem.outer, problem.length) <= _MAX_SOFTMAX_AXIS and problem.output.size <= MAX_ELEMENTS // 2
    return problem.dtype is DType.FLOAT32 and not problem.log and fits
