"""Converters for index maps. Each notes where a number in the file may have come from a size that the file declares."""

import math
from dataclasses import replace
from functools import reduce
from operator import or_
from typing import Any

import numpy as np
import onnx

from convserve.client.onnx import spellings
from convserve.client.onnx.declared_sizes import Need
from convserve.client.onnx.importer import Importer, Result
from convserve.client.onnx.model import OnnxNode
from convserve.client.programs.graph import GraphTensor
from convserve.core.dtypes import DType, Shape, parse_dtype
from convserve.core.errors import InvalidArgumentError
from convserve.core.graph import UNKNOWN, Operator, shape_text
from convserve.core.shape_rules import static_elements

_PADDING_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}
_MAX_CONCATENATED = 256
# Exporters end an open slice with the largest int32 or int64.
_OPEN_END = 2**31 - 1


def shape(importer: Importer, node: OnnxNode) -> GraphTensor:
    graph = importer.graph
    sizes = graph.shape(importer.tensor(node.input(0), meets_data=False))
    if node.operator == "Size":
        return graph.product(sizes, 0)
    return graph.slice(sizes, 0, node.attributes.get("start"), node.attributes.get("end")) if node.attributes else sizes


def constant_of_shape(importer: Importer, node: OnnxNode) -> GraphTensor:
    value = onnx.numpy_helper.to_array(node.attributes["value"]) if node.attributes else np.zeros(1, np.float32)
    element = importer.graph._constant(value.reshape(()), parse_dtype("its value", value.dtype))
    return importer.graph.expand(element, importer.static(node, 0))


def number_range(importer: Importer, node: OnnxNode) -> GraphTensor:
    return importer.graph.arange(*importer.operands(node))


def flatten(importer: Importer, node: OnnxNode) -> GraphTensor:
    graph, x = importer.graph, importer.operand(node)
    rank, axis = len(x.shape), node.attributes.get("axis", 1)
    axis += rank * (axis < 0)
    if axis == 1:
        return graph.flatten(x)
    padded = graph.unsqueeze(x, [0, rank + 1])
    return graph._merge_axes(graph._merge_axes(padded, 0, axis + 1), 1, rank - axis + 1)


def reshape(importer: Importer, node: OnnxNode) -> GraphTensor | None:
    if spellings.as_group_norm(importer, node):
        return None
    graph, sizes, x, target = importer.graph, importer.sizes, importer.operand(node), importer.static(node, 1)
    needs, declared = sizes.needs(x), sizes.declared(x).shape
    unexplained = reduce(or_, needs, Need.NONE)
    if isinstance(target, GraphTensor):
        _, *rest = static_elements("its shape", graph._resolved[target.name]) or [None]
        if len(rest) == 1 and rest[0] and sizes.starts_with_batch_of(target, x):
            return graph.flatten(x, features=max(rest[0], 0))
        importer.require(node, "shape", unexplained & ~sizes.needs_of_elements(target))
        return graph.reshape(x, target)
    target = target.tolist()
    if node.attributes.get("allowzero") and 0 in target:
        raise InvalidArgumentError(f"its shape is {target}, which would make an empty tensor")
    # Only an exporter writes a 0, and so means that axis whatever its size.
    holds_at_any_size = target in ([-1], [0, 0, -1], [0, *x.shape[1:2], -1])
    if target and declared and not any(Need.BATCH in need for need in needs[1:]):
        # A shape that starts with the declared batch is taken to start with any batch.
        target[0] = 0 if target[0] == declared[0] and needs[0] is Need.BATCH else target[0]
        unexplained &= ~Need.BATCH if target[0] <= 0 else ~Need.NONE
        sample = None if UNKNOWN in declared[1:] else math.prod(declared[1:])
        if len(target) == 2 and ((target[0] == 0 and target[1]) or target == [-1, sample]):
            return graph.flatten(x, features=max(target[1], 0))
    importer.require(node, "shape", Need.NONE if holds_at_any_size else unexplained)
    return graph.reshape(x, target)


def squeeze(importer: Importer, node: OnnxNode) -> GraphTensor:
    graph, x, axes = importer.graph, importer.operand(node), importer.axes(node, 1)
    needs = importer.sizes.needs(x)
    if axes is None:
        if UNKNOWN in (declared := importer.sizes.declared(x).shape):
            raise InvalidArgumentError(
                f"it has no axes, so which of {shape_text(declared)} go would depend on the call"
            )
        axes = [axis for axis, size in enumerate(declared) if size == 1]
    importer.require(node, "axes", (needs[axis] for axis in axes))
    is_flattening = sorted(axis % len(x.shape) for axis in axes) == list(range(2, len(x.shape)))
    return graph.flatten(x) if is_flattening and set(x.shape[2:]) == {1} else graph.squeeze(x, axes)


