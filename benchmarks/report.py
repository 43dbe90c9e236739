"""What every benchmark prints and saves."""

import argparse
import json
import platform
import re
import sys
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from convserve.server.common import host


def options(name: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"python -m benchmarks {name}", description=description)
    parser.add_argument("--json", type=_new_file, help="also write the figures to this file")
    return parser


def regex(text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from None


def require_gpu() -> None:
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs an NVIDIA GPU, and PyTorch built for CUDA")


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


def _new_file(text: str) -> Path:
    if not Path(text).parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {Path(text).parent}")
    return Path(text)


def _cell(value: object) -> str:
    if isinstance(value, float):
        if value < 0.5:
            return f"{value:.3f}"
        return f"{value:.2f}" if value < 100 else f"{value:.0f}"
    return "" if value is None else str(value)
