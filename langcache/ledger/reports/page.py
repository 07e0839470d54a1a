"""A summary as one HTML page, with no script and nothing to fetch."""

from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined

from langcache.ledger import table
from langcache.ledger.report import COLUMNS, SAVINGS_TITLE, Report, decision_rows, notes, report_of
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
        counted=text.counted,
        loss=text.loss,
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
        misses=summary.misses.ranked(),
        shown_misses=text.SHOWN_MISSES,
        bills=_bills(report),
        savings_title=SAVINGS_TITLE,
        changes=text.changes(before, summary) if before else [],
        columns=COLUMNS,
        groups=text.tables(summary),
        notes=list(notes(report)),
        warnings=warnings,
    )


def _bills(report: Report) -> list[tuple[list[str], float]]:
    """Each row of the decision, with its bar's length in percent. Only whole sums get a bar."""
    sums = [report.input_cost_usd, report.uncached_input_cost_usd, *report.forecast.values()]
    largest = max(usd or 0 for usd in sums) or 1
    shares = [round(100 * (usd or 0) / largest, 1) for usd in sums]
    return list(zip(decision_rows(report), shares, strict=True))


def _period(seconds: int) -> str:
    units = {"day": DAY, "hour": 3600, "minute": 60, "second": 1}
    unit, size = next(item for item in units.items() if seconds >= item[1])
    return unit if seconds == size else text.counted(seconds // size, unit)
