"""Mutual exclusion that never makes a model call wait."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from langcache import forking
from langcache.ledger.records import Call

READER_PATIENCE_S = 1.0
"""The lock's holder may be in a finaliser that waits for the reader, so a reader gives up."""


class Backlog:
    """Hands records to a function one at a time.

    A record can come from a finaliser, at any allocation and under any lock. So a caller that
    finds the function busy leaves its record in a queue, for whoever is running it.
    """

    def __init__(self, consume: Callable[[Call], object]) -> None:
        self._consume = consume
        self.after_fork()
        forking.watch(self)

    def after_fork(self) -> None:
        self._queue: deque[Call] = deque()
        self._lock = threading.RLock()
        self._busy = False

    def __call__(self, call: Call) -> None:
        self._queue.append(call)
        self._drain()

    @contextmanager
    def settled(self) -> Iterator[None]:
        """Hold off other threads, once the function has had every record so far."""
        lock = self._lock
        held = lock.acquire(timeout=READER_PATIENCE_S)
        try:
            self._drain()
            yield
        finally:
            if held:
                lock.release()
            self._drain()

    def _drain(self) -> None:
        lock = self._lock
        while self._queue and lock.acquire(blocking=False):
            try:
                if self._busy:  # further up this thread's stack
                    return
                self._busy = True
                try:
                    while self._queue:
                        self._consume(self._queue.popleft())
                finally:
                    self._busy = False
            finally:
                lock.release()
