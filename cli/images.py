"""TIFF, PNG and NIfTI files, with their voxel size and orientation. The libraries come with the `images` extra."""

import base64
import gzip
import importlib
import re
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from convserve.cli import tiff
from convserve.cli.common import CommandError
from convserve.core.dtypes import Array
from convserve.core.extras import install_command

TIFF, PNG, NIFTI = "TIFF", "PNG", "NIfTI"
FORMATS = {".tif": TIFF, ".tiff": TIFF, ".png": PNG, ".nii": NIFTI, ".nii.gz": NIFTI}

_LIBRARIES = {TIFF: "tifffile", PNG: "PIL.Image", NIFTI: "nibabel"}
_SUFFIX = re.compile(f"({'|'.join(map(re.escape, FORMATS))})\\Z", re.IGNORECASE | re.ASCII)
_MAX_NIFTI_SIZE = 2**15 - 1


class Image(NamedTuple):
    array: Array
    # Plain JSON: "format", "shape", the axis of any "colours", and what the format says of the geometry.
    # Empty for a file of plain arrays.
    metadata: Mapping[str, Any]


def suffix_of(name: object) -> str:
    """As it is spelt; empty unless it is an image's."""
    return match[0] if (match := _SUFFIX.search(str(name))) else ""


def format_of(name: object) -> str | None:
    return FORMATS.get(suffix_of(name).lower())


def library_for(kind: str) -> Any:
    try:
        return importlib.import_module(_LIBRARIES[kind])
    except ModuleNotFoundError:
        raise CommandError(f"{kind} files need the images extra: {install_command('images')}") from None


def read(path: Path, kind: str) -> Image:
    array, metadata = {TIFF: tiff.read, PNG: _read_png, NIFTI: _read_nifti}[kind](library_for(kind), path)
    if array.dtype.kind not in "biufc":
        raise CommandError(f"{path} holds {array.dtype}, which is not one number for each voxel")
    return Image(array, {"format": kind, "shape": list(array.shape), **metadata})


def why_not_held(kind: str, array: Array) -> str | None:
    """None if a file of that format can hold the array."""
    if kind == PNG:
        is_coloured = array.ndim == 3 and array.shape[2] in (2, 3, 4) and array.dtype == np.uint8
        fits = is_coloured or (array.ndim == 2 and array.dtype in (np.uint8, np.uint16))
        rule = "one plane of uint8 or uint16, or of uint8 colours"
    elif kind == NIFTI:
        fits = 1 <= array.ndim <= 7 and array.dtype.name not in ("float16", "bfloat16", "bool")
        rule = "1 to 7 axes, and no 16-bit floats"
    else:
        fits, rule = array.ndim >= 2 and array.dtype.name != "bfloat16", "two axes or more, and no bfloat16"
    return None if fits and array.size else f"{kind} holds {rule}, and the result is {array.dtype} of {array.shape}"


def keeps_geometry(kind: str | None, image: Image) -> bool:
    """Whether the metadata still describes the array: with another shape, its voxels may have another size."""
    formats = (kind, PNG) if kind == TIFF else (kind,)
    return image.metadata.get("format") in formats and image.metadata.get("shape") == list(image.array.shape)


def write(file: IO[bytes], path: Path, image: Image) -> None:
    name = path.name.lower()
    kind = FORMATS[suffix_of(name)]
    if reason := why_not_held(kind, image.array):
        raise CommandError(f"{reason}; name a file of another format, such as .npy, or choose an --out-dtype")
    library = library_for(kind)
    metadata = image.metadata if keeps_geometry(kind, image) else {"colours": image.metadata.get("colours")}
    try:
        if kind == TIFF:
            tiff.write(library, file, image.array, metadata, as_ome=name.endswith((".ome.tif", ".ome.tiff")))
        elif kind == PNG:
            _write_png(library, file, image.array, metadata)
        else:
            with gzip.GzipFile("", "wb", 1, file, mtime=0) if name.endswith(".gz") else nullcontext(file) as stream:
                _write_nifti(library, stream, image.array, metadata)
    except OSError:
        raise
    # The metadata is from an input file, and the libraries raise many types for what they will not write.
    except Exception as error:
        raise CommandError(f"{path} cannot be written as {kind} with its input's metadata: {error}") from None


def _read_png(pillow: Any, path: Path) -> tuple[Array, dict[str, Any]]:
    with pillow.open(path, formats=["PNG"]) as file:
        if file.tile[0].args in ("RGB;16B", "RGBA;16B", "LA;16B") or file.n_frames > 1:
            raise CommandError(f"{path} has 16-bit colours or several frames, which would be lost; save it as TIFF")
        array = np.asarray(file.convert("RGBA" if file.has_transparency_data else "RGB") if file.mode == "P" else file)
        geometry = {"dpi": file.info.get("dpi"), "orientation": file.getexif().get(tiff.ORIENTATION_TAG)}
    # Pillow's True is the byte 255.
    array = (array != 0).astype(np.uint8) if array.dtype == bool else array
    return array, {"colours": 2 if array.ndim == 3 else None, **geometry}


def _write_png(pillow: Any, file: IO[bytes], array: Array, metadata: Mapping[str, Any]) -> None:
    exif = pillow.Exif()
    if metadata.get("orientation"):
        exif[tiff.ORIENTATION_TAG] = metadata["orientation"]
    pillow.fromarray(array).save(file, "PNG", dpi=metadata.get("dpi"), exif=exif or None)


def _read_nifti(nibabel: Any, path: Path) -> tuple[Array, dict[str, Any]]:
    image = nibabel.load(path, mmap=False)
    return np.asarray(image.dataobj), {"header": base64.b64encode(image.header.binaryblock).decode()}


def _write_nifti(nibabel: Any, file: Any, array: Array, metadata: Mapping[str, Any]) -> None:
    block = base64.b64decode(metadata.get("header", ""))
    is_second = len(block) == nibabel.Nifti2Header.sizeof_hdr or max(array.shape) > _MAX_NIFTI_SIZE
    kind = nibabel.Nifti2Image if is_second else nibabel.Nifti1Image
    image = kind(array, None, kind.header_class(block) if block else None, dtype=array.dtype)
    # The input's display range does not suit the result.
    image.header["cal_min"] = image.header["cal_max"] = 0
    image.to_stream(file)
