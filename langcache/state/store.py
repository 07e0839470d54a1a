"""Bounded tables of expiring records. Decisions read only this process's copy."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, Generic, NamedTuple, TypeVar

from langcache import forking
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
    """Records by key; when it is full, those put longest ago go first.

    After changing a record in place, put it again so that other workers see it. A call uses
    some twenty records, for which cachetools would take a sixth of its time budget.
    """

    def __init__(
        self, store: "Store", name: str, kind: Any, capacity: int, lifetime: float
    ) -> None:
        self.name, self.kind = name, kind
        self._store, self._lifetime, self._now = store, lifetime, store.clock.now
        self._held: OrderedDict[bytes, tuple[V, float, int]] = OrderedDict()
        self._room = capacity

    def get(self, key: bytes) -> V | None:
        if self._store.wanted is not None:
            self._store.want(self, key)
        held = self._held.get(key)
        return held[0] if held and held[1] > self._now() else None

    def put(self, key: bytes, record: V, lifetime: float | None = None, weight: int = 1) -> None:
        store, expires = self._store, self._now() + (lifetime or self._lifetime)
        with store.lock:
            self.hold(key, record, expires, weight)
            if store.shared and not key.startswith(PRIVATE):
                store.publish(self, key, (record, expires, weight))

    def drop(self, key: bytes) -> None:
        store = self._store
        with store.lock:
            if held := self._held.pop(key, None):
                self._room += held[2]
            if store.shared and not key.startswith(PRIVATE):
                store.publish(self, key, None)

    def hold(self, key: bytes, record: V, expires: float, weight: int) -> None:
        """Keep a record in this process only. Take the store's lock first."""
        held = self._held
        if old := held.get(key):
            self._room += old[2]
            held.move_to_end(key)
        held[key] = record, expires, weight
        self._room -= weight
        while self._room < 0:
            self._room += held.popitem(last=False)[1][2]


class Store:
    """The store of a single process. A shared one also keeps its tables in step with others'."""

    shared = False

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.after_fork()
        forking.watch(self)

    def after_fork(self) -> None:
        self.lock = threading.RLock()
        """Hold it while reading or changing a record, and never while waiting."""
        self.wanted: Wanted | None = None

    def table(self, name: str, kind: type[V], *, capacity: int, lifetime: float) -> Table[V]:
        return Table(self, name, kind, capacity, lifetime)

    def want(self, table: Table[Any], key: bytes) -> None:
        with self.lock:  # another thread's rehearsal is over once we have this
            if self.wanted is not None and not key.startswith(PRIVATE):
                self.wanted[table, key] = None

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

    def publish(self, table: Table[V], key: bytes, held: tuple[V, float, int] | None) -> None:
        """Pass a change on to other workers, without waiting."""

    def close(self) -> None:
        """Send what is pending, and let go of connections."""
