"""Evaluates the nodes that depend on no input, whatever their operator."""

from collections.abc import Iterable
from typing import cast

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from convserve.client.onnx.model import OnnxNode
from convserve.core.dtypes import Array
from convserve.core.errors import InvalidArgumentError

# ONNX's evaluator misreads the older forms of these, in which the inputs of this order were attributes.
_FORMER_ATTRIBUTES = {"Slice": ("starts", "ends", "axes"), "Squeeze": ("axes",), "Unsqueeze": ("axes",)}
_OPSET_WITH_INPUTS = 13
_RANDOM = ("Random", "Bernoulli", "Multinomial")


def is_foldable(node: OnnxNode) -> bool:
    """A random operator differs in each call, and nothing here knows what a vendor's computes."""
    return onnx.defs.has(node.operator) and not node.operator.startswith(_RANDOM)


class ConstantFolder(dict[str, Array]):
    def __init__(self, opset: int) -> None:
        super().__init__()
        self._opset = opset

    def add_initializers(self, tensors: Iterable[onnx.TensorProto]) -> None:
        self.update((each.name, onnx.numpy_helper.to_array(each)) for each in tensors)

    def fold(self, node: OnnxNode) -> bool:
        """Evaluates the node and stores its results. Returns False if they are not constant."""
        if not (all(name in self for name in node.inputs) and is_foldable(node)):
            return False
        former = [name for name in _FORMER_ATTRIBUTES.get(node.operator, ()) if name in node.attributes]
        added = {f"{node.input(0)}:{name}": np.array(node.attributes[name], np.int64) for name in former}
        proto = onnx.helper.make_node(node.operator, [*node.proto.input, *added], node.proto.output)
        proto.attribute.extend(each for each in node.proto.attribute if each.name not in former)
        given, outputs = {name: self[name] for name in node.inputs} | added, list(filter(None, proto.output))
        ends = [list(map(onnx.helper.make_empty_tensor_value_info, names)) for names in (given, outputs)]
        graph = onnx.helper.make_graph([proto], "", ends[0], ends[1])
        opset = max(self._opset, _OPSET_WITH_INPUTS) if node.operator in _FORMER_ATTRIBUTES else self._opset
        try:
            with np.errstate(all="ignore"):
                results = ReferenceEvaluator(graph, {"": opset}).run(None, given)
        except Exception as error:
            raise InvalidArgumentError(f"its constant value cannot be worked out: {error}") from error
        for name, result in zip(outputs, results, strict=True):
            # A sequence of tensors stays a list, for the next constant node.
            self[name] = cast(Array, result) if isinstance(result, list) else np.asarray(result)
        return True
