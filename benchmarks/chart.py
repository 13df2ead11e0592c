"""A bar chart as SVG."""

from collections.abc import Iterator, Mapping, Sequence
from html import escape
from typing import NamedTuple

COLOURS = "#1f6feb", "#0a3069", "#8c959f", "#c6ccd2", "#d4a72c"
PANEL_WIDTH, LABEL_WIDTH, LONGEST_BAR, BAR_HEIGHT, TOP = 300, 84, 165, 12, 66


class Panel(NamedTuple):
    title: str
    groups: Mapping[str, Mapping[str, float]]  # each series' figure, by group


def bar_chart(panels: Sequence[Panel], series: Sequence[str]) -> str:
    """Panels side by side. Each group has a scale of its own, as the models differ widely."""
    colours = dict(zip(series, COLOURS))
    width = max(len(panels), 3) * PANEL_WIDTH
    height = TOP + BAR_HEIGHT * max((sum(len(g) + 1 for g in p.groups.values()) for p in panels), default=0)
    shapes = [
        _box(0, 0, width, height, "white"),
        _text(width - 12, 21, "shorter is better", 'text-anchor="end"'),
    ]
    for index, (name, colour) in enumerate(colours.items()):
        shapes += [_box(12 + 130 * index, 12, 10, 10, colour), _text(27 + 130 * index, 21, name)]
    for index, panel in enumerate(panels):
        shapes += _panel(panel, index * PANEL_WIDTH + 12, colours)
    size = f'viewBox="0 0 {width} {height}" width="{width}" font-family="sans-serif" font-size="11"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *shapes, "</svg>\n"])


def _panel(panel: Panel, left: int, colours: Mapping[str, str]) -> Iterator[str]:
    yield _text(left, TOP - 14, panel.title, 'font-size="13" font-weight="bold"')
    y = TOP
    for name, figures in panel.groups.items():
        yield _text(left, y + 9, name)
        for series, figure in figures.items():
            length = round(LONGEST_BAR * figure / max(figures.values()))
            yield _box(left + LABEL_WIDTH, y, length, BAR_HEIGHT - 2, colours[series])
            yield _text(left + LABEL_WIDTH + length + 4, y + 9, f"{figure:.1f}")
            y += BAR_HEIGHT
        y += BAR_HEIGHT


def _box(x: int, y: int, width: int, height: int, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width}" height="{height}" fill="{colour}"/>'


def _text(x: int, y: int, text: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y}" {style}>{escape(text)}</text>'
