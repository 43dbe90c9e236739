"""What every benchmark prints and saves."""

import argparse
import json
import platform
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from convserve.server import host


def options(name: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"python -m benchmarks {name}", description=description)
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    return parser


def machine(device: str, versions: Iterable[tuple[str, str]]) -> str:
    packages = ((name, metadata.version(name)) for name in ("torch", "grpcio", "numpy"))
    listed = ", ".join(f"{name} {version}" for name, version in dict((*versions, *packages)).items())
    return f"{device}; {host.cpu_count()} cores of {host.cpu_model()}; Python {platform.python_version()}, {listed}"


def print_table(title: str, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [list(headings), *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print(f"\n{title}")
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip(), flush=True)


def save(path: Path | None, figures: dict[str, Any]) -> None:
    if path:
        path.write_text(json.dumps(figures, indent=1) + "\n")


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.2f}" if value < 100 else f"{value:.0f}"
    return "" if value is None else str(value)
