"""Figures and tables for the terminal."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Column, Table

from gradckpt.units import format_bytes

NO_FIGURE = "-"
_NEVER_WRAPPED = 10_000


def printable(text: str) -> str:
    """Text from the model, with what a terminal would obey spelt out."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def lines_of(lines: Iterable[str]) -> str:
    return "\n".join(map(printable, lines))


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def size_or_dash(nbytes: int | None) -> str:
    return NO_FIGURE if nbytes is None else format_bytes(nbytes)


def with_spread(value: float | None, spread: float | None, digits: int = 2) -> str:
    if value is None:
        return NO_FIGURE
    return " ± ".join(f"{figure:,.{digits}f}" for figure in (value, spread) if figure is not None)


def duration(seconds: float | None, spread: float | None = None) -> str:
    if seconds is None:
        return NO_FIGURE
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    digits = sum(seconds * scale < limit for limit in (10, 100))
    return f"{with_spread(seconds * scale, None if spread is None else spread * scale, digits)} {unit}"


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> list[str]:
    """Lines with the first columns to the left and the figures to the right. A heading may have several lines."""
    columns = (Column(text, justify="left" if at < text_columns else "right") for at, text in enumerate(headings))
    grid = Table(*columns, box=None, pad_edge=False, show_header=any(headings))
    for row in rows:
        grid.add_row(*map(printable, row))
    console = Console(width=_NEVER_WRAPPED, markup=False, emoji=False, highlight=False)
    return ["".join(segment.text for segment in line).rstrip() for line in console.render_lines(grid, pad=False)]
