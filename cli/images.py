"""TIFF, PNG and NIfTI files, with their voxel size and orientation. The libraries come with the `images` extra."""

import base64
import gzip
import importlib
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from convserve.cli.common import CommandError
from convserve.core.dtypes import Array
from convserve.core.extras import install_command

TIFF, PNG, NIFTI = "TIFF", "PNG", "NIfTI"
FORMATS = {".tif": TIFF, ".tiff": TIFF, ".png": PNG, ".nii": NIFTI, ".nii.gz": NIFTI}

_LIBRARIES = {TIFF: "tifffile", PNG: "PIL.Image", NIFTI: "nibabel"}
_TIFF_SCALES = ("spacing", "unit", "yunit", "zunit", "finterval", "fps", "tunit", "xorigin", "yorigin", "zorigin")
_OME_SCALES = tuple(
    name + unit
    for name in ("PhysicalSizeX", "PhysicalSizeY", "PhysicalSizeZ", "TimeIncrement")
    for unit in ("", "Unit")
)
_ORIENTATION_TAG = 274
_MAX_NIFTI_SIZE = 2**15 - 1


class Image(NamedTuple):
    array: Array
    # Plain JSON: "format", "shape", the axis of any "colours", and what the format says of the geometry.
    # Empty for a file of plain arrays.
    metadata: Mapping[str, Any]


def suffix_of(name: object) -> str:
    """As it is spelt; empty unless it is an image's."""
    text = str(name)
    return next((text[-len(suffix) :] for suffix in FORMATS if text.lower().endswith(suffix)), "")


def format_of(name: object) -> str | None:
    return FORMATS.get(suffix_of(name).lower())


def library_for(kind: str) -> Any:
    try:
        return importlib.import_module(_LIBRARIES[kind])
    except ModuleNotFoundError:
        raise CommandError(f"{kind} files need the images extra: {install_command('images')}") from None


def read(path: Path, kind: str) -> Image:
    array, metadata = {TIFF: _read_tiff, PNG: _read_png, NIFTI: _read_nifti}[kind](library_for(kind), path)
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


def write(file: IO[bytes], suffix: str, image: Image) -> None:
    kind = FORMATS[suffix.lower()]
    if reason := why_not_held(kind, image.array):
        raise CommandError(f"{reason}; name a file of another format, such as .npy")
    library = library_for(kind)
    metadata = image.metadata if keeps_geometry(kind, image) else {"colours": image.metadata.get("colours")}
    if kind == TIFF:
        _write_tiff(library, file, image.array, metadata)
    elif kind == PNG:
        _write_png(library, file, image.array, metadata)
    elif suffix.lower().endswith(".gz"):
        with gzip.GzipFile("", "wb", 1, file, mtime=0) as compressed:
            _write_nifti(library, compressed, image.array, metadata)
    else:
        _write_nifti(library, file, image.array, metadata)


def _fail_on_damage(record: logging.LogRecord) -> bool:
    """tifffile only logs that a stack is cut short, and returns fewer planes or zeros in their place."""
    message = record.getMessage()
    if record.levelno >= logging.ERROR or "missing" in message:
        raise ValueError(message.rpartition("> ")[2])
    return False


def _read_tiff(tifffile: Any, path: Path) -> Image:
    logging.getLogger("tifffile").addFilter(_fail_on_damage)
    with tifffile.TiffFile(path) as file:
        first, *others = [each for each in file.series if not each.keyframe.is_reduced] or file.series
        if any((each.shape, each.dtype) != (first.shape, first.dtype) for each in others):
            raise CommandError(f"{path} holds {len(others) + 1} images of different shapes or dtypes; save each alone")
        # A stack that was written a plane at a time has a series for each.
        array = np.stack([each.asarray() for each in (first, *others)]) if others else first.asarray()
        page, axes = first.keyframe, "Q" * bool(others) + first.axes
        described = file.imagej_metadata or (file.shaped_metadata or [{}])[0]
        metadata = {
            "axes": axes,
            "colours": axes.find("S") if page.photometric.name in ("RGB", "YCBCR") else None,
            "is_inverted": page.photometric.name == "MINISWHITE",
            "resolution": [page.tags.valueof(f"{axis}Resolution", (1, 1)) for axis in "XY"],
            "unit": int(page.resolutionunit),
            "orientation": int(page.tags.valueof(_ORIENTATION_TAG, 0)),
            "flavour": "ome" if file.is_ome else "imagej" if file.is_imagej else "",
            "scales": {name: described[name] for name in _TIFF_SCALES if name in described},
        }
        if file.is_ome and (pixels := ElementTree.fromstring(file.ome_metadata).find(".//{*}Pixels")) is not None:
            metadata["scales"] = {name: pixels.get(name) for name in _OME_SCALES if pixels.get(name)}
    return Image(array, metadata)


