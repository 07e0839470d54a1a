"""Files as the commands take them."""

from collections.abc import Sequence
from pathlib import Path

import click

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def distinct(paths: Sequence[Path]) -> list[Path]:
    """Overlapping wildcards must not count a call twice."""
    return list({path.resolve(): path for path in paths}.values())
