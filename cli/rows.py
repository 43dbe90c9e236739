"""Reads a JSON, JSON Lines or CSV file as rows, however it was saved. The content decides which it is."""

import bisect
import codecs
import csv
import io
import json
import json.decoder
import json.scanner
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from convserve.cli.common import CommandError

_DELIMITERS = ",;\t|"
_LINES_ABOVE_A_HEADER = 20

_Predicate = Callable[[list[str]], bool]


@dataclass(frozen=True)
class Row:
    line: int
    # The keys are column names, in lower case and with underscores for spaces.
    cells: dict[str, Any]
    fault: str | None = None


def read_rows(
    path: Path, is_header: _Predicate, header_hint: str, has_data: _Predicate = lambda names: False, needs: str = ""
) -> list[Row]:
    """Both predicates get a row's cells as column names. A row that `has_data` is neither a header nor a comment."""
    text = _decode(path.read_bytes()).replace("\r\n", "\n").replace("\r", "\n")
    uncommented = re.sub(r"(?m)^[ \t]*(#|//).*$", "", text)
    if re.match(r"\s*(\{|\[\s*[\[{\]])", uncommented):
        try:
            return list(_json_rows(uncommented))
        except json.JSONDecodeError as error:
            raise CommandError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from None
        except (RecursionError, ValueError):
            raise CommandError(f"{path} is not valid JSON: it is nested too deeply, or a number is too long") from None
    # A spreadsheet's header may itself start with a #, as in "#,x,w".
    for delimiter in _DELIMITERS:
        try:
            rows = _csv_rows(text, delimiter, is_header, has_data)
        except csv.Error as error:
            raise CommandError(f"{path} is not JSON, JSON Lines or CSV: {error}") from None
        if rows is not None:
            return rows
    lines = (re.split(f"[{_DELIMITERS}]", line) for line in uncommented.splitlines()[:_LINES_ABOVE_A_HEADER])
    # A title above the header has fewer cells.
    cells = max(([cell.strip(' "') for cell in line if cell.strip(' "')] for line in lines), key=len, default=[])
    found = f". Its columns seem to be {', '.join(cells[:20])[:300]}{needs and ', '}{needs}" if cells else ""
    raise CommandError(f"{path} is not JSON, JSON Lines, or CSV with a header row that has {header_hint}{found}")


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    # Joined files carry a byte order mark each, and DOS tools add an end-of-file character.
    return text.replace("\ufeff", "").replace("\u00a0", " ").rstrip("\x1a")


def _column_name(text: str) -> str:
    return re.sub(r"[\s_-]+", "_", text.strip().lower())


def _row(line: int, pairs: list[tuple[str, Any]]) -> Row:
    cells = {name: value for name, value in pairs if name}
    repeated = [name for name, value in pairs if name and cells[name] != value]
    return Row(line, cells, f"{repeated[0]} is given twice" if repeated else None)


def _csv_rows(text: str, delimiter: str, is_header: _Predicate, has_data: _Predicate) -> list[Row] | None:
    """Returns the rows, or None if no header is found with this delimiter."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    header: list[str] | None = None
    rows = []
    line = last_line = 1
    for cells in reader:
        names = [_column_name(cell) for cell in cells]
        marked = bool(names) and names[0].startswith(("#", "//"))
        is_comment = marked and (names[0].startswith(("#_", "//_")) or not has_data(names))
        if is_header(names) and not has_data(names):
            header = names
        elif header is not None and any(names) and not is_comment:
            if names[0].startswith("#"):
                rows.append(Row(line, {}, "it starts with #. For a comment, add a space after that; else rename it"))
            elif any(names[len(header) :]):
                rows.append(Row(line, {}, f"it has more cells than the header; quote a value that holds {delimiter!r}"))
            else:
                rows.append(_row(line, list(zip(header, cells, strict=False))))
        last_line, line = line, reader.line_num + 1
    # The reader takes everything after a stray quote for one cell.
    if header is not None and text.count('"') % 2 and reader.line_num > last_line:
        rows.append(Row(last_line, {}, "a quote is never closed"))
    return None if header is None else rows


def _json_rows(text: str) -> Iterator[Row]:
    """Reads objects that come one after another, or in a list, which may be the one list inside an object."""
    decoder: Any = json.JSONDecoder(object_pairs_hook=list)
    line_starts = [match.end() for match in re.finditer("\n", text)]

    def line_at(position: int) -> int:
        return bisect.bisect(line_starts, position) + 1

    def parse_object(source: tuple[str, int], *rest: Any) -> tuple[Row, int]:
        pairs, end = json.decoder.JSONObject(source, *rest)  # type: ignore[attr-defined]
        return _row(line_at(source[1] - 1), [(_column_name(name), value) for name, value in pairs]), end

    # Only the scanner written in Python calls `parse_object`, which alone knows where an object starts.
    decoder.parse_object = parse_object
    decoder.scan_once = json.scanner.py_make_scanner(decoder)  # type: ignore[attr-defined]
    position = 0
    while start := re.compile(r"[^\s,]").search(text, position):
        value, position = decoder.raw_decode(text, start.start())
        if isinstance(value, Row):
            value = _unwrapped(value)
        for item in value if isinstance(value, list) else [value]:
            yield (item if isinstance(item, Row) else Row(line_at(start.start()), {}, f"{item!r} is not an object"))


def _unwrapped(outer: Row) -> Row | list[Any]:
    """The rows that an object holds, with its other keys as their defaults."""
    names = [name for name, cell in outer.cells.items() if isinstance(cell, list) and cell and isinstance(cell[0], Row)]
    if len(names) != 1:
        return outer
    defaults = {name: cell for name, cell in outer.cells.items() if name not in names}
    items = outer.cells[names[0]]
    return [replace(item, cells=defaults | item.cells) if isinstance(item, Row) else item for item in items]
