"""Which operators join the convolution before them, as its epilogue.

The tuner then decides whether one kernel does all of a fused convolution, or several.
"""

from dataclasses import replace
from typing import NamedTuple

from convserve.core.dtypes import Shape, TensorSpec
from convserve.core.problem import ActivationFunction, Convolution, Direction
from convserve.server.compiler.builder import Builder
from convserve.server.compiler.values import Value


class Layer(NamedTuple):
    """A convolution that is not yet an instruction, since the one node that reads it may still join it."""

    work: Convolution
    inputs: tuple[int, ...]
    # Its result, the layout of that, and the axis of its channels.
    spec: TensorSpec
    order: Shape
    channel_axis: int
    # The transposition that follows it.
    axes: Shape

    def transposed(self, axes: Shape) -> "Layer":
        return self._replace(axes=tuple(self.axes[axis] for axis in axes))

    @property
    def takes_residual(self) -> bool:
        return self.work.direction is Direction.FORWARD and not (self.work.residual or self.work.activation)

    def with_residual(self, other: Value) -> "Layer | None":
        """None if the other tensor would need a kernel to lie like the result, since that kernel can as well add."""
        buffer = other.transposed([self.axes.index(axis) for axis in range(len(self.axes))]).buffer_in(self.order)
        if buffer is None:
            return None
        return self._replace(work=replace(self.work, residual=True), inputs=(*self.inputs, buffer))

    def with_activation(self, activation: ActivationFunction, has_kernel_after: bool) -> "Layer | None":
        """A dense layer leaves an expensive activation to a generated kernel that follows anyway."""
        is_expensive = activation.gate or activation.sigmoid
        is_left = is_expensive and has_kernel_after and self.work.group_channels > 1
        if self.work.activation or is_left or not activation.is_fusible:
            return None
        return self._replace(work=replace(self.work, activation=activation))

    def emit(self, builder: Builder, has_kernel_after: bool = False) -> Value:
        """A bias alone is left to a generated kernel that follows anyway, since a plain layer has more algorithms."""
        work = self.work
        if not (has_kernel_after and work.bias) or work.residual or work.activation:
            return builder.emit(work, self.inputs, self.spec, self.order).transposed(self.axes)
        plain = builder.emit(replace(work, bias=False), self.inputs[:-1], self.spec, self.order)
        bias = per_channel(builder.weight(self.inputs[-1]), len(self.order), self.channel_axis)
        return builder.pointwise(lambda y, bias: y + bias, plain.dtype, plain, bias).transposed(self.axes)


def per_channel(weights: Value, rank: int, channel_axis: int) -> Value:
    return weights.reshaped(tuple(weights.size if axis == channel_axis else 1 for axis in range(rank)))
