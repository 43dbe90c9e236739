"""What `job submit` leaves with a job on the server, for `fetch` and `retry`: JSON, with a format version."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from convserve.cli.common import CommandError
from convserve.cli.image_axes import ImageAxes
from convserve.cli.operands import Filter
from convserve.core.dtypes import Shape

FORMAT_VERSION = 1
# The server takes 8 KiB for an item, with its name and the cause of its failure.
_MAX_BYTES = 2560

_Note = TypeVar("_Note")
# The argument, file and key of each array.
Members = tuple[tuple[str, str, str | None], ...]


@dataclass(frozen=True)
class ItemNote:
    # Empty if the item's files are not known.
    file: str = ""
    members: Members = ()
    shapes: tuple[tuple[str, Shape], ...] = ()
    # The result's path without its suffix, if that does not follow from the item's name alone.
    stem: str = ""
    # For an image: its file's suffix, and whether another item has the same stem.
    suffix: str = ""
    shares_stem: bool = False
    metadata: Mapping[str, Any] = field(default_factory=dict)
    axes: ImageAxes | None = None

    def write(self) -> str:
        axes = self.axes
        for_fetch = {
            "stem": self.stem,
            "suffix": self.suffix,
            "shares_stem": self.shares_stem,
            "metadata": self.metadata,
            "axes": axes and [axes.spatial, axes.channels, axes.batch_shape, axes.channels_last],
        }
        return _written(
            for_fetch, {"file": "" if self.members else self.file, "members": self.members, "shapes": self.shapes}
        )

    @staticmethod
    def read(text: str) -> "ItemNote":
        def parse(data: Mapping[str, Any]) -> ItemNote:
            axes, members = data.get("axes"), _members(data)
            return ItemNote(
                file=members[0][1] if members else str(data.get("file", "")),
                members=members,
                shapes=tuple((name, tuple(shape)) for name, shape in data.get("shapes", ())),
                stem=str(data.get("stem", "")),
                suffix=str(data.get("suffix", "")),
                shares_stem=bool(data.get("shares_stem")),
                metadata=dict(data.get("metadata", {})),
                axes=ImageAxes(tuple(axes[0]), axes[1], tuple(axes[2]), axes[3]) if axes else None,
            )

        return _read(text, parse)


@dataclass(frozen=True)
class JobNote:
    # How many items the upload was to have; 0 if the job's files are not known.
    items: int = 0
    # The arrays that options name.
    members: Members = ()
    filter: Filter | None = None

    def write(self) -> str:
        used = self.filter
        options = used and [used.mode, used.cval, used.origin, used.axes, used.out_dtype]
        return _written({"filter": options}, {"items": self.items, "members": self.members})

    @staticmethod
    def read(text: str) -> "JobNote":
        def parse(data: Mapping[str, Any]) -> JobNote:
            used = None
            if "filter" in data:
                mode, cval, origin, axes, out_dtype = data["filter"]
                used = Filter(mode, cval, tuple(origin), axes and tuple(axes), out_dtype)
            return JobNote(int(data.get("items", 0)), _members(data), used)

        return _read(text, parse)


def _members(data: Mapping[str, Any]) -> Members:
    return tuple((str(argument), str(file), key) for argument, file, key in data.get("members", ()))


def _written(needed: Mapping[str, Any], for_retry: Mapping[str, Any]) -> str:
    """Paths that are too long are left out, so that only a retry is lost."""
    for fields in ({**needed, **for_retry}, needed):
        given = {name: value for name, value in fields.items() if value}
        text = json.dumps({"version": FORMAT_VERSION, **given}, separators=(",", ":"), ensure_ascii=False)
        # This escapes the invalid bytes of a file's name just as JSON does.
        if len(data := text.encode(errors="backslashreplace")) <= _MAX_BYTES:
            return data.decode()
    raise CommandError(f"its metadata takes more than {_MAX_BYTES} bytes")


def _read(text: str, parse: Callable[[Mapping[str, Any]], _Note]) -> _Note:
    """Any client may write a note. One that is not this command's counts as none."""
    try:
        data = json.loads(text)
        if data["version"] > FORMAT_VERSION:
            raise CommandError(f"a later version of convserve submitted this job, in format {data['version']}; upgrade")
        return parse(data)
    except (LookupError, RecursionError, TypeError, ValueError):
        return parse({})
