"""Byte counts and durations as people write them."""

import re

_MULTIPLES = {"": 1} | {
    f"{prefix}{binary}": base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for binary, base in (("", 1000), ("i", 1024))
}


def parse_bytes(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([kmgt]i?)?b?", text.strip().lower())
    if match is None:
        raise ValueError(f"{text!r} is not a size; write it like 1048576, 500MB or 4GiB")
    return int(float(match[1]) * _MULTIPLES[match[2] or ""])


def format_bytes(count: float) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >= 2**power:
            return f"{count / 2**power:.4g} {unit}"
    return f"{count:.0f} B"


def format_seconds(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} us"
