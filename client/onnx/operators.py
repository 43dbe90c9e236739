"""The table of the ONNX operators that a program can hold, and the refusal of all others."""

from collections.abc import Callable, Iterable
from typing import Any

from convserve.client.onnx import arithmetic, layers, movement, reductions
from convserve.client.onnx.constant_folding import is_foldable
from convserve.client.onnx.importer import Importer
from convserve.client.onnx.model import OnnxNode
from convserve.core.errors import InvalidArgumentError

# Each returns its result, or a list of several. One that returns None has stored them itself.
CONVERTERS: dict[str, Callable[[Importer, OnnxNode], Any]] = {
    **dict.fromkeys(("Conv", "ConvTranspose"), layers.convolution),
    "Gemm": layers.gemm,
    "MatMul": layers.matmul,
    "BatchNormalization": layers.batch_norm,
    **dict.fromkeys(("MaxPool", "AveragePool"), layers.pooling),
    **dict.fromkeys(arithmetic.ARITHMETIC_OPERATORS, arithmetic.arithmetic),
    **dict.fromkeys(arithmetic.SAME, arithmetic.same),
    **dict.fromkeys(arithmetic.COMPOSED, arithmetic.composed),
    "Pow": arithmetic.power,
    "Clip": arithmetic.clip,
    **dict.fromkeys(("Cast", "CastLike"), arithmetic.cast),
    **dict.fromkeys(("Identity", "Dropout"), arithmetic.identity),
    **dict.fromkeys(("Shape", "Size"), movement.shape),
    "ConstantOfShape": movement.constant_of_shape,
    "Range": movement.number_range,
    "Flatten": movement.flatten,
    "Reshape": movement.reshape,
    "Squeeze": movement.squeeze,
    "Unsqueeze": movement.unsqueeze,
    "Transpose": movement.transpose,
    "Expand": movement.expand,
    "Tile": movement.tile,
    "Slice": movement.slicing,
    "Split": movement.split,
    "Gather": movement.gather,
    "Concat": movement.concat,
    "Pad": movement.pad,
    **dict.fromkeys(("Resize", "Upsample"), movement.resize),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), movement.depth_and_space),
    **dict.fromkeys(reductions.REDUCE_OPERATORS, reductions.reduction),
    **dict.fromkeys(("GlobalMaxPool", "GlobalAveragePool"), reductions.global_pooling),
    **dict.fromkeys(("ArgMax", "ArgMin"), reductions.position),
    **dict.fromkeys(("Softmax", "LogSoftmax"), reductions.softmax),
    **{f"{kind}Normalization": reductions.normalisation for kind in ("Instance", "Group", "Layer", "RMS")},
    "LpNormalization": reductions.lp_normalisation,
    "LRN": reductions.local_response,
}

# The families that stay out, by a part of their operators' names.
_FAMILIES = {
    "attention": ("Attention",),
    "a recurrent layer": ("LSTM", "GRU", "RNN"),
    "control flow": ("If", "Loop", "Scan"),
    "non-maximum suppression": ("NonMaxSuppression", "NMS"),
    "quantisation": ("uantize", "QLinear", "Integer", "QGemm"),
}


class UnsupportedError(InvalidArgumentError):
    def __init__(self, missing: dict[str, OnnxNode]) -> None:
        listed = "; ".join(f"{what}, first at node {node.printable_name!r}" for what, node in missing.items())
        super().__init__(f"the model needs what a program cannot run: {listed}. docs/operators.md lists what it can")


def refuse_unsupported(nodes: Iterable[OnnxNode], data: Iterable[str]) -> None:
    """Names all that is missing. `data` has the tensors known so far that depend on an input's elements."""
    data, missing = set(data), dict[str, OnnxNode]()
    for node in nodes:
        count = sum(name in data for name in node.proto.input[:2])
        reads_data = not data.isdisjoint(node.inputs)
        if node.operator in ("MatMul", "Gemm") and count == 2:
            missing.setdefault("attention, or another product of two matrices that both depend on the input", node)
        elif node.operator not in CONVERTERS:
            is_constant = not (count if node.operator == "If" else reads_data)
            if not (is_constant and is_foldable(node)):
                missing.setdefault(describe(node), node)
        if reads_data and node.operator not in ("Shape", "Size"):
            data.update(node.proto.output)
    if missing:
        raise UnsupportedError(missing)


def describe(node: OnnxNode) -> str:
    families = [family for family, parts in _FAMILIES.items() if any(part in node.operator for part in parts)]
    return f"{node.operator} ({families[0]})" if families else node.operator
