"""Along one spatial axis: what a tile of a result needs of its operand. Ranges may reach past the operand's ends."""

from typing import NamedTuple


class Axis(NamedTuple):
    stride: int
    # How much of x the dilated filter covers.
    span: int
    padding_before: int

    def x_for(self, y: range) -> range:
        """With zeros where x has none, this much gives exactly the tile, with no padding."""
        start = y.start * self.stride - self.padding_before
        return range(start, start + (len(y) - 1) * self.stride + self.span)

    def y_for(self, x: range) -> tuple[range, tuple[int, int]]:
        """The part of dy that reaches a tile of dx, and the padding with which that tile would give that part."""
        first, last = x.start + self.padding_before, x.stop - 1 + self.padding_before
        # Where the stride skips some of x, the tile may begin after its first window has ended.
        start = min(-(-(first - self.span + 1) // self.stride), first // self.stride)
        y = range(start, last // self.stride + 1)
        return y, (first - start * self.stride, max(y[-1] * self.stride + self.span - 1 - last, 0))
