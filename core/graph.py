"""A program's graph, as frozen values. `operators.py` defines what a node means."""

import re
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from convserve.core.dtypes import Array, DType, Shape, TensorSpec
from convserve.core.errors import InvalidArgumentError
from convserve.core.index_maps import IndexMap
from convserve.core.options import ConvSettings, PaddingMode
from convserve.core.pooling import Pooling
from convserve.core.problem import Convolution

# In a shape, a size that depends on the call.
UNKNOWN = -1

_PROGRAM_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")


class Operator(StrEnum):
    CONV = "conv"
    CONV_TRANSPOSE = "conv_transpose"
    DENSE = "dense"
    ADD = "add"
    CONCAT = "concat"
    MAX_POOL = "max_pool"
    AVERAGE_POOL = "average_pool"
    GLOBAL_MAX_POOL = "global_max_pool"
    GLOBAL_AVERAGE_POOL = "global_average_pool"
    FLATTEN = "flatten"
    RELU = "relu"
    LEAKY_RELU = "leaky_relu"
    CLIP = "clip"
    SIGMOID = "sigmoid"
    SOFTMAX = "softmax"
    CONSTANT = "constant"
    SHAPE = "shape"
    RANGE = "range"
    CAST = "cast"
    SUBTRACT = "subtract"
    MULTIPLY = "multiply"
    DIVIDE = "divide"
    MODULO = "modulo"
    FMOD = "fmod"
    POWER = "power"
    MINIMUM = "minimum"
    MAXIMUM = "maximum"
    EQUAL = "equal"
    LESS = "less"
    LESS_EQUAL = "less_equal"
    LOGICAL_AND = "logical_and"
    LOGICAL_OR = "logical_or"
    LOGICAL_NOT = "logical_not"
    WHERE = "where"
    NEGATE = "negate"
    ABS = "abs"
    SIGN = "sign"
    FLOOR = "floor"
    CEIL = "ceil"
    ROUND = "round"
    SQRT = "sqrt"
    EXP = "exp"
    LOG = "log"
    SIN = "sin"
    COS = "cos"
    TANH = "tanh"
    ERF = "erf"
    PRELU = "prelu"
    SILU = "silu"
    GELU = "gelu"
    GELU_TANH = "gelu_tanh"
    HARD_SWISH = "hard_swish"
    HARD_SIGMOID = "hard_sigmoid"
    ELU = "elu"
    SOFTPLUS = "softplus"
    MISH = "mish"
    RESHAPE = "reshape"
    SQUEEZE = "squeeze"
    UNSQUEEZE = "unsqueeze"
    TRANSPOSE = "transpose"
    EXPAND = "expand"
    SLICE = "slice"
    GATHER = "gather"
    PAD = "pad"
    RESIZE = "resize"
    SUM = "sum"
    MEAN = "mean"
    PRODUCT = "product"
    MAX = "max"
    MIN = "min"
    ARGMAX = "argmax"
    ARGMIN = "argmin"
    LOG_SOFTMAX = "log_softmax"
    NORMALIZE = "normalize"


@dataclass(frozen=True)
class Node:
    """The message `Node` in convserve.proto describes the fields."""

    name: str
    operator: Operator
    inputs: tuple[str, ...]
    w_shape: Shape = ()
    bias: bool = False
    stride: Shape = (1,)
    padding: PaddingMode | Shape = (0,)
    dilation: Shape = (1,)
    groups: int = 1
    flip: bool = False
    output_padding: Shape = (0,)
    window: Shape = ()
    ceil_mode: bool = False
    count_padding: bool = False
    axis: int = 1
    slope: float = 0.0
    low: float | None = None
    high: float | None = None
    features: int = 0
    dtype: DType | None = None
    axes: Shape = ()
    shape: Shape = ()
    integers: tuple[int, ...] = ()
    numbers: tuple[float, ...] = ()
    mode: str = ""
    coordinates: str = ""
    antialias: bool = False
    exclude_outside: bool = False

    @property
    def settings(self) -> ConvSettings:
        return ConvSettings(self.stride, self.padding, self.dilation, self.groups, flip=self.flip)

    @property
    def result_channels(self) -> int:
        """The channels of the result, for a valid node with weights."""
        return self.w_shape[1] * self.groups if self.operator is Operator.CONV_TRANSPOSE else self.w_shape[0]

    def weights(self, default: DType) -> tuple[TensorSpec, ...]:
        """w, and the bias if there is one. Empty for a node without weights."""
        if not self.w_shape:
            return ()
        dtype = self.dtype or default
        if self.operator is Operator.CONSTANT:
            # It is computed with in float32, so rounding it to 16 bits would only lose digits and range.
            return (TensorSpec(dtype.working if dtype.is_real_float else dtype, self.w_shape),)
        return (TensorSpec(dtype, self.w_shape), TensorSpec(dtype, (self.result_channels,)))[: 1 + self.bias]

    def __str__(self) -> str:
        return f"node {self.name!r} ({self.operator})"


class Input(NamedTuple):
    name: str
    channels: int
    spatial_axes: int
    # Empty if calls may have any spatial size. UNKNOWN leaves one axis free.
    fixed_size: Shape = ()
    # The part of the network that needs that size.
    fixed_by: str = ""
    # With a dtype, `sizes` is the whole shape, in place of the channels, the spatial axes and the fixed size.
    dtype: DType | None = None
    sizes: Shape = ()

    @staticmethod
    def of(name: str, shape: Shape, dtype: DType, default: DType, fixed_by: str = "") -> "Input":
        """Prefers the form with channels, which every release of the server reads."""
        if dtype is not default or not 2 <= len(shape) <= 5 or shape[0] != UNKNOWN or shape[1] == UNKNOWN:
            return Input(name, 0, 0, (), fixed_by, dtype, shape)
        return Input(name, shape[1], len(shape) - 2, shape[2:] if set(shape[2:]) - {UNKNOWN} else (), fixed_by)

    @property
    def shape(self) -> Shape:
        if self.dtype:
            return self.sizes
        return (UNKNOWN, self.channels, *(self.fixed_size or [UNKNOWN] * self.spatial_axes))


class Output(NamedTuple):
    name: str
    source: str


@dataclass(frozen=True, eq=False)
class Graph:
    """A graph equals only itself, so that it is cheap to use as a key."""

    dtype: DType
    inputs: tuple[Input, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Output, ...]

    @cached_property
    def weights(self) -> tuple[TensorSpec, ...]:
        """The weights, in the order in which they are sent and stored."""
        return tuple(spec for node in self.nodes for spec in node.weights(self.dtype))

    @cached_property
    def weight_bytes(self) -> int:
        return sum(spec.nbytes for spec in self.weights)


class Resolved(NamedTuple):
    """A node's result, and its channels-first work. The work is valid only if all sizes were known."""

    shape: Shape
    dtype: DType
    work: Convolution | Pooling | IndexMap | None = None
    # The elements, in the working type, of a static tensor: a small one that depends only on constants and shapes.
    value: Array | None = None
    # Beside a value, which of its elements depend on a size that is UNKNOWN.
    unknown: Array | None = None

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self.dtype, self.shape)


def check_program_name(name: object) -> str:
    if not (isinstance(name, str) and _PROGRAM_NAME.fullmatch(name)):
        raise InvalidArgumentError(
            f"the program's name is {name!r:.200}; use 1 to 128 ASCII letters, digits and the marks . _ -, "
            "starting with a letter or a digit"
        )
    return name


def shape_text(shape: Shape) -> str:
    return "x".join("?" if size == UNKNOWN else str(size) for size in shape) or "a scalar"
