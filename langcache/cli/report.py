"""`langcache report`: what the calls in a log cost, and where the cache was missed."""

import json
import math
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

import click

from langcache.cli.inputs import FILE, distinct, explaining_bad_files, progress

if TYPE_CHECKING:
    from langcache.ledger.records import Call
    from langcache.ledger.reports.summary import LogSummary

SHOWN_CONVERSATIONS = 5
UNITS_S = {"m": 60, "h": 3600, "d": 86_400, "w": 604_800}


def parse_time(text: str) -> float:
    """Read a date or time in ISO 8601, an age such as 7d, or seconds since the epoch."""
    if age := re.fullmatch(r"(\d+(?:\.\d+)?)([mhdw])", text):
        return time.time() - float(age[1]) * UNITS_S[age[2]]
    if re.fullmatch(r"\d{9,11}(\.\d*)?", text):
        return float(text)
    try:
        found = datetime.fromisoformat(text)
    except ValueError:
        raise click.BadParameter(
            f"{text!r} is not a date (2027-01-15), a time (2027-01-15T08:00) or an age (7d, 12h)."
        ) from None
    return found.replace(tzinfo=found.tzinfo or UTC).timestamp()


def replayed(calls: "Sequence[Call]") -> Mapping[str, float | None]:
    """Forecast keep-alive and compaction for a log's records, at list prices."""
    from langcache.providers.prices import Prices
    from langcache.replay.forecast import forecast

    return forecast(calls, Prices())


@click.command()
@click.argument("logs", metavar="LOG...", nargs=-1, required=True, type=FILE)
@click.option(
    "--by",
    metavar="KEY",
    multiple=True,
    help="Group by a label, or by agent, mode, source, day, month, model, node or thread. Repeats.",
)
@click.option(
    "--since",
    type=parse_time,
    metavar="TIME",
    help="From this date, time (UTC) or age (90m, 12h, 7d).",
)
@click.option("--until", type=parse_time, metavar="TIME", help="Up to this one, which is left out.")
@click.option(
    "--csv",
    "as_csv",
    is_flag=True,
    help="Print a row of CSV for each group, by default each day, model and provider.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
@click.option(
    "--html",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also write a self-contained page with charts.",
)
@click.option("--before", multiple=True, type=FILE, help="An earlier log to compare with. Repeats.")
@click.option("--thread", help="Report on this thread of LOG alone.")
def report(
    logs: Sequence[Path],
    by: Sequence[str],
    since: float | None,
    until: float | None,
    as_csv: bool,
    as_json: bool,
    html: Path | None,
    before: Sequence[Path],
    thread: str | None,
) -> None:
    """Show what was paid, what else it could have cost, and who spent it."""
    from langcache.ledger.reports import text
    from langcache.ledger.reports.files import LogFile, read_all
    from langcache.ledger.reports.summary import LogSummary, read_conversations
    from langcache.ledger.table import printable

    if as_csv and (as_json or before):
        raise click.UsageError("--csv goes with neither --json nor --before.")
    if as_csv and not by:  # as providers export their usage
        by = "day", "model", "provider"
    _check_period(since, until)
    if html:
        _check_page(html, logs)
    files, earlier_files = (list(map(LogFile, distinct(paths))) for paths in (logs, before))
    again = list(map(LogFile, distinct(logs))) if html else []
    size = sum(file.path.stat().st_size for file in (*files, *earlier_files, *again))
    with progress("Reading", size or None) as advance, explaining_bad_files():
        calls = _chosen(read_all(files, advance), thread, since, until)
        keys, detailed = list(dict.fromkeys(by)), as_json or bool(html)
        summary = LogSummary(calls, keys, detailed=detailed, replayer=replayed)
        _check_not_empty(summary, thread, in_period=(since, until) != (None, None))
        earlier = LogSummary(read_all(earlier_files, advance)) if before else None
        costliest = summary.costliest(SHOWN_CONVERSATIONS) if html else []
        calls = _chosen(read_all(again, advance), thread, since, until)
        conversations = read_conversations(calls, costliest) if costliest else []
    _check_labels(summary)
    warnings = list(text.skipped([*files, *earlier_files]))
    if as_csv:
        click.echo(text.for_csv(summary), nl=False)
    elif as_json:
        comparison = {"before": text.for_json(earlier, earlier_files)} if earlier else {}
        click.echo(json.dumps(text.for_json(summary, files) | comparison, indent=2))
    else:
        click.echo(text.for_terminal(summary, earlier))
    for warning in warnings:
        click.echo(printable(warning), err=True)
    if html:
        from langcache.ledger.reports.page import render

        _write(html, render(summary, conversations, earlier, warnings))


def _chosen(
    calls: "Iterable[Call]", thread: str | None, since: float | None, until: float | None
) -> "Iterable[Call]":
    if thread is not None:
        calls = (call for call in calls if (call.thread or call.conversation) == thread)
    if (since, until) != (None, None):
        start, end = since or 0, math.inf if until is None else until
        calls = (call for call in calls if start <= call.at < end)
    return calls


def _check_period(since: float | None, until: float | None) -> None:
    if since is not None and until is not None and until <= since:
        raise click.UsageError("--until must be after --since. To include a day, give the next.")


def _check_not_empty(summary: "LogSummary", thread: str | None, *, in_period: bool) -> None:
    if not summary.report.totals.calls:
        wanted = [f"the thread {thread!r}"] * (thread is not None) + ["that period"] * in_period
        raise click.ClickException(f"No call in the log belongs to {' in '.join(wanted)}.")


def _check_labels(summary: "LogSummary") -> None:
    from langcache.ledger.labels import BUILT_IN

    for key in filter(summary.lacks, summary.by):
        raise click.ClickException(
            f"No call has the label {key!r}. Name it in LangCache(labels=[...]) or in "
            f"`langcache run --label`, or group by one of {', '.join(BUILT_IN)}."
        )


def _check_page(page: Path, logs: Sequence[Path]) -> None:
    if not all(log.is_file() for log in logs):
        raise click.UsageError("--html reads each log twice, so it needs files and not a pipe.")
    if not page.parent.is_dir():
        raise click.ClickException(f"Cannot write {page}: its folder does not exist.")
    # `report --html *.jsonl` would otherwise destroy the first log.
    if page.is_file() and page.suffix.lower() not in (".html", ".htm") and page.stat().st_size:
        raise click.ClickException(f"Will not overwrite {page}: give --html a name.html.")
    if page.exists() and any(map(page.samefile, logs)):
        raise click.ClickException(f"Will not overwrite the log {page}.")


def _write(page: Path, html: str) -> None:
    try:
        page.write_text(html, encoding="utf-8")
    except OSError as error:
        raise click.ClickException(f"Cannot write {page}: {error.strerror}.") from None
    click.echo(f"Wrote {click.format_filename(page)}", err=True)
