"""What each of a model's tensors has become, as its nodes are read."""

import math
from collections import Counter
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from convserve.client.onnx.constants import STAND_IN, Constants, has_stand_in
from convserve.client.onnx.layers import Layer
from convserve.client.onnx.model import OnnxNode, declared_shape, opset_of
from convserve.client.programs.graph import Graph, GraphTensor
from convserve.core.dtypes import Array
from convserve.core.errors import InvalidArgumentError

_DTYPES = {
    onnx.TensorProto.FLOAT16: "float16",
    onnx.TensorProto.BFLOAT16: "bfloat16",
    onnx.TensorProto.FLOAT: "float32",
    onnx.TensorProto.DOUBLE: "float64",
}


class Reader:
    def __init__(self, model: onnx.ModelProto, nodes: list[OnnxNode], dtype: Any) -> None:
        self._model, self.opset = model, opset_of(model)
        self.constants = Constants(model)
        self._uses = Counter(name for node in nodes for name in node.proto.input)
        self._uses.update(each.name for each in model.graph.output)
        inputs = [each for each in model.graph.input if each.name not in self.constants]
        self.element_type = _element_type(inputs)
        self.graph = Graph(_DTYPES[self.element_type] if dtype is None else dtype)
        self._results: dict[str, GraphTensor | Layer] = {}
        self._names = {each.name for each in inputs}
        # Of each tensor: the number that stands for its batch, and the batch that the model declares, if any.
        self.batches: dict[str, tuple[int, int | None]] = {}
        for position, each in enumerate(inputs, 1):
            shape = declared_shape(each)
            if not 2 <= len(shape) <= 5 or shape[1] is None:
                raise InvalidArgumentError(
                    f"input {each.name!r} has shape {shape}; it needs a batch, fixed channels, and 0 to 3 spatial axes"
                )
            self._results[each.name] = self.graph.input(each.name, shape[1], len(shape) - 2)
            self.batches[each.name] = STAND_IN - position, shape[0]

    def note(self, node: OnnxNode, result: GraphTensor | Layer) -> None:
        first, *others = node.proto.output
        if any(self._uses[name] for name in filter(None, others)):
            raise InvalidArgumentError("only its first output can be used")
        self._results[first] = result
        if first not in self.batches:
            self.batches[first] = next(self.batches[name] for name in node.proto.input if name in self.batches)

    def name_for(self, node: OnnxNode) -> str:
        """The node's own, where that is fit to be one."""
        name = stem = node.printable_name
        while name in self._names:
            name = f"{stem}~{len(self._names)}" if name == stem else f"{name}~"
        self._names.add(name)
        return name

    def tensor(self, name: str) -> GraphTensor:
        if name not in self._results:
            raise InvalidArgumentError(f"{name!r} is {'a constant' if name in self.constants else 'not defined'}")
        if isinstance(result := self._results[name], Layer):
            result = self._results[name] = result.add_to(self.graph)
        return result

    def layer(self, node: OnnxNode, name: str) -> Layer:
        """The one that makes this tensor, if nothing else takes its result; or else a new one that changes nothing."""
        if isinstance(result := self._results.get(name), Layer) and self._uses[name] == 1:
            return result
        return Layer.identity(self.name_for(node), self.tensor(name))

    def passed_on(self, name: str) -> GraphTensor | Layer:
        return self._results[name] if self._uses[name] == 1 and name in self._results else self.tensor(name)

    def constant(self, name: str) -> Array:
        if name not in self.constants or has_stand_in(self.constants[name]):
            raise InvalidArgumentError(f"{name!r} must be a constant" if name else "it lacks an input")
        return self.constants[name]

    def numbers(self, name: str) -> Array:
        return self.constant(name).astype(np.float64)

    def declared_sample_size(self, name: str) -> int | None:
        """How many elements one sample of a tensor has, at the input shapes that the model declares."""
        rest = self._declared_shapes.get(name, [None, None])[1:]
        return None if None in rest else math.prod(filter(None, rest))

    @cached_property
    def _declared_shapes(self) -> dict[str, list[int | None]]:
        graph = onnx.shape_inference.infer_shapes(self._model).graph
        return {each.name: declared_shape(each) or [None, None] for each in (*graph.input, *graph.value_info)}


def _element_type(inputs: list[onnx.ValueInfoProto]) -> Any:
    types = {each.type.tensor_type.elem_type for each in inputs}
    if len(types) != 1 or not types <= _DTYPES.keys():
        named = ", ".join(sorted(map(onnx.TensorProto.DataType.Name, types))) or "missing"
        raise InvalidArgumentError(f"the model's inputs are {named}; they must all have one floating-point type")
    return types.pop()
