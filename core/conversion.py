"""A convolution with a padding mode or camera data, as copies around a plain one, which alone is tuned and cached."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from convserve.core.boundaries import Boundary
from convserve.core.dtypes import Array, DType, TensorSpec
from convserve.core.problem import Convolution, Direction

# A sum that should be a whole number may fall this far short of it by rounding, and must not lose 1 when it is cut.
TRUNCATION_SLACK = 2.0**-20


@dataclass(frozen=True)
class Conversion:
    # The caller's geometry, in the dtypes that it is computed in.
    asked: Convolution
    boundary: Boundary
    # As the caller has them: the first two inputs, and the result.
    input_dtypes: tuple[DType, DType]
    result_dtype: DType

    @staticmethod
    def of(
        asked: Convolution, boundary: Boundary, input_dtypes: tuple[DType, DType], result_dtype: DType
    ) -> "Conversion | None":
        """None if the convolution is plain already."""
        if max(map(max, asked.padding)) <= 0:
            boundary = Boundary.ZEROS
        is_plain = boundary is Boundary.ZEROS and (*input_dtypes, result_dtype) == (*[asked.dtype] * 2, asked.out_dtype)
        return None if is_plain else Conversion(asked, boundary, input_dtypes, result_dtype)

    @cached_property
    def margins(self) -> tuple[tuple[int, int], ...]:
        """The padding that is written out around x."""
        if self.boundary is Boundary.ZEROS:
            return ((0, 0),) * self.asked.rank
        return tuple((before, max(after, 0)) for before, after in self.asked.padding)

    @cached_property
    def inner(self) -> Convolution:
        asked = self.asked
        if self.boundary is Boundary.ZEROS:
            return asked
        inner = replace(
            asked,
            x_size=tuple(size + sum(pair) for size, pair in zip(asked.x_size, self.margins, strict=True)),
            padding=tuple((0, min(after, 0)) for _, after in asked.padding),
        )
        # dgrad's bias and activation must wait until the margins have been added to dx.
        return replace(inner, bias=False, activation=None) if asked.direction is Direction.DGRAD else inner

    @cached_property
    def inputs(self) -> tuple[TensorSpec, ...]:
        first, second, *others = self.asked.inputs
        return TensorSpec(self.input_dtypes[0], first.shape), TensorSpec(self.input_dtypes[1], second.shape), *others

    @property
    def output(self) -> TensorSpec:
        return TensorSpec(self.result_dtype, self.asked.output.shape)


def truncated(values: Array) -> Array:
    """Drops the fractions of float64 sums, as a C cast does. `store` in elements.cu is its twin."""
    with np.errstate(invalid="ignore"):
        whole: Array = (values + np.copysign(TRUNCATION_SLACK, values)).astype(np.int64)
    return whole
