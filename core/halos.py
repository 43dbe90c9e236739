"""Halo arithmetic: which part of its operand a tile of a convolution's result needs."""

from typing import NamedTuple

from convserve.core.problem import Convolution


class ConvAxis(NamedTuple):
    """One spatial axis of a convolution. A range of x may reach past the ends of x, into the padding."""

    stride: int
    # How many elements of x the dilated filter covers.
    span: int
    padding_before: int

    @staticmethod
    def of(problem: Convolution, axis: int) -> "ConvAxis":
        return ConvAxis(problem.stride[axis], problem.span[axis], problem.padding[axis][0])

    @property
    def halo(self) -> int:
        """How many earlier windows reach into the window of one element of y."""
        return (self.span - 1) // self.stride

    def window_start(self, y: int) -> int:
        """The first element of x that this element of y reads."""
        return y * self.stride - self.padding_before

    def x_for(self, y: range) -> range:
        """The part of x whose unpadded convolution is exactly this tile of y, given zeros past the ends of x."""
        return range(self.window_start(y.start), self.window_start(y.stop - 1) + self.span)

    def y_for(self, x: range) -> tuple[range, tuple[int, int]]:
        """The part of dy that reaches this tile of dx, and the padding with which the tile would give that part."""
        first, last = x.start + self.padding_before, x.stop - 1 + self.padding_before
        # Where the stride skips some of x, the tile may begin after its first window has ended.
        start = min(-(-(first - self.span + 1) // self.stride), first // self.stride)
        y = range(start, last // self.stride + 1)
        return y, (first - start * self.stride, max(y[-1] * self.stride + self.span - 1 - last, 0))
