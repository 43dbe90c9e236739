"""Writes a job's results into a folder. Their names come from whoever submitted the job, and are not trusted."""

import os
import re
import secrets
import unicodedata
import zlib
from pathlib import Path

from convserve.cli import array_files
from convserve.cli.common import CommandError
from convserve.client.calls.arrays import chunks_of
from convserve.client.jobs.download import ItemResult
from convserve.core.dtypes import Array

_KNOWN_SUFFIX = re.compile(r"\.(npy|npz|safetensors)(?=:|$)", re.IGNORECASE)
_UNSAFE = re.compile(r'[\x00-\x1f\x7f-\x9f<>"|?*]')
_WINDOWS_DEVICE = re.compile(r"(?=(con|prn|aux|nul|com\d|lpt\d)(\.|$))", re.IGNORECASE)
_MAX_PART_BYTES = 200


class OutputFolder:
    def __init__(self, path: Path, force: bool) -> None:
        if path.exists() and not path.is_dir():
            raise CommandError(f"{path} is not a folder")
        path.mkdir(parents=True, exist_ok=True)
        self._root = path.resolve()
        self._force = force
        self._taken: set[str] = set()
        self._checked_folder = self._root

    def path_for(self, item: int, name: str) -> Path:
        """Each item is asked for once, in order, so that it gets the same path on every fetch."""
        parts = [_safe(part) for part in re.split(r"[/\\:]", _KNOWN_SUFFIX.sub("", name)) if part.strip(". ")]
        stem = "/".join(parts) or str(item)
        # Many file systems take these for the same name.
        while (folded := unicodedata.normalize("NFC", stem).casefold()) in self._taken:
            stem = f"{stem}~{item}"
        self._taken.add(folded)
        return self._root / f"{stem}.npy"

    def has(self, path: Path, outcome: ItemResult) -> bool:
        """Whether an earlier fetch has left this very result there."""
        if outcome.spec is None or not os.path.isfile(path):
            return False
        try:
            array, checksum = array_files.load(path), 0
        except CommandError:
            return False
        if (array.dtype, array.shape) != (outcome.spec.dtype.numpy, outcome.spec.shape):
            return False
        for chunk in chunks_of(array):
            checksum = zlib.crc32(chunk, checksum)
        return checksum == outcome.checksum

    def write(self, path: Path, array: Array) -> None:
        """The file appears only once it is whole."""
        self._make_folder(path.parent)
        if not self._force and os.path.lexists(path):
            raise CommandError(f"{path} exists, with other content; choose another folder, or pass --force")
        partial = path.with_name(f".{secrets.token_hex(8)}.partial")
        try:
            with open(partial, "xb") as file:
                array_files.save(file, array)
            os.replace(partial, path)
        except BaseException:
            partial.unlink(missing_ok=True)
            raise

    def _make_folder(self, folder: Path) -> None:
        if folder != self._checked_folder:
            # Path.resolve raises RuntimeError for a link that leads to itself.
            if not Path(os.path.realpath(folder)).is_relative_to(self._root):
                raise CommandError(f"{folder} is a link that leads out of {self._root}")
            folder.mkdir(parents=True, exist_ok=True)
            self._checked_folder = folder


def _safe(part: str) -> str:
    """Not hidden, no device, and never the name of another item's file."""
    part = _UNSAFE.sub("_", part).strip(". ").encode()[:_MAX_PART_BYTES].decode(errors="ignore")
    return re.sub(r"(?i)\.npy$", "_npy", f"_{part}" if _WINDOWS_DEVICE.match(part) else part)
