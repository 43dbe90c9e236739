"""Integer expressions of loop variables. They are simplified as they are built, from the ranges of their parts."""

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np

from convserve.core.dtypes import Array, DType, Shape, parse_dtype


@dataclass(frozen=True)
class Table:
    """Constant elements that belong to a kernel."""

    digest: str
    dtype: DType
    elements: Array = field(compare=False)

    @staticmethod
    def of(array: Array) -> "Table":
        elements = np.ascontiguousarray(array).ravel()
        return Table(hashlib.sha256(elements.data).hexdigest()[:24], parse_dtype("a table", elements.dtype), elements)


class Form(Enum):
    VARIABLE = auto()
    QUOTIENT = auto()
    REMAINDER = auto()
    LOOKUP = auto()


@dataclass(frozen=True, slots=True)
class Atom:
    """A variable, or an operand's quotient, remainder or entry in a table. What is divided is never negative."""

    # Equal for equal atoms.
    text: str
    form: Form = field(compare=False)
    # Both are attainable at most, and inclusive.
    low: int = field(compare=False)
    high: int = field(compare=False)
    operand: "Index" = field(compare=False)
    divisor: int = field(default=1, compare=False)
    table: Table | None = field(default=None, compare=False)

    @property
    def extent(self) -> int:
        return self.high + 1

    @property
    def name(self) -> str:
        return self.text.partition(":")[0]

    @property
    def variables(self) -> frozenset["Atom"]:
        return frozenset((self,)) if self.form is Form.VARIABLE else self.operand.variables


class Index:
    """A constant plus multiples of atoms."""

    __slots__ = ("constant", "high", "low", "terms", "text", "variables")

    def __init__(self, terms: Iterable[tuple[Atom, int]] = (), constant: int = 0) -> None:
        summed: dict[Atom, int] = {}
        for atom, factor in terms:
            summed[atom] = summed.get(atom, 0) + factor
        self.terms = {atom: summed[atom] for atom in sorted(summed, key=lambda atom: atom.text) if summed[atom]}
        self.constant = constant
        ends = [sorted((atom.low * factor, atom.high * factor)) for atom, factor in self.terms.items()]
        self.low = constant + sum(low for low, _ in ends)
        self.high = constant + sum(high for _, high in ends)
        self.variables: frozenset[Atom] = frozenset().union(*(atom.variables for atom in self.terms))
        self.text = "+".join([*(f"{factor}*{atom.text}" for atom, factor in self.terms.items()), str(constant)])

    @staticmethod
    def of(atom: Atom) -> "Index":
        return Index([(atom, 1)]) if atom.low < atom.high else Index(constant=atom.low)

    @property
    def is_affine(self) -> bool:
        return all(atom.form is Form.VARIABLE for atom in self.terms)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return self.text

    def __add__(self, other: "Index | int") -> "Index":
        return weighted_sum([(self, 1), (other if isinstance(other, Index) else Index(constant=other), 1)])

    def __sub__(self, other: int) -> "Index":
        return self + -other

    def __mul__(self, factor: int) -> "Index":
        return weighted_sum([(self, factor)])

    def __floordiv__(self, divisor: int) -> "Index":
        whole, rest = self._divided(divisor)
        if rest.high < divisor:
            return whole
        if parts := rest._factored(divisor):
            return whole + parts[1] // (divisor // parts[0])
        (atom, factor), *others = rest.terms.items()
        if atom.form is Form.QUOTIENT and factor == 1 and not others:
            return whole + (atom.operand + rest.constant * atom.divisor) // (atom.divisor * divisor)
        text = f"({rest.text})/{divisor}"
        return whole + Index.of(Atom(text, Form.QUOTIENT, rest.low // divisor, rest.high // divisor, rest, divisor))

    def __mod__(self, divisor: int) -> "Index":
        _, rest = self._divided(divisor)
        if rest.high < divisor:
            return rest
        if parts := rest._factored(divisor):
            return parts[1] % (divisor // parts[0]) * parts[0] + parts[2]
        return Index.of(Atom(f"({rest.text})%{divisor}", Form.REMAINDER, 0, divisor - 1, rest, divisor))

    def substituted(self, given: Mapping[Atom, "Index"]) -> "Index":
        if self.variables.isdisjoint(given):
            return self
        return weighted_sum([(_substituted(atom, given), factor) for atom, factor in self.terms.items()], self.constant)

    def _divided(self, divisor: int) -> tuple["Index", "Index"]:
        """Returns a and b, where this is a * divisor + b, and the least value of b is from 0 up to the divisor."""
        rest = Index([term for term in self.terms.items() if term[1] % divisor], self.constant)
        periods = rest.low // divisor
        whole = Index(
            [(atom, factor // divisor) for atom, factor in self.terms.items() if not factor % divisor], periods
        )
        return whole, Index(rest.terms.items(), rest.constant - periods * divisor)

    def _factored(self, divisor: int) -> "tuple[int, Index, Index] | None":
        """Looks for a factor f of the divisor, such that this is f * a + b with b from 0 up to f."""
        for factor in sorted({math.gcd(each, divisor) for each in self.terms.values()} - {1}, reverse=True):
            whole, rest = self._divided(factor)
            if rest.high < factor:
                return factor, whole, rest
        return None


ZERO = Index()


def variable(name: str, extent: int) -> Atom:
    """Runs from 0 up to `extent`. The name becomes one in a kernel's source."""
    return Atom(f"{name}:{extent}", Form.VARIABLE, 0, extent - 1, ZERO)


def lookup(table: Table, position: Index) -> Index:
    """A position outside the table takes the nearest end."""
    if not position.terms:
        return Index(constant=int(table.elements.take(position.constant, mode="clip")))
    low, high = int(table.elements.min()), int(table.elements.max())
    return Index.of(Atom(f"{table.digest}[{position.text}]", Form.LOOKUP, low, high, position, table=table))


def weighted_sum(parts: Iterable[tuple[Index, int]], constant: int = 0) -> Index:
    terms = []
    for index, weight in parts:
        terms += [(atom, factor * weight) for atom, factor in index.terms.items()]
        constant += index.constant * weight
    total = Index(terms, constant)
    # (x // d) * d + x % d is x again, which undoes a reshape of a dense tensor.
    for atom, factor in total.terms.items():
        if atom.form is Form.REMAINDER and len(total.terms) > 1:
            quotient, step = atom.operand // atom.divisor, factor * atom.divisor
            if all(total.terms.get(each) == times * step for each, times in quotient.terms.items()):
                others = Index([term for term in total.terms.items() if term[0] != atom], total.constant)
                left = Index([*others.terms.items(), *((a, -t * step) for a, t in quotient.terms.items())], 0)
                return weighted_sum([(left, 1), (atom.operand, factor)], others.constant - quotient.constant * step)
    return total


def flattened(point: Sequence[Index], shape: Shape) -> Index:
    """The row-major position of a point."""
    return weighted_sum((index, math.prod(shape[axis + 1 :])) for axis, index in enumerate(point))


def unflattened(position: Index, shape: Shape) -> list[Index]:
    point = []
    for size in shape[:0:-1]:
        point.append(position % size)
        position //= size
    return [position, *point[::-1]] if shape else []


def _substituted(atom: Atom, given: Mapping[Atom, Index]) -> Index:
    if atom.form is Form.VARIABLE:
        return given.get(atom) or Index.of(atom)
    operand = atom.operand.substituted(given)
    if atom.table:
        return lookup(atom.table, operand)
    return operand // atom.divisor if atom.form is Form.QUOTIENT else operand % atom.divisor
