"""Turns what files hold into the operands of a filter, a convolution or a program."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from convserve.cli.cells import parse_cell
from convserve.cli.common import CommandError
from convserve.cli.image_axes import ImageAxes
from convserve.cli.images import Image
from convserve.client import ProgramInfo
from convserve.client.scipy import kernels, passes
from convserve.client.scipy.arrangement import MAX_FILTERED_AXES
from convserve.client.scipy.operands import parse_axes
from convserve.core.dtypes import CAMERA_DTYPES, Array, DType, Shape, parse_dtype
from convserve.core.options import SETTINGS_KEYWORDS, Layout, parse_ints, parse_settings

FILTER = "filter"
FILTER_OPTIONS = ("mode", "cval", "origin", "axes")
_OTHER_OPTIONS = (SETTINGS_KEYWORDS - {"out_dtype"}) | {"x", "bias", "x_shape", "w_shape", "output_padding", "total"}


class Operands(NamedTuple):
    arrays: dict[str, Array]
    # Of the first operand, which the result takes its form from. No axes if that is the file's array as it is.
    axes: ImageAxes | None
    metadata: Mapping[str, Any]


# Takes what the files hold, by argument, starting with the first operand.
Adapter = Callable[[Mapping[str, Image]], Operands]


@dataclass(frozen=True)
class Filter:
    """The options of `scipy.ndimage.convolve`."""

    mode: str = "reflect"
    cval: float = 0.0
    origin: Shape = (0,)
    axes: Shape | None = None
    out_dtype: str = "float32"

    @staticmethod
    def from_options(given: Mapping[str, Any]) -> "Filter":
        lists = {name: parse_ints(name, parse_cell(name, given[name])) for name in ("origin", "axes") if given[name]}
        dtype = parse_dtype("out_dtype", given["out_dtype"] or "float32")
        if dtype not in (allowed := (DType.FLOAT32, DType.FLOAT64, *CAMERA_DTYPES)):
            raise CommandError(f"--out-dtype is {dtype}; filter gives {', '.join(allowed)}")
        mode, cval = (given["mode"] or "reflect").lower(), given["cval"] or 0.0
        return Filter(mode, cval, lists.get("origin", (0,)), lists.get("axes"), dtype.value)

    def as_forward(self, weights: Array) -> tuple[dict[str, Any], Adapter]:
        """The arguments of the `forward` that filters so, and what makes its x."""
        if weights.dtype.kind == "c" or not 1 <= weights.ndim <= MAX_FILTERED_AXES:
            raise CommandError(
                f"the filter is {weights.dtype} of shape {weights.shape}; give real numbers on 1 to "
                f"{MAX_FILTERED_AXES} axes, with none for filters or channels"
            )
        origin = self.origin[0] if len(self.origin) == 1 else self.origin
        one = kernels.whole_filter(
            weights.ndim, kernels.read_weights(weights), None, self.mode, self.cval, origin, True
        )
        dtype = np.dtype(self.out_dtype)
        work = passes.working_dtype(dtype, dtype)
        keywords = {
            "w": one.weights.astype(work)[None, None],
            "padding": 0 if one.has_fill else one.padding,
            "padding_mode": one.boundary.value,
            "out_dtype": self.out_dtype,
            "precision": passes.precision_for(one, dtype, np.empty(0, np.uint16)),
        }

        def adapt(files: Mapping[str, Image]) -> Operands:
            image = files["x"]
            axes = self._axes_of(image.array, weights.ndim)
            tensor = axes.tensor(image.array)
            tensor = passes.filled(tensor, one, work) if one.has_fill else passes.as_sent(tensor, work)
            return Operands({"x": tensor}, axes, image.metadata)

        return keywords, adapt

    def _axes_of(self, array: Array, rank: int) -> ImageAxes:
        if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
            raise CommandError(f"it is {array.dtype}, and filter takes real numbers")
        spatial = tuple(sorted(parse_axes("--axes", self.axes, array.ndim)))
        if len(spatial) != rank:
            raise CommandError(
                f"the filter has {rank} axes, but {len(spatial)} are to be filtered in shape {array.shape}; name as "
                "many in --axes, such as 0,1 for a colour image or 1,2 for the planes of a stack"
            )
        return ImageAxes(spatial, None, tuple(size for axis, size in enumerate(array.shape) if axis not in spatial))


def check_options(op: str, given: Mapping[str, Any]) -> None:
    """`filter` has options of its own, and takes few of the others."""
    for name in sorted(_OTHER_OPTIONS) if op == FILTER else FILTER_OPTIONS:
        if given.get(name) is not None and given[name] is not False:
            flag = "sum" if name == "total" else name.replace("_", "-")
            other = {"mode": "; use --padding-mode", "padding_mode": "; use --mode"}.get(name, "")
            raise CommandError(f"--{flag} has no meaning for {op}{other}")


def as_they_are(files: Mapping[str, Image]) -> Operands:
    return Operands({name: each.array for name, each in files.items()}, None, {})


def for_convolution(op: str, keywords: Mapping[str, Any]) -> Adapter:
    """`keywords` hold any shared w."""
    channels_last = parse_settings(keywords).layout is Layout.CHANNELS_LAST

    def adapt(files: Mapping[str, Image]) -> Operands:
        arrays = {name: as_filter(each, keywords) if name == "w" else each.array for name, each in files.items()}
        (first, image), w = next(iter(files.items())), arrays.get("w", keywords.get("w"))
        if axes := None if w is None else ImageAxes.of(image, w.ndim - 2, channels_last):
            arrays[first] = axes.tensor(image.array)
        return Operands(arrays, axes, image.metadata)

    return as_they_are if op == "wgrad" else adapt


def as_filter(image: Image, keywords: Mapping[str, Any]) -> Array:
    """An image of up to three axes is one filter for one channel. Its counts become float32."""
    settings = parse_settings(keywords)
    axes = ImageAxes.of(image, image.array.ndim, (settings.filter_layout or settings.layout) is Layout.CHANNELS_LAST)
    w = image.array.astype(np.float32) if image.metadata and image.array.dtype.name in CAMERA_DTYPES else image.array
    return axes.tensor(w) if axes and w.ndim <= MAX_FILTERED_AXES else w


def for_program(info: ProgramInfo) -> Adapter:
    """An image keeps its values, and takes the input's dtype."""
    name, shape = next(iter(info.inputs.items()))
    dtype = parse_dtype("the program's input", info.input_dtypes.get(name, info.dtype)).numpy

    def adapt(files: Mapping[str, Image]) -> Operands:
        if not (image := files["x"]).metadata:
            return as_they_are(files)
        colours = image.metadata.get("colours")
        count = 1 if colours is None else image.array.shape[colours]
        axes = ImageAxes.of(image, len(shape) - 2, len(shape) > 2 and shape[1] != count and shape[-1] == count)
        with np.errstate(all="ignore"):
            array = image.array.astype(dtype, copy=False)
        if (array != image.array if dtype.kind in "biu" else np.isfinite(array) != np.isfinite(image.array)).any():
            raise CommandError(f"it has values that the program's input, which is {dtype}, cannot hold")
        return Operands({"x": axes.tensor(array) if axes else array}, axes, image.metadata)

    return adapt


def result_image(result: Array, axes: ImageAxes | None, metadata: Mapping[str, Any]) -> Image:
    """The result in the form of the input's file. It has no metadata if it is no longer such an image."""
    if axes is None:
        return Image(result, metadata if result.ndim == len(metadata.get("shape", ())) else {})
    array = axes.image(result)
    return Image(result, {}) if array is None else Image(array, metadata)
