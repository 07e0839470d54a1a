"""A summary as one HTML page, with no script and nothing to fetch."""

from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined

from langcache.analysis import charts, text
from langcache.analysis.summary import Conversation, Summary, report_of
from langcache.ledger import table


def render(
    summary: Summary,
    conversations: Sequence[Conversation],
    before: Summary | None,
    warnings: Sequence[str],
) -> str:
    environment = Environment(
        loader=PackageLoader("langcache.analysis", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        money=text.money,
        dollars=table.dollars,
        counted=text.count,
        loss=text.loss,
        percent=table.percent,
        named=lambda name: table.label(name).plain,
        report=report_of,
        events=lambda call: list(charts.events(call)),
        turns=charts.turns,
    )
    report, causes = summary.report, summary.by_cause()
    return environment.get_template("page.html").render(
        headline=text.headline(summary),
        report=report,
        lost_usd=summary.lost_usd(),
        period=_period(summary.timeline.period_s),
        spend=charts.spend(summary.timeline),
        hit_rate=charts.hit_rate(summary.timeline),
        conversations=conversations,
        leading=max(causes, key=lambda cause: causes[cause].weight(), default=None),
        faults=summary.faults(),
        shown_faults=text.SHOWN_FAULTS,
        changes=text.changes(before, summary) if before else [],
        columns=table.COLUMNS,
        groups={"model": table.model_rows(report), "node": text.node_rows(report)},
        notes=list(table.notes(report)),
        warnings=warnings,
    )


def _period(seconds: int) -> str:
    units = {"day": charts.DAY, "hour": 3600, "minute": 60, "second": 1}
    unit, size = next(item for item in units.items() if seconds >= item[1])
    return unit if seconds == size else text.count(seconds // size, unit)
