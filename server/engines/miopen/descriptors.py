"""A convolution in MIOpen's terms. MIOpen checks little, so only validated problems may reach it."""

import math
from collections.abc import Callable, Sequence
from ctypes import c_int
from typing import Any

from convserve.core.dtypes import DType, Shape
from convserve.core.problem import Convolution, Direction, Role, Storage
from convserve.server.engines.miopen.constants import Argument, Attribute, ConvolutionMode, DataType, Layout
from convserve.server.engines.miopen.library import Objects

# Sizes, and its kernels' indexes, are C ints.
MAX_ELEMENTS = 2**31 - 1

ARGUMENTS = {Role.X: Argument.X, Role.W: Argument.W, Role.Y: Argument.Y}

_DATA_TYPES = {
    DType.FLOAT16: DataType.HALF,
    DType.BFLOAT16: DataType.BFLOAT16,
    DType.FLOAT32: DataType.FLOAT,
    DType.INT8: DataType.INT8,
    DType.INT32: DataType.INT32,
}
_LAYOUTS = {
    (Storage.CHANNELS_FIRST, 2): Layout.NCHW,
    (Storage.CHANNELS_LAST, 2): Layout.NHWC,
    (Storage.CHANNELS_FIRST, 3): Layout.NCDHW,
    (Storage.CHANNELS_LAST, 3): Layout.NDHWC,
}
# The infix of each direction's functions, and the order in which they take the tensors.
_DIRECTIONS = {
    Direction.FORWARD: ("Forward", (Role.W, Role.X, Role.Y)),
    Direction.DGRAD: ("BackwardData", (Role.Y, Role.W, Role.X)),
    Direction.WGRAD: ("BackwardWeights", (Role.Y, Role.X, Role.W)),
}


def is_native(problem: Convolution) -> bool:
    """Whatever its epilogue."""
    if problem.dtype is DType.INT8:
        has_types = problem.direction is Direction.FORWARD and problem.out_dtype in (DType.INT32, DType.FLOAT32)
    else:
        has_types = problem.dtype in _DATA_TYPES and problem.dtype.is_real_float and problem.out_dtype is problem.dtype
    return (
        has_types
        and (problem.data_storage, problem.rank) in _LAYOUTS
        and problem.filter_storage is problem.data_storage
        and not problem.flip
        and all(before == after for before, after in problem.padding)
        and max(*problem.padded_size, *(problem.spec(role).size for role in ARGUMENTS)) <= MAX_ELEMENTS
    )


def survives_saving(problem: Convolution) -> bool:
    """A saved solution keeps strides and not the layout. In 3-D, each tensor's own strides must settle that."""
    return problem.rank == 2 or _storage(problem) is Storage.CHANNELS_FIRST or not any(_lies_both_ways(problem))


class Described:
    """The descriptors of a convolution, which last as long as `made`."""

    def __init__(self, made: Objects, problem: Convolution, deterministic: bool) -> None:
        self._library = made.library
        self._infix, self.roles = _DIRECTIONS[problem.direction]
        self.tensors = {role: _operand(made, problem, role) for role in ARGUMENTS}
        self.convolution = _convolution(made, problem, deterministic)

    def function(self, verb: str) -> Callable[..., None]:
        bound: Callable[..., None] = getattr(self._library, f"miopenConvolution{self._infix}{verb}")
        return bound

    def ask(self, verb: str, handle: int, *rest: Any) -> None:
        first, second, result = (self.tensors[role] for role in self.roles)
        self.function(verb)(handle, first, second, self.convolution, result, *rest)


def dense_tensor(made: Objects, dtype: DType, shape: Shape) -> int:
    tensor = _blank_tensor(made)
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    made.library.miopenSetTensorDescriptor(tensor, _DATA_TYPES[dtype], len(shape), _ints(shape), _ints(strides))
    return tensor


def _operand(made: Objects, problem: Convolution, role: Role) -> int:
    """Sizes are channels-first whatever the layout."""
    outer, channels, spatial = problem.extents(role)
    tensor, sizes = _blank_tensor(made), _ints((outer, channels, *spatial))
    dtype, layout = _DATA_TYPES[problem.spec(role).dtype], _LAYOUTS[_storage(problem), problem.rank]
    made.library.miopenSetNdTensorDescriptorWithLayout(tensor, dtype, layout, sizes, len(sizes))
    return tensor


def _storage(problem: Convolution) -> Storage:
    """Where it makes no difference, the one that a loaded solution would assume."""
    return Storage.CHANNELS_FIRST if all(_lies_both_ways(problem)) else problem.data_storage


def _lies_both_ways(problem: Convolution) -> list[bool]:
    return [1 in (channels, math.prod(spatial)) for _, channels, spatial in map(problem.extents, ARGUMENTS)]


def _convolution(made: Objects, problem: Convolution, deterministic: bool) -> int:
    library = made.library
    convolution = made.make(library.miopenCreateConvolutionDescriptor, library.miopenDestroyConvolutionDescriptor)
    # Values that have no effect are made small, or its solvers' sums of them would overflow.
    stride = [min(pair) for pair in zip(problem.stride, problem.padded_size, strict=True)]
    dilation = [step if taps > 1 else 1 for step, taps in zip(problem.dilation, problem.w_size, strict=True)]
    padding = [before for before, _ in problem.padding]
    # This resets the groups and the attributes, so it comes first.
    library.miopenInitConvolutionNdDescriptor(
        convolution, problem.rank, _ints(padding), _ints(stride), _ints(dilation), ConvolutionMode.CONVOLUTION
    )
    library.miopenSetConvolutionGroupCount(convolution, problem.groups)
    library.miopenSetConvolutionAttribute(convolution, Attribute.DETERMINISTIC, deterministic)
    # By default gfx90a rounds the float16 operands of both gradients to bfloat16.
    library.miopenSetConvolutionAttribute(convolution, Attribute.FP16_ALT_IMPL, False)
    library.forbid_tf32(convolution)
    return convolution


def _blank_tensor(made: Objects) -> int:
    return made.make(made.library.miopenCreateTensorDescriptor, made.library.miopenDestroyTensorDescriptor)


def _ints(values: Sequence[int]) -> Any:
    return (c_int * len(values))(*values)
