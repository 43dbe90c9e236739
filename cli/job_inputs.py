"""The items of a job, from files, folders, globs and manifests. Their arrays are read only as they are sent."""

import difflib
import glob
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from convserve.cli import array_files, images
from convserve.cli.cells import parse_cell
from convserve.cli.common import CommandError, report_faults, warn
from convserve.cli.job_notes import ItemNote, Members
from convserve.cli.operands import FILTER, FILTER_OPTIONS, Adapter, as_they_are
from convserve.cli.rows import Row, read_rows
from convserve.client.jobs import items
from convserve.core.dtypes import Shape
from convserve.core.errors import InvalidArgumentError
from convserve.core.options import POLICY_KEYWORDS, SETTINGS_KEYWORDS, parse_ints

ARGUMENTS = {**items.ARGUMENTS, FILTER: ("x",)}

_MANIFEST_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson")
_FIRST_OPERAND_SYNONYMS = ("input", "file", "path")
_ALL_ARGUMENTS = {name for names in ARGUMENTS.values() for name in names}
_OTHER_WORDS = {**dict.fromkeys(("weight", "weights", "filter", "filters", "kernel", "psf"), "w"), "b": "bias"}
_BLANK = ("", "-", "none", "null", "n/a")

# A file, and the key of an array in it.
_Member = tuple[Path, str | None]


@dataclass(slots=True)
class Source:
    """One item. Without a name of its own, it is named after its file, and then its key.

    A job may have very many, so it holds strings and tuples, which take far less room than paths and dicts.
    """

    file: str
    key: str | None = None
    name: str = ""
    members: Members = ()
    shapes: tuple[tuple[str, Shape], ...] = ()
    failure: str = ""
    # As in `ItemNote`.
    stem: str = ""
    shares_stem: bool = False

    def has(self, argument: str) -> bool:
        return any(each[0] == argument for each in (*self.members, *self.shapes))

    def load(self, adapt: Adapter = as_they_are) -> items.NamedItem:
        members = tuple((name, os.path.abspath(file), key) for name, file, key in self.members)
        file, failure = members[0][1] if members else os.path.abspath(self.file), self.failure
        note = partial(ItemNote, file, members, self.shapes, self.stem, images.suffix_of(self.file), self.shares_stem)
        try:
            if not failure:
                arrays, axes, metadata = adapt(read_members(self.members))
                text = note(metadata, axes).write()
                return items.NamedItem(self.name, {**arrays, **dict(self.shapes)}, note=text)
        except (CommandError, InvalidArgumentError, OSError) as error:
            failure = str(error)
        return items.NamedItem(self.name, failure=failure, note=note().write())


def read_members(members: Members) -> dict[str, images.Image]:
    return {name: array_files.read(Path(file), key) for name, file, key in members}


def sources_from(kind: str, name: str, note: ItemNote) -> Iterator[Source]:
    """The item that a note describes. If its file could not be opened then, that may now hold several."""
    if note.members:
        yield Source(note.file, None, name, note.members, note.shapes, "", note.stem, note.shares_stem)
        return
    for source in _from_file(kind, Path(note.file), None, set()):
        key = "" if source.key is None else f":{source.key}"
        source.name, source.stem, source.shares_stem = name + key, note.stem and note.stem + key, note.shares_stem
        yield source


def find_sources(
    kind: str, inputs: Sequence[str], shared: Sequence[_Member], with_images: bool = False
) -> list[Source]:
    """`shared` are the arrays that options name, which often lie among the inputs."""
    sources, unwanted = list[Source](), {(path.resolve(), key) for path, key in shared}
    for text in inputs:
        path, key = array_files.split_member(os.path.expanduser(text))
        if os.path.isfile(path) and path.suffix.lower() in _MANIFEST_SUFFIXES:
            sources += _from_manifest(kind, path)
        elif os.path.isfile(path):
            sources += _from_file(kind, path, key, unwanted)
        else:
            # A link may lead to a file that is there under its own name too.
            seen = {str(file) for file, member in unwanted if member is None}
            for file in _expand(text, path, with_images, seen):
                if (real := os.path.realpath(file)) not in seen:
                    seen.add(real)
                    sources += _from_file(kind, Path(file), key, unwanted)
    if not sources:
        raise CommandError(f"there is no item in {', '.join(inputs)}")
    unnamed = [source for source in sources if not source.name]
    folders = {os.path.dirname(os.path.abspath(source.file)) for source in unnamed}
    root = os.path.commonpath(list(folders)) if folders else ""
    for source in unnamed:
        name = Path(os.path.relpath(source.file, root)).as_posix()
        source.name = name if source.key is None else f"{name}:{source.key}"
    return sources


