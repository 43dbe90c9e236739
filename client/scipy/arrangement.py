"""Views an array of any number of axes as a convolution's batch of one channel."""

import itertools
import math
from collections.abc import Collection
from typing import Any

import numpy as np

from convserve.client.gpu.libraries import library_of
from convserve.core.dtypes import Shape
from convserve.core.errors import InvalidArgumentError

MAX_FILTERED_AXES = 3


class Arrangement:
    """Leading axes that are not filtered are the batch. Others get one tap, or if too many, are moved to the batch."""

    def __init__(self, ndim: int, filtered: Collection[int]) -> None:
        if len(filtered) > MAX_FILTERED_AXES:
            raise InvalidArgumentError(
                f"the filter extends along {len(filtered)} axes; at most {MAX_FILTERED_AXES} can be filtered at once"
            )
        filtered = sorted(filtered) or [ndim - 1]
        runs = itertools.groupby(range(filtered[0], ndim), lambda axis: axis if axis in filtered else None)
        spatial = [list(axes) for _, axes in runs]
        if len(spatial) > MAX_FILTERED_AXES:
            spatial = [[axis] for axis in filtered]
        # The array's axes that make up the batch, and then each spatial axis.
        self._groups = [[axis for axis in range(ndim) if not any(axis in each for each in spatial)], *spatial]
        self._order = tuple(axis for group in self._groups for axis in group)

    def tensor(self, array: Any) -> Any:
        """Also for a filter that has all the array's axes."""
        batch, *spatial = (math.prod(array.shape[axis] for axis in group) for group in self._groups)
        return _transposed(array, self._order).reshape((batch, 1, *spatial))

    def padding(self, pairs: tuple[tuple[int, int], ...]) -> list[tuple[int, int]]:
        return [pairs[group[0]] for group in self._groups[1:]]

    def array(self, tensor: Any, shape: Shape) -> Any:
        array = tensor.reshape(tuple(shape[axis] for axis in self._order))
        return _transposed(array, tuple(np.argsort(self._order).tolist()))


def _transposed(array: Any, order: Shape) -> Any:
    if order == tuple(sorted(order)):
        return array
    library = library_of(array)
    return library.dense_copy(library.permute(array, order)) if library else array.transpose(order).copy()
