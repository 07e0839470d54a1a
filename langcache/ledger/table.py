"""A report as text."""

import io
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from langcache.ledger.report import Report

NOTHING_SEEN = (
    "No model call has reached langcache. If one was made, the handler was lost on the way: "
    "bind_tools() and with_structured_output() drop what with_config() attached, and a bare "
    "thread drops the context. cache.wrap(model) survives both."
)
COLUMNS = ("calls", "input", "read", "written", "output", "hit rate", "$/M input", "cost", "saved")


def render(report: Report) -> str:
    if not report.totals.calls:
        return NOTHING_SEEN
    return "\n".join([as_text(("model", *COLUMNS), model_rows(report)), *notes(report)])


def as_text(columns: Sequence[str], rows: Iterable[Sequence[str | None]]) -> str:
    """A table whose first column names the row, and whose others are figures."""
    table = Table(columns[0], box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in columns[1:]:
        table.add_column(name, justify="right")
    for row in rows:
        table.add_row(*map(label, row))
    text = io.StringIO()
    Console(file=text, width=200, color_system=None, force_jupyter=False).print(table)
    return "\n".join(map(str.rstrip, text.getvalue().splitlines()))


def model_rows(report: Report) -> list[list[str | None]]:
    rows = [
        [model if kind == "call" else f"{model} ({kind})", *figures(part)]
        for model, group in report.by("model").items()
        for kind, part in group.by("kind").items()
    ]
    return [*rows, ["total", *figures(report)]] if rows[1:] else rows


def label(name: str | None) -> Text:
    """A user's name for something, with no markup and no control of the terminal."""
    return Text("".join(c if c.isprintable() else ascii(c)[1:-1] for c in name or "-"))


def dollars(usd: float | None, places: int = 4) -> str:
    return "unknown" if usd is None else f"{'-' * (round(usd, places) < 0)}${abs(usd):,.{places}f}"


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def figures(report: Report) -> list[str]:
    totals = report.totals
    return [
        f"{totals.calls:,}",
        f"{totals.input_tokens:,}",
        "-" if totals.known_read_tokens is None else f"{totals.read_tokens:,}",
        "-" if totals.known_write_tokens is None else f"{totals.write_tokens:,}",
        f"{totals.output_tokens:,}",
        percent(report.hit_rate),
        "-" if (price := report.effective_input_price) is None else f"{price:.3f}",
        dollars(report.cost_usd),
        dollars(report.saved_usd),
    ]


def notes(report: Report) -> Iterator[str]:
    totals = report.totals
    for count, note in (
        (totals.failed, "Failed attempts"),
        (totals.unpriced, "Calls of unknown cost, left out of the sums (see prices=)"),
        (totals.without_write_count, "Calls whose provider reports no writes, only reads"),
        (totals.assumed, "Calls to an unknown host, at assumed list prices"),
    ):
        if count:
            yield f"{note}: {count:,}."
    misses = [call.miss for call in report.calls if call.miss and call.miss.lost_usd]
    lost: Counter[str] = Counter()
    for miss in misses:
        lost[miss.cause] += round((miss.lost_usd or 0) * 1e9)
    for cause, nano in lost.most_common(3):
        latest = next(miss for miss in reversed(misses) if miss.cause == cause)
        place = f" at {label(latest.place)}" if latest.place else ""
        yield f"{dollars(nano / 1e9)} lost lately to {cause}{place}. {latest.fix}"
