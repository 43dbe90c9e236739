"""Finds the windows and paddings that an exporter may have worked out from an input's spatial size.

Most files declare a size that their network does not need, so the declaration alone fixes nothing.
"""

from collections import defaultdict

import onnx

from convserve.client.onnx import exporters
from convserve.client.onnx.declared_sizes import Need
from convserve.client.onnx.exporters import PoolOrigin
from convserve.client.onnx.importer import Importer
from convserve.client.onnx.model import OnnxNode
from convserve.core.dtypes import Shape
from convserve.core.errors import InvalidArgumentError
from convserve.core.graph import UNKNOWN

_POOLS = frozenset(("MaxPool", "AveragePool"))
_WINDOWED = _POOLS | {"Conv", "ConvTranspose"}
_GLOBAL_POOLS = frozenset(("GlobalMaxPool", "GlobalAveragePool", "ReduceMax", "ReduceMean"))
_FLATTENS = frozenset(("Flatten", "Reshape"))


def find_derived_windows(model: onnx.ModelProto, importer: Importer) -> None:
    """Call this after all the nodes have been converted."""
    nodes = [node for node in importer.converted if node.proto.output[0] in importer.sources]
    analysis = _SizeAnalysis(model, nodes, importer)
    for node in nodes:
        if part := analysis.size_dependent_part(node):
            importer.require(node, part, Need.SIZE)
        # An image without a batch axis has its height where every rule here expects the batch.
        is_spatial = node.operator in _WINDOWED | {"Resize", "Upsample"} and node.input(0) in importer.data
        if is_spatial and any(Need.BATCH in need for need in importer.sizes.needs(importer.operand(node))[2:]):
            importer.require(node, "input", Need.BATCH | Need.SIZE)


