"""Plots as inline SVG. They need no script, and take their colours from the page's classes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

_WIDTH, _HEIGHT = 520, 210
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 8, 22, 38
_LABEL_WIDTH, _LABEL_LENGTH, _VALUE_WIDTH, _ROW = 150, 19, 110, 20


class Bar(NamedTuple):
    """One bar of a plot. `dots` are drawn over the bar, and `tip` shows under the pointer."""

    label: str
    value: float
    tip: str
    slow: bool = False
    dots: Sequence[float] = ()


def text(value: object) -> str:
    """Return a value as markup. Unprintable characters, such as a right-to-left override, become escapes."""
    return escape("".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(value)))


def figure(value: float) -> str:
    """Format a value with two decimals, or with three significant digits if it is below 1."""
    return f"{value:,.2f}" if value >= 1 or value < 1e-6 else f"{value:.{2 - math.floor(math.log10(value))}f}"


def columns(bars: Sequence[Bar], across: str, unit: str) -> str:
    ticks = _ticks(max(bar.value for bar in bars))
    floor, step = _HEIGHT - _BOTTOM, (_WIDTH - _LEFT - _RIGHT) / len(bars)

    def y(value: float) -> float:
        return floor - value / ticks[-1] * (floor - _TOP)

    marks = [_label(0, 11, unit, "start"), _label((_LEFT + _WIDTH) / 2, _HEIGHT - 3, across, "middle")]
    for tick in ticks:
        marks.append(f'<path class="grid" d="M{_LEFT} {y(tick):.1f}H{_WIDTH - _RIGHT}"/>')
        marks.append(_label(_LEFT - 6, y(tick) + 4, f"{tick:g}", "end"))
    width = min(44, step * 0.75) if step > 4 else step
    every = 1 << max(0, math.ceil(math.log2(len(bars) / 12)))
    # Stragglers come last and keep a visible width, so that thousands of neighbours cannot hide one.
    for index, bar in sorted(enumerate(bars), key=lambda pair: pair[1].slow):
        x, wide = _LEFT + (index + 0.5) * step, max(width, 1.5) if bar.slow else width
        marks.append(_bar(bar, x - wide / 2, y(bar.value), wide, floor - y(bar.value)))
        marks += [_dot(x, y(dot)) for dot in bar.dots]
        if index % every == 0:
            marks.append(_label(x, floor + 15, bar.label, "middle"))
    return _svg(marks, _HEIGHT, f"{unit} by {across}")


def rows(bars: Sequence[Bar], unit: str) -> str:
    longest = max(value for bar in bars for value in (bar.value, *bar.dots))
    stretch = (_WIDTH - _LABEL_WIDTH - _VALUE_WIDTH) / longest
    marks = []
    for index, bar in enumerate(bars):
        top, half = index * _ROW, _LABEL_LENGTH // 2
        name = bar.label if len(bar.label) <= _LABEL_LENGTH else f"{bar.label[:half]}\u2026{bar.label[-half:]}"
        marks.append(_label(_LABEL_WIDTH - 8, top + 14, name, "end"))
        marks.append(_bar(bar, _LABEL_WIDTH, top + 3, bar.value * stretch, _ROW - 6))
        marks += [_dot(_LABEL_WIDTH + dot * stretch, top + _ROW / 2) for dot in bar.dots]
        value = f"{figure(bar.value)} {unit}{', slow' if bar.slow else ''}"
        marks.append(_label(_WIDTH - _VALUE_WIDTH + 10, top + 14, value, "start"))
    return _svg(marks, len(bars) * _ROW, f"{unit} by host")


def _ticks(largest: float) -> list[float]:
    power = 10.0 ** math.floor(math.log10(max(largest, 1e-12) / 5))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor * 5 >= largest)
    return [step * count for count in range(max(1, math.ceil(largest / step)) + 1)]


def _bar(bar: Bar, x: float, y: float, width: float, height: float) -> str:
    box = f'x="{x:.2f}" y="{y:.1f}" width="{width:.2f}" height="{height:.1f}"'
    return f'<rect class="{"slow" if bar.slow else "bar"}" {box}><title>{text(bar.tip)}</title></rect>'


def _dot(x: float, y: float) -> str:
    return f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2.5"/>'


def _label(x: float, y: float, words: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{text(words)}</text>'


def _svg(marks: list[str], height: int, name: str) -> str:
    return f'<svg viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{text(name)}">{"".join(marks)}</svg>'
