"""Lays out tables, paragraphs and figures as text, in 80 columns."""

import io
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

WIDTH = 80

Row = Sequence[str | None]


def difference(usd: float | None, baseline: float | None) -> str:
    """Format by what share a sum exceeds a baseline, or nothing if either is unknown."""
    if usd is None or not baseline:
        return ""
    return f"{usd / baseline - 1:+z,.1%}"


def as_text(columns: Sequence[str], rows: Iterable[Row], names: int = 1, width: int = WIDTH) -> str:
    """Lay out a table whose first columns name the row, and whose others are figures."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for name in columns[:names]:
        table.add_column(_cell(name), overflow="fold")
    for name in columns[names:]:
        table.add_column(name, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*map(_cell, row))
    return _laid_out(table, width)


def listing(title: str, items: Iterable[Sequence[str]]) -> str:
    """Sentences, each beside a figure."""
    table = Table.grid(padding=(0, 2))
    table.add_column(justify="right", no_wrap=True, min_width=10)
    table.add_column(overflow="fold")
    for item in items:
        table.add_row(*map(_cell, item))
    return f"{title}\n{_laid_out(table)}"


def paragraphs(texts: Iterable[str]) -> str:
    """Wrap each text, starting on a new line."""
    return _laid_out(Text("\n").join(map(_cell, texts)))


def _laid_out(content: RenderableType, width: int = WIDTH) -> str:
    text = io.StringIO()
    console = Console(
        file=text, width=width, height=25, color_system=None, force_jupyter=False, emoji=False
    )
    console.print(content)
    return "\n".join(map(str.rstrip, text.getvalue().splitlines()))


def printable(name: str | None) -> str:
    """Escape a user's name for something, so that it has no control of the terminal."""
    if name is None:
        return "-"
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in name)


def _cell(name: str | None) -> Text:
    """Printable text, in which rich looks for no markup."""
    return Text(printable(name))


def dollars(usd: float | None, places: int | None = None) -> str:
    """Format a sum, by default with fewer places the larger it is."""
    if usd is None:
        return "unknown"
    if places is None:
        places = 4 if abs(usd) < 100 else 2 if abs(usd) < 100_000 else 0
    return f"{'-' * (round(usd, places) < 0)}${abs(usd):,.{places}f}"


def counted(number: int, noun: str) -> str:
    """Put a number before a noun, in the plural if need be."""
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun[-1] in "sh" else "s")


def percent(share: float | None) -> str:
    """Format a share, or a dash if it is unknown."""
    return "-" if share is None else f"{share:.1%}"
