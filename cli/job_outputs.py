"""Writes a job's results into a folder, each in its input's format where that can hold it."""

import os
import secrets
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from convserve.cli import array_files, images
from convserve.cli.common import CommandError
from convserve.cli.job_names import UniqueStems, stem_of
from convserve.cli.job_notes import ItemNote
from convserve.cli.operands import result_image
from convserve.client.jobs.download import ItemResult
from convserve.client.jobs.items import checksum_of
from convserve.core.dtypes import Array, TensorSpec

_NO_NOTE = ItemNote()


class OutputFolder:
    def __init__(self, path: Path, force: bool) -> None:
        if path.exists() and not path.is_dir():
            raise CommandError(f"{path} is not a folder")
        path.mkdir(parents=True, exist_ok=True)
        self.path = path
        self._root = path.resolve()
        self._force = force
        self._stems = UniqueStems()
        self._checked_folder = self._root
        self._unfinished: dict[Path, BinaryIO] = {}
        self._is_abandoned = False

    def path_for(self, item: int, name: str, note: ItemNote = _NO_NOTE, spec: TensorSpec | None = None) -> Path:
        """Each item is asked for once, in order, so that it gets the same path on every fetch."""
        stem = stem_of(note.stem) if note.stem else stem_of(name, is_image=bool(note.suffix))
        suffix = _suffix_for(note, spec)
        return self._root / (self._stems.take(item, stem, suffix) + suffix)

    def has(self, path: Path, outcome: ItemResult, note: ItemNote) -> bool:
        """Whether an earlier fetch has left this very result there."""
        if outcome.spec is None or not os.path.isfile(path):
            return False
        try:
            array = array_files.load(path)
            if note.axes and note.axes.image(_shaped_like(outcome.spec)) is not None:
                array = note.axes.tensor(array)
        except (CommandError, IndexError, ValueError):
            return False
        if (array.dtype.name, array.shape) != (outcome.spec.dtype, outcome.spec.shape):
            return False
        return checksum_of(array) == outcome.checksum

    def write(self, path: Path, array: Array, note: ItemNote = _NO_NOTE) -> None:
        """The file appears only once it is whole. Several threads may write at once."""
        self._make_folder(path.parent)
        if not self._force and os.path.lexists(path):
            raise CommandError(f"{path} exists, with other content; choose another folder, or pass --force")
        partial = path.with_name(f".{secrets.token_hex(8)}.partial")
        try:
            with open(partial, "xb") as file:
                self._unfinished[partial] = file
                if self._is_abandoned:
                    raise CommandError(f"{path} was not written, since the fetch has stopped")
                array_files.save_as(file, path, result_image(array, note.axes, note.metadata))
            os.replace(partial, path)
        except BaseException:
            partial.unlink(missing_ok=True)
            raise
        finally:
            self._unfinished.pop(partial, None)

    def abandon(self) -> None:
        """Removes the unfinished files, and makes their threads fail at the next write. Compressing may take long."""
        self._is_abandoned = True
        unfinished = self._unfinished.copy()
        for partial in unfinished:
            partial.unlink(missing_ok=True)
        for file in unfinished.values():
            with suppress(OSError):
                file.close()

    def _make_folder(self, folder: Path) -> None:
        if folder != self._checked_folder:
            # Path.resolve raises RuntimeError for a link that leads to itself.
            if not Path(os.path.realpath(folder)).is_relative_to(self._root):
                raise CommandError(f"{folder} is a link that leads out of {self._root}")
            folder.mkdir(parents=True, exist_ok=True)
            self._checked_folder = folder


def _suffix_for(note: ItemNote, spec: TensorSpec | None) -> str:
    if not (own := images.suffix_of(note.suffix)):
        return ".npy"
    if spec is None:
        return own
    image, kind = result_image(_shaped_like(spec), note.axes, note.metadata), images.FORMATS[own.lower()]
    # Without its geometry, a NIfTI file would lie in the wrong place.
    is_image = images.keeps_geometry(kind, image) if kind == images.NIFTI else bool(image.metadata)
    if is_image and not images.why_not_held(kind, image.array):
        return own
    other = ".tif" if is_image and kind == images.PNG and not images.why_not_held(images.TIFF, image.array) else ".npy"
    return own + other if note.shares_stem else other


def _shaped_like(spec: TensorSpec) -> Array:
    """It takes no memory."""
    return np.broadcast_to(np.zeros((), spec.dtype.numpy), spec.shape)
