"""Recognises activations, group normalisation and changes of layout in the several nodes that exporters write."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from convserve.client.onnx.constant_folding import ConstantFolder
from convserve.client.onnx.importer import Importer
from convserve.client.onnx.model import OnnxNode
from convserve.client.programs.graph import GraphTensor
from convserve.core.dtypes import Array, DType
from convserve.core.expressions import FUNCTIONS, argument, evaluate
from convserve.core.formulas import activate
from convserve.core.graph import Operator
from convserve.core.problem import ActivationFunction, Gate

_MAX_NODES = 10
_POINTS = np.concatenate([np.linspace(-8, 8, 129), [-1e4, -100, -20, 20, 100, 1e4]])
_ARITHMETIC: dict[str, Callable[..., Any]] = {"Add": np.add, "Mul": np.multiply, "Div": np.divide, "Pow": np.power}
# Each gate is arithmetic around one of these.
_GATES = {
    "Sigmoid": Gate.SILU,
    "Erf": Gate.GELU,
    "Tanh": Gate.GELU_TANH,
    "HardSigmoid": Gate.HARD_SWISH,
    "Clip": Gate.HARD_SWISH,
}


def as_gate(importer: Importer, node: OnnxNode) -> GraphTensor | None:
    """A product that is SiLU, GELU or hard swish of one of its factors.

    Exporters and authors order the factors in every way, so the nodes are evaluated and not matched.
    """
    for root in dict.fromkeys(_factors(importer, node.proto.output[0], _MAX_NODES)):
        function = _ScalarFunction(importer, root)
        with np.errstate(all="ignore"):
            values = function.of(node.proto.output[0])
        if (
            values is not None
            and len(gates := [_GATES[each] for each in function.seen.values() if each in _GATES]) == 1
        ):
            expected = evaluate(activate(ActivationFunction(gate=gates[0]), argument(0, DType.FLOAT64)), [_POINTS])
            if np.allclose(values, expected, function.tolerance, function.tolerance):
                return importer.graph._add(Operator(gates[0]), [importer.tensor(root)], None)
    return None


def _factors(importer: Importer, name: str, depth: int) -> Iterator[str]:
    node = importer.producers.get(name)
    if depth and node and node.operator in ("Mul", "Div"):
        for factor in filter(importer.data.__contains__, node.inputs):
            yield factor
            yield from _factors(importer, factor, depth // 2)


class _ScalarFunction:
    def __init__(self, importer: Importer, root: str) -> None:
        self._importer, self._root = importer, root
        # The operator that makes each tensor on the way.
        self.seen: dict[str, str] = {}
        # The constants are as exact as the file's dtype.
        self.tolerance = 1e-6

    def of(self, name: str) -> Array | None:
        """The tensor's values where the root has the test points. None if it depends on anything else."""
        if name == self._root:
            return _POINTS
        if (constant := self._importer.constants.get(name)) is not None:
            self.tolerance = max(self.tolerance, {"float16": 2e-3, "bfloat16": 2e-2}.get(constant.dtype.name, 0))
            return constant.astype(np.float64) if constant.shape in ((), (1,)) else None
        node = self._importer.producers.get(name)
        if not node or node.operator not in (*_ARITHMETIC, *_GATES) or len(self.seen) > _MAX_NODES:
            return None
        self.seen[name] = node.operator
        operands: list[Any] = list(map(self.of, node.proto.input))
        if any(each is None for each in operands):
            return None
        x, given = operands[0], node.attributes
        if node.operator == "Clip":
            return np.asarray(np.clip(*(*operands, given.get("min", -np.inf), given.get("max", np.inf))[:3]))
        if node.operator == "HardSigmoid":
            return np.asarray(np.clip(x * given.get("alpha", 0.2) + given.get("beta", 0.5), 0, 1))
        return np.asarray((_ARITHMETIC.get(node.operator) or FUNCTIONS[node.operator.lower()])(*operands))


def as_group_norm(importer: Importer, node: OnnxNode) -> bool:
    """Converts Reshape to N,G,-1, InstanceNormalization, and Reshape back, if this is the first of those."""
    chain = [node]
    for operator in ("InstanceNormalization", "Reshape"):
        users = importer.users[name := chain[-1].proto.output[0]]
        if len(users) != 1 or users[0].operator != operator or users[0].input(0) != name or importer.is_output(name):
            return False
        chain.append(users[0])
    _, norm, back = chain
    target, scale, bias = (importer.constants.get(name) for name in (node.input(1), *norm.proto.input[1:]))
    x = importer.operand(node)
    if target is None or scale is None or bias is None or len(target) != 3 or len(x.shape) < 2:
        return False
    declared, groups, shape = importer.sizes.declared(x).shape, scale.size, importer.producers.get(back.input(1))
    is_computed = (
        shape and shape.operator == "Shape" and shape.inputs == node.inputs[:1] and "end" not in shape.attributes
    )
    is_restored = is_computed or np.array_equal(importer.constants.get(back.input(1), ()), declared)
    if (
        not is_restored
        or target[0] not in (0, declared[0])
        or target[1] != groups
        or x.shape[1] < 1
        or x.shape[1] % groups
    ):
        return False
    per_channel = (
        None if (each == plain).all() else each.repeat(x.shape[1] // groups) for each, plain in ((scale, 1), (bias, 0))
    )
    result = importer.graph.group_norm(x, groups, *per_channel, epsilon=norm.attributes.get("epsilon", 1e-5))
    # The two tensors in between are never read.
    for each in chain:
        importer.set_results(each, [result])
    return True


def as_unchanged(importer: Importer, node: OnnxNode) -> GraphTensor | None:
    """A Gather of all of a flattened tensor, in order. PyTorch writes one where it only changes strides."""
    flattening = importer.producers.get(node.input(0))
    if (
        not flattening
        or flattening.operator != "Reshape"
        or not np.array_equal(importer.constants.get(flattening.input(1), 0), [-1])
    ):
        return None
    x, positions = importer.operand(flattening), importer.constants.get(node.input(1))
    shape = importer.sizes.declared(x).shape
    if positions is None:
        shape, positions = importer.sizes.rebatched(x).shape, _with_another_batch(importer, node.input(1))
    is_in_order = positions is not None and np.array_equal(positions.ravel(), np.arange(positions.size))
    return x if positions is not None and is_in_order and positions.shape == shape else None


def _with_another_batch(importer: Importer, name: str) -> Array | None:
    """The value of a tensor that is computed from shapes, however large it is."""
    if name in importer.constants or name in importer.data:
        return importer.constants.get(name)
    known = importer.sizes.rebatched(importer.tensor(name, meets_data=False))
    if known.value is not None:
        return None if np.any(known.unknown) else known.value.astype(known.dtype.numpy)
    node, values = importer.producers[name], ConstantFolder(importer.opset)
    values.update((each, value) for each in node.inputs if (value := _with_another_batch(importer, each)) is not None)
    return values[name] if values.fold(node) else None
