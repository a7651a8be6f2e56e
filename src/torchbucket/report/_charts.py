"""Curves as SVG. Every text goes through `escape`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from html import escape
from typing import NamedTuple

Points = Sequence[tuple[float, float]]  # step and value

_WIDTH, _HEIGHT = 440, 230
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 428, 12, 200
_MOST_POINTS, _MOST_DOTS = 400, 40
_LARGEST = 1e300  # beyond it, as a diverged perplexity may be, the axis would overflow


class Marks(NamedTuple):
    """The steps that every chart marks. Its horizontal axis ends at `last`."""

    restarts: Sequence[int]
    checkpoints: Sequence[int]
    best: int | None
    last: int


def chart(title: str, curves: Mapping[str, Points], marks: Marks) -> str:
    values = [_clipped(value) for points in curves.values() for _, value in points]
    ticks = _ticks(min(values), max(values))
    low, high, end = ticks[0], ticks[-1], max(1, marks.last)

    def x(step: float) -> str:
        return f"{_LEFT + (_RIGHT - _LEFT) * step / end:.1f}"

    def y(value: float) -> str:
        return f"{_BOTTOM - (_BOTTOM - _TOP) * (_clipped(value) - low) / (high - low):.1f}"

    parts = []
    for tick in ticks:
        parts.append(f'<path class="grid" d="M{_LEFT} {y(tick)}H{_RIGHT}"/>')
        parts.append(
            f'<text x="{_LEFT - 6}" y="{y(tick)}" dy="4" text-anchor="end">{tick:,.7g}</text>'
        )
    for step in (tick for tick in _ticks(0, end) if tick <= end and tick == int(tick)):
        parts.append(
            f'<text x="{x(step)}" y="{_BOTTOM + 24}" text-anchor="middle">{step:,.0f}</text>'
        )
    for step in (step for step in marks.restarts if step <= end):  # a rewind leaves later ones
        line = f'<path class="restart" d="M{x(step)} {_TOP}V{_BOTTOM}">'
        parts.append(f"{line}<title>Resumed from step {step:,}</title></path>")
    for step in marks.checkpoints:
        kind = "best" if step == marks.best else "checkpoint"
        shape = f'<path class="{kind}" d="M{x(step)} {_BOTTOM + 2}l4 8h-8z">'
        parts.append(f"{shape}<title>Checkpoint of step {step:,}</title></path>")
    for number, (name, points) in enumerate(curves.items()):
        places = " ".join(f"{x(step)},{y(value)}" for step, value in _thinned(points))
        parts.append(f'<polyline class="curve c{number}" points="{places}"/>')
        for step, value in points if len(points) <= _MOST_DOTS else ():
            dot = f'<circle class="c{number}" cx="{x(step)}" cy="{y(value)}" r="2.5">'
            parts.append(
                f"{dot}<title>{escape(name)} {value:.4g} at step {step:,}</title></circle>"
            )
    names = [f'<span class="c{n}">{escape(name)}</span>' for n, name in enumerate(curves) if name]
    return (
        f"<figure><figcaption><b>{escape(title)}</b> {' '.join(names)}</figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">'
        f"{''.join(parts)}</svg></figure>"
    )


def _clipped(value: float) -> float:
    return 0.0 if abs(value) < 1 / _LARGEST else max(-_LARGEST, min(_LARGEST, value))


def _ticks(low: float, high: float) -> list[float]:
    """A few round numbers, from one at or below `low` to one at or above `high`."""
    if high - low <= 1e-5 * abs(high):  # closer ticks would look the same in seven digits
        low, high = low - (abs(low) or 1) / 10, high + (abs(high) or 1) / 10
    power = 10.0 ** math.floor(math.log10((high - low) / 4))
    gap = next(n * power for n in (1, 2, 5, 10) if (high - low) / (n * power) <= 5)
    return [n * gap for n in range(math.floor(low / gap), math.ceil(high / gap) + 1)]


def _thinned(points: Points) -> Points:
    """Each stretch keeps its lowest and its highest point, so that no spike is lost."""
    size = math.ceil(2 * len(points) / _MOST_POINTS)
    if size <= 2:
        return points
    stretches = (points[start : start + size] for start in range(0, len(points), size))
    return sorted({f(each, key=lambda point: point[1]) for each in stretches for f in (min, max)})
