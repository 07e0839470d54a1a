"""Totals that workers add to. Unlike a table's records, none is dropped before it expires."""

import math
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from msgspec import Struct, field

from langcache import forking
from langcache.clock import Clock
from langcache.planning.rules import HOUR

BATCH = 300
"""Additions in one write. Older releases of SQLite take 999 parameters."""


class Addition(NamedTuple):
    """A change to one worker's part of a total."""

    name: str
    amount: int
    expires: float
    part: bytes


Totals = Sequence[tuple[int, int | None]]
"""For each addition: the total, and the worker's part of it if the store keeps parts."""


class Counter(Struct, gc=False):
    """A total, as this process's own part and the rest."""

    expires: float = 0.0
    own: int = 0
    sent: int = 0
    """How much of `own` the shared store has."""
    others: int = 0
    """What other workers had added when the shared store last answered."""
    part: bytes = field(default_factory=partial(os.urandom, 8))
    """Names `own` in the shared store."""


class Counters:
    """This process's counters, which go on counting while a shared store is down."""

    def __init__(self, clock: Clock, *, shared: bool) -> None:
        self._now, self._shared, self._swept_at = clock.now, shared, -math.inf
        self._counters: dict[str, Counter] = {}
        self.unsent: dict[str, Counter] = {}
        self.after_fork()
        forking.watch(self)

    def after_fork(self) -> None:
        """Leave it to the parent to send what it has added."""
        self.lock, self._sending = threading.RLock(), threading.Lock()
        self.unsent = {}
        if self._shared:
            self._counters = {}

    def add(self, expiries: Mapping[str, float], amount: int) -> list[Counter]:
        """Add to these counters, and return them. Adding 0 has the next `send` refresh them."""
        now, counters = self._now(), []
        with self.lock:
            self._sweep(now)
            for name, expires in expiries.items():
                counter = self._counters.get(name)
                if counter is None or counter.expires <= now:
                    counter = self._counters[name] = Counter()
                counter.own, counter.expires = counter.own + amount, expires
                counters.append(counter)
                if self._shared:
                    self.unsent[name] = counter
        return counters

    def send(self, add: Callable[[Sequence[Addition], float], Totals]) -> None:
        """Send all that has been added so far, by a function that returns the new totals.

        A store may apply an addition whose answer is lost, or lose its data. The part that it
        reports then differs from `own`, and the next `send` makes up the difference.
        """
        with self._sending:
            with self.lock:
                waiting = [(name, counter, counter.own) for name, counter in self.unsent.items()]
            for start in range(0, len(waiting), BATCH):
                batch = waiting[start : start + BATCH]
                additions = [Addition(n, own - c.sent, c.expires, c.part) for n, c, own in batch]
                totals = add(additions, self._now())
                with self.lock:
                    for (name, counter, own), (total, part) in zip(batch, totals, strict=True):
                        counter.sent = own if part is None else part
                        counter.others = max(0, total - counter.sent)
                        if counter.own == counter.sent and self.unsent.get(name) is counter:
                            del self.unsent[name]

    def _sweep(self, now: float) -> None:
        if now - self._swept_at > HOUR:
            live = {name: each for name, each in self._counters.items() if each.expires > now}
            self._counters, self._swept_at = live, now
