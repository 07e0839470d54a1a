"""A summary in words and figures, for the terminal, for JSON and for the page."""

from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple

from langcache.analysis.files import LogFile
from langcache.analysis.summary import Summary
from langcache.ledger import table
from langcache.ledger.losses import Losses
from langcache.ledger.report import Label, Report
from langcache.ledger.table import COLUMNS, as_text, dollars, figures, label, percent
from langcache.planning.misses import Cause

SHOWN_FAULTS = 10
SHOWN_NODES = 10


class Change(NamedTuple):
    measure: str
    before: str
    after: str
    change: str = "-"
    better: bool | None = None


def money(usd: float | None) -> str:
    return dollars(usd, 2 if abs(usd or 0) >= 0.1 or not usd else 4)


def moment(at: float, pattern: str = "%Y-%m-%d %H:%M") -> str:
    return datetime.fromtimestamp(at, UTC).strftime(pattern)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun[-1] in "sh" else "s")


def headline(summary: Summary) -> str:
    totals = summary.report.totals
    first, last = moment(summary.timeline.first), moment(summary.timeline.last)
    return (
        f"{count(totals.calls, 'request')} from {first} to {last} UTC, "
        f"with {count(totals.compactions, 'compaction')} and {count(totals.switches, 'switch')}"
    )


def node_rows(report: Report) -> list[list[str | None]]:
    """The costliest nodes; none if the log has no node to tell apart."""
    nodes = sorted(report.by("node").items(), key=lambda item: -item[1].totals.cost_usd)
    return [[node, *figures(part)] for node, part in nodes[:SHOWN_NODES]] if nodes[1:] else []


def loss(losses: Losses) -> str:
    return dollars(losses.lost_usd if losses.lost_tokens else losses.lost_usd or 0.0)


def skipped(files: Sequence[LogFile]) -> Iterator[str]:
    for file in files:
        if not file.records:
            yield file.why_no_records()
        elif file.skipped:
            numbers = ", ".join(str(entry.line) for entry in file.first_skipped)
            more = ", ..." * (file.skipped > len(file.first_skipped))
            yield (
                f"Skipped {count(file.skipped, 'unreadable line')} in {file.path}: "
                f"line{'s' * (file.skipped > 1)} {numbers}{more}."
            )


def changes(before: Summary, after: Summary) -> list[Change]:
    """Rates rather than sums, since two logs seldom hold the same amount of traffic."""

    def row(name: str, measure: Callable[[Summary], float | None]) -> Change:
        old, new = measure(before), measure(after)
        if old is None or new is None or money(old) == money(new):
            return Change(name, money(old), money(new))
        change = f"{new / old - 1:+.0%}" if old > 0 else "new"
        return Change(name, money(old), money(new), change, new < old)

    rows = [
        Change("Calls", f"{_calls(before):,}", f"{_calls(after):,}"),
        _hit_rate_change(before.report.hit_rate, after.report.hit_rate),
        row("Price of a million input tokens", lambda s: s.report.effective_input_price),
        row("Input cost of 1,000 calls", lambda s: _per_thousand(s, s.report.input_cost_usd)),
        row("Whole cost of 1,000 calls", lambda s: _per_thousand(s, s.report.cost_usd)),
    ]
    for cause in before.by_cause() | after.by_cause():
        if before.lost_usd(cause) or after.lost_usd(cause):
            rows.append(row(f"Lost to {cause} in 1,000 calls", partial(_lost_per_thousand, cause)))
    return rows


def _hit_rate_change(old: float | None, new: float | None) -> Change:
    row = Change("Hit rate", percent(old), percent(new))
    if old is None or new is None or row.before == row.after:
        return row
    return row._replace(change=f"{(new - old) * 100:+.1f} points", better=new > old)


def _calls(summary: Summary) -> int:
    """The application's own: summaries, pings and failed attempts are part of what they cost."""
    totals = summary.report.where(kind="call").totals
    return totals.calls - totals.failed


def _per_thousand(summary: Summary, usd: float | None) -> float | None:
    calls = _calls(summary)
    return usd / calls * 1000 if calls and usd is not None else None


def _lost_per_thousand(cause: Cause, summary: Summary) -> float | None:
    return _per_thousand(summary, summary.lost_usd(cause))


def for_terminal(summary: Summary, before: Summary | None) -> str:
    parts = [f"{headline(summary)}.", table.render(summary.report)]
    if nodes := node_rows(summary.report):
        parts.append(as_text(("node", *COLUMNS), nodes))
    if faults := summary.faults():
        lines = ["Misses, costliest first"]
        for fault, losses in faults[:SHOWN_FAULTS]:
            lines.append(f"{loss(losses):>11}  {count(losses.misses, 'miss')}: {fault}")
            lines.append(f"{'':13}{losses.latest.fix}")
        if rest := faults[SHOWN_FAULTS:]:
            lines.append(f"{len(rest):,} more are in --json.")
        parts.append("\n".join(label(line).plain.rstrip() for line in lines))
    if before:
        rows = [row[:4] for row in changes(before, summary)]
        parts.append(as_text(("", "before", "after", "change"), rows))
    return "\n\n".join(parts)


def for_json(summary: Summary, files: Sequence[LogFile]) -> dict[str, Any]:
    report = summary.report
    groups: tuple[Label, ...] = "model", "provider", "node", "kind"
    return {
        **_figures(report),
        "first_at": summary.timeline.first,
        "last_at": summary.timeline.last,
        "lost_usd": summary.lost_usd(),
        **{
            f"by_{name}": [{name: key, **_figures(part)} for key, part in report.by(name).items()]
            for name in groups
        },
        "misses": [
            fault._asdict()
            | {
                "count": losses.misses,
                "lost_tokens": losses.lost_tokens,
                "lost_usd": losses.lost_usd,
                "fix": losses.latest.fix,
            }
            for fault, losses in summary.faults()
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
    totals = report.totals
    return {
        "calls": totals.calls,
        "failed": totals.failed,
        "unpriced": totals.unpriced,
        "compactions": totals.compactions,
        "switches": totals.switches,
        "input_tokens": totals.input_tokens,
        "read_tokens": totals.known_read_tokens,
        "write_tokens": totals.known_write_tokens,
        "output_tokens": totals.output_tokens,
        "hit_rate": report.hit_rate,
        "cost_usd": report.cost_usd,
        "input_cost_usd": report.input_cost_usd,
        "uncached_input_cost_usd": report.uncached_input_cost_usd,
        "saved_usd": report.saved_usd,
        "effective_input_price": report.effective_input_price,
    }
