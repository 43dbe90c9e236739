"""Lowers concatenations, so that their parts are written once, in place, or not at all.

A few parts are read where they lie. More share one buffer, of which a concatenation that has some of them in a row is a
view: so each layer of a DenseNet adds only its own channels.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from convserve.core.dtypes import Shape, TensorSpec
from convserve.core.graph import Node, Operator, Resolved
from convserve.core.operators import Kind
from convserve.server.compiler.builder import Builder
from convserve.server.compiler.uses import Uses
from convserve.server.compiler.values import Value, joined

# Each part that is read where it lies costs every thread a test.
_MAX_PARTS_APART = 4
# For the parts of nested concatenations, whose count can double with each node.
_MAX_PARTS = 256
# One kernel writes this many parts, if none has more expressions than this.
_MAX_STORES, _MAX_SHARED_EXPRESSIONS = 8, 32


@dataclass
class _Whole:
    """The widest concatenation of some parts."""

    spec: TensorSpec
    axis: int
    parts: list[str]
    # Where each part starts, and where the last ends.
    starts: list[int]
    order: Shape | None
    buffer: Value | None = None
    written: set[int] = field(default_factory=set)


class Concatenations:
    def __init__(self, builder: Builder, uses: Uses, resolved: Mapping[str, Resolved]) -> None:
        self._builder, self._uses = builder, uses
        nodes = [each for each in uses.nodes if each.operator is Operator.CONCAT and uses.kind(each) is Kind.INDEX_MAP]
        axes = {node.name: node.axis % len(resolved[node.name].shape) for node in nodes}
        parts: dict[str, list[str]] = {}
        for node in nodes:
            given = [name for name in node.inputs if 0 not in resolved[name].shape]
            is_opened = [axes.get(name) == axes[node.name] and name not in uses.orders for name in given]
            opened = [parts[name] if opens else [name] for name, opens in zip(given, is_opened, strict=True)]
            parts[node.name] = list(itertools.chain(*opened)) if sum(map(len, opened)) <= _MAX_PARTS else given
        # For each concatenation, and for each part, its whole and which of that one's parts it is.
        self._runs: dict[str, tuple[_Whole, range]] = {}
        self._places: dict[str, tuple[_Whole, int]] = {}
        for name in reversed(parts):
            if name not in uses.orders and (place := self._places.get(parts[name][0])):
                whole, run = place[0], range(place[1], place[1] + len(parts[name]))
                if (whole.axis, whole.parts[run.start : run.stop]) == (axes[name], parts[name]):
                    self._runs[name] = whole, run
                    continue
            starts = list(itertools.accumulate((resolved[each].shape[axes[name]] for each in parts[name]), initial=0))
            whole = _Whole(resolved[name].spec, axes[name], parts[name], starts, uses.orders.get(name))
            self._runs[name] = whole, range(len(whole.parts))
            if whole.order or len(whole.parts) > _MAX_PARTS_APART:
                self._places = {part: (whole, at) for at, part in enumerate(whole.parts)} | self._places

    def take_place(self, name: str, value: Value) -> Value | None:
        """The view that a part belongs in, which the caller must then write. None if the tensor is no such part."""
        if name not in self._places:
            return None
        whole, at = self._places[name]
        whole.written.add(at)
        return self._view(whole, range(at, at + 1), value.order)

    def lower(self, node: Node, value_of: Callable[[str], Value]) -> Value:
        whole, run = self._runs[node.name]
        missing = {at: value_of(whole.parts[at]) for at in run if at not in whole.written}
        order = next((value.order for value in missing.values()), ())
        pieces = []
        for is_missing, group in itertools.groupby(run, missing.__contains__):
            ats = list(group)
            pieces += (
                [missing[at] for at in ats] if is_missing else [self._view(whole, range(ats[0], ats[-1] + 1), order)]
            )
        is_needed_dense = node.name in self._uses.orders and len(missing) < len(run)
        if len(pieces) <= _MAX_PARTS_APART and not is_needed_dense:
            return self._builder.fused(lambda *given: joined(given, whole.axis), *pieces)
        # Parts of one shape are written by one kernel.
        kernels: dict[tuple[Shape, int], list[tuple[Value, Value]]] = defaultdict(list)
        for at, value in missing.items():
            is_long = value.reductions or len(value.expressions) > _MAX_SHARED_EXPRESSIONS
            kernels[value.shape, at if is_long else -1].append((self._view(whole, range(at, at + 1), order), value))
        for pairs in kernels.values():
            for first in range(0, len(pairs), _MAX_STORES):
                self._builder.write(pairs[first : first + _MAX_STORES])
        whole.written.update(missing)
        return self._view(whole, run, order)

    def _view(self, whole: _Whole, run: range, order: Shape) -> Value:
        whole.buffer = whole.buffer or self._builder.allocate(whole.spec, whole.order or order)
        kept = [range(size) for size in whole.spec.shape]
        kept[whole.axis] = range(whole.starts[run.start], whole.starts[run.stop])
        return whole.buffer.sliced(kept)
