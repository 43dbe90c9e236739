"""A program's graph, as frozen values. Every tensor is N,C,spatial. `operators.py` defines what a node means."""

import re
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from convserve.core.dtypes import DType, Shape, TensorSpec
from convserve.core.errors import InvalidArgumentError
from convserve.core.options import ConvSettings, PaddingMode
from convserve.core.pooling import Pooling
from convserve.core.problem import Convolution, Softmax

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

    @property
    def settings(self) -> ConvSettings:
        return ConvSettings(self.stride, self.padding, self.dilation, self.groups, flip=self.flip)

    @property
    def result_channels(self) -> int:
        """The channels of the result, for a valid node with weights."""
        return self.w_shape[1] * self.groups if self.operator is Operator.CONV_TRANSPOSE else self.w_shape[0]

    @property
    def weight_shapes(self) -> tuple[Shape, ...]:
        """The shape of w, and of the bias if there is one. Empty for a node without weights."""
        return (self.w_shape, (self.result_channels,))[: 1 + self.bias] if self.w_shape else ()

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

    @property
    def shape(self) -> Shape:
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
        return tuple(TensorSpec(self.dtype, shape) for node in self.nodes for shape in node.weight_shapes)

    @cached_property
    def weight_bytes(self) -> int:
        return sum(spec.nbytes for spec in self.weights)


class Resolved(NamedTuple):
    """A node's result shape, and its channels-first work. The work is valid only if all sizes were known."""

    shape: Shape
    work: Convolution | Pooling | Softmax | None = None


def check_program_name(name: object) -> str:
    if not (isinstance(name, str) and _PROGRAM_NAME.fullmatch(name)):
        raise InvalidArgumentError(
            f"the program's name is {name!r:.200}; use 1 to 128 ASCII letters, digits and the marks . _ -, "
            "starting with a letter or a digit"
        )
    return name


def shape_text(shape: Shape) -> str:
    return "x".join("?" if size == UNKNOWN else str(size) for size in shape)
