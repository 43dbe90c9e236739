"""Folds a scale and a shift, such as a batch normalisation, into the weights of the layer before."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from convserve.client.programs.graph import Graph, GraphTensor
from convserve.core.dtypes import Array, Shape
from convserve.core.graph import Operator


@dataclass(frozen=True)
class FoldableLayer:
    """A convolution or dense layer not yet in the graph. Its weights stay in float64, so that they are rounded once."""

    operator: Operator
    name: str
    x: GraphTensor
    w: Array
    bias: Array | None = None
    keywords: dict[str, Any] = field(default_factory=dict)
    # A transposition that follows it.
    axes: Shape | None = None

    @staticmethod
    def identity(name: str, x: GraphTensor) -> "FoldableLayer":
        channels, rank = x.shape[1], len(x.shape) - 2
        w = np.ones((channels, 1, *[1] * rank))
        return FoldableLayer(Operator.CONV if rank else Operator.DENSE, name, x, w, keywords={"groups": channels})

    @property
    def channels(self) -> int:
        is_transposed = self.operator is Operator.CONV_TRANSPOSE
        return int(self.w.shape[1] * self.keywords["groups"] if is_transposed else self.w.shape[0])

    def per_channel(self, array: Array) -> Array | None:
        """An array that broadcasts against the result, as one value per channel. None if it varies otherwise."""
        rank = len(self.x.shape)
        axis = rank - 1 if self.operator is Operator.DENSE else 1
        axis = self.axes.index(axis) if self.axes else axis
        sizes = (1,) * (rank - array.ndim) + array.shape
        if array.ndim > rank or array.size != sizes[axis] or array.size not in (1, self.channels):
            return None
        return np.broadcast_to(array.ravel(), self.channels) if np.isfinite(array).all() else None

    def scaled(self, scale: Array, shift: Array) -> "FoldableLayer":
        """`scale` and `shift` have one value per channel of the result."""
        if self.operator is Operator.CONV_TRANSPOSE:
            groups = self.keywords["groups"]
            w = self.w.reshape(groups, len(self.w) // groups, self.w.shape[1], -1) * scale.reshape(groups, 1, -1, 1)
        else:
            w = self.w.reshape(len(self.w), -1) * scale[:, None]
        return replace(self, w=w.reshape(self.w.shape), bias=shift if self.bias is None else self.bias * scale + shift)

    def add_to(self, graph: Graph) -> GraphTensor:
        name = graph._unused_name(self.name)
        result: GraphTensor = getattr(graph, self.operator)(self.x, self.w, self.bias, name=name, **self.keywords)
        return graph.transpose(result, self.axes) if self.axes else result
