"""`langcache run`: a trial on an unmodified program."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import click

from langcache.cli.report import replayed

STARTUP = Path(__file__).absolute().with_name("startup")
FORWARDED = {
    getattr(signal, name)
    for name in ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2")
    if hasattr(signal, name)
}
FROM_KEYBOARD = {signal.SIGINT, getattr(signal, "SIGQUIT", signal.SIGINT)}
"""A terminal sends these to the program too, and a second one makes servers quit uncleanly."""
NO_CALLS = (
    "langcache saw no model call. It sees LangChain's chat models in any mode but off, in Python "
    "processes that have langcache installed and keep PYTHONPATH, which -I and -E do not."
)
NOT_EXECUTABLE, NOT_FOUND, KILLED = 126, 127, 128  # as shells have them


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--mode",
    type=click.Choice(["optimize", "observe", "off"]),
    help="observe sends every request untouched. The default is LANGCACHE_MODE, or optimize.",
)
@click.option(
    "--log",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Append the records to this file, for `langcache report`.",
)
@click.option(
    "--label",
    "labels",
    metavar="KEY",
    multiple=True,
    help="Split the spend by this key of each run's metadata. Repeats.",
)
@click.option(
    "--store",
    metavar="URL",
    help="Keep what is learned in sqlite:///FILE or Redis. The default is a temporary file.",
)
@click.option(
    "--holdout",
    metavar="SHARE",
    type=float,
    default=0.0,
    help="Send this share of conversations, such as 0.1, as stock caching would, and compare.",
)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(
    mode: str | None,
    log: Path | None,
    labels: Sequence[str],
    store: str | None,
    holdout: float,
    command: Sequence[str],
) -> None:
    """Run a Python program and its children with langcache installed, then print the report."""
    from langcache.ledger.labels import check_labels

    try:
        labels = check_labels(labels)
    except (TypeError, ValueError) as error:
        raise click.BadParameter(str(error), param_hint="--label") from None
    if not 0 <= holdout < 1:
        raise click.BadParameter("It must be 0 or more and under 1.", param_hint="--holdout")
    with tempfile.TemporaryDirectory(prefix="langcache-", ignore_cleanup_errors=True) as folder:
        store = _checked(f"sqlite:///{Path(folder, 'state.db')}" if store is None else store)
        log = _writable(log) or Path(folder, "calls.jsonl")
        log.touch()
        start = log.stat().st_size
        paths = str(STARTUP), os.environ.get("PYTHONPATH")
        settings = {"log": str(log), "labels": labels, "store": store, "holdout": holdout}
        added = {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "LANGCACHE_RUN": json.dumps(settings),
            **({"LANGCACHE_MODE": mode} if mode else {}),
        }
        try:
            status = _supervise(command, os.environ | added)
        except OSError as error:
            click.echo(f"Cannot run {command[0]!r}: {error.strerror}.", err=True)
            sys.exit(NOT_FOUND if isinstance(error, FileNotFoundError) else NOT_EXECUTABLE)
        try:
            click.echo(f"\n{_report(log, start, labels, holdout)}", err=True)
        except Exception as error:  # the status is the program's, whatever became of its log
            click.echo(f"langcache has no report: {error}", err=True)
    if -status in FORWARDED:  # a shell stops a loop only if its child died of the signal
        signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status if status >= 0 else KILLED - status)


def _checked(url: str) -> str:
    """The store's URL, with an absolute path, since children may work in other folders."""
    from langcache.clock import SystemClock
    from langcache.state.urls import SQLITE, file_of, open_store

    try:
        open_store(url, SystemClock())
    except (ImportError, ValueError) as error:
        raise click.BadParameter(str(error), param_hint="--store") from None
    return f"{SQLITE}{path}" if (path := file_of(url)) else url


def _writable(log: Path | None) -> Path | None:
    from langcache.ledger.log import CallLog

    try:
        return log and CallLog(log).path
    except OSError as error:
        click.echo(f"{error} The program runs without it.", err=True)
        return None


def _supervise(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Run the command to its end, and pass on the signals that did not reach it too."""
    child = subprocess.Popen(command, env=environment, close_fds=False)

    def forward(number: int, frame: object) -> None:
        if number not in FROM_KEYBOARD:
            child.send_signal(number)

    for number in FORWARDED:
        signal.signal(number, forward)
    if sys.platform == "linux":  # which can tell a key press from `kill`
        awaited = {*FROM_KEYBOARD, signal.SIGCHLD}
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
        while child.poll() is None:
            sent = signal.sigtimedwait(awaited, 1)
            if sent and sent.si_signo in FROM_KEYBOARD and sent.si_code <= 0:  # by a process
                child.send_signal(sent.si_signo)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return child.wait()


def _report(log: Path, start: int, labels: Sequence[str], holdout: float) -> str:
    """Report on the log from byte `start` on, since it may hold earlier runs."""
    from langcache.ledger.reports import text
    from langcache.ledger.reports.files import MAX_LINE_BYTES, LogFile, read_lines
    from langcache.ledger.reports.summary import LogSummary
    from langcache.ledger.table import paragraphs

    source = LogFile(log)
    with log.open("rb") as file:
        file.seek(start if start <= log.stat().st_size else 0)
        calls = source.parse(read_lines(file, MAX_LINE_BYTES))
        summary = LogSummary(calls, labels, detailed=False, replayer=replayed)
    if not source.records:
        return paragraphs([NO_CALLS])
    summary.report.holdout = summary.report.holdout or holdout  # even if none could join it
    absent = [
        f"No run had the key {key!r} in its metadata." for key in labels if summary.lacks(key)
    ]
    return "\n".join([text.for_terminal(summary, None), *absent, *text.skipped([source])])
