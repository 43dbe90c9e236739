"""The difference between a tensor as its client sees it and as an algorithm wants it."""

import math
from functools import lru_cache
from typing import NamedTuple

from convserve.core.dtypes import DType, TensorSpec
from convserve.core.problem import Convolution, Problem, Role, StorageOrder
from convserve.server.engines.strided_copy import Copy
from convserve.server.engines.views import View


class Transposition(NamedTuple):
    """The client's (outer, rows, columns) is stored as (outer, columns, rows)."""

    dtype: DType
    outer: int
    rows: int
    columns: int

    @property
    def inverse(self) -> "Transposition":
        return Transposition(self.dtype, self.outer, self.columns, self.rows)

    @property
    def copy(self) -> Copy:
        seen, stored = (View.dense(TensorSpec(self.dtype, each[1:])) for each in (self, self.inverse))
        return Copy(stored, seen.move(1, 2))


def transpositions(asked: Problem, solved: Problem) -> tuple[Transposition | None, ...]:
    """The transposition of each input and then the output, between problems that differ only in layout."""
    if asked is solved or not (isinstance(asked, Convolution) and isinstance(solved, Convolution)):
        return (None,) * (len(asked.inputs) + 1)
    return _all_between(asked, solved)


@lru_cache(maxsize=1024)
def _all_between(asked: Convolution, solved: Convolution) -> tuple[Transposition | None, ...]:
    return tuple(_between(asked, solved, role) for role in (*asked.input_roles, asked.output_role))


def _between(asked: Convolution, solved: Convolution, role: Role) -> Transposition | None:
    if role is Role.BIAS or asked.storage(role) is solved.storage(role):
        return None
    outer, channels, spatial = asked.extents(role)
    if 1 in (channels, math.prod(spatial)):
        return None
    to_last = Transposition(asked.spec(role).dtype, outer, channels, math.prod(spatial))
    return to_last if solved.storage(role) is StorageOrder.CHANNELS_LAST else to_last.inverse
