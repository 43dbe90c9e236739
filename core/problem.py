"""What is to be computed, as frozen values. `geometry` validates arguments and makes them."""

import math
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property

from convserve.core.dtypes import DType, Shape, TensorSpec


class Direction(StrEnum):
    FORWARD = "forward"
    DGRAD = "dgrad"
    WGRAD = "wgrad"


class Role(StrEnum):
    """A tensor's place in the forward convolution. A gradient has the role of its tensor."""

    X = "x"
    W = "w"
    Y = "y"
    BIAS = "bias"
    RESIDUAL = "residual"


class StorageOrder(StrEnum):
    """How a tensor's axes lie in memory."""

    CHANNELS_FIRST = "channels_first"
    CHANNELS_LAST = "channels_last"
    VECTORS_OF_4 = "vectors_of_4"
    VECTORS_OF_32 = "vectors_of_32"

    @property
    def vector(self) -> int:
        """How many channels the innermost axis packs; 0 when the channels are one axis."""
        return {StorageOrder.VECTORS_OF_4: 4, StorageOrder.VECTORS_OF_32: 32}.get(self, 0)

    def shape(self, outer: int, channels: int, spatial: Shape) -> Shape:
        if self is StorageOrder.CHANNELS_FIRST:
            return (outer, channels, *spatial)
        if self is StorageOrder.CHANNELS_LAST:
            return (outer, *spatial, channels)
        return (outer, channels // self.vector, *spatial, self.vector)

    def unpack(self, shape: Shape) -> tuple[int, int, Shape]:
        """The inverse of `shape`."""
        if self is StorageOrder.CHANNELS_FIRST:
            return shape[0], shape[1], shape[2:]
        if self is StorageOrder.CHANNELS_LAST:
            return shape[0], shape[-1], shape[1:-1]
        return shape[0], shape[1] * self.vector, shape[2:-1]


class Gate(StrEnum):
    """The activations that multiply a value by a function of itself."""

    SILU = "silu"
    GELU = "gelu"
    GELU_TANH = "gelu_tanh"
    HARD_SWISH = "hard_swish"


@dataclass(frozen=True)
class ActivationFunction:
    """A gate, or the sigmoid, or else negative values times the slope, and then a clip. A NaN stays a NaN."""

    slope: float = 1.0
    low: float | None = None
    high: float | None = None
    sigmoid: bool = False
    gate: Gate | None = None

    @property
    def is_fusible(self) -> bool:
        """Whether it may be fused into a convolution. Other activations could hide a wrong sum from the tuner."""
        if self.low is None:
            return self.high is None and abs(self.slope) <= 1
        return self.low == 0 and self.slope == 1 and (self.high is None or 1 / 16 <= self.high <= 256)

    def __str__(self) -> str:
        """Part of the algorithm cache's key, so it must not change for an existing problem."""
        if self == RELU:
            return "relu"
        if self.sigmoid or self.gate:
            return self.gate or "sigmoid"
        return f"leaky_relu({self.slope:g})" if self.slope != 1 else f"clip({self.low},{self.high})"


RELU = ActivationFunction(low=0.0)

_ROLES = {
    Direction.FORWARD: (Role.X, Role.W, Role.Y),
    Direction.DGRAD: (Role.Y, Role.W, Role.X),
    Direction.WGRAD: (Role.Y, Role.X, Role.W),
}


@dataclass(frozen=True)
class Convolution:
    """One direction of a convolution. The geometry is always that of the forward direction."""

    direction: Direction
    dtype: DType
    out_dtype: DType
    batch: int
    channels: int
    filters: int
    groups: int
    x_size: Shape
    w_size: Shape
    stride: Shape
    # (before, after) per axis. Only a transposed convolution makes `after` negative, which crops x.
    padding: tuple[tuple[int, int], ...]
    dilation: Shape
    data_storage: StorageOrder = StorageOrder.CHANNELS_FIRST
    filter_storage: StorageOrder = StorageOrder.CHANNELS_FIRST
    flip: bool = False
    bias: bool = False
    # Forward only: a tensor like y, which is added before the activation.
    residual: bool = False
    activation: ActivationFunction | None = None
    # A complex dgrad that leaves the filter unconjugated: a transposed convolution, not the adjoint.
    plain_transpose: bool = False

    @property
    def rank(self) -> int:
        return len(self.x_size)

    @property
    def group_channels(self) -> int:
        return self.channels // self.groups

    @property
    def group_filters(self) -> int:
        return self.filters // self.groups

    @property
    def has_epilogue(self) -> bool:
        return self.bias or self.residual or self.activation is not None

    @cached_property
    def span(self) -> Shape:
        """How much of x the dilated filter covers."""
        return tuple(d * (k - 1) + 1 for k, d in zip(self.w_size, self.dilation, strict=True))

    @cached_property
    def padded_size(self) -> Shape:
        return tuple(size + sum(pair) for size, pair in zip(self.x_size, self.padding, strict=True))

    @cached_property
    def y_size(self) -> Shape:
        axes = zip(self.padded_size, self.span, self.stride, strict=True)
        return tuple((size - span) // stride + 1 for size, span, stride in axes)

    @property
    def reduction_length(self) -> int:
        """The most products that one element of the result sums."""
        if self.direction is Direction.WGRAD:
            return self.batch * math.prod(self.y_size)
        channels = self.group_channels if self.direction is Direction.FORWARD else self.group_filters
        return channels * math.prod(self.w_size)

    @cached_property
    def operations(self) -> int:
        """The count of real multiplications and additions in a direct convolution, the same in every direction."""
        products = self.batch * self.filters * self.group_channels * math.prod(self.w_size) * math.prod(self.y_size)
        return products * (8 if self.dtype.is_complex else 2)

    @property
    def input_roles(self) -> tuple[Role, ...]:
        roles: tuple[Role, ...] = _ROLES[self.direction][:2]
        if self.bias:
            roles += (Role.BIAS,)
        if self.residual:
            roles += (Role.RESIDUAL,)
        return roles

    @property
    def output_role(self) -> Role:
        return _ROLES[self.direction][2]

    def storage(self, role: Role) -> StorageOrder:
        return self.filter_storage if role is Role.W else self.data_storage

    def extents(self, role: Role) -> tuple[int, int, Shape]:
        """The outer, channel and spatial sizes of x, w or y."""
        if role is Role.W:
            return self.filters, self.group_channels, self.w_size
        if role is Role.X:
            return self.batch, self.channels, self.x_size
        return self.batch, self.filters, self.y_size

    def spec(self, role: Role) -> TensorSpec:
        if role is Role.BIAS:
            return TensorSpec(self.out_dtype, (self.extents(self.output_role)[1],))
        dtype = self.out_dtype if role is self.output_role else self.dtype
        return TensorSpec(dtype, self.storage(role).shape(*self.extents(role)))

    @cached_property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return tuple(self.spec(role) for role in self.input_roles)

    @cached_property
    def output(self) -> TensorSpec:
        return self.spec(self.output_role)

    @property
    def is_empty(self) -> bool:
        return self.batch == 0

    def __str__(self) -> str:
        """Part of the algorithm cache's key, so it must not change for an existing problem."""
        x, w = ("x".join(map(str, self.spec(role).shape)) for role in (Role.X, Role.W))
        details = {
            f"stride={self.stride}": max(self.stride) > 1,
            f"padding={self.padding}": any(map(any, self.padding)),
            f"dilation={self.dilation}": max(self.dilation) > 1,
            f"groups={self.groups}": self.groups > 1,
            f"{self.data_storage}": self.data_storage is not StorageOrder.CHANNELS_FIRST,
            f"filter={self.filter_storage}": self.filter_storage is not self.data_storage,
            f"to={self.out_dtype}": self.out_dtype is not self.dtype,
            "flip": self.flip,
            "bias": self.bias,
            "residual": self.residual,
            f"{self.activation}": self.activation is not None,
        }
        shown = (text.replace(" ", "") for text, applies in details.items() if applies)
        return " ".join([self.direction, self.dtype, f"x={x}", f"w={w}", *shown])


@dataclass(frozen=True)
class Softmax:
    """Softmax along the middle axis of an (outer, length, inner) tensor."""

    dtype: DType
    outer: int
    length: int
    inner: int
    log: bool

    @property
    def output(self) -> TensorSpec:
        return TensorSpec(self.dtype, (self.outer, self.length, self.inner))

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return (self.output,)

    @property
    def operations(self) -> int:
        return 5 * self.output.size

    @property
    def is_empty(self) -> bool:
        return self.output.size == 0

    def __str__(self) -> str:
        """Part of the algorithm cache's key, so it must not change for an existing problem."""
        name = "log_softmax" if self.log else "softmax"
        return f"{name} {self.dtype} x={self.outer}x{self.length}x{self.inner}"


Problem = Convolution | Softmax
