"""A summary as one HTML page, with no script and nothing to fetch."""

from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined

from langcache.ledger import table
from langcache.ledger.report import (
    COLUMNS,
    TRIAL_COLUMNS,
    Report,
    bill_rows,
    effects,
    next_step,
    notes,
    report_of,
)
from langcache.ledger.reports import charts, text
from langcache.ledger.reports.summary import LogSummary, ThreadSummary
from langcache.planning.rules import DAY


def render(
    summary: LogSummary,
    conversations: Sequence[ThreadSummary],
    before: LogSummary | None,
    warnings: Sequence[str],
) -> str:
    """Make the page's HTML. `before` is an earlier log to compare with."""
    environment = Environment(
        loader=PackageLoader("langcache.ledger.reports", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        money=text.money,
        dollars=table.dollars,
        counted=table.counted,
        percent=table.percent,
        named=table.printable,
        report=report_of,
        events=lambda call: list(charts.events(call)),
        turns=charts.turns,
    )
    report, causes = summary.report, summary.misses.by_cause()
    return environment.get_template("page.html").render(
        headline=text.headline(summary),
        report=report,
        lost_usd=summary.misses.lost_usd(),
        period=_period(summary.timeline.period_s),
        spend=charts.spend(summary.timeline),
        hit_rate=charts.hit_rate(summary.timeline),
        conversations=conversations,
        leading=max(causes, key=lambda cause: causes[cause].weight(), default=None),
        misses=summary.misses.costly(),
        shown_misses=text.SHOWN_MISSES,
        bills=_bills(report),
        trial_columns=TRIAL_COLUMNS,
        effects=list(effects(report)),
        next_step=next_step(report),
        changes=text.changes(before, summary) if before else [],
        columns=COLUMNS,
        groups=text.tables(summary),
        notes=list(notes(report)),
        warnings=warnings,
    )


def _bills(report: Report) -> list[tuple[str, float | None, str, float]]:
    """Each bill's row, with its bar's length in percent."""
    rows = list(bill_rows(report))
    largest = max(usd or 0 for _, usd, _ in rows) or 1
    return [(name, usd, change, round(100 * (usd or 0) / largest, 1)) for name, usd, change in rows]


def _period(seconds: int) -> str:
    units = {"day": DAY, "hour": 3600, "minute": 60, "second": 1}
    unit, size = next(item for item in units.items() if seconds >= item[1])
    return unit if seconds == size else table.counted(seconds // size, unit)