def _write_tiff(tifffile: Any, file: IO[bytes], array: Array, metadata: Mapping[str, Any]) -> None:
    colours, flavour, axes = metadata.get("colours"), metadata.get("flavour"), metadata.get("axes")
    is_coloured = colours in (array.ndim - 1, array.ndim - 3) and array.shape[colours] in (3, 4)
    imagej_dtypes = ("uint8",) if is_coloured else ("uint8", "uint16", "int16", "float32")
    tifffile.imwrite(
        file,
        array,
        imagej=flavour == "imagej" and array.dtype.name in imagej_dtypes and "Q" not in str(axes),
        ome=flavour == "ome" and array.dtype.name not in ("float16", "int64") and "Q" not in str(axes),
        photometric="rgb" if is_coloured else "miniswhite" if metadata.get("is_inverted") else "minisblack",
        planarconfig=("contig" if colours == array.ndim - 1 else "separate") if is_coloured else None,
        resolution=tuple(map(tuple, metadata["resolution"])) if axes else metadata.get("dpi"),
        resolutionunit="inch" if metadata.get("dpi") else metadata.get("unit"),
        metadata={"axes": axes, **metadata["scales"]} if axes else {},
        extratags=[(_ORIENTATION_TAG, "H", 1, metadata["orientation"], False)] if metadata.get("orientation") else None,
    )


def _read_png(pillow: Any, path: Path) -> Image:
    with pillow.open(path, formats=["PNG"]) as file:
        if file.tile[0].args in ("RGB;16B", "RGBA;16B", "LA;16B") or file.n_frames > 1:
            raise CommandError(f"{path} has 16-bit colours or several frames, which would be lost; save it as TIFF")
        array = np.asarray(file.convert("RGBA" if file.has_transparency_data else "RGB") if file.mode == "P" else file)
        geometry = {"dpi": file.info.get("dpi"), "orientation": file.getexif().get(_ORIENTATION_TAG)}
    # Pillow's True is the byte 255.
    array = (array != 0).astype(np.uint8) if array.dtype == bool else array
    return Image(array, {"colours": 2 if array.ndim == 3 else None, **geometry})


def _write_png(pillow: Any, file: IO[bytes], array: Array, metadata: Mapping[str, Any]) -> None:
    exif = pillow.Exif()
    if metadata.get("orientation"):
        exif[_ORIENTATION_TAG] = metadata["orientation"]
    pillow.fromarray(array).save(file, "PNG", dpi=metadata.get("dpi"), exif=exif or None)


def _read_nifti(nibabel: Any, path: Path) -> Image:
    image = nibabel.load(path, mmap=False)
    return Image(np.asarray(image.dataobj), {"header": base64.b64encode(image.header.binaryblock).decode()})


def _write_nifti(nibabel: Any, file: Any, array: Array, metadata: Mapping[str, Any]) -> None:
    block = base64.b64decode(metadata.get("header", ""))
    is_second = len(block) == nibabel.Nifti2Header.sizeof_hdr or max(array.shape) > _MAX_NIFTI_SIZE
    kind = nibabel.Nifti2Image if is_second else nibabel.Nifti1Image
    image = kind(array, None, kind.header_class(block) if block else None, dtype=array.dtype)
    # The input's display range does not suit the result.
    image.header["cal_min"] = image.header["cal_max"] = 0
    image.to_stream(file)