def _expand(text: str, path: Path, with_images: bool, shared: set[str]) -> list[str]:
    is_folder = os.path.isdir(path)
    matches = list(_glob(os.path.join(glob.escape(str(path)), "**", "*") if is_folder else str(path)))
    if not (matches or is_folder):
        raise CommandError(f"there is no {text}")
    # A glob such as *.tif asks for images.
    with_images = with_images or (not is_folder and bool(images.suffix_of(path)))
    files, skipped = list[str](), list[str]()
    for each in sorted(matches, key=_in_natural_order):
        if not os.path.isdir(each):
            is_wanted = Path(each).suffix.lower() in array_files.SUFFIXES or (with_images and images.suffix_of(each))
            (files if is_wanted else skipped).append(each)
    skipped = [each for each in skipped if os.path.realpath(each) not in shared]
    cure = "; for its images, pass --images or use the operation filter" if any(map(images.suffix_of, skipped)) else ""
    if not files:
        kinds = ".npy, .npz, .safetensors, TIFF, PNG or NIfTI" if with_images else ".npy, .npz or .safetensors"
        raise CommandError(f"{text} has no {kinds} file{cure}")
    if skipped:
        counts = Counter(images.suffix_of(each).lower() or Path(each).suffix.lower() for each in skipped)
        listed = ", ".join(f"{count} {suffix or 'with no suffix'}" for suffix, count in counts.most_common(8))
        warn(f"skipped {len(skipped)} of the files in {text} ({listed}), first {skipped[0]}{cure}")
    return files


def _glob(pattern: str) -> Iterator[str]:
    """As a recursive glob, but safe from circles of links. It leaves out hidden files, such as macOS's ._ twins."""
    parts = Path(pattern).parts
    if "**" not in parts:
        yield from glob.glob(pattern)
        return
    at, visited = parts.index("**"), set[str]()
    for top in sorted(glob.glob(str(Path(*parts[:at]))), key=_in_natural_order):
        for folder, subfolders, _ in os.walk(top, followlinks=True):
            if (real := os.path.realpath(folder)) in visited:
                subfolders.clear()
                continue
            visited.add(real)
            subfolders[:] = sorted((each for each in subfolders if not each.startswith(".")), key=_in_natural_order)
            yield from _glob(os.path.join(glob.escape(folder), *parts[at + 1 :] or "*"))


def _in_natural_order(text: str) -> list[Any]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]{1,30})", text))]


def _from_file(kind: str, path: Path, key: str | None, unwanted: set[_Member]) -> Iterator[Source]:
    """Its arrays are the arguments of one item if they are named so, and else an item each."""
    names, file = ARGUMENTS[kind], str(path)
    try:
        keys = [key] if key else array_files.members(path) if path.suffix.lower() != ".npy" else [None]
    except CommandError as error:
        yield Source(file, failure=str(error))
        return
    is_one_of_several = len(keys) > 1
    if not keys:
        yield Source(file, failure=f"{path} has no array")
    elif not key and None not in keys:
        real = path.resolve()
        keys = [each for each in keys if (real, each) not in unwanted]
    if len(keys) == 1 and (names[0] in keys or not is_one_of_several):
        yield Source(file, key, members=((names[0], file, keys[0]),))
    elif names[0] not in keys:
        ordered = sorted(map(str, keys), key=_in_natural_order)
        yield from (Source(file, each, members=((names[0], file, each),)) for each in ordered)
    elif unexpected := sorted(map(str, set(keys) - set(names))):
        failure = f"{path} has {names[0]}, but also {unexpected[0]}, which {kind} does not take"
        yield Source(file, failure=f"{failure}; name the array to use, as in {path}:{names[0]}")
    else:
        yield Source(file, members=tuple((name, file, name) for name in names if name in keys))


