"""Works out the small tensors that depend only on constants and shapes, such as the target of a reshape."""

import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from convserve.core import index_maps
from convserve.core.dtypes import Array, Shape
from convserve.core.expressions import argument, evaluate
from convserve.core.graph import UNKNOWN, Node, Operator, Resolved
from convserve.core.operators import Kind, definition_of, formula_of

MAX_STATIC_ELEMENTS = 1024

_REDUCTIONS: dict[Operator, Callable[..., Array]] = {
    Operator.SUM: np.sum,
    Operator.PRODUCT: np.prod,
    Operator.MAX: np.max,
    Operator.MIN: np.min,
}


def with_static_value(node: Node, result: Resolved, inputs: Sequence[Resolved]) -> Resolved:
    """Adds the result's value, if its inputs have theirs and it is small."""
    values = [each.value for each in inputs if each.value is not None]
    if result.value is not None or len(values) < len(inputs) or not inputs:
        return result
    if UNKNOWN in result.shape or math.prod(max(size, 1) for size in result.shape) > MAX_STATIC_ELEMENTS:
        return result
    unknown = [np.zeros(each.shape, bool) if each.unknown is None else each.unknown for each in inputs]
    if definition_of(node).kind is Kind.POINTWISE:
        # Like a constant, a static float is not rounded to 16 bits, in which a count of pixels may be infinite.
        dtype = result.dtype.working if result.dtype.is_real_float else result.dtype
        formula = formula_of(node, dtype, [argument(at, each.dtype) for at, each in enumerate(inputs)])
        value, mask = evaluate(formula, values), reduce(np.logical_or, unknown)
    elif node.operator is Operator.RANGE:
        start, _, step = (each.reshape(()) for each in values)
        value, mask = start + np.arange(result.shape[0], dtype=step.dtype) * step, np.zeros(result.shape, bool)
    elif node.operator in _REDUCTIONS and values[0].size and result.dtype is result.dtype.working:
        with np.errstate(all="ignore"):
            value = _REDUCTIONS[node.operator](values[0], node.axes, keepdims=True)
        mask = np.asarray(unknown[0].any(node.axes, keepdims=True))
    elif (moved := _moved(result, values)) is not None:
        value, mask = moved, np.asarray(_moved(result, unknown))
        if not isinstance(result.work, index_maps.Concat):
            mask = mask | any(each.any() for each in unknown[1:])
    else:
        return result
    return result._replace(value=_spread(value, result.shape), unknown=_spread(mask, result.shape))


def _moved(result: Resolved, arrays: Sequence[Array]) -> Array | None:
    work, x = result.work, arrays[0]
    match work:
        case index_maps.Reshape():
            return x.reshape(result.shape)
        case index_maps.Expand():
            return x
        case index_maps.Transpose():
            return x.transpose(work.axes)
        case index_maps.Slice():
            return x[np.ix_(*work.kept)]
        case index_maps.Gather():
            return np.asarray(x.take(work.positions, work.axis))
        case index_maps.Concat():
            return np.concatenate(arrays, work.axis)
    return None


def _spread(array: Array, shape: Shape) -> Array:
    return np.asarray(array) if np.shape(array) == shape else np.broadcast_to(array, shape)
