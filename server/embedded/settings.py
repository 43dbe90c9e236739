"""Reads the keywords of `embedded()`, which are named after the server's flags."""

import dataclasses
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from convserve.core.errors import InvalidArgumentError
from convserve.core.units import parse_bytes
from convserve.server.common.config import Config
from convserve.server.engines.registry import ENGINE_CHOICES


def _number(kind: Callable[[str], float], minimum: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        if not minimum <= kind(text) < math.inf:
            raise ValueError(f"use {minimum} or more")
        return kind(text)

    return parse


def _engine(text: str) -> str:
    if text.lower() not in ENGINE_CHOICES:
        raise ValueError(f"use one of {', '.join(ENGINE_CHOICES)}")
    return text.lower()


def _device(text: str) -> int:
    if not text.strip().isdecimal():
        raise ValueError("use the number of one GPU, and a client for each")
    return int(text)


# The other flags concern sockets, processes, jobs or background work, and have no effect here.
_PARSERS: dict[str, Callable[[str], Any]] = {
    "engine": _engine,
    "device": _device,
    "state_dir": lambda text: Path(text).expanduser().absolute(),
    **dict.fromkeys(("tuning_seconds", "request_operations", "release_seconds"), _number(float, 0)),
    **dict.fromkeys(("cache_entries", "program_shapes"), _number(int, 1)),
    **dict.fromkeys(("workspace_limit", "resident_bytes", "tensor_bytes", "program_bytes"), parse_bytes),
}
_FLAGS = {field.name for field in dataclasses.fields(Config)} - {"devices"} | {"device"}


def parse_config(settings: Mapping[str, Any]) -> Config:
    """As for the server, a setting that is not given is read from its CONVSERVE_* variable."""
    if unknown := {name for name, given in settings.items() if given is not None} - _FLAGS:
        raise InvalidArgumentError(f"embedded() has no keyword {min(unknown)!r}; it takes {', '.join(_PARSERS)}")
    values = {}
    for name, parse in _PARSERS.items():
        source = name if settings.get(name) is not None else f"CONVSERVE_{name.upper()}"
        given = settings[name] if source == name else os.environ.get(source) or None
        try:
            if given is not None:
                values[name] = parse(str(given))
        except ValueError as error:
            raise InvalidArgumentError(f"{source} is {given!r}: {error}") from None
    devices = (values.pop("device", 0),)
    # A tensor needs no lease, since it cannot outlast its client's process.
    return Config(**values, devices=devices, lease_seconds=math.inf)
