"""Bounded tables of expiring records. Decisions read only this process's copy."""

import threading
from collections.abc import Iterable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeVar

from langcache import forking
from langcache.clock import Clock
from langcache.planning.tables import PRIVATE, TEXTS, Key, Snapshot, Table, Update
from langcache.state.bounded import Bounded
from langcache.state.counters import Counters
from langcache.state.texts import Texts

V = TypeVar("V")


class _Tables(dict[Table[Any], Bounded]):
    """Each table's records, from its first use."""

    def __missing__(self, table: Table[Any]) -> Bounded:
        return self.setdefault(table, Bounded(table.capacity))


class Store:
    """The store of a single process.

    Records are never changed in place, so reading takes no lock.
    """

    shared = False

    def __init__(self, clock: Clock) -> None:
        self.clock, self._now = clock, clock.now
        self.texts = Texts(clock)
        self.counters = Counters(clock, shared=self.shared)
        self._tables = _Tables()
        self.after_fork()
        forking.watch(self)

    def after_fork(self) -> None:
        self._lock = threading.RLock()

    def at(self, now: float) -> Snapshot:
        """Take a snapshot in which nothing expires after `now`, however long a decision takes."""
        return SimpleNamespace(get=partial(self.get, now=now))

    def get(self, table: Table[V], key: Any, now: float | None = None) -> V | None:
        """Give this process's copy of a record, or `None` if it has none or that has expired."""
        record: V | None
        if table is TEXTS:
            record = self.texts.get(key)
        else:
            held = self._tables[table].get(key)
            record = held[0] if held and held[1] > (now or self._now()) else None
        return record

    def load(self, keys: Sequence[Key], lease: bytes | None = None, seconds: float = 0.0) -> bool:
        """Refresh these records in one round trip. False if another worker holds `lease`."""
        return True

    async def aload(
        self, keys: Sequence[Key], lease: bytes | None = None, seconds: float = 0.0
    ) -> bool:
        """The async form of `load`."""
        return True

    def shared_secret(self) -> bytes | None:
        """Give a random key that all workers share. `None` if no shared store answers."""
        return None

    async def ashared_secret(self) -> bytes | None:
        """The async form of `shared_secret`."""
        return None

    def commit(self, updates: Iterable[Update]) -> None:
        """Apply the updates together. Other workers get them in the background."""
        now = self._now()
        with self._lock:
            for update in updates:
                if update.table is TEXTS:
                    self.texts.apply(update)
                    continue
                changed = self._tables[update.table].apply(update, now)
                if self.shared and not update.key.startswith(PRIVATE):
                    self._publish(update, changed)

    def sync_counters(self) -> None:
        """Send what has been added to `counters`, and learn what other workers have added."""

    async def async_counters(self) -> None:
        """The async form of `sync_counters`."""

    def publish_counters(self) -> None:
        """Do the same, without waiting."""

    def release(self, lease: bytes) -> None:
        """Give up a lease early, without waiting."""

    def close(self) -> None:
        """Forget all text, send what is pending, and let go of connections."""
        self.texts.clear()

    def _publish(self, update: Update, changed: bool) -> None:
        """Pass a change on to other workers, without waiting."""
