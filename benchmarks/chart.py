"""Draws a chart of docs/performance.md from the figures that `wire`, `device` or `traffic` saved."""

import argparse
import json
import math
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from benchmarks import curves
from benchmarks.device import ratios

_WIDTH, _LEFT, _RIGHT, _ROW = 760, 300, 700, 22
_LEAST, _MOST = 0.5, 128
_INK, _BAR, _GRID = "#222", "#2a6fb0", "#ddd"

# A label, the ratio, and the cases that it is the mean of.
_Line = tuple[str, float | None, list[float]]


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks chart", description=__doc__)
    for name in ("figures", "svg"):
        parser.add_argument(name, type=Path)
    given = parser.parse_args(arguments)
    if not given.figures.is_file():
        parser.error(f"there is no file {given.figures}")
    figures = json.loads(given.figures.read_text())
    if "curves" in figures:
        shapes = curves.shapes(figures["curves"])
    else:
        shapes = _shapes(list(_device_lines(figures) if "cases" in figures else _wire_lines(figures)))
    given.svg.write_text("\n".join(shapes) + "\n")


def _wire_lines(wire: dict[str, Any]) -> Iterator[_Line]:
    yield "Array in to array out, against Triton", None, []
    for row in wire["rows"]:
        yield f"{row['case']}, {row['transport']}", row["against Triton"], []


def _device_lines(device: dict[str, Any]) -> Iterator[_Line]:
    yield "On the device, against PyTorch; a dot is one case", None, []
    plain, fused = (ratios([row for row in device["cases"] if row["suite"] == name]) for name in ("float16", "fused"))
    fusing = {"bias and ReLU, against channels-last": fused["resident against channels-last"]}
    for label, values in (plain | fusing).items():
        yield label, geometric_mean(values), values


def _shapes(lines: list[_Line]) -> Iterator[str]:
    bottom = _ROW * (len(lines) + 1)
    height = bottom + 2 * _ROW
    font = 'font-family="sans-serif" font-size="12"'
    yield f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" {font}>'
    yield f'<rect width="{_WIDTH}" height="{height}" fill="white"/>'
    for power in range(int(math.log2(_LEAST)), int(math.log2(_MOST)) + 1):
        x = _x(2.0**power)
        yield f'<path d="M{x} {_ROW}V{bottom}" stroke="{_GRID if power else _INK}"/>'
        yield _text(x, bottom + 14, f"{2.0**power:g}x", "middle")
    yield _text((_LEFT + _RIGHT) / 2, bottom + 32, "times as fast as the peer", "middle")
    for index, (label, ratio, cases) in enumerate(lines, 1):
        y = _ROW * index
        if ratio is None:
            yield f'<g font-weight="bold">{_text(8, y + 4, label, "start")}</g>'
            continue
        start, end = sorted((_x(1), _x(ratio)))
        yield _text(_LEFT - 8, y + 4, label, "end")
        yield f'<rect x="{start}" y="{y - 7}" width="{end - start:.1f}" height="14" fill="{_BAR}"/>'
        if cases:
            dots = "".join(f"M{_x(each)} {y}h0" for each in cases)
            yield f'<path d="{dots}" stroke="{_INK}" stroke-width="4" stroke-linecap="round" opacity="0.45"/>'
        yield _text(_WIDTH - 8, y + 4, f"{ratio:.2f}x", "end")
    yield "</svg>"


def _x(ratio: float) -> float:
    share = math.log(min(max(ratio, _LEAST), _MOST) / _LEAST, _MOST / _LEAST)
    return round(_LEFT + share * (_RIGHT - _LEFT), 1)


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{_INK}">{text}</text>'
