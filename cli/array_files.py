"""Arrays in .npy, .npz, safetensors and image files. Nothing is ever unpickled."""

import os
import stat
import zipfile
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save as serialise_safetensors

from convserve.cli import images
from convserve.cli.common import CommandError
from convserve.cli.images import Image
from convserve.client.calls.arrays import as_dense
from convserve.core.dtypes import Array, DType

SUFFIXES = (".npy", ".npz", ".safetensors")
_OTHER_FORMATS = (
    *(".bmp", ".czi", ".dcm", ".exr", ".fits", ".gif", ".jp2", ".jpeg", ".jpg", ".mha", ".mrc", ".nrrd", ".webp"),
    *(".csv", ".gz", ".h5", ".hdf5", ".json", ".mat", ".pkl", ".pt", ".pth", ".tsv", ".txt", ".wav", ".zarr", ".zip"),
)

# A smaller file is quicker to read than to map, and a mapping holds a descriptor.
_MIN_MAPPED_BYTES = 4 * 2**20
_MAX_HEADER_BYTES = 100 * 2**20
_SAFETENSORS_DTYPES = ("F16", "F32", "F64", "C64", "I8", "I32", "BF16", "U8", "I16", "U16", "I64", "BOOL")

# For each array in a file, its key and a function that reads it. The key in a .npy file or an image is None.
_Index = dict[str | None, Callable[[], Array | Image]]


def split_member(text: str) -> tuple[Path, str | None]:
    """Splits FILE:KEY, which names one array of several, unless a file has that whole name."""
    for suffix in SUFFIXES[1:]:
        at = text.lower().find(f"{suffix}:")
        if at >= 0 and not os.path.exists(text):
            return Path(text[: at + len(suffix)]), text[at + len(suffix) + 1 :]
    return Path(text), None


def members(path: Path) -> list[str | None]:
    """The keys of a file's arrays. A .npy file has one array, whose key is None."""
    return list(_index(path))


def load(path: Path, key: str | None = None) -> Array:
    return read(path, key).array


def read(path: Path, key: str | None = None) -> Image:
    index = _index(path)
    if key is None and len(index) == 1:
        (key,) = index
    if key not in index:
        known = ", ".join(map(str, list(index)[:8]))
        if index and not key:
            raise CommandError(f"{path} has {len(index)} arrays ({known}); name one, as in {path}:{next(iter(index))}")
        raise CommandError(f"{path} has no array {key!r}" + (f"; it has {known}" if None not in index else ""))
    try:
        array = index[key]()
    except CommandError:
        raise
    # The libraries and their decompressors raise a dozen unrelated types for a damaged file.
    except Exception as error:
        if "pickle" in str(error) or "Python objects" in str(error):
            raise CommandError(f"{path} holds pickled objects, which are never loaded; save plain numbers") from None
        raise CommandError(f"{path} cannot be read, or is cut short: {error}") from None
    if isinstance(array, Image):
        return array
    # numpy.save has no name for bfloat16, and stores it as two plain bytes.
    return Image(array.view(DType.BFLOAT16.numpy) if array.dtype == np.dtype("V2") else array, {})


def check_can_write(path: Path) -> None:
    if path.suffix.lower() in _OTHER_FORMATS and not images.suffix_of(path):
        known = ", ".join((*SUFFIXES, *images.FORMATS))
        raise CommandError(f"{path} names a format that is not written; end it with one of {known}")
    if kind := images.format_of(path):
        images.library_for(kind)


def save_as(file: IO[bytes], path: Path, image: Image) -> None:
    """In the format that the path's suffix names, or as .npy if it names none."""
    if images.suffix_of(path):
        images.write(file, path, image)
    elif path.suffix.lower() == ".npz":
        np.savez(file, result=image.array)
    elif path.suffix.lower() == ".safetensors":
        if image.array.dtype == np.complex128:
            raise CommandError("safetensors cannot hold complex128; name a file of another format, such as .npy")
        file.write(serialise_safetensors({"result": as_dense(image.array)}))
    else:
        save(file, as_dense(image.array))


def save(file: IO[bytes], array: Array) -> None:
    """Writes a dense array as .npy. numpy.save would not notice a full disk at its last write."""
    np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
    file.write(array.reshape(-1).view(np.uint8).data)


def _read_npy(path: Path, nbytes: int) -> Array:
    array: Array = np.load(path, mmap_mode="r" if nbytes >= _MIN_MAPPED_BYTES else None, allow_pickle=False)
    return array


def _read_npz_member(archive: zipfile.ZipFile, name: str) -> Array:
    with archive.open(name) as member:
        return np.lib.format.read_array(member, allow_pickle=False)


def _read_safetensor(path: Path, tensors: Any, key: str) -> Array:
    dtype = tensors.get_slice(key).get_dtype()
    if dtype not in _SAFETENSORS_DTYPES:
        raise CommandError(f"{key} in {path} is {dtype}; use one of {', '.join(_SAFETENSORS_DTYPES)}")
    if dtype == "BF16":
        # safetensors asks NumPy for bfloat16 by name, and this slow import registers that name.
        import ml_dtypes  # noqa: F401
    array: Array = tensors.get_tensor(key)
    return array


def _index(path: Path) -> _Index:
    try:
        status = path.stat()
        # Opening a named pipe would wait for a writer.
        if not stat.S_ISREG(status.st_mode):
            raise CommandError(f"{path} cannot be read: it is a folder, a device or a pipe")
        return _read_index(path, status.st_size, (status.st_dev, status.st_ino, status.st_ctime_ns))
    except (OSError, ValueError) as error:
        raise CommandError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}") from None


# One file may hold every item of a job, so its long table is parsed once. Eviction closes the file.
@lru_cache(maxsize=4)
def _read_index(path: Path, nbytes: int, version: object) -> _Index:
    """Tells arrays by their content, and images by their suffix. `version` keys the cache, so that a change shows."""
    try:
        with open(path, "rb", buffering=0) as file:
            start = file.read(9)
        if start.startswith(np.lib.format.MAGIC_PREFIX):
            return {None: partial(_read_npy, path, nbytes)}
        if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
            archive = zipfile.ZipFile(path)
            names = (name for name in archive.namelist() if name.endswith(".npy"))
            return {name.removesuffix(".npy"): partial(_read_npz_member, archive, name) for name in names}
        # A safetensors file starts with its header's length in 8 bytes, and the header is a JSON object.
        if start[8:] == b"{" and int.from_bytes(start[:8], "little") <= _MAX_HEADER_BYTES:
            tensors: Any = safe_open(path, framework="numpy")
            return {key: partial(_read_safetensor, path, tensors, key) for key in tensors.offset_keys()}
    except OSError:
        raise
    except Exception as error:
        raise CommandError(f"{path} cannot be read, or is cut short: {error}") from None
    if kind := images.format_of(path):
        return {None: partial(images.read, path, kind)}
    raise CommandError(
        f"{path} is not a .npy file, nor .npz, safetensors, TIFF, PNG or NIfTI; save one array with numpy.save"
    )
