"""Puts off the adding up of records, so that a model call neither does it nor waits for it."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from langcache import forking
from langcache.ledger.records import Call
from langcache.warn_once import WarnOnce

BATCH = 64
"""Records are added up several times faster in a row than one after each model call."""
READER_PATIENCE_S = 1.0
"""The lock's holder may be in a finaliser that waits for the reader, so a reader gives up."""


class Backlog:
    """Keeps records until there is a batch or a reader, and hands them to a function in order.

    A record can come from a finaliser, at any allocation and under any lock. So a caller that
    finds the function busy leaves the queue to whoever is running it.
    """

    def __init__(self, consume: Callable[[Call], object]) -> None:
        self._consume, self._notices = consume, WarnOnce()
        self._queue: deque[Call] = deque()
        self.after_fork()
        forking.watch(self)

    def after_fork(self) -> None:
        """Replace the lock, whose holder may not exist in the child."""
        self._lock = threading.RLock()
        self._busy = False

    def __call__(self, call: Call) -> None:
        self._queue.append(call)
        if len(self._queue) >= BATCH:
            self.drain()

    @contextmanager
    def settled(self) -> Iterator[None]:
        """Hold off other threads, once the function has had every record so far."""
        lock = self._lock
        held = lock.acquire(timeout=READER_PATIENCE_S)
        try:
            self.drain()
            yield
        finally:
            if held:
                lock.release()

    def drain(self) -> None:
        """Hand over every record now, unless that is already being done."""
        lock = self._lock
        while self._queue and lock.acquire(blocking=False):
            try:
                if self._busy:  # further up this thread's stack
                    return
                self._busy = True
                try:
                    while self._queue:
                        self._consume(self._queue.popleft())
                except Exception as error:
                    self._notices.fault("adding up a call", error)
                finally:
                    self._busy = False
            finally:
                lock.release()
