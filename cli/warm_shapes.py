"""Reads the option --warm of `program load`."""

from convserve.cli.cells import parse_cell
from convserve.cli.common import CommandError
from convserve.core.dtypes import Shape
from convserve.core.errors import InvalidArgumentError
from convserve.core.options import parse_ints


def parse_call(text: str) -> list[Shape] | dict[str, Shape]:
    """One call's input shapes, joined by "+": in order, or each as NAME=SHAPE."""
    parts = [part.partition("=") for part in text.split("+")]
    try:
        if not any(equals for _, equals, _ in parts):
            return [_parse_shape(shape) for shape, _, _ in parts]
        named = {name.strip(): _parse_shape(shape) for name, _, shape in parts}
    except InvalidArgumentError:
        raise CommandError(
            f"--warm is {text!r}; write a shape like 1x3x224x224, or for several inputs "
            "1x3x64x64+1x1x64x64 or image=1x3x64x64+mask=1x1x64x64"
        ) from None
    if len(named) < len(parts):
        raise CommandError(f"--warm {text!r} names an input twice; repeat --warm for each call")
    return named


def _parse_shape(text: str) -> Shape:
    return parse_ints("shape", parse_cell("x", text))
