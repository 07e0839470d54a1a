"""Bounded tables of expiring records. Decisions read only this process's copy."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, Generic, NamedTuple, TypeVar

from cachetools import LRUCache

from langcache.clock import Clock

V = TypeVar("V")
Wanted = dict[tuple["Table[Any]", bytes], None]

PRIVATE = b"~" * 8
"""Starts a key that must not leave the process, such as the hash of a short text."""


class Errand(NamedTuple):
    """What a caller adds to the one round trip that the engine makes before a request."""

    wanted: Wanted
    then: tuple[Callable[[], object], ...] = ()
    stay_home: bool = False


ERRAND: ContextVar[Errand | None] = ContextVar("langcache_errand", default=None)


@contextmanager
def _running(errand: Errand) -> Iterator[None]:
    outer = ERRAND.get()
    ERRAND.set(errand)
    try:
        yield
    finally:
        ERRAND.set(outer)  # not a reset: a stream may be closed in another context


class Table(Generic[V]):
    """Records by key. After changing one in place, put it again so that other workers see it."""

    def __init__(
        self,
        store: "Store",
        name: str,
        kind: Any,
        capacity: int,
        lifetime: float,
        weigh: Callable[[V], int] | None,
    ) -> None:
        self.name, self.kind = name, kind
        self._store, self._lifetime, self._now = store, lifetime, store.clock.now
        size = (lambda held: min(capacity, weigh(held[0]))) if weigh else None
        self._held: LRUCache[bytes, tuple[V, float]] = LRUCache(capacity, size)

    def get(self, key: bytes) -> V | None:
        store = self._store
        with store.lock:
            if store.wanted is not None and not key.startswith(PRIVATE):
                store.wanted[self, key] = None
            held = self._held.get(key)
        return held[0] if held and held[1] > self._now() else None

    def put(self, key: bytes, record: V, lifetime: float | None = None) -> None:
        store, expires = self._store, self._now() + (lifetime or self._lifetime)
        with store.lock:
            self._held[key] = record, expires
            if store.shared and not key.startswith(PRIVATE):
                store.publish(self, key, record, expires)

    def drop(self, key: bytes) -> None:
        store = self._store
        with store.lock:
            self._held.pop(key, None)
            if store.shared and not key.startswith(PRIVATE):
                store.publish(self, key, None, 0.0)

    def receive(self, key: bytes, record: V, expires: float) -> None:
        """Take another worker's version."""
        with self._store.lock:
            self._held[key] = record, expires


class Store:
    """The store of a single process. A shared one also keeps its tables in step with others'."""

    shared = False

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.lock = threading.RLock()
        """Hold it while reading or changing a record, and never while waiting."""
        self.wanted: Wanted | None = None

    def table(
        self,
        name: str,
        kind: type[V],
        *,
        capacity: int,
        lifetime: float,
        weigh: Callable[[V], int] | None = None,
    ) -> Table[V]:
        return Table(self, name, kind, capacity, lifetime, weigh)

    @contextmanager
    def rehearsal(self) -> Iterator[Wanted]:
        """Note the keys that some code reads, so that one `pull` can fetch them all for it."""
        with self.lock:
            self.wanted = {}
            try:
                yield self.wanted
            finally:
                self.wanted = None

    def also_pull(
        self, table: Table[Any], *keys: bytes, then: Callable[[], object] | None = None
    ) -> AbstractContextManager[None]:
        """Have the engine's pull fetch these too, and call `then` before it plans the request."""
        outer = ERRAND.get() or Errand({})
        wanted = outer.wanted | {(table, key): None for key in keys if not key.startswith(PRIVATE)}
        return _running(outer._replace(wanted=wanted, then=outer.then + ((then,) if then else ())))

    def no_pull(self) -> AbstractContextManager[None]:
        """For a call that has had its round trip."""
        return _running(Errand({}, stay_home=True))

    def pull(self, wanted: Wanted, lease: bytes | None = None, seconds: float = 0.0) -> bool:
        """Refresh these records in one round trip. False if another worker holds `lease`."""
        return True

    async def apull(self, wanted: Wanted, lease: bytes | None = None, seconds: float = 0.0) -> bool:
        return True

    def release(self, lease: bytes) -> None:
        """Give up a lease early, without waiting."""

    def publish(self, table: Table[V], key: bytes, record: V | None, expires: float) -> None:
        """Pass a change on to other workers, without waiting."""

    def close(self) -> None:
        """Send what is pending, and let go of connections."""
