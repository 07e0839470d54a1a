"""A store that workers share, through Redis or a file. No call depends on either answering.

All I/O runs in daemon threads, so one deadline covers whatever is slow: a name server, a cluster's
retries, a lock or a disk.
"""

import asyncio
import logging
import math
import multiprocessing.util
import os
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from typing import NamedTuple, Protocol, TypeVar
from weakref import WeakSet

from langcache.clock import Clock
from langcache.planning.rules import DAY
from langcache.planning.tables import PRIVATE, Key, Update
from langcache.state.bounded import Bounded, Held
from langcache.state.counters import Addition, Totals
from langcache.state.encoding import Change, decode, encode, name_of
from langcache.state.store import Store
from langcache.state.threads import DaemonPool

logger = logging.getLogger("langcache")
T = TypeVar("T")

TIMEOUT_S = 0.25
"""The most that a call waits for the store, which is little beside the model's own time."""
COUNTERS_TIMEOUT_S = 2.0
"""The same for counters. A late answer there costs more than a miss: a budget may not hold."""
COUNTERS_RETRY_S = 0.05
REST_S = 2.0
"""After a failure, the store is left alone for so long."""
INCIDENT_S = 600.0
"""Failures closer together than this get one warning."""
MAX_PENDING = 10_000
"""Bounds the writes that wait while the store is down. The oldest are dropped."""
MAX_UPDATES = 256
"""Bounds the updates that wait for one record."""
BATCH = 150
"""Records in one write. Older releases of SQLite take 999 parameters."""
TRIES = 10
"""A write that loses so many races with other workers then replaces what they wrote."""
SECRET_BYTES = 32


class Client(Protocol):
    """The I/O of one kind of shared store. It connects when it is used."""

    readers: int
    """How many threads may read at once, beside one that writes."""

    def read(
        self, names: Sequence[str], lease: str | None, seconds: float, now: float
    ) -> tuple[Sequence[bytes | None], bool]:
        """Read values, and take `lease` for `seconds` if it is free. Says whether it was."""

    def write(
        self, changes: Mapping[str, Change], expected: Mapping[str, bytes | None], now: float
    ) -> bool:
        """Write changes. False, with nothing written, if an expected value is seen to differ."""

    def add(self, additions: Sequence[Addition], now: float) -> Totals:
        """Add to counters, each atomically. Returns their totals, as they are then or later."""

    def secret(self, offered: bytes) -> bytes | None:
        """Offer a secret, and get the first that any worker offered."""

    def explain(self, error: Exception) -> str:
        """Say what went wrong in words of our own, since the error's may quote a password."""

    def close(self) -> None:
        """Let go of the connections."""


Connect = Callable[[float, Callable[[str], None]], Client]
"""Makes a client, given its timeout and a way to report trouble that it got over by itself."""


class _Write(NamedTuple):
    """A record as this process has it, waiting to be sent."""

    change: Change
    updates: tuple[Update, ...] = ()
    """For a record that all workers add to for days. They are applied again to the stored one."""


