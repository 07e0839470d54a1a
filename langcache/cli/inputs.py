"""Files as the commands take them, and the progress of reading them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import click

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def distinct(paths: Sequence[Path]) -> list[Path]:
    """Keep each file once, since overlapping wildcards must not count a call twice."""
    return list({path.resolve(): path for path in paths}.values())


@contextmanager
def progress(title: str, total: int | None) -> Iterator[Callable[[int], object]]:
    """Show a bar if there is a terminal. Yields the function that moves it on."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(title, total=total)
        yield lambda done: bar.advance(task, done)


@contextmanager
def explaining_bad_files() -> Iterator[None]:
    """End the command with a message, and no traceback, if a file cannot be used."""
    from langcache.ledger.reports.files import LogError
    from langcache.ledger.table import printable

    try:
        yield
    except LogError as error:
        raise click.ClickException(printable(str(error))) from None
