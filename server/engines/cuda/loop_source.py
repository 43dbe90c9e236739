"""Renders a loop kernel as CUDA C++. Every size is a constant in it."""

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

from convserve.core.expressions import Expr, in_order
from convserve.server.engines.cuda.loop_schedule import Schedule, read_along
from convserve.server.engines.cuda.sources import STORED_TYPES, WORKING_TYPES, packaged, pointwise_text, prelude
from convserve.server.engines.loops import leaves
from convserve.server.engines.loops.indexes import Atom, Form, Index, Table, variable
from convserve.server.engines.loops.kernel import Kernel, Store, count_of
from convserve.server.engines.loops.leaves import Access, Guard

NAME = "generated"

_UNROLLED_STEPS = 8
# Below this, no sum of an index's terms overflows 32 bits.
_MAX_NARROW_INDEX = 2**31 - 2**10


@lru_cache(maxsize=16)
def source_of(schedule: Schedule) -> str:
    """The kernel's one argument has the addresses of its buffers, and then of its tables."""
    kernel = schedule.kernel
    reaches = [abs(i.constant) + sum(abs(f) * a.high for a, f in i.terms.items()) for i in kernel.indexes]
    largest = max([schedule.rows * schedule.parts, kernel.row_length, *reaches])
    integer = "int" if largest < _MAX_NARROW_INDEX else "long long"
    return "\n".join(
        [
            f"typedef {integer} INDEX; typedef unsigned {integer} UNSIGNED;",
            f"#define LANE_COUNT {schedule.lanes}\n#define BLOCK {schedule.block}",
            prelude(),
            packaged("cuda/loops.cu"),
            f"struct Arguments {{ void* address[{len(kernel.buffers) + len(kernel.tables)}]; }};",
            f'extern "C" __global__ void __launch_bounds__(BLOCK) {NAME}(const Arguments arguments) {{',
            *_Writer(kernel, schedule).lines,
            "}\n",
        ]
    )


