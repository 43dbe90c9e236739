"""The state of an import: what each of the model's tensors has become in the graph so far."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx

from convserve.client.onnx import inputs
from convserve.client.onnx.batchnorm_folding import FoldableLayer
from convserve.client.onnx.constant_folding import ConstantFolder
from convserve.client.onnx.declared_sizes import DeclaredSizes, Need
from convserve.client.onnx.model import OnnxNode, dtype_of, opset_of
from convserve.client.programs.graph import Graph, GraphTensor
from convserve.core.dtypes import Array, DType, parse_dtype
from convserve.core.errors import InvalidArgumentError
from convserve.core.graph import UNKNOWN

Result = GraphTensor | FoldableLayer


class Importer:
    def __init__(self, model: onnx.ModelProto, nodes: list[OnnxNode], constants: ConstantFolder, dtype: Any) -> None:
        """With a `dtype`, all floating-point tensors get it, except those that are computed from shapes alone."""
        self.opset, self.constants, self._casts = opset_of(model), constants, dtype is not None
        self.users: dict[str, list[OnnxNode]] = defaultdict(list)
        self.producers: dict[str, OnnxNode] = {}
        self.add_nodes(nodes)
        self._outputs = {each.name for each in model.graph.output}
        given = [each for each in model.graph.input if each.name not in constants]
        dtypes = [dtype_of(f"input {each.name!r}", each.type.tensor_type.elem_type) for each in given]
        self.graph = Graph(inputs.own_dtype(nodes, constants, dtypes) if dtype is None else dtype)
        self._declared = {each.name: inputs.shape_as_declared(each) for each in given}
        self._results: dict[str, Result] = {}
        for (name, shape), own in zip(self._declared.items(), dtypes, strict=True):
            free = inputs.free_shape(name, shape, self.users)
            self._results[name] = self.graph.input(name, shape=free, dtype=self.cast_dtype(own))
        self.sizes = DeclaredSizes(self.graph, self._declared)
        # For each tensor that is not constant, the inputs that it is computed from.
        self.sources = {name: {name} for name in self._declared}
        # The tensors that depend on an input's elements, and not just on its shape.
        self.data = set(self._declared)
        self.converted: list[OnnxNode] = []
        # For each Pad by constants, its amounts before and after every axis.
        self.constant_paddings: dict[str, list[list[int]]] = {}
        # How many elements each reduction combines at the declared sizes, and which of those that follows from.
        self.counts: dict[int, Need] = {}
        # For each input, the declared sizes that calls must keep, and the first reason.
        self._required: dict[str, tuple[Need, str]] = {}

    def add_nodes(self, nodes: Iterable[OnnxNode]) -> None:
        for node in nodes:
            self.producers.update(dict.fromkeys(node.proto.output, node))
            for name in node.inputs:
                self.users[name].append(node)

    def begin(self, node: OnnxNode) -> None:
        """What the graph gains from now on is named after this node."""
        self.graph._default_name = node.printable_name
        self.converted.append(node)

    def set_results(self, node: OnnxNode, results: Sequence[Result]) -> None:
        if any(self.users[name] or name in self._outputs for name in filter(None, node.proto.output[len(results) :])):
            raise InvalidArgumentError("only its first output can be used")
        for name, result in zip(node.proto.output, results, strict=False):
            known = self.graph._resolved[result.name] if isinstance(result, GraphTensor) else None
            if known and known.value is not None and not np.any(known.unknown):
                self.constants[name] = known.value.astype(known.dtype.numpy)
                continue
            self._results[name], self.sources[name] = result, self._sources_of(node)
            if node.operator not in ("Shape", "Size") and self.has_data(node):
                self.data.add(name)

    def has_result(self, name: str) -> bool:
        return name in self._results or name in self.constants

    def is_output(self, name: str) -> bool:
        return name in self._outputs

    def has_data(self, node: OnnxNode) -> bool:
        return not self.data.isdisjoint(node.inputs)

    def cast_dtype(self, dtype: DType) -> DType:
        return self.graph._dtype if self._casts and dtype.is_real_float else dtype

    def tensor(self, name: str, meets_data: bool = True) -> GraphTensor:
        if name in self.constants:
            dtype = parse_dtype(f"the dtype of {name!r}", self.constants[name].dtype)
            return self.graph._constant(self.constants[name], self.cast_dtype(dtype) if meets_data else dtype)
        if name not in self._results:
            raise InvalidArgumentError(f"{name!r} is not defined" if name else "it lacks an input")
        if isinstance(result := self._results[name], FoldableLayer):
            result = self._results[name] = result.add_to(self.graph)
        return self.graph.cast(result, self.cast_dtype(DType(result.dtype))) if meets_data else result

    def operand(self, node: OnnxNode, position: int = 0) -> GraphTensor:
        return self.tensor(node.input(position), self.has_data(node))

    def operands(self, node: OnnxNode) -> list[GraphTensor]:
        return [self.operand(node, position) for position in range(len(node.proto.input))]

    def static(self, node: OnnxNode, position: int, attribute: str = "") -> Any:
        """Sizes, positions or scales, which older opsets had as an attribute: an array, a tensor, or None."""
        name = node.input(position)
        if not name:
            return np.array(node.attributes[attribute]) if attribute in node.attributes else None
        if name in self.data:
            raise InvalidArgumentError(f"{name!r} must be a constant, or computed from shapes alone")
        return self.constants[name] if name in self.constants else self.tensor(name, meets_data=False)

    def axes(self, node: OnnxNode, position: int) -> list[int] | None:
        given = self.constant(node.input(position)).ravel().tolist() if node.input(position) else None
        axes: list[int] | None = node.attributes.get("axes", given)
        return axes

    def layer(self, name: str) -> FoldableLayer | None:
        """The layer that makes this tensor, if nothing else uses the tensor."""
        result, is_shared = self._results.get(name), len(self.users[name]) > 1 or name in self._outputs
        return result if isinstance(result, FoldableLayer) and not is_shared else None

    def pass_through(self, node: OnnxNode) -> Result:
        return self.layer(node.input(0)) or self.operand(node)

    def constant(self, name: str) -> Array:
        if name not in self.constants:
            raise InvalidArgumentError(f"{name!r} must be a constant" if name else "it lacks an input")
        return self.constants[name]

    def constant_as_float64(self, name: str) -> Array:
        return self.constant(name).astype(np.float64)

    def require(self, node: OnnxNode, part: str, needs: Need | Iterable[Need], of_any_input: bool = False) -> None:
        """Notes that a part of the node may hold only at some of the sizes that the file declares."""
        for need in [needs] if isinstance(needs, Need) else needs:
            for name in (self._declared if of_any_input else self._sources_of(node)) if need else ():
                earlier, cause = self._required.get(name, (need, f"the {part} of node {node.printable_name[-50:]!r}"))
                self._required[name] = earlier | need, cause

    def fix_required_sizes(self) -> None:
        self.sizes.catch_up()
        for name, (need, cause) in self._required.items():
            free, declared = self.graph._resolved[name].shape, self._declared[name]
            is_fixed = [Need.BATCH in need, *[Need.SIZE in need] * (len(free) - 1)]
            shape = tuple(size if fixed else own for fixed, size, own in zip(is_fixed, declared, free, strict=False))
            if shape.count(UNKNOWN) < free.count(UNKNOWN):
                self.graph._fix_shape(name, shape, cause)

    def _sources_of(self, node: OnnxNode) -> set[str]:
        return {source for name in node.inputs for source in self.sources.get(name, ())}
