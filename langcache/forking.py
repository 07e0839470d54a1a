"""A forked child has its parent's objects but none of its threads, nor its duties."""

import os
from typing import Protocol
from weakref import WeakSet


class Forkable(Protocol):
    """An object with threads or locks, which it must replace in a forked child."""

    def after_fork(self) -> None:
        """Replace the threads, locks and duties that came from the parent."""


_watched: WeakSet[Forkable] = WeakSet()


def watch(forkable: Forkable) -> None:
    """Have `after_fork` called in each forked child, for as long as the object lives."""
    _watched.add(forkable)


def _in_child() -> None:
    for forkable in list(_watched):
        forkable.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