def unsqueeze(importer: Importer, node: OnnxNode) -> GraphTensor:
    return importer.graph.unsqueeze(importer.operand(node), importer.axes(node, 1) or [])


def transpose(importer: Importer, node: OnnxNode) -> Result:
    layer, given = importer.layer(node.input(0)), node.attributes.get("perm")
    if layer and not layer.axes and sorted(given or ()) == list(range(len(layer.x.shape))):
        return replace(layer, axes=tuple(given or ()))
    x = importer.operand(node)
    return importer.graph.transpose(x, given or range(len(x.shape))[::-1])


def expand(importer: Importer, node: OnnxNode) -> GraphTensor:
    x, target = importer.operand(node), importer.static(node, 1)
    if not isinstance(target, GraphTensor) and _is_broadcast_anyway(importer, node, tuple(target)):
        return x
    if isinstance(target, GraphTensor):
        sizes = [size or 1 for size in static_elements("its shape", importer.graph._resolved[target.name])]
    else:
        sizes = target = target.tolist()
        needs = importer.sizes.needs(x)
        if (
            len(target) == len(needs) > 0
            and needs[0] is Need.BATCH
            and target[0] == importer.sizes.declared(x).shape[0]
        ):
            target[0] = 1
        if any(size > 1 for size in target[: max(len(target) - len(needs), 1)]):
            importer.require(node, "shape", Need.BATCH)
    if any(size > 1 for size in sizes[2:]):
        importer.require(node, "shape", Need.SIZE, of_any_input=True)
    return importer.graph.expand(x, target)


def _is_broadcast_anyway(importer: Importer, node: OnnxNode, target: Shape) -> bool:
    """As in x * y.expand_as(x), which holds at any size."""
    name = node.proto.output[0]
    return not importer.is_output(name) and all(
        user.operator in ("Add", "Sub", "Mul", "Div")
        and any(
            other in importer.data
            and importer.sizes.declared(importer.tensor(other)).shape == target
            and importer.producers.get(other, user).operator != "Expand"
            for other in user.inputs
        )
        for user in importer.users[name]
    )


def tile(importer: Importer, node: OnnxNode) -> GraphTensor:
    graph, x, repeats = importer.graph, importer.operand(node), importer.static(node, 1)
    if not isinstance(repeats, GraphTensor) and (repeats[2:] > 1).any():
        importer.require(node, "repeats", Need.SIZE, of_any_input=True)
    repeats = graph._static(repeats)
    for axis in range(len(x.shape)):
        times = graph._folded(graph.gather(repeats, [axis], 0))
        if times is not graph._static([1]):
            sizes = graph._folded(graph.concat([times, graph._static([1] * (len(x.shape) - axis))], 0))
            x = graph._merge_axes(graph.expand(graph.unsqueeze(x, axis), sizes), axis, 2)
    return x


def slicing(importer: Importer, node: OnnxNode) -> GraphTensor:
    x, needs = importer.operand(node), importer.sizes.needs(importer.operand(node))
    starts, ends, steps = importer.static(node, 1, "starts"), importer.static(node, 2, "ends"), importer.static(node, 4)
    axes, steps = importer.axes(node, 3) or range(starts.shape[0]), [1] * starts.shape[0] if steps is None else steps
    if not any(isinstance(each, GraphTensor) for each in (starts, ends, steps)):
        for axis, start, end, step in zip(axes, *np.broadcast_arrays(starts, ends, steps), strict=True):
            # Such bounds as in x[1::2], x[:-2] and x[::-1] are not computed from a size.
            is_forward = (start == 0 and end < 0) or (0 <= start < max(step, 2) and end >= _OPEN_END)
            if not (is_forward or (start == -1 and abs(int(end)) >= _OPEN_END)):
                importer.require(node, "bounds", needs[axis])
    bounds = map(importer.graph._static, (starts, ends, steps))
    return importer.graph.slice(x, axes, *bounds)


def split(importer: Importer, node: OnnxNode) -> list[GraphTensor]:
    x, axis, sizes = importer.operand(node), node.attributes.get("axis", 0), importer.static(node, 1, "split")
    if not isinstance(sizes, GraphTensor):
        importer.require(node, "sizes", importer.sizes.needs(x)[axis])
    return importer.graph.split(x, len(node.proto.output) if sizes is None else sizes, axis)


def gather(importer: Importer, node: OnnxNode) -> GraphTensor:
    if unchanged := spellings.as_unchanged(importer, node):
        return unchanged
    x, axis, positions = importer.operand(node), node.attributes.get("axis", 0), importer.static(node, 1)
    if isinstance(positions, np.ndarray) and positions.tolist() not in (-1, [-1]):
        importer.require(node, "positions", importer.sizes.needs(x)[axis])
    return importer.graph.gather(x, positions, axis)