class SharedStore(Store):
    """A store that keeps its tables in step with those of other workers."""

    shared = True

    def __init__(self, connect: Connect, clock: Clock) -> None:
        self._connect, self._incidents = connect, _Incidents()
        super().__init__(clock)
        self._down, self._failed_at, self._late_since = False, -math.inf, math.inf
        self._secret: bytes | None = None
        _stores.add(self)

    def after_fork(self) -> None:
        super().after_fork()
        self._pending: dict[str, _Write] = {}
        self._sending: dict[str, _Write] = {}
        self._flusher: Future[None] | None = None
        self._client = self._connect(TIMEOUT_S, self._incidents.warn)
        self._readers, self._writer = DaemonPool(self._client.readers), DaemonPool(1)
        self._adder, self._counters_due = DaemonPool(1), math.inf

    def load(self, keys: Sequence[Key], lease: bytes | None = None, seconds: float = 0.0) -> bool:
        return not keys or self._ask(partial(self._read, keys, lease, seconds)) is not False

    async def aload(
        self, keys: Sequence[Key], lease: bytes | None = None, seconds: float = 0.0
    ) -> bool:
        read = partial(self._read, keys, lease, seconds)
        return not keys or await self._aask(read) is not False

    def shared_secret(self) -> bytes | None:
        return self._secret or self._ask(self._read_secret)

    async def ashared_secret(self) -> bytes | None:
        return self._secret or await self._aask(self._read_secret)

    def sync_counters(self) -> None:
        if sending := self._start_counters():
            wait([sending], COUNTERS_TIMEOUT_S)

    async def async_counters(self) -> None:
        if sending := self._start_counters():
            with suppress(TimeoutError):
                await asyncio.wait_for(asyncio.wrap_future(sending), COUNTERS_TIMEOUT_S)

    def publish_counters(self) -> None:
        self._start_flush(REST_S)

    def release(self, lease: bytes) -> None:
        self._queue(_lease_name(lease), _Write(None))

    def close(self) -> None:
        super().close()
        if self._pending or self.counters.unsent:
            self._start_flush(rest=0)
        wait([self._writer.submit(self._client.close)], 4 * TIMEOUT_S)  # after any flush
        for pool in self._readers, self._writer, self._adder:
            pool.close()

    def _publish(self, update: Update, changed: bool) -> None:
        held = self._tables[update.table].get(update.key)
        if update.change and update.table.lifetime > DAY:
            name = name_of(update.table, update.key)
            earlier = self._pending[name].updates[-MAX_UPDATES:] if name in self._pending else ()
            self._queue(name, _Write(encode(held), (*earlier, update)))
        elif changed:
            self._queue(name_of(update.table, update.key), _Write(encode(held)))

    def _ask(self, read: Callable[[], T]) -> T | None:
        """What `read` returns, or `None` if the store is down or late."""
        if reading := self._start_read(read):
            with suppress(TimeoutError):
                reading.result(TIMEOUT_S)
        return self._answer(reading) if reading else None

    async def _aask(self, read: Callable[[], T]) -> T | None:
        if reading := self._start_read(read):
            with suppress(TimeoutError):
                await asyncio.wait_for(asyncio.wrap_future(reading), TIMEOUT_S)
        return self._answer(reading) if reading else None

    def _start_read(self, read: Callable[[], T]) -> Future[T | None] | None:
        """No call waits for a store that is down: a later flush finds out when it is back."""

        def guarded() -> T | None:
            try:
                return read()
            except Exception as error:
                self._fail(error)
                return None

        if not self._down:
            return self._readers.submit(guarded)
        self._start_flush(REST_S)
        return None

    def _answer(self, reading: Future[T]) -> T | None:
        """One late answer may be this process's own fault. A second's worth is the store's."""
        if not reading.cancel() and reading.done():
            self._late_since = math.inf
            return reading.result()
        self._late_since = min(self._late_since, now := time.monotonic())
        if now - self._late_since > 4 * TIMEOUT_S:
            self._fail(TimeoutError())
        return None

    def _read(self, keys: Sequence[Key], lease: bytes | None, seconds: float) -> bool:
        keys = [(table, key) for table, key in keys if not key.startswith(PRIVATE)]
        names = [name_of(table, key) for table, key in keys]
        with self._lock:
            before = [self._tables[table].get(key) for table, key in keys]
            unsent = {name for name in names if name in self._pending or name in self._sending}
        lease_name = _lease_name(lease) if lease else None
        values, leads = self._client.read(names, lease_name, seconds, self.clock.now())
        with self._lock:
            for (table, key), name, value, old in zip(keys, names, values, before, strict=True):
                # What this process has written meanwhile is newer.
                is_current = name not in unsent and self._tables[table].get(key) is old
                if value and is_current and (held := decode(table, value)):
                    self._tables[table].restore(table, key, held)
        return leads

    def _read_secret(self) -> bytes | None:
        secret = self._client.secret(os.urandom(SECRET_BYTES))
        if isinstance(secret, bytes) and len(secret) == SECRET_BYTES:
            self._secret = self._secret or secret
        return self._secret

    def _start_counters(self) -> Future[None] | None:
        """Calls wait for counters even while reads are late, but only at an outage's start."""
        now = time.monotonic()
        due = self._counters_due = min(self._counters_due, now + COUNTERS_TIMEOUT_S)

        def send_until_due() -> None:
            while True:
                try:
                    return self._send_counters()
                except Exception as error:
                    if time.monotonic() + COUNTERS_RETRY_S > due:
                        return self._fail(error)
                time.sleep(COUNTERS_RETRY_S)

        if now < due:
            return self._adder.submit(send_until_due)
        if not self._down:  # the store hangs, so no error has come
            self._fail(TimeoutError())
        self._start_flush(REST_S)
        return None

    def _send_counters(self) -> None:
        self.counters.send(self._client.add)
        self._counters_due = math.inf

    def _queue(self, name: str, write: _Write) -> None:
        with self._lock:
            self._pending.pop(name, None)  # keep the order: a record before its lease's release
            self._pending[name] = write
            while len(self._pending) > MAX_PENDING:
                del self._pending[next(iter(self._pending))]
            if self._flusher is None:
                self._start_flush(REST_S)

    def _start_flush(self, rest: float) -> None:
        with self._lock:
            if self._flusher is None and time.monotonic() >= self._failed_at + rest:
                _close_at_exit(os.getpid())
                self._flusher = self._writer.submit(self._flush)

    def _flush(self) -> None:
        while True:
            with self._lock:
                names = list(islice(self._pending, BATCH))
                self._sending = {name: self._pending.pop(name) for name in names}
                if not (self._sending or self._down or self.counters.unsent):
                    self._flusher = None
                    return
            try:
                self._send(self._sending)
                self._send_counters()
            except Exception as error:
                self._fail(error)
                with self._lock:  # updates refer to whole prompts, so they do not wait
                    unsent = (self._sending | self._pending).items()
                    self._pending = {name: write for name, write in unsent if not write.updates}
                    self._sending, self._flusher = {}, None
                return
            if self._down:
                self._down = False
                logger.info("The store answers again.")

    def _send(self, writes: Mapping[str, _Write]) -> None:
        names = [name for name, write in writes.items() if write.updates]
        for tries_left in reversed(range(TRIES)):
            now, changes = self.clock.now(), {name: write.change for name, write in writes.items()}
            values = self._client.read(names, None, 0, now)[0] if names else ()
            stored = dict(zip(names, values, strict=True))
            for name, value in stored.items():
                updates = writes[name].updates
                if value and (held := decode(updates[0].table, value)):
                    changes[name] = encode(_updated(held, updates, now))
            if self._client.write(changes, stored if tries_left else {}, now):
                return

    def _fail(self, error: Exception) -> None:
        self._down, self._failed_at = True, time.monotonic()
        self._incidents.warn(f"{self._client.explain(error)} ({type(error).__name__})")


class _Incidents:
    """Warns once for each spell of trouble."""

    def __init__(self) -> None:
        self._latest = -math.inf

    def warn(self, cause: str) -> None:
        now = time.monotonic()
        before, self._latest = self._latest, now
        if now - before > INCIDENT_S:
            message = "%s. langcache goes on with this process's own state, and tries again itself."
            logger.warning(message, cause)


_stores: WeakSet[SharedStore] = WeakSet()


@cache
def _close_at_exit(pid: int) -> None:
    """Unlike `atexit`, this also runs in the children of `multiprocessing`."""
    multiprocessing.util.Finalize(None, _close_all, exitpriority=0)


def _close_all() -> None:
    for store in list(_stores):
        store.close()


def _updated(held: Held, updates: Sequence[Update], now: float) -> Held | None:
    """Apply this process's updates again, to the record as other workers have left it."""
    table, key = updates[0].table, updates[0].key
    scratch = Bounded(table.capacity)
    scratch.restore(table, key, held)
    for update in updates:
        scratch.apply(update, now)
    return scratch.get(key)


def _lease_name(lease: bytes) -> str:
    return f"lease:{lease.hex()}"
