"""`langcache report`: what the calls in a log cost, and where the cache was missed."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from langcache.cli.paths import FILE, distinct

if TYPE_CHECKING:
    from langcache.analysis.files import LogFile
    from langcache.analysis.summary import Summary

SHOWN_CONVERSATIONS = 5

Advance = Callable[[int], object]


@click.command()
@click.argument("logs", metavar="LOG...", nargs=-1, required=True, type=FILE)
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
    as_json: bool,
    html: Path | None,
    before: Sequence[Path],
    thread: str | None,
) -> None:
    """Show the spend, hit rate and costliest misses in call logs."""
    from langcache.analysis import text
    from langcache.analysis.files import LogFile, read_all
    from langcache.analysis.summary import read_conversations
    from langcache.ledger.table import label

    if html:
        _check_page(html, logs)
    files, earlier_files = (list(map(LogFile, distinct(paths))) for paths in (logs, before))
    again = [LogFile(file.path) for file in files] if html else []
    with _reading([*files, *earlier_files, *again]) as advance:
        summary = _summarize(files, thread, advance)
        earlier = _summarize(earlier_files, None, advance) if before else None
        wanted = summary.costliest(SHOWN_CONVERSATIONS) if html else []
        conversations = read_conversations(read_all(again, advance), wanted) if wanted else []
    warnings = list(text.skipped([*files, *earlier_files]))
    if as_json:
        comparison = {"before": text.for_json(earlier, earlier_files)} if earlier else {}
        click.echo(json.dumps(text.for_json(summary, files) | comparison, indent=2))
    else:
        click.echo(text.for_terminal(summary, earlier))
    for warning in warnings:
        click.echo(label(warning).plain, err=True)
    if html:
        from langcache.analysis.page import render

        _write(html, render(summary, conversations, earlier, warnings))


def _summarize(files: "Sequence[LogFile]", thread: str | None, advance: Advance) -> "Summary":
    from langcache.analysis.files import read_all
    from langcache.analysis.summary import Summary

    calls = read_all(files, advance)
    if thread is not None:
        calls = (call for call in calls if (call.thread or call.conversation) == thread)
    summary = Summary(calls)
    if not summary.report.totals.calls:
        raise click.ClickException(f"No call in the log belongs to the thread {thread!r}.")
    return summary


@contextmanager
def _reading(files: "Sequence[LogFile]") -> Iterator[Advance]:
    from rich.console import Console
    from rich.progress import Progress

    from langcache.analysis.files import LogError
    from langcache.ledger.table import label

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        size = sum(file.path.stat().st_size for file in files)
        task = progress.add_task("Reading", total=size or None)
        try:
            yield lambda done: progress.advance(task, done)
        except LogError as error:
            raise click.ClickException(label(str(error)).plain) from None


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
