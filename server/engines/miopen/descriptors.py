"""A convolution in MIOpen's terms. MIOpen checks little, so only validated problems may reach it."""

import math
from collections.abc import Callable, Sequence
from ctypes import c_int
from typing import Any

from convserve.core.dtypes import DType, Shape
from convserve.core.problem import Convolution, Direction, Role, StorageOrder
from convserve.server.engines.miopen.constants import Argument, Attribute, ConvolutionMode, DataType, Layout
from convserve.server.engines.miopen.library import Objects

# MIOpen's sizes, and its kernels' indexes, are C ints.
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
    (StorageOrder.CHANNELS_FIRST, 2): Layout.NCHW,
    (StorageOrder.CHANNELS_LAST, 2): Layout.NHWC,
    (StorageOrder.CHANNELS_FIRST, 3): Layout.NCDHW,
    (StorageOrder.CHANNELS_LAST, 3): Layout.NDHWC,
}
# The infix of each direction's functions, and the order in which they take the tensors.
_DIRECTIONS = {
    Direction.FORWARD: ("Forward", (Role.W, Role.X, Role.Y)),
    Direction.DGRAD: ("BackwardData", (Role.Y, Role.W, Role.X)),
    Direction.WGRAD: ("BackwardWeights", (Role.Y, Role.X, Role.W)),
}


def is_native(problem: Convolution) -> bool:
    """Whether MIOpen takes the convolution with no rewrite, leaving its epilogue aside."""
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
    """Whether a saved solution recovers the layout. It keeps only strides, so in 3-D no tensor's may be ambiguous."""
    return problem.rank == 2 or _storage(problem) is StorageOrder.CHANNELS_FIRST or not any(_ambiguous_layouts(problem))


class ConvolutionDescriptors:
    """The descriptors of a convolution, which last as long as `objects`."""

    def __init__(self, objects: Objects, problem: Convolution, deterministic: bool) -> None:
        self._library = objects.library
        self._infix, self.roles = _DIRECTIONS[problem.direction]
        self.tensors = {role: _operand(objects, problem, role) for role in ARGUMENTS}
        self.convolution = _convolution(objects, problem, deterministic)

    def function(self, verb: str) -> Callable[..., None]:
        bound: Callable[..., None] = getattr(self._library, f"miopenConvolution{self._infix}{verb}")
        return bound

    def call(self, verb: str, handle: int, *rest: Any) -> None:
        """Calls one of MIOpen's functions that take the handle and then the four descriptors."""
        first, second, result = (self.tensors[role] for role in self.roles)
        self.function(verb)(handle, first, second, self.convolution, result, *rest)


def dense_tensor(objects: Objects, dtype: DType, shape: Shape) -> int:
    tensor = _blank_tensor(objects)
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    objects.library.miopenSetTensorDescriptor(tensor, _DATA_TYPES[dtype], len(shape), _ints(shape), _ints(strides))
    return tensor


def _operand(objects: Objects, problem: Convolution, role: Role) -> int:
    """Creates an operand's descriptor. MIOpen takes the sizes channels-first, whatever the layout."""
    outer, channels, spatial = problem.extents(role)
    tensor, sizes = _blank_tensor(objects), _ints((outer, channels, *spatial))
    dtype, layout = _DATA_TYPES[problem.spec(role).dtype], _LAYOUTS[_storage(problem), problem.rank]
    objects.library.miopenSetNdTensorDescriptorWithLayout(tensor, dtype, layout, sizes, len(sizes))
    return tensor


def _storage(problem: Convolution) -> StorageOrder:
    """The layout to tell MIOpen. If both mean the same, it is channels-first, as a loaded solution would assume."""
    return StorageOrder.CHANNELS_FIRST if all(_ambiguous_layouts(problem)) else problem.data_storage


def _ambiguous_layouts(problem: Convolution) -> list[bool]:
    """For x, w and y, whether channels-first and channels-last are the same in memory."""
    return [1 in (channels, math.prod(spatial)) for _, channels, spatial in map(problem.extents, ARGUMENTS)]


def _convolution(objects: Objects, problem: Convolution, deterministic: bool) -> int:
    library = objects.library
    convolution = objects.make(library.miopenCreateConvolutionDescriptor, library.miopenDestroyConvolutionDescriptor)
    # Values that have no effect are reduced, or MIOpen's solvers' sums of them would overflow.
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


def _blank_tensor(objects: Objects) -> int:
    return objects.make(objects.library.miopenCreateTensorDescriptor, objects.library.miopenDestroyTensorDescriptor)


def _ints(values: Sequence[int]) -> Any:
    return (c_int * len(values))(*values)
