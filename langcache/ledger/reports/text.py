"""A summary in words and figures, for the terminal, for JSON and for the page."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple

from langcache.diagnosis.misses import Cause
from langcache.ledger import table
from langcache.ledger.report import (
    COLUMNS,
    Report,
    as_words,
    figures,
    model_rows,
    next_step,
    notes,
    report_of,
)
from langcache.ledger.reports.files import LogFile
from langcache.ledger.reports.summary import KEYS, LogSummary
from langcache.ledger.table import Row, as_text, counted, dollars, percent, printable
from langcache.ledger.totals import WRITES, CallTotals

SHOWN_MISSES = 10
SHOWN_ROWS, SHOWN_ASKED_ROWS = 10, 100
# Where a spreadsheet would start a formula. Some locales begin a cell after a semicolon.
_FORMULA = re.compile(r"(^|;)(?=[\s\"]*[-=+@\uff0b\uff0d\uff1d\uff20])")


class MeasureChange(NamedTuple):
    """One measure in two logs."""

    measure: str
    before: str
    after: str
    change: str = "-"
    better: bool | None = None


def money(usd: float | None) -> str:
    """Format dollars to the cent, or more finely if they are under ten cents."""
    return dollars(usd, 2 if abs(usd or 0) >= 0.1 or not usd else 4)


def moment(at: float, pattern: str = "%Y-%m-%d %H:%M") -> str:
    """Format a time in UTC."""
    return datetime.fromtimestamp(at, UTC).strftime(pattern)


def headline(summary: LogSummary) -> str:
    """Say in one line how many requests a log holds, and from when."""
    totals = summary.report.totals
    first, last = moment(summary.timeline.first), moment(summary.timeline.last)
    events = {"compaction": totals.compactions, "switch": totals.switches}
    listed = " and ".join(counted(count, event) for event, count in events.items() if count)
    span = f"{counted(totals.calls, 'request')} from {first} to {last} UTC"
    return f"{span}, with {listed}" if listed else span


def tables(summary: LogSummary) -> dict[tuple[str, ...], list[Row]]:
    """Make the rows for the keys that were asked for, or else for each that tells calls apart."""
    if summary.by:
        return {tuple(summary.by): _rows(summary, summary.by, SHOWN_ASKED_ROWS)}
    found: dict[tuple[str, ...], list[Row]] = {("model",): model_rows(summary.report)}
    for key in "mode", "agent", "node":
        rows = _rows(summary, [key], SHOWN_ROWS)
        shown = [[row[1:] for row in each] for each in found.values()]
        if rows[1:] and [row[1:] for row in rows] not in shown:
            found[key,] = rows
    return found


def _rows(summary: LogSummary, keys: Sequence[str], shown: int) -> list[Row]:
    groups = summary.groups(keys)
    rows: list[Row] = [[*cell, *figures(part)] for cell, part in groups[:shown]]
    if rest := [part.totals for _, part in groups[shown:]]:
        names = [f"{len(rest):,} more, in --csv", *[""] * (len(keys) - 1)]
        rows.append([*names, *figures(report_of(CallTotals.sum(rest)))])
    return rows


def skipped(files: Sequence[LogFile]) -> Iterator[str]:
    """Warn of each file that had no records, or some unreadable lines."""
    for file in files:
        if not file.records:
            yield file.why_no_records()
        elif file.skipped:
            numbers = ", ".join(str(entry.line) for entry in file.first_skipped)
            more = ", ..." * (file.skipped > len(file.first_skipped))
            yield (
                f"Skipped {counted(file.skipped, 'unreadable line')} in {file.path}: "
                f"line{'s' * (file.skipped > 1)} {numbers}{more}."
            )


def changes(before: LogSummary, after: LogSummary) -> list[MeasureChange]:
    """Compare two logs by their rates, since they seldom hold the same amount of traffic."""

    def row(name: str, measure: Callable[[LogSummary], float | None]) -> MeasureChange:
        old, new = measure(before), measure(after)
        if old is None or new is None or money(old) == money(new):
            return MeasureChange(name, money(old), money(new))
        change = f"{new / old - 1:+.0%}" if old > 0 else "new"
        return MeasureChange(name, money(old), money(new), change, new < old)

    rows = [
        MeasureChange("Calls", f"{_calls(before):,}", f"{_calls(after):,}"),
        _hit_rate_change(before.report.hit_rate, after.report.hit_rate),
        row("Price of a million input tokens", lambda s: s.report.effective_input_price),
        row("Input cost of 1,000 calls", lambda s: _per_thousand(s, s.report.input_cost_usd)),
        row("Whole cost of 1,000 calls", lambda s: _per_thousand(s, s.report.cost_usd)),
    ]
    for cause in before.misses.by_cause() | after.misses.by_cause():
        if before.misses.lost_usd(cause) or after.misses.lost_usd(cause):
            rows.append(row(f"Lost to {cause} in 1,000 calls", partial(_lost_per_thousand, cause)))
    return rows


def _hit_rate_change(old: float | None, new: float | None) -> MeasureChange:
    row = MeasureChange("Hit rate", percent(old), percent(new))
    if old is None or new is None or row.before == row.after:
        return row
    return row._replace(change=f"{(new - old) * 100:+.1f} points", better=new > old)


def _calls(summary: LogSummary) -> int:
    """The application's own: summaries, pings and failed attempts are part of what they cost."""
    totals = summary.report.where(kind="call").totals
    return totals.calls - totals.failed


