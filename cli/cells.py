"""Reads an option's value from text, as a command line or a spreadsheet cell holds it."""

import json
import re
from typing import Any

from convserve.core.errors import InvalidArgumentError
from convserve.core.units import parse_bytes

_LISTS = {"x", "w", "x_shape", "w_shape", "stride", "dilation", "padding", "output_padding", "origin", "axes"}
_SWITCHES = {"bias", "flip", "deterministic"}
_TRUTH = dict.fromkeys(("true", "yes", "y", "on", "1"), True) | dict.fromkeys(("false", "no", "n", "off", "0"), False)
_BLANK = ("", "-", "none", "null", "n/a")
# A spreadsheet may write 2 as 2.0.
_INTEGER = r"[+-]?\d+(?:\.0+)?"


def parse_cell(name: str, value: Any) -> Any:
    """Returns the cell's value, or None if it is blank. A value from JSON that is not text is validated later."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, list):
        return [parse_cell("groups", item) for item in value]
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    if text in _BLANK:
        return None
    if name in _SWITCHES:
        if text not in _TRUTH:
            raise InvalidArgumentError(f"{name} is {value!r}; use true or false")
        return _TRUTH[text]
    if name == "workspace_limit":
        try:
            return parse_bytes(text)
        except ValueError as error:
            raise InvalidArgumentError(f"{name}: {error}") from None
    if name in _LISTS and not (name == "padding" and text.replace("_", "").isalpha()):
        return _integers(name, text)
    return int(text.partition(".")[0]) if re.fullmatch(_INTEGER, text) else text


def _integers(name: str, text: str) -> Any:
    bracketed = text.replace("(", "[").replace(")", "]")
    try:
        if bracketed.count("[") > 1:
            return json.loads(bracketed if re.match(r"\[\s*\[", bracketed) else f"[{bracketed}]")
        parts = re.split(r"\s*[,;x\u00d7*]\s*|\s+", bracketed.strip("[] ,"))
        if all(re.fullmatch(_INTEGER, part) for part in parts):
            return [int(part.partition(".")[0]) for part in parts]
    except ValueError:
        pass
    raise InvalidArgumentError(f"{name} is {text!r}; write whole numbers, like 2 or 8x64x56x56 or [1, 2]")
