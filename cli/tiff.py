"""What a TIFF file says of its axes, colours and voxel size, in the plain, ImageJ and OME conventions."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any
from xml.etree import ElementTree

import numpy as np

from convserve.cli.common import CommandError
from convserve.core.dtypes import Array

ORIENTATION_TAG = 274

_IMAGEJ_SCALES = ("spacing", "unit", "yunit", "zunit", "finterval", "fps", "tunit", "xorigin", "yorigin", "zorigin")
_OME_SCALES = tuple(
    name + unit
    for name in ("PhysicalSizeX", "PhysicalSizeY", "PhysicalSizeZ", "TimeIncrement")
    for unit in ("", "Unit")
)
_OME_UNITS = {
    **dict.fromkeys(("um", "micron", "microns", "\u00b5m", "\\u00B5m"), "\u00b5m"),
    **{each: each for each in ("nm", "mm", "cm", "m")},
}
_KEPT_PHOTOMETRICS = ("MINISWHITE", "RGB", "SEPARATED", "YCBCR", "CIELAB")


def read(tifffile: Any, path: Path) -> tuple[Array, dict[str, Any]]:
    logging.getLogger("tifffile").addFilter(_fail_on_damage)
    with tifffile.TiffFile(path) as file:
        if not (file.is_ome and any(each.is_multifile for each in file.series)):
            return _read(file, path, _ome_scales(file))
        # Otherwise each file of a set would give the whole set.
        with tifffile.TiffFile(path, is_ome=False) as alone:
            return _read(alone, path, _ome_scales(file))


def write(tifffile: Any, file: IO[bytes], array: Array, metadata: Mapping[str, Any], as_ome: bool) -> None:
    colours: Any = metadata.get("colours")
    flavour, scales = metadata.get("flavour"), metadata.get("scales", {})
    has_samples = colours in (array.ndim - 1, array.ndim - 3)
    is_rgb = has_samples and array.shape[colours] in (3, 4)
    axes, fractions = metadata.get("axes"), metadata.get("resolution")
    imagej_dtypes = ("uint8",) if has_samples else ("uint8", "uint16", "int16", "float32")
    if flavour == "imagej" and (as_ome or array.dtype.name not in imagej_dtypes):
        flavour, scales = "ome", _in_ome_terms(scales, fractions)
    flavour = "ome" if as_ome else flavour
    if flavour and axes:
        # These conventions have no name for a plain sequence of pages, and ImageJ shows one as slices.
        axes = axes.replace("I", "Z").replace("Q", "Z") if "Z" not in axes else axes
    tifffile.imwrite(
        file,
        array,
        imagej=flavour == "imagej",
        ome=flavour == "ome",
        photometric=metadata.get("photometric", "RGB" if is_rgb else "MINISBLACK"),
        planarconfig=("contig" if colours == array.ndim - 1 else "separate") if has_samples else None,
        extrasamples=metadata.get("extrasamples") or None,
        resolution=tuple(map(tuple, fractions)) if fractions else metadata.get("dpi"),
        resolutionunit="inch" if metadata.get("dpi") else metadata.get("unit"),
        metadata={"axes": axes, **scales} if axes else {},
        extratags=[(ORIENTATION_TAG, "H", 1, metadata["orientation"], False)] if metadata.get("orientation") else None,
    )


def _fail_on_damage(record: logging.LogRecord) -> bool:
    """tifffile only logs that planes are missing, and returns fewer or zeros in their place."""
    message = record.getMessage()
    if record.levelno >= logging.ERROR or "missing" in message.lower():
        raise ValueError(message.rpartition("> ")[2])
    return False


def _read(file: Any, path: Path, ome_scales: dict[str, Any] | None) -> tuple[Array, dict[str, Any]]:
    first, *others = series = [each for each in file.series if not each.keyframe.is_reduced] or file.series
    if others and (file.is_ome or any((each.shape, each.dtype) != (first.shape, first.dtype) for each in others)):
        raise CommandError(f"{path} holds {len(series)} images that are not one stack; save each alone")
    page, axes = first.keyframe, "Q" * bool(others) + first.axes
    # A JPEG decoder makes up what a strip lacks.
    is_jpeg = "JPEG" in page.compression.name
    for each in (each for pages in series for each in pages if is_jpeg):
        if max(map(sum, zip(each.dataoffsets, each.databytecounts, strict=True))) > file.filehandle.size:
            raise ValueError("a strip ends past the end of the file")
    # A stack that was written a plane at a time has a series for each.
    array = np.stack([each.asarray() for each in series]) if others else first.asarray()
    photometric, flavour = page.photometric.name, "imagej" if file.is_imagej else "" if ome_scales is None else "ome"
    # In a microscope's file, a palette is only for display.
    if photometric == "PALETTE" and not flavour:
        array, axes, photometric = (page.colormap.T >> 8).astype(np.uint8)[array], axes + "S", "RGB"
    fractions = [page.tags.valueof(f"{axis}Resolution", (0, 0)) for axis in "XY"]
    described = file.imagej_metadata or (file.shaped_metadata or [{}])[0]
    photometric = "RGB" if is_jpeg and photometric == "YCBCR" else photometric
    return array, {
        "axes": axes,
        "colours": axes.index("S") if "S" in axes else None,
        "photometric": photometric if photometric in _KEPT_PHOTOMETRICS else "MINISBLACK",
        "extrasamples": list(map(int, page.extrasamples)) if "S" in first.axes else [],
        "resolution": fractions if all(map(all, fractions)) else None,
        "unit": int(page.resolutionunit),
        "orientation": int(page.tags.valueof(ORIENTATION_TAG, 0)),
        "flavour": flavour,
        "scales": ome_scales
        if flavour == "ome"
        else {name: described[name] for name in _IMAGEJ_SCALES if name in described},
    }


def _ome_scales(file: Any) -> dict[str, Any] | None:
    if not file.is_ome:
        return None
    pixels = ElementTree.fromstring(file.ome_metadata).find(".//{*}Pixels")
    return {name: value for name, value in (() if pixels is None else pixels.items()) if name in _OME_SCALES}


def _in_ome_terms(scales: Mapping[str, Any], fractions: Any) -> dict[str, Any]:
    """ImageJ's voxel size, for a dtype that its own convention cannot hold."""
    sizes = {axis: length / pixels for axis, (pixels, length) in zip("XY", fractions or (), strict=False)}
    converted: dict[str, Any] = {}
    for axis, size in (sizes | {"Z": scales.get("spacing")}).items():
        if size and (unit := _OME_UNITS.get(scales.get(f"{axis.lower()}unit", scales.get("unit")))):
            converted |= {f"PhysicalSize{axis}": size, f"PhysicalSize{axis}Unit": unit}
    if "finterval" in scales and scales.get("tunit", "sec") in ("s", "sec"):
        converted["TimeIncrement"] = scales["finterval"]
    return converted
