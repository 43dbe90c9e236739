"""Arrays in .npy, .npz and safetensors files. Nothing is ever unpickled."""

import json
import math
import os
import stat
import zipfile
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import numpy as np

from convserve.cli.common import CommandError
from convserve.core.dtypes import Array, DType

SUFFIXES = (".npy", ".npz", ".safetensors")

# A smaller file is quicker to read than to map, and a mapping holds a descriptor.
_LEAST_MAPPED_BYTES = 4 * 2**20
_LONGEST_HEADER = 100 * 2**20
_SAFETENSORS_DTYPES = {"F16": "<f2", "F32": "<f4", "F64": "<f8", "C64": "<c8", "I8": "i1", "I32": "<i4", "BF16": "V2"}


def split_member(text: str) -> tuple[Path, str | None]:
    """FILE:KEY names one array of several, unless there is a file of that whole name."""
    for suffix in SUFFIXES[1:]:
        at = text.lower().find(f"{suffix}:")
        if at >= 0 and not os.path.exists(text):
            return Path(text[: at + len(suffix)]), text[at + len(suffix) + 1 :]
    return Path(text), None


def members(path: Path) -> list[str | None]:
    """The keys of a file's arrays; None for the one of a .npy file."""
    return list(_index(path))


def load(path: Path, key: str | None = None) -> Array:
    index = _index(path)
    if key is None and len(index) == 1:
        (key,) = index
    if key not in index:
        known = ", ".join(map(str, list(index)[:8]))
        raise CommandError(
            f"{path} has no array {key!r}" + (f"; it has {known}" if None not in index else "")
            if key or not index
            else f"{path} has {len(index)} arrays ({known}); name one, as in {path}:{next(iter(index))}"
        )
    try:
        array = _read(path, key, index[key])
    except CommandError:
        raise
    # NumPy, zipfile and its decompressors raise a dozen unrelated types for a damaged file.
    except Exception as error:
        if "pickle" in str(error) or "Python objects" in str(error):
            raise CommandError(f"{path} holds pickled objects, which are never loaded; save plain numbers") from None
        raise CommandError(f"{path} cannot be read, or is cut short: {error}") from None
    # numpy.save has no name for bfloat16, and stores it as two plain bytes.
    return array.view(DType.BFLOAT16.numpy) if array.dtype == np.dtype("V2") else array


def save(file: IO[bytes], array: Array) -> None:
    """Of a dense array. numpy.save would not notice a full disk at its last write."""
    np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
    file.write(array.reshape(-1).view(np.uint8).data)


def _read(path: Path, key: str | None, entry: Any) -> Array:
    if key is None:
        is_large = path.stat().st_size >= _LEAST_MAPPED_BYTES
        array: Array = np.load(path, mmap_mode="r" if is_large else None, allow_pickle=False)
        return array
    if isinstance(entry, tuple):
        archive, name = entry
        with archive.open(name) as member:
            return np.lib.format.read_array(member, allow_pickle=False)
    if entry["dtype"] not in _SAFETENSORS_DTYPES:
        raise CommandError(f"{key} in {path} is {entry['dtype']}; use one of {', '.join(_SAFETENSORS_DTYPES)}")
    dtype, shape, (start, end) = np.dtype(_SAFETENSORS_DTYPES[entry["dtype"]]), entry["shape"], entry["data_offsets"]
    # NumPy would take a negative size for "the rest of the file".
    if not all(type(each) is int and each >= 0 for each in (*shape, start, end)):
        raise ValueError("its shape and offsets are not all whole numbers of 0 or more")
    if end - start != math.prod(shape) * dtype.itemsize:
        raise ValueError("its offsets do not match its shape")
    if entry["base"] + end > path.stat().st_size:
        raise ValueError("its offsets pass the end of the file")
    if end - start >= _LEAST_MAPPED_BYTES:
        return np.memmap(path, dtype, "r", entry["base"] + start, tuple(shape))
    return np.fromfile(path, dtype, math.prod(shape), offset=entry["base"] + start).reshape(shape)


def _index(path: Path) -> dict[str | None, Any]:
    try:
        status = path.stat()
        # Opening a named pipe would wait for a writer.
        if not stat.S_ISREG(status.st_mode):
            raise CommandError(f"{path} cannot be read: it is a folder, a device or a pipe")
        return _read_index(path, (status.st_dev, status.st_ino, status.st_ctime_ns, status.st_size))
    except (OSError, ValueError) as error:
        raise CommandError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}") from None


# One file may hold every item, and its table is then long.
@lru_cache(maxsize=4)
def _read_index(path: Path, version: object) -> dict[str | None, Any]:
    """The content decides which kind of file it is."""
    try:
        with open(path, "rb") as file:
            start = file.read(9)
            if start.startswith(np.lib.format.MAGIC_PREFIX):
                return {None: None}
            if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
                archive = zipfile.ZipFile(path)
                return {name[:-4]: (archive, name) for name in archive.namelist() if name.endswith(".npy")}
            if start[8:] == b"{" and (length := int.from_bytes(start[:8], "little")) <= _LONGEST_HEADER:
                table = json.loads(b"{" + file.read(length - 1))
                return {key: {**entry, "base": 8 + length} for key, entry in table.items() if key != "__metadata__"}
    except OSError:
        raise
    except Exception as error:
        raise CommandError(f"{path} cannot be read, or is cut short: {error}") from None
    raise CommandError(f"{path} is not a .npy file, nor .npz or safetensors; save one array with numpy.save")