def concat(importer: Importer, node: OnnxNode) -> GraphTensor:
    graph, tensors, axis = importer.graph, importer.operands(node), node.attributes["axis"]
    joined = graph.concat(tensors[:_MAX_CONCATENATED], axis)
    for start in range(_MAX_CONCATENATED, len(tensors), _MAX_CONCATENATED - 1):
        joined = graph.concat([joined, *tensors[start : start + _MAX_CONCATENATED - 1]], axis)
    for x in tensors:
        if any(free == UNKNOWN != size for free, size in zip(x.shape, joined.shape, strict=True)):
            needs = zip(importer.sizes.needs(x), joined.shape, strict=True)
            importer.require(node, "operand", (need for need, size in needs if size != UNKNOWN))
    return joined


def pad(importer: Importer, node: OnnxNode) -> Result:
    graph, amounts, mode = (
        importer.graph,
        importer.static(node, 1, "pads"),
        _PADDING_MODES[node.text("mode", "constant")],
    )
    if isinstance(amounts, np.ndarray) and not amounts.any():
        importer.constant_paddings[node.proto.output[0]] = []
        return importer.pass_through(node)
    x = importer.operand(node)
    axes = tuple(importer.axes(node, 3) or range(len(x.shape)))
    if isinstance(amounts, np.ndarray):
        pairs = np.zeros((len(x.shape), 2), int)
        pairs[list(axes)] = amounts.reshape(2, -1).T
        importer.constant_paddings[node.proto.output[0]] = pairs.tolist()
        axes, amounts = tuple(np.flatnonzero(pairs.any(1)).tolist()), pairs[pairs.any(1)].T.ravel()
    value = importer.constant_as_float64(node.input(2)).item() if node.input(2) else node.attributes.get("value", 0.0)
    numbers = (value,) if mode == "constant" else ()
    return graph._add(Operator.PAD, [x, graph._static(amounts)], None, axes=axes, mode=mode, numbers=numbers)


def resize(importer: Importer, node: OnnxNode) -> GraphTensor:
    graph, x, given = importer.graph, importer.operand(node), node.attributes
    is_old, mode = node.operator == "Upsample" or importer.opset < 11, node.text("mode", "nearest")
    coordinates = "asymmetric" if is_old else node.text("coordinate_transformation_mode", "half_pixel")
    if coordinates == "tf_crop_and_resize" or node.text("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise InvalidArgumentError("a Resize may neither crop nor keep the aspect ratio")
    axes, target = list(given.get("axes", range(len(x.shape)))), importer.static(node, 3)
    if target is None or target.shape == (0,):
        target = graph._static(importer.static(node, 1 if is_old else 2, "scales"), DType.FLOAT32)
    elif isinstance(target, np.ndarray):
        needs, declared = importer.sizes.needs(x), importer.sizes.declared(x).shape
        kept = [at for at, axis in enumerate(axes) if needs[axis] is not Need.BATCH or target[at] != declared[axis]]
        axes, target = [axes[at] for at in kept], target[kept]
        importer.require(node, "size", [Need.SIZE, *(needs[axis] for axis in axes)], of_any_input=True)
    elif Need.SIZE not in importer.sizes.needs_of_elements(target):
        importer.require(node, "size", Need.SIZE, of_any_input=True)
    if mode == "nearest":
        mode = "floor" if is_old else node.text("nearest_mode", "round_prefer_floor")
        scales = graph._resolved[target.name].value if is_old else None
        # Before opset 11, ONNX Runtime rounds up where an axis shrinks.
        if scales is not None and (scales < 1).any():
            if (scales > 1).any():
                raise InvalidArgumentError(
                    "runtimes disagree on what it does before opset 11; export it with a later one"
                )
            mode = "ceil"
    fields: dict[str, Any] = {name: bool(given.get(name)) for name in ("antialias", "exclude_outside")}
    fields["numbers"] = (given.get("cubic_coeff_a", -0.75),) if mode == "cubic" else ()
    fields |= {"axes": tuple(axes), "mode": mode.replace("bilinear", "linear"), "coordinates": coordinates}
    return graph._add(Operator.RESIZE, [x, graph._static(target)], None, **fields)


def depth_and_space(importer: Importer, node: OnnxNode) -> GraphTensor:
    move = importer.graph.depth_to_space if node.operator == "DepthToSpace" else importer.graph.space_to_depth
    return move(importer.operand(node), node.attributes["blocksize"], node.text("mode", "DCR"))
