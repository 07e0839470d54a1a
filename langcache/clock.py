"""Time, behind an interface that tests can replace."""

import asyncio
import heapq
import itertools
import logging
import threading
import time
from collections.abc import Callable
from contextvars import Context
from typing import Protocol, runtime_checkable

from langcache import forking

logger = logging.getLogger("langcache")

CONCURRENT_TIMERS = 64
"""Bounds the threads when many pings fall due at once. The others wait their turn."""


class Timer:
    """A scheduled callback."""

    def __init__(self, callback: Callable[[], object]) -> None:
        self._callback: Callable[[], object] | None = callback

    @property
    def pending(self) -> bool:
        return self._callback is not None

    def cancel(self) -> None:
        """See that the callback never runs, and let go of it."""
        self._callback = None

    def fire(self) -> None:
        """Run the callback, unless it was cancelled or has run."""
        callback, self._callback = self._callback, None
        if callback:
            Context().run(callback)  # a virtual clock fires timers in the middle of others' calls

    __call__ = fire


@runtime_checkable
class Clock(Protocol):
    """A source of time and timers.

    All times are seconds since the Unix epoch, so that workers can compare them.
    """

    def now(self) -> float:
        """Tell the time."""

    def sleep(self, seconds: float) -> None:
        """Block for so many seconds."""

    async def asleep(self, seconds: float) -> None:
        """The async form of `sleep`."""

    def call_at(self, when: float, callback: Callable[[], object]) -> object:
        """Run a callback at that time, without blocking the caller."""


def schedule(clock: Clock, when: float, callback: Callable[[], object]) -> Timer:
    """Set a timer that can be cancelled, whatever the clock's own `call_at` returns."""
    timer = Timer(callback)
    clock.call_at(when, timer)
    return timer


class SystemClock:
    """The real clock. One daemon thread waits for all timers, and only while there are any."""

    def __init__(self) -> None:
        self.after_fork()
        forking.watch(self)

    def after_fork(self) -> None:
        self._timers: list[tuple[float, int, Timer]] = []
        self._arrival = itertools.count()
        self._changed = threading.Condition()
        self._slots = threading.Semaphore(CONCURRENT_TIMERS)
        self._thread: threading.Thread | None = None

    now = staticmethod(time.time)

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def asleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    def call_at(self, when: float, callback: Callable[[], object]) -> Timer:
        timer = callback if isinstance(callback, Timer) else Timer(callback)
        with self._changed:
            heapq.heappush(self._timers, (when, next(self._arrival), timer))
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="langcache", daemon=True)
                self._thread.start()
            elif self._timers[0][2] is timer:  # otherwise the thread will wake in time as it is
                self._changed.notify()
        return timer

    def close(self) -> None:
        """Cancel every timer, and see the thread end."""
        with self._changed:
            self._timers, thread = [], self._thread
            self._changed.notify()
        if thread and thread is not threading.current_thread():
            thread.join(1)  # a call that is under way may set another timer

    def _run(self) -> None:
        while timer := self._next_due():
            if timer.pending:
                # A callback may wait on the network, and must not make the next one late.
                self._slots.acquire()
                threading.Thread(target=self._fire, args=[timer], daemon=True).start()

    def _fire(self, timer: Timer) -> None:
        try:
            timer.fire()
        except Exception:
            logger.exception("A langcache timer failed.")
        finally:
            self._slots.release()

    def _next_due(self) -> Timer | None:
        with self._changed:
            while self._timers:
                remaining = self._timers[0][0] - self.now()
                if remaining <= 0 or not self._timers[0][2].pending:
                    return heapq.heappop(self._timers)[2]
                self._changed.wait(remaining)
            self._thread = None
            return None
