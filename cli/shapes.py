"""Lists of problems to tune, from a file or from the command line."""

import difflib
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from convserve.cli.cells import parse_cell
from convserve.cli.common import CommandError, report_faults
from convserve.cli.rows import read_rows
from convserve.core import geometry
from convserve.core.dtypes import parse_operand_dtype
from convserve.core.errors import InvalidArgumentError
from convserve.core.options import (
    SETTINGS_KEYWORDS,
    Policy,
    parse_bool,
    parse_choice,
    parse_ints,
    parse_policy,
    parse_settings,
)
from convserve.core.problem import Convolution, Direction

_KEYWORDS = SETTINGS_KEYWORDS | {"precision", "deterministic", "workspace_limit", "dtype", "bias"}
_COLUMNS = _KEYWORDS | {"op", "x", "w"}
_SYNONYMS = {"x_shape": "x", "w_shape": "w", "direction": "op"}
_LABELS = {"id", "name", "set", "layer", "note", "notes", "comment", "source", "#"}


@dataclass(frozen=True)
class Shape:
    """One problem, and the arguments of `Client.tune` that give it."""

    where: str
    problem: Convolution
    policy: Policy
    x: tuple[int, ...]
    w: tuple[int, ...]
    keywords: dict[str, Any]


def parse_shapes(where: str, cells: Mapping[str, Any]) -> list[Shape]:
    """Returns one shape for each direction that `op` names."""
    given = {name: value for name, cell in cells.items() if (value := parse_cell(name, cell)) is not None}
    for name in ("x", "w"):
        if name not in given:
            raise InvalidArgumentError(f"{name} is missing")
    x, w = parse_ints("x", given["x"]), parse_ints("w", given["w"])
    op = given.get("op", "forward")
    shapes = []
    for direction in Direction if op == "all" else [parse_choice("op", op, Direction)]:
        keywords = {name: value for name, value in given.items() if name in _KEYWORDS}
        if op == "all" and direction is not Direction.FORWARD:
            # A layer's bias and activation are no part of its gradients.
            keywords = {name: value for name, value in keywords.items() if name not in ("bias", "activation")}
        dtype = parse_operand_dtype("dtype", keywords.get("dtype", "float32"))
        bias = parse_bool("bias", keywords.get("bias", False))
        problem = geometry.describe(direction, dtype, x, w, parse_settings(keywords), bias)
        if problem.is_empty:
            raise InvalidArgumentError(f"x is {x}; an empty batch has nothing to tune")
        shapes.append(Shape(where, problem, parse_policy(keywords), x, w, keywords))
    return shapes


def read_shapes(path: Path, defaults: Mapping[str, Any]) -> list[Shape]:
    """Reads a file of shapes, and reports every bad row at once. `defaults` fill absent or blank cells."""
    rows = read_rows(path, lambda names: {"x", "w"} <= {_SYNONYMS.get(name, name) for name in names}, "x and w")
    shapes, errors = [], []
    ignored = set()
    for row in rows:
        where = f"{path}, line {row.line}"
        try:
            if row.fault:
                raise InvalidArgumentError(row.fault)
            cells = {_SYNONYMS.get(name, name): value for name, value in row.cells.items()}
            ignored |= _check_columns(cells)
            filled = {
                name: cell for name, cell in cells.items() if name in _COLUMNS and parse_cell(name, cell) is not None
            }
            shapes += parse_shapes(where, {**defaults, **filled})
        except InvalidArgumentError as error:
            errors.append(f"{where}: {error}")
    report_faults(errors)
    if not shapes:
        raise CommandError(f"{path} lists no shapes")
    if ignored:
        print(f"convserve: ignoring these columns of {path}: {', '.join(sorted(ignored))}", file=sys.stderr)
    return shapes


def _check_columns(cells: Mapping[str, Any]) -> set[str]:
    """Returns the unknown columns. A near miss is refused: ignoring it would tune the wrong problem."""
    unknown = cells.keys() - _COLUMNS - _LABELS
    for name in sorted(unknown):
        shortened = [column for column in sorted(_COLUMNS) if len(name) > 2 and column.startswith(name)]
        if meant := shortened or difflib.get_close_matches(name, _COLUMNS, n=1, cutoff=0.75):
            raise InvalidArgumentError(f"there is no column {name!r}; did you mean {meant[0]!r}?")
    return unknown
