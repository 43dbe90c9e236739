"""Tells which PyTorch operation a node was exported from, by the marks that each of the two exporters leaves."""

import re
from enum import Enum, auto

import onnx

from convserve.client.onnx.model import OnnxNode, opset_of


class PoolOrigin(Enum):
    # The default exporter's metadata names an adaptive pooling.
    ADAPTIVE = auto()
    # The node has the form that its exporter gives an adaptive pooling, and nothing marks it as another kind.
    LIKELY_ADAPTIVE = auto()
    # A layer such as nn.MaxPool2d, whose window was chosen before any input was seen.
    LAYER = auto()
    # Not adaptive, but the model may have computed its window, as in avg_pool2d(x, x.shape[2:]).
    FUNCTION = auto()
    UNKNOWN = auto()


def pool_origin(model: onnx.ModelProto, node: OnnxNode) -> PoolOrigin:
    if classes := _metadata(node, "pkg.torch.onnx.class_hierarchy"):
        return _origin_from_metadata(node, classes)
    is_from_default_exporter = "auto_pad" in node.attributes or node.name.startswith("node_")
    if model.producer_name != "pytorch" or is_from_default_exporter:
        return PoolOrigin.UNKNOWN
    if node.operator == "MaxPool" and opset_of(model) < 10:
        return PoolOrigin.UNKNOWN
    # The TorchScript exporter leaves this attribute out only for an adaptive pooling.
    mark = "ceil_mode" if node.operator == "MaxPool" else "pads"
    return PoolOrigin.FUNCTION if mark in node.attributes else PoolOrigin.LIKELY_ADAPTIVE


def was_given_output_size(node: OnnxNode) -> bool:
    """Whether a transposed convolution was called with `output_size`. Only the default exporter shows it."""
    return any(re.search(r"\boutput_size\s*=", line) for line in _source_lines(node)[-2:])


def has_computed_pads(model: onnx.ModelProto, node: OnnxNode) -> bool:
    """Whether the exporter made the node's pads from a padding rule or a separate padding step."""
    return model.producer_name == "tf2onnx" or "FuseConvPad" in _metadata(node, "pkg.onnxscript.rewriter.rule_name")


def _origin_from_metadata(node: OnnxNode, classes: str) -> PoolOrigin:
    line, call = "".join(_source_lines(node)[-1:]), _metadata(node, "pkg.torch.onnx.fx_node")
    if re.search(r"\.pooling\.Adaptive(Avg|Max)Pool", classes):
        return PoolOrigin.ADAPTIVE
    if re.search(r"\.pooling\.(Avg|Max)Pool", classes):
        return PoolOrigin.LAYER
    # An adaptive pooling becomes max_pool_with_indices, or avg_pool with both a window and a stride.
    if re.search(r"aten\.max_pool\dd\.|aten\.avg_pool\dd\.default\]\(args = \(%\w+, \[[\d, ]+\]\)", call):
        return PoolOrigin.FUNCTION
    is_adaptive = bool(re.search(r"adaptive_(avg|max)_pool", line))
    is_plain = bool(re.search(r"\b(avg|max)_pool\dd\(", line))
    if is_adaptive == is_plain:
        return PoolOrigin.LIKELY_ADAPTIVE
    return PoolOrigin.ADAPTIVE if is_adaptive else PoolOrigin.FUNCTION


def _source_lines(node: OnnxNode) -> list[str]:
    """The first line of the call in each `forward` that led to the node, outermost first."""
    frames = re.split(r'^\s*File ".*$', _metadata(node, "pkg.torch.onnx.stack_trace"), flags=re.MULTILINE)
    return [frame.strip() for frame in frames[1:]]


def _metadata(node: OnnxNode, key: str) -> str:
    return next((each.value for each in node.proto.metadata_props if each.key == key), "")
