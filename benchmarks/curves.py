"""Draws latency against throughput, from the figures that `traffic` saved."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 760, 420, 60, 570, 20, 370
_INK, _GRID = "#222", "#ddd"
_COLOURS = ("#2a6fb0", "#1b9e77", "#7570b3", "#d95f02", "#a6761d")


def shapes(points: Sequence[dict[str, Any]]) -> Iterator[str]:
    rates, times = (_ticks([each[name] for each in points]) for name in ("images a second", "median, ms"))
    font = 'font-family="sans-serif" font-size="12"'
    yield f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" {font}>'
    yield f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>'
    for rate in rates:
        x = _place(rate, rates, _LEFT, _RIGHT)
        yield f'<path d="M{x} {_TOP}V{_BOTTOM}" stroke="{_GRID}"/>{_text(x, _BOTTOM + 16, f"{rate:,g}", "middle")}'
    for milliseconds in times:
        y = _place(milliseconds, times, _BOTTOM, _TOP)
        yield f'<path d="M{_LEFT} {y}H{_RIGHT}" stroke="{_GRID}"/>{_text(_LEFT - 6, y + 4, f"{milliseconds:g}", "end")}'
    yield _text((_LEFT + _RIGHT) / 2, _BOTTOM + 38, "images a second; each point shows its number of callers", "middle")
    yield f'<g transform="rotate(-90)">{_text(-(_TOP + _BOTTOM) / 2, 18, "median latency, ms", "middle")}</g>'
    for index, way in enumerate(dict.fromkeys(each["way"] for each in points)):
        own, colour = [each for each in points if each["way"] == way], _COLOURS[index]
        places = [
            (_place(each["images a second"], rates, _LEFT, _RIGHT), _place(each["median, ms"], times, _BOTTOM, _TOP))
            for each in own
        ]
        line = " ".join(f"{x},{y}" for x, y in places)
        yield f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>'
        for (x, y), each in zip(places, own, strict=True):
            yield f'<circle cx="{x}" cy="{y}" r="3" fill="{colour}"/>'
            yield _text(x + 5, y + 11, each["callers"], "start", colour)
        yield _text(_RIGHT + 20, _TOP + 12 + 20 * index, way, "start", colour)
    yield "</svg>"


def _ticks(values: Sequence[float]) -> list[float]:
    """The multiples 1, 2 and 5 of powers of ten that enclose the values."""
    ticks = [factor * 10.0**power for power in range(-2, 7) for factor in (1, 2, 5)]
    low, high = max(each for each in ticks if each <= min(values)), min(each for each in ticks if each > max(values))
    return [each for each in ticks if low <= each <= high]


def _place(value: float, ticks: Sequence[float], start: int, end: int) -> float:
    return round(start + math.log(value / ticks[0], ticks[-1] / ticks[0]) * (end - start), 1)


def _text(x: float, y: float, text: object, anchor: str, colour: str = _INK) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="{colour}">{text}</text>'
