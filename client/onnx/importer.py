"""The state of an import: what each of the model's tensors has become in the graph so far."""

import math
from collections import Counter
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from convserve.client.onnx.batchnorm_folding import FoldableLayer
from convserve.client.onnx.constant_folding import SYMBOLIC_SIZE, ConstantFolder, has_symbolic_size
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


class Importer:
    def __init__(self, model: onnx.ModelProto, nodes: list[OnnxNode], dtype: Any) -> None:
        self._model, self.opset = model, opset_of(model)
        self.constants = ConstantFolder(model)
        self._uses = Counter(name for node in nodes for name in node.proto.input)
        self._uses.update(each.name for each in model.graph.output)
        inputs = [each for each in model.graph.input if each.name not in self.constants]
        self.element_type = _element_type(inputs)
        self.graph = Graph(_DTYPES[self.element_type] if dtype is None else dtype)
        self._results: dict[str, GraphTensor | FoldableLayer] = {}
        self._names = {each.name for each in inputs}
        # For each tensor: the symbolic size of its batch, and the batch size that the model declares, if any.
        self.batches: dict[str, tuple[int, int | None]] = {}
        for position, each in enumerate(inputs, 1):
            shape = declared_shape(each)
            if not 2 <= len(shape) <= 5 or shape[1] is None:
                raise InvalidArgumentError(
                    f"input {each.name!r} has shape {shape}; it needs a batch, fixed channels, and 0 to 3 spatial axes"
                )
            self._results[each.name] = self.graph.input(each.name, shape[1], len(shape) - 2)
            self.batches[each.name] = SYMBOLIC_SIZE - position, shape[0]

    def set_result(self, node: OnnxNode, result: GraphTensor | FoldableLayer) -> None:
        first, *others = node.proto.output
        if any(self._uses[name] for name in filter(None, others)):
            raise InvalidArgumentError("only its first output can be used")
        self._results[first] = result
        if first not in self.batches:
            self.batches[first] = next(self.batches[name] for name in node.proto.input if name in self.batches)

    def name_for(self, node: OnnxNode) -> str:
        """A name for the node that is unique in the graph, as close to its own as possible."""
        name = stem = node.printable_name
        while name in self._names:
            name = f"{stem}~{len(self._names)}" if name == stem else f"{name}~"
        self._names.add(name)
        return name

    def tensor(self, name: str) -> GraphTensor:
        if name not in self._results:
            raise InvalidArgumentError(f"{name!r} is {'a constant' if name in self.constants else 'not defined'}")
        if isinstance(result := self._results[name], FoldableLayer):
            result = self._results[name] = result.add_to(self.graph)
        return result

    def layer(self, node: OnnxNode, name: str) -> FoldableLayer:
        """The layer that makes this tensor, if nothing else uses the tensor; or else a new identity layer."""
        if isinstance(result := self._results.get(name), FoldableLayer) and self._uses[name] == 1:
            return result
        return FoldableLayer.identity(self.name_for(node), self.tensor(name))

    def pass_through(self, name: str) -> GraphTensor | FoldableLayer:
        return self._results[name] if self._uses[name] == 1 and name in self._results else self.tensor(name)

    def constant(self, name: str) -> Array:
        if name not in self.constants or has_symbolic_size(self.constants[name]):
            raise InvalidArgumentError(f"{name!r} must be a constant" if name else "it lacks an input")
        return self.constants[name]

    def constant_as_float64(self, name: str) -> Array:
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
