"""A thread pool for I/O that may hang.

The standard one would hold up the process's exit, and takes no work once the main thread has ended.
"""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")


class DaemonPool:
    """Starts threads as they are needed, and ends those that are idle."""

    def __init__(self, size: int) -> None:
        self._room, self._idle, self._idle_s = size, 0, 10.0
        self._jobs: deque[tuple[Future[Any], Callable[[], object]]] = deque()
        self._changed = threading.Condition()

    def submit(self, work: Callable[[], T]) -> Future[T]:
        """Queue `work` for a thread."""
        future: Future[T] = Future()
        with self._changed, suppress(RuntimeError):  # no thread can start late in an exit
            self._jobs.append((future, work))
            self._changed.notify()
            if self._room and len(self._jobs) > self._idle:
                threading.Thread(target=self._serve, name="langcache-store", daemon=True).start()
                self._room -= 1
        return future

    def close(self) -> None:
        """Let each thread end as soon as it has no work."""
        with self._changed:
            self._idle_s = 0
            self._changed.notify_all()

    def _serve(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._changed:
            self._idle += 1
            self._changed.wait_for(lambda: self._jobs or not self._idle_s, self._idle_s)
            self._idle -= 1
            if not self._jobs:
                self._room += 1
                return False
            future, work = self._jobs.popleft()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)
        return True