def _per_thousand(summary: LogSummary, usd: float | None) -> float | None:
    calls = _calls(summary)
    return usd / calls * 1000 if calls and usd is not None else None


def _lost_per_thousand(cause: Cause, summary: LogSummary) -> float | None:
    return _per_thousand(summary, summary.misses.lost_usd(cause))


def for_terminal(summary: LogSummary, before: LogSummary | None) -> str:
    """Lay out the whole report as text. `before` is an earlier log to compare with."""
    parts = [as_text((*keys, *COLUMNS), rows, len(keys)) for keys, rows in tables(summary).items()]
    if before:
        rows = [row[:4] for row in changes(before, summary)]
        parts.append(as_text(("", "before", "after", "change"), rows))
    heading = table.paragraphs([f"{headline(summary)}."])
    return f"{heading}\n\n{as_words(summary.report, parts, SHOWN_MISSES)}"


def for_csv(summary: LogSummary) -> str:
    """One row for each group. An unknown figure is an empty cell."""
    keys, text = summary.by, io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*map(_inert, keys), *_figures(summary.report)])
    for cell, part in summary.groups(keys):
        numbers = (
            f"{value:.10f}".rstrip("0").rstrip(".") if isinstance(value, float) else value
            for value in _figures(part).values()
        )
        writer.writerow([*map(_inert, cell), *numbers])
    return text.getvalue()


def _inert(name: str | None) -> str:
    return _FORMULA.sub(r"\1'", printable(name or ""))


def for_json(summary: LogSummary, files: Sequence[LogFile]) -> dict[str, Any]:
    """Gather the whole report as plain values."""
    report, trial = summary.report, summary.report.trial
    groups = {name: getattr(trial, name)._asdict() for name in ("held_out", "others") if trial}
    return {
        "trial": trial and trial._asdict() | groups | {"findings": trial.findings()},
        "cost_usd": report.cost_usd,
        "input_cost_usd": report.input_cost_usd,
        "forecast": report.forecast,
        "comparisons": {name: each._asdict() for name, each in report.comparisons.items()},
        "savings": [saving._asdict() for saving in report.savings],
        "next_step": next_step(report)[-1],
        "notes": list(notes(report)),
        **_figures(report),
        "first_at": summary.timeline.first,
        "last_at": summary.timeline.last,
        "lost_usd": summary.misses.lost_usd(),
        **{
            f"by_{key}": [_figures(part) | {key: value} for value, part in report.by(key).items()]
            for key in (*KEYS, *summary.by)
        },
        "misses": [
            group._asdict()
            | {
                "count": losses.misses,
                "lost_tokens": losses.lost_tokens,
                "lost_usd": losses.lost_usd,
                "fix": report.options.without_useless(losses.latest.fix),
            }
            for group, losses in summary.misses.ranked()
        ],
        "period_s": summary.timeline.period_s,
        "periods": [
            {"at": at, **_figures(part)}
            for at, part in summary.timeline.periods()
            if part.totals.calls
        ],
        "skipped": sum(file.skipped for file in files),
        "skipped_lines": [
            {"file": str(file.path), **entry._asdict()}
            for file in files
            for entry in file.first_skipped
        ],
    }


def _figures(report: Report) -> dict[str, float | None]:
    totals, written = report.totals, report.totals.known_write_tokens
    by_ttl = {name: getattr(totals, name) for name in WRITES.values()}
    by_ttl["write_other_tokens"] = totals.write_tokens - sum(by_ttl.values())
    return {
        "calls": totals.calls,
        "failed": totals.failed,
        "unpriced": totals.unpriced,
        "incomplete": totals.incomplete,
        "compactions": totals.compactions,
        "switches": totals.switches,
        "input_tokens": totals.input_tokens,
        "read_tokens": totals.known_read_tokens,
        "write_tokens": written,
        "output_tokens": totals.output_tokens,
        "hit_rate": report.hit_rate,
        "cost_usd": report.cost_usd,
        "input_cost_usd": report.input_cost_usd,
        "uncached_input_cost_usd": report.uncached_input_cost_usd,
        "saved_usd": report.saved_usd,
        **{f"{policy}_input_cost_usd": usd for policy, usd in report.estimates.items()},
        "saved_vs_stock_usd": report.saved_vs_stock_usd,
        "effective_input_price": report.effective_input_price,
        "plain_tokens": max(0, totals.input_tokens - totals.read_tokens - totals.write_tokens),
        **(dict.fromkeys(by_ttl) if written is None else by_ttl),
        "estimated": totals.estimated,
        "estimated_cost_usd": totals.estimated_cost_usd,
    }
