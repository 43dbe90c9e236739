"""The attributes of ONNX's convolutions and poolings, as the graph's keywords."""

from collections.abc import Sequence
from typing import Any

from convserve.client.onnx.model import OnnxNode
from convserve.core.errors import InvalidArgumentError


def window_keywords(node: OnnxNode, taps: Sequence[int]) -> dict[str, Any]:
    ones, attributes = [1] * len(taps), node.attributes
    stride, dilation = attributes.get("strides", ones), attributes.get("dilations", ones)
    if list(attributes.get("kernel_shape", taps)) != list(taps):
        raise InvalidArgumentError(f"kernel_shape is {attributes['kernel_shape']}, but its filter has {list(taps)}")
    if "output_shape" in attributes:
        raise InvalidArgumentError("output_shape would fix the spatial size; use pads and output_padding")
    return {"stride": stride, "dilation": dilation, "padding": _padding(node, taps, stride, dilation)}


def _padding(node: OnnxNode, taps: Sequence[int], stride: Sequence[int], dilation: Sequence[int]) -> Any:
    rule = node.attributes.get("auto_pad", b"NOTSET").decode()
    if rule in ("NOTSET", ""):
        return node.attributes.get("pads", 0)
    if rule == "VALID":
        return "valid"
    is_transposed = node.operator == "ConvTranspose"
    if rule == "SAME_UPPER" and not is_transposed:
        return "same"
    extra = node.attributes.get("output_padding", [0] * len(taps))
    totals = [d * (k - 1) + 1 - s + more for k, s, d, more in zip(taps, stride, dilation, extra, strict=True)]
    # Otherwise the padding depends on the size of x, or is negative.
    if rule not in ("SAME_UPPER", "SAME_LOWER") or min(totals) < 0 or not (is_transposed or max(stride) == 1):
        raise InvalidArgumentError(f"auto_pad {rule} is not supported with strides {stride}; use pads")
    pairs = [(total // 2, total - total // 2) for total in totals]
    return pairs if rule == "SAME_UPPER" else [pair[::-1] for pair in pairs]