def _from_manifest(kind: str, path: Path) -> list[Source]:
    first = ARGUMENTS[kind][0]
    columns = {first, *_FIRST_OPERAND_SYNONYMS}
    rows = read_rows(
        path, lambda names: not columns.isdisjoint(names), f"a column {first}, or input", _names_a_file, _needs(kind)
    )
    sources, faults = [], []
    for row in rows:
        try:
            sources.append(_from_row(kind, path.parent, row))
        except InvalidArgumentError as error:
            faults.append(f"{path}, line {row.line}: {error}")
    report_faults(faults)
    return sources


def _needs(kind: str) -> str:
    first, *others = ARGUMENTS[kind]
    optional = ", ".join([*others, "name"])
    return f"and {kind} needs {first} (or {', '.join(_FIRST_OPERAND_SYNONYMS)}), and may have {optional}"


def _names_a_file(cells: Iterable[Any]) -> bool:
    return any(
        images.suffix_of(cell) or any(suffix in str(cell).lower() for suffix in array_files.SUFFIXES) for cell in cells
    )


def _from_row(kind: str, folder: Path, row: Row) -> Source:
    if row.fault:
        raise InvalidArgumentError(row.fault)
    names = ARGUMENTS[kind]
    cells = {name: cell for name, cell in row.cells.items() if str(cell).strip().lower() not in _BLANK}
    if names[0] not in row.cells:
        synonyms = [name for name in _FIRST_OPERAND_SYNONYMS if name in cells]
        if len(synonyms) > 1:
            raise InvalidArgumentError(f"it has both {' and '.join(synonyms)}; call the one that is meant {names[0]}")
        cells = {names[0] if name in synonyms else name: cell for name, cell in cells.items()}
    _check_columns(kind, cells)
    if names[0] not in cells:
        raise InvalidArgumentError(
            f"{names[0]} is missing; the row has {', '.join(cells) or 'nothing'}, {_needs(kind)}"
        )
    shapes = {
        name: parse_ints(name, parse_cell(name, cell))
        for name, cell in cells.items()
        if name in names[1:] and name.endswith("_shape")
    }
    members = {name: _member(name, cells[name], folder) for name in names if name in cells and name not in shapes}
    name = row.cells.get("name")
    arrays = tuple((argument, str(path), key) for argument, (path, key) in members.items())
    return Source(*arrays[0][1:], "" if name is None else str(name).strip(), arrays, tuple(shapes.items()))


def _member(name: str, cell: Any, folder: Path) -> _Member:
    if not isinstance(cell, str) or "\0" in cell:
        raise InvalidArgumentError(f"{name} is {cell!r}; give the name of a file")
    text = os.path.expanduser(cell.strip())
    path, key = array_files.split_member(str(folder / text))
    # A manifest from Windows, or a name in which reading has replaced a no-break space.
    for other in (text.replace("\\", "/"), text.replace(" ", "\u00a0")):
        if not os.path.exists(path) and os.path.exists((found := array_files.split_member(str(folder / other)))[0]):
            return found
    return path, key


def _check_columns(kind: str, cells: Mapping[str, Any]) -> None:
    """Other columns are ignored, but not one that would have changed the result."""
    names = ARGUMENTS[kind]
    for name in sorted(cells.keys() - {*names, "name"}):
        if name in SETTINGS_KEYWORDS | POLICY_KEYWORDS | {"op"}:
            raise InvalidArgumentError(f"{name} is the same for a whole job; give it on the command line")
        if name in _ALL_ARGUMENTS:
            raise InvalidArgumentError(f"{name} has no meaning for {kind}")
        # As in w_path, or filter_file.
        words = [_OTHER_WORDS.get(word, word) for word in name.split("_")] if _names_a_file([cells[name]]) else []
        if images.suffix_of(cells[name]):
            # Other columns of images, such as x_preview, are only for people.
            words = [word for word in words if word == "w"]
        if kind == FILTER and ("w" in words or name in FILTER_OPTIONS):
            raise InvalidArgumentError(f"{name} is the same for a whole job; give it on the command line")
        if meant := [word for word in words if word in names] or difflib.get_close_matches(
            name, [*names, *SETTINGS_KEYWORDS], n=1, cutoff=0.75
        ):
            raise InvalidArgumentError(f"there is no column {name!r}; did you mean {meant[0]!r}?")