class _SizeAnalysis:
    def __init__(self, model: onnx.ModelProto, nodes: list[OnnxNode], importer: Importer):
        self._model, self._importer = model, importer
        # For each tensor, the operators that take it, and the first ones after it that work across pixels.
        self._users: dict[str, set[str]] = defaultdict(set)
        self._next_spatial: dict[str, set[str]] = defaultdict(set)
        # For each pooling window, the sizes that it is applied to.
        self._pooled_sizes: dict[Shape, set[Shape]] = defaultdict(set)
        for node in reversed(nodes):
            is_spatial = node.operator in _WINDOWED | _GLOBAL_POOLS | _FLATTENS
            for name in node.proto.input:
                self._users[name].add(node.operator)
                self._next_spatial[name] |= {node.operator} if is_spatial else self._next_spatial[node.proto.output[0]]
            if node.operator in _POOLS:
                self._pooled_sizes[self._window(node)].add(self._size(node))

    def size_dependent_part(self, node: OnnxNode) -> str | None:
        """The part of the node that may hold only at the declared size."""
        if node.operator in _POOLS and self._has_derived_window(node):
            return "window"
        if node.operator in _POOLS | {"Conv"} and self._has_derived_pads(node):
            return "padding"
        if node.operator == "ConvTranspose" and exporters.was_given_output_size(node):
            return "output padding"
        return "padding" if node.operator == "Pad" and self._is_derived_pad(node) else None

    def _is_derived_pad(self, node: OnnxNode) -> bool:
        output, pairs = node.proto.output[0], self._importer.constant_paddings.get(node.proto.output[0])
        # A sum or a concatenation itself refuses a size that needed another padding.
        if pairs is None or self._users[output] & {"Add", "Concat"}:
            return False
        if not any(map(any, pairs)):
            # Nobody writes such a Pad by hand, but exporters put one before an AveragePool.
            return "AveragePool" not in self._users[output]
        needs = self._importer.sizes.needs(self._importer.tensor(node.input(0)))
        users = self._importer.users[output]
        if not (users and all(user.operator in _POOLS | {"Conv"} for user in users)):
            return any(
                need is Need.SIZE and before != after for need, (before, after) in zip(needs, pairs, strict=True)
            )
        for user in users:
            steps = self._per_axis(user, "strides"), self._per_axis(user, "dilations")
            for (before, after), size, taps, stride, dilation in zip(
                pairs[2:], self._size(node), self._window(user), *steps, strict=True
            ):
                reach = dilation * (taps - 1)
                if size == UNKNOWN or not (before or after) or (stride == 1 and before + after == reach):
                    continue
                is_same = node.text("mode", "constant") == "constant" and before + after == reach - (size - 1) % stride
                if before != after or is_same:
                    return True
        return False

    def _has_derived_window(self, node: OnnxNode) -> bool:
        origin, window = exporters.pool_origin(self._model, node), self._window(node)
        axes = list(zip(self._size(node), window, strict=True))
        if origin is PoolOrigin.ADAPTIVE and any(size == UNKNOWN and taps > 1 for size, taps in axes):
            raise InvalidArgumentError(
                f"{node} is an adaptive pooling, whose window holds only at the size of the export, and the model "
                "does not declare that size; export it with fixed spatial sizes"
            )
        if origin in (PoolOrigin.ADAPTIVE, PoolOrigin.LAYER):
            return origin is PoolOrigin.ADAPTIVE
        if any(node.attributes.get("pads", ())) or any(size == UNKNOWN and taps > 1 for size, taps in axes):
            return False
        could_be_adaptive = self._could_be_adaptive(node)
        if origin is PoolOrigin.LIKELY_ADAPTIVE and could_be_adaptive:
            return True
        is_repeated = max(window) > 1 and len(self._pooled_sizes[window]) > 1
        if any(size == taps > 1 for size, taps in axes) and not is_repeated:
            return True
        if origin is PoolOrigin.FUNCTION or not could_be_adaptive:
            return False
        # The file does not say, so guess: an ordinary pooling recurs, or halves the size on the way to more layers.
        following = self._next_spatial[node.proto.output[0]]
        return bool(following & _FLATTENS) or not (is_repeated or (max(window) == 2 and following))

    def _could_be_adaptive(self, node: OnnxNode) -> bool:
        """Whether the pooling's windows tile its input exactly."""
        window, attributes = self._window(node), node.attributes
        return (
            self._per_axis(node, "strides") == window
            and set(self._per_axis(node, "dilations")) == {1}
            and not attributes.get("ceil_mode")
            and attributes.get("auto_pad", b"") in (b"", b"NOTSET")
            and all(size == UNKNOWN or size % taps == 0 for size, taps in zip(self._size(node), window, strict=True))
        )

    def _has_derived_pads(self, node: OnnxNode) -> bool:
        """With a stride, SAME padding depends on the size. So does ceil_mode, exported as pads before opset 10."""
        sizes, pads = self._size(node), node.attributes.get("pads", ())
        if len(pads) != 2 * len(sizes):
            return False
        steps = self._per_axis(node, "strides"), self._per_axis(node, "dilations")
        for axis, (size, taps, stride, dilation) in enumerate(zip(sizes, self._window(node), *steps, strict=True)):
            before, after = pads[axis], pads[axis + len(sizes)]
            if size == UNKNOWN or stride == 1 or not (before or after):
                continue
            total = dilation * (taps - 1) - (size - 1) % stride
            is_same = sorted((before, after)) == [total // 2, total - total // 2]
            # Pads of (0, stride - 1) are the same as ceil_mode at every size.
            is_ceil_for_one_size = node.operator in _POOLS and (before, after) != (0, stride - 1)
            if before != after and (is_same or is_ceil_for_one_size):
                return True
            if is_same and exporters.has_computed_pads(self._model, node):
                return True
        return False

    def _size(self, node: OnnxNode) -> Shape:
        """The spatial size of the node's input, at the size that the model declares."""
        return self._importer.sizes.declared(self._importer.tensor(node.input(0))).shape[2:]

    def _window(self, node: OnnxNode) -> Shape:
        if node.operator in _POOLS:
            return self._per_axis(node, "kernel_shape")
        return self._importer.constants[node.input(1)].shape[2:]

    def _per_axis(self, node: OnnxNode, name: str) -> Shape:
        values = tuple(node.attributes.get(name, [1]))
        return values * (len(self._size(node)) // len(values))
