"""Gives the NaNs and infinities of a plain sum of products, whichever algorithm computes the finite part."""

from collections.abc import Callable
from typing import Any

import numpy as np

from convserve.core.dtypes import Array


def correlate(
    x: Array,
    w: Array,
    skips_zeros: bool,
    dtype: np.dtype[Any],
    correlate_finite: Callable[[Array, Array, np.dtype[Any]], Array],
) -> Array:
    result = correlate_finite(np.where(np.isfinite(x), x, 0), np.where(np.isfinite(w), w, 0), dtype)

    def reached(*pairs: tuple[Array, Array]) -> Array:
        """The results in which, for any of the pairs, a marked element meets a marked weight."""
        found = np.zeros(result.shape, bool)
        for elements, weights in pairs:
            if elements.any() and weights.any():
                found |= correlate_finite(elements.view(np.uint8), weights, np.dtype(np.float32)) > 0.5
        return found

    used, everywhere = (w != 0) | (not skips_zeros), np.ones(x.shape, bool)
    if dtype.kind == "c":
        result[reached((~np.isfinite(x), used), (everywhere, ~np.isfinite(w)))] = complex(np.nan, np.nan)
        return result
    above, below = (
        reached(
            (x == np.inf, signed > 0), (x == -np.inf, signed < 0), (x > 0, signed == np.inf), (x < 0, signed == -np.inf)
        )
        for signed in (w.astype(np.float64), -w.astype(np.float64))
    )
    invalid = reached(
        (np.isnan(x), used), (everywhere, np.isnan(w)), (np.isinf(x), used & (w == 0)), (x == 0, np.isinf(w))
    )
    result[above], result[below] = np.inf, -np.inf
    result[invalid | (above & below)] = np.nan
    return result
