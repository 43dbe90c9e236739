"""Folds a scale and a shift, such as a batch normalisation, into the weights of the layer before."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from convserve.client.programs.graph import Graph, GraphTensor
from convserve.core.dtypes import Array
from convserve.core.errors import InvalidArgumentError
from convserve.core.graph import UNKNOWN, Operator


@dataclass(frozen=True)
class FoldableLayer:
    """A convolution or dense layer not yet in the graph. Its weights stay in float64, so that they are rounded once."""

    operator: Operator
    name: str
    x: GraphTensor
    w: Array
    bias: Array | None = None
    keywords: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def identity(name: str, x: GraphTensor) -> "FoldableLayer":
        channels, rank = x.shape[1], len(x.shape) - 2
        if channels == UNKNOWN:
            raise InvalidArgumentError("the number of its channels depends on the call")
        w = np.ones((channels, 1, *[1] * rank))
        return FoldableLayer(Operator.CONV if rank else Operator.DENSE, name, x, w, keywords={"groups": channels})

    @property
    def channels(self) -> int:
        is_transposed = self.operator is Operator.CONV_TRANSPOSE
        return int(self.w.shape[1] * self.keywords["groups"] if is_transposed else self.w.shape[0])

    def scaled(self, scale: Array, shift: Array) -> "FoldableLayer":
        """`scale` and `shift` have one value per channel of the result."""
        if scale.shape != (self.channels,) or shift.shape != (self.channels,):
            raise InvalidArgumentError(f"it needs one value for each of {self.channels} channels")
        if self.operator is Operator.CONV_TRANSPOSE:
            groups = self.keywords["groups"]
            w = self.w.reshape(groups, len(self.w) // groups, self.w.shape[1], -1) * scale.reshape(groups, 1, -1, 1)
        else:
            w = self.w.reshape(len(self.w), -1) * scale[:, None]
        return replace(self, w=w.reshape(self.w.shape), bias=shift if self.bias is None else self.bias * scale + shift)

    def add_to(self, graph: Graph) -> GraphTensor:
        result: GraphTensor = getattr(graph, self.operator)(self.x, self.w, self.bias, name=self.name, **self.keywords)
        return result
