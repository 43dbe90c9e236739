"""Evaluates the nodes that depend on no input, and the shapes that exporters compute on the way to a reshape."""

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from convserve.client.onnx.model import OnnxNode
from convserve.core.dtypes import Array
from convserve.core.errors import InvalidArgumentError

# In a shape, a number between this and four times this is symbolic: a size that depends on the call.
SYMBOLIC_SIZE = -(2**40)

# These only rearrange their first input's elements (Concat: all its inputs'), so symbolic sizes can pass through them.
_DATA_MOVEMENT = frozenset(("Concat", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Unsqueeze"))
_FOLDABLE = _DATA_MOVEMENT | {
    *("Add", "Cast", "CastLike", "Constant", "ConstantOfShape", "Div", "Expand", "Flatten", "Mul", "Neg"),
    *("Reciprocal", "Shape", "Sqrt", "Sub", "Transpose"),
}
# Of the folded operators, only these have changed since opset 7, other than by gaining options: their attributes
# became inputs, in this order, with opset 10 (Slice) and 13.
_FORMER_ATTRIBUTES = {"Slice": ("starts", "ends", "axes"), "Squeeze": ("axes",), "Unsqueeze": ("axes",)}


class ConstantFolder(dict[str, Array]):
    def __init__(self, model: onnx.ModelProto) -> None:
        super().__init__((each.name, onnx.numpy_helper.to_array(each)) for each in model.graph.initializer)

    def fold(self, node: OnnxNode) -> bool:
        """Evaluates the node and stores its results. Returns False if they are not constant."""
        names = list(filter(None, node.proto.input))
        if node.operator not in _FOLDABLE or any(name not in self for name in names):
            return False
        moved = names if node.operator == "Concat" else names[:1] if node.operator in _DATA_MOVEMENT else []
        if any(has_symbolic_size(self[name]) for name in names if name not in moved):
            return False
        try:
            proto, added = _in_latest_opset(node)
            results = ReferenceEvaluator(proto).run(None, {name: self[name] for name in names} | added)
        except Exception as error:
            raise InvalidArgumentError(f"its constant value cannot be worked out: {error}") from error
        self.update(zip(node.proto.output, map(np.asarray, results), strict=False))
        return True


def _in_latest_opset(node: OnnxNode) -> tuple[onnx.NodeProto, dict[str, Array]]:
    """The node as the latest opset writes it, and the inputs that it gains.

    ONNX's evaluator reads a lone node in that opset, and its older Squeeze and Unsqueeze misread unsorted axes.
    """
    former = [name for name in _FORMER_ATTRIBUTES.get(node.operator, ()) if name in node.attributes]
    added = {f"{node.input(0)}:{name}": np.array(node.attributes[name], np.int64) for name in former}
    proto = onnx.helper.make_node(node.operator, [*node.proto.input, *added], node.proto.output)
    proto.attribute.extend(each for each in node.proto.attribute if each.name not in former)
    return proto, added


def has_symbolic_size(array: Array) -> bool:
    return array.dtype == np.int64 and bool(((array >= 4 * SYMBOLIC_SIZE) & (array <= SYMBOLIC_SIZE)).any())