class _Writer:
    def __init__(self, kernel: Kernel, schedule: Schedule) -> None:
        self.lines: list[str] = []
        self._schedule = schedule
        self._lane = variable("lane", schedule.lanes)
        self._pointers: dict[int | Table, str] = {at: f"buffer{at}" for at in range(len(kernel.buffers))}
        self._pointers |= {table: f"table{at}" for at, table in enumerate(kernel.tables)}
        # The text of each expression that has been computed in this block or an enclosing one.
        self._known: ChainMap[Expr, str] = ChainMap()
        self._free: dict[Expr, frozenset[Atom]] = {}
        self._depth = 1
        dtypes = [each.dtype for each in kernel.buffers] + [each.dtype for each in kernel.tables]
        for at, (name, dtype) in enumerate(zip(self._pointers.values(), dtypes, strict=True)):
            self._write(f"{STORED_TYPES[dtype]}* const {name} = ({STORED_TYPES[dtype]}*)arguments.address[{at}];")
        self._write("wait_for_earlier_kernels();")
        self._find_row(kernel)
        loops, given = self._vectorised(kernel.outer_loops, schedule.lanes_are_rows)
        innermost = read_along(kernel)
        self._unflatten("row", sorted(loops, key=lambda loop: loop == innermost))
        stores = [store.substituted(given) for store in kernel.stores]
        for reduction in filter(leaves.is_reduction, in_order(store.value for store in stores)):
            self._reduce(reduction)
        self._store_all(stores, kernel)

    def _find_row(self, kernel: Kernel) -> None:
        _, lanes, lanes_are_rows, rows, parts, block = self._schedule
        width = block // parts
        part, row = (f"/ {width}", f"% {width}") if lanes_are_rows else (f"% {parts}", f"/ {parts}")
        self._write(f"const UNSIGNED wanted = (UNSIGNED)blockIdx.x * {width} + threadIdx.x {row};")
        if not kernel.reductions:
            self._write(f"if (wanted >= {rows}) return;", "const UNSIGNED row = wanted;")
            return
        # A thread past the end repeats the last row, since it must still reach every barrier.
        self._write(f"const UNSIGNED row = wanted < {rows} ? wanted : {rows - 1}, part = threadIdx.x {part};")
        nbytes = max(each.dtype.itemsize for each in kernel.reductions) * (lanes if lanes_are_rows else 1) * block
        self._write(f"__shared__ Int64 scratch[{nbytes // 8}];")

    def _reduce(self, expr: Expr) -> None:
        _, lanes, lanes_are_rows, _, parts, block = self._schedule
        function, dtype, name = f"op_{expr.detail.function}", WORKING_TYPES[expr.dtype], f"total{len(self.lines)}"
        loops, given = self._vectorised(expr.detail.variables, not lanes_are_rows)
        term = leaves.substituted(expr.operands[0], given)
        self._compute([term], outside=loops)
        count, total = (lanes, f"{name}[lane]") if lanes_are_rows else (1, f"{name}[0]")
        start = pointwise_text(leaves.identity(expr.detail.function, expr.dtype), ())
        self._write(f"{dtype} {name}[{count}];", f"LANES {total} = {start};")
        for _ in self._shared_loop(loops):
            self._compute([term])
            self._write(f"LANES {total} = {function}({total}, {self._known[term]});")
        bits = f"{block // parts}, {block}" if lanes_are_rows else f"1, {parts}"
        combine = f"[]({dtype} a, {dtype} b) {{ return {function}(a, b); }}"
        self._write(f"combine_threads<{bits}, {count}>({name}, scratch, {combine});")
        is_per_lane = self._lane in leaves.free_variables([expr])[expr]
        self._known[expr] = total if is_per_lane else f"{name}[0]"

    def _store_all(self, stores: Sequence[Store], kernel: Kernel) -> None:
        if not kernel.reductions:
            self._compute([store.value for store in stores])
            for store in stores:
                self._store(store)
            return
        self._write(f"if (wanted >= {self._schedule.rows}) return;")
        loops, given = self._vectorised(kernel.inner_loops, not self._schedule.lanes_are_rows)
        stores = [store.substituted(given) for store in stores]
        self._compute([store.value for store in stores], outside=loops)
        for _ in self._shared_loop(loops):
            self._compute([store.value for store in stores])
            for store in stores:
                self._store(store)

    def _vectorised(self, loops: Sequence[Atom], has_lanes: bool) -> tuple[list[Atom], Mapping[Atom, Index]]:
        """The loops with the innermost in steps of a vector, and what then stands for its variable."""
        if not (has_lanes and loops) or self._schedule.lanes == 1:
            return list(loops), {}
        vectors = variable(f"{loops[-1].name}_vector", loops[-1].extent // self._schedule.lanes)
        return [*loops[:-1], vectors], {loops[-1]: Index.of(vectors) * self._schedule.lanes + Index.of(self._lane)}

    def _shared_loop(self, loops: Sequence[Atom]) -> Iterator[None]:
        """Yields wherever the body is to be written.

        The remainder gets a copy of its own, since a test inside the loop would make each load wait for the last.
        """
        count, parts = count_of(loops), self._schedule.parts
        whole, openings = count // parts * parts, []
        if whole:
            loop = f"for (UNSIGNED first = 0; first < {whole}; first += {parts}) {{"
            openings.append((f"#pragma unroll {_UNROLLED_STEPS}", loop, "    const UNSIGNED step = first + part;"))
        if whole < count:
            openings.append(("", f"if (part < {count - whole}) {{", f"    const UNSIGNED step = {whole} + part;"))
        for opening in openings:
            self._write(*opening)
            self._known, self._depth = self._known.new_child(), self._depth + 1
            self._unflatten("step", loops)
            yield
            self._known, self._depth = self._known.parents, self._depth - 1
            self._write("}")

    def _unflatten(self, number: str, loops: Sequence[Atom]) -> None:
        for at, loop in enumerate(loops):
            wrapped = f" % {loop.extent}" if at else ""
            self._write(f"const INDEX {loop.name} = {number} / {count_of(loops[at + 1 :])}{wrapped};")

    def _compute(self, roots: Sequence[Expr], outside: Sequence[Atom] | None = None) -> None:
        """Writes the expressions under the roots, or only those that can be computed ahead of the loops `outside`.

        They go by their distance from the leaves, and each load just before its first use. So the sums of several
        results advance together, and a value that they share needs its registers only briefly.
        """
        self._free |= leaves.free_variables(roots)
        varying = set() if outside is None else {*outside, *([] if self._schedule.lanes_are_rows else [self._lane])}
        heights: dict[Expr, int] = {}
        for expr in in_order(roots, self._known.__contains__):
            heights[expr] = 1 + max((heights.get(operand, 0) for operand in expr.operands), default=0)
        for expr in sorted(heights, key=heights.__getitem__):
            if expr.operands or expr in roots:
                for each in (*(() if expr in self._known else expr.operands), expr):
                    if each not in self._known and self._free[each].isdisjoint(varying):
                        self._known[each] = self._define(each)

    def _define(self, expr: Expr) -> str:
        """Returns the text that stands for its value."""
        name, dtype = f"value{len(self.lines)}", WORKING_TYPES[expr.dtype]
        if expr.function == "load" and (vector := self._vector(expr.detail)):
            pack = f"Pack<{STORED_TYPES[expr.detail.dtype]}>"
            self._write(f"{pack} {name} = {{}};", f"{self._if(expr.detail.guards)}{name} = {vector};")
            return f"widen({name}.element[lane])"
        if expr.function == "load":
            text = f"widen({self._element(expr.detail)})"
            text = f"{self._condition(expr.detail.guards)} ? {text} : 0" if expr.detail.guards else text
        elif expr.function == "position":
            text = self._index(expr.detail)
        elif expr.function == "within":
            text = self._condition(expr.detail)
        else:
            text = pointwise_text(expr, [self._known[operand] for operand in expr.operands])
        if self._lane not in self._free[expr]:
            self._write(f"const {dtype} {name} = {text};")
            return name
        self._write(f"{dtype} {name}[LANE_COUNT];", f"LANES {name}[lane] = {text};")
        return f"{name}[lane]"

    def _store(self, store: Store) -> None:
        target, dtype = store.target, STORED_TYPES[store.target.dtype]
        value = f"Narrow<{dtype}>::of({self._known[store.value]})"
        if vector := self._vector(target):
            name = f"result{len(self.lines)}"
            self._write(f"Pack<{dtype}> {name};", f"LANES {name}.element[lane] = {value};")
            self._write(f"{self._if(target.guards)}{vector} = {name};")
        else:
            lanes = "LANES " if self._lane in target.offset.variables else ""
            self._write(f"{lanes}{self._if(target.guards)}{self._element(target)} = {value};")

    def _vector(self, access: Access) -> str | None:
        """The lanes' elements as one aligned vector, if they are one."""
        lanes, first = self._schedule.lanes, access.offset + Index.of(self._lane) * -1
        guards = (self._without_lane(guard).position for guard in access.guards)
        if lanes == 1 or any(self._lane in index.variables for index in (first, *guards)):
            return None
        if any(number % lanes for number in (first.constant, *first.terms.values())):
            return None
        return f"*(Pack<{STORED_TYPES[access.dtype]}>*)({self._pointers[access.source]} + {self._index(first)})"

    def _without_lane(self, guard: Guard) -> Guard:
        """An equivalent guard, which is the same for all lanes if it can be."""
        lanes = self._schedule.lanes
        coarse = Guard(guard.position // lanes, guard.extent // lanes)
        is_better = self._lane in guard.position.variables - coarse.position.variables
        return coarse if is_better and guard.extent % lanes == 0 else guard

    def _element(self, access: Access) -> str:
        return f"{self._pointers[access.source]}[{self._index(access.offset)}]"

    def _if(self, guards: Sequence[Guard]) -> str:
        return f"if ({self._condition(guards)}) " if guards else ""

    def _condition(self, guards: Sequence[Guard]) -> str:
        return " && ".join(f"below({self._index(at)}, {extent})" for at, extent in map(self._without_lane, guards))

    def _index(self, index: Index) -> str:
        terms = [f"{self._atom(atom)} * (INDEX){factor}" for atom, factor in index.terms.items()]
        return f"({' + '.join([*terms, str(index.constant)])})"

    def _atom(self, atom: Atom) -> str:
        if atom.form is Form.VARIABLE:
            return atom.name
        operand = self._index(atom.operand)
        if atom.table:
            return f"(INDEX){self._pointers[atom.table]}[clamped({operand}, {atom.table.elements.size - 1})]"
        return f"(INDEX)((UNSIGNED){operand} {'/' if atom.form is Form.QUOTIENT else '%'} {atom.divisor})"

    def _write(self, *lines: str) -> None:
        self.lines += ["    " * self._depth + line for line in lines]
