"""A clock that moves only when someone sleeps on it or advances it."""

import asyncio
import contextlib
import gc
import heapq
import itertools
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from langcache.clock import Timer

START = datetime(2027, 1, 12, 12, tzinfo=UTC).timestamp()  # a Tuesday, off-peak at every vendor
PATIENCE = 1.0  # real seconds that a sleeper waits for busy threads and tasks to join it
GLANCE = 0.0003 if sys.platform == "linux" else 0.01  # only Linux shows who waits for a core
_collector_switch = threading.RLock()


@dataclass(eq=False)
class _Sleeper:
    """A thread or task that waits for a virtual time."""

    end: float
    wake: Callable[[], object]


class VirtualClock:
    """Time for tests: a sleep takes no real time, and concurrent sleeps overlap.

    The sleeper who is due first moves the time on, once every other thread and task has come to
    rest. So work that began together sees the same time, as it would on a real clock.
    """

    def __init__(self, start: float = START) -> None:
        self._now = start
        self._lock = threading.RLock()
        self._timers: list[tuple[float, int, Timer]] = []
        self._arrival = itertools.count()
        self._sleepers: list[_Sleeper] = []
        self._last_change = time.monotonic()
        self._firing = threading.Lock()
        self._firing_thread: int | None = None

    def now(self) -> float:
        """The virtual time, in seconds since the epoch."""
        return self._now

    def call_at(self, when: float, callback: Callable[[], object]) -> Timer:
        """Set a timer, which fires when the time is moved on to `when`."""
        timer = Timer(callback)
        with self._lock:
            heapq.heappush(self._timers, (when, next(self._arrival), timer))
        return timer

    def advance(self, seconds: float) -> None:
        """Move on by `seconds`, running the timers that fall due, in order."""
        self.set(self._now + seconds)

    def set(self, when: float) -> None:
        """Move on to the time `when`, running the timers that fall due, in order."""
        if not when >= self._now:
            raise ValueError(f"Time cannot go back: it is {self._now}, and {when} was asked for.")
        self._move(when, wait_for_timers=True)

    def sleep(self, seconds: float) -> None:
        """Block until the time has moved on by `seconds`, moving it if nobody else is busy."""
        if self._firing_thread == threading.get_ident():
            self._reach(self._now + seconds)  # later timers run late, as on the system clock
            return
        woken = threading.Event()
        with self._sleeping(seconds, woken.set) as sleeper:
            while self._now < sleeper.end:
                if not self._leads(sleeper):
                    woken.wait(PATIENCE)
                    woken.clear()
                elif _other_threads_rest() or self._stuck_for(PATIENCE):
                    self._step()

    async def asleep(self, seconds: float) -> None:
        """The same as `sleep`, for a task."""
        loop, woken = asyncio.get_running_loop(), asyncio.Event()
        runnable = getattr(loop, "_ready", ())  # asyncio has no public view of its queue

        def wake() -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(woken.set)

        with self._sleeping(seconds, wake) as sleeper:
            await asyncio.sleep(0)
            while self._now < sleeper.end:
                if not self._leads(sleeper):
                    reminder = loop.call_later(PATIENCE, woken.set)
                    await woken.wait()
                    reminder.cancel()
                    woken.clear()
                    continue
                at_rest = not runnable and _other_threads_rest() and not runnable
                if at_rest or self._stuck_for(PATIENCE):
                    self._step()
                await asyncio.sleep(0)

    @contextlib.contextmanager
    def _sleeping(self, seconds: float, wake: Callable[[], object]) -> Iterator[_Sleeper]:
        with self._lock:
            sleeper = _Sleeper(self._now + seconds, wake)
            self._sleepers.append(sleeper)
            self._last_change = time.monotonic()
        try:
            yield sleeper
        finally:
            with self._lock:
                self._sleepers.remove(sleeper)
                self._last_change = time.monotonic()
                if self._sleepers:
                    self._first().wake()

    def _first(self) -> _Sleeper:
        return min(self._sleepers, key=lambda sleeper: sleeper.end)

    def _leads(self, sleeper: _Sleeper) -> bool:
        """The first sleeper leads, unless it cannot run because its event loop is blocked."""
        with self._lock:
            return self._first() is sleeper or self._stuck_for(2 * PATIENCE)

    def _stuck_for(self, seconds: float) -> bool:
        return time.monotonic() - self._last_change > seconds

    def _step(self) -> None:
        """Move to the next timer or the next end of a sleep, whichever comes first."""
        with self._lock:
            ends = [sleeper.end for sleeper in self._sleepers if sleeper.end > self._now]
            if self._timers and not self._firing.locked():
                ends = [*ends, self._timers[0][0]] if ends else []
        self._move(min(ends, default=self._now), wait_for_timers=False)

    def _move(self, when: float, *, wait_for_timers: bool) -> None:
        nested = self._firing_thread == threading.get_ident()
        if not nested and self._firing.acquire(blocking=wait_for_timers):
            self._firing_thread = threading.get_ident()
            try:
                while timer := self._next_due(when):
                    timer.fire()
            finally:
                self._firing_thread = None
                self._firing.release()
        self._reach(when)

    def _next_due(self, limit: float) -> Timer | None:
        with self._lock:
            if not self._timers or self._timers[0][0] > limit:
                return None
            when, _, timer = heapq.heappop(self._timers)
            self._reach(when)
            return timer

    def _reach(self, when: float) -> None:
        with self._lock:
            self._now = max(self._now, when)
            for sleeper in self._sleepers:
                if sleeper.end <= self._now:
                    sleeper.wake()


def _other_threads_rest() -> bool:
    """Whether no other thread moved during a glance, and none is waiting for a core."""
    others = [thread for thread in threading.enumerate() if thread != threading.current_thread()]
    if not others:
        return True
    before = _positions()
    time.sleep(GLANCE)
    return before == _positions() and not any(map(_runnable, others)) and before == _positions()


def _positions() -> dict[int, tuple[object, int]]:
    # Python 3.11 can collect inside this call while it holds the lock on its list of threads.
    # A finaliser that starts a thread would then wait for ever.
    with _collector_switch:
        collecting = gc.isenabled()
        gc.disable()
        try:
            frames = sys._current_frames()
        finally:
            if collecting:
                gc.enable()
    del frames[threading.get_ident()]
    return {thread: (frame, frame.f_lasti) for thread, frame in frames.items()}


def _runnable(thread: threading.Thread) -> bool:
    if thread.native_id is None:
        return True  # still starting
    try:
        status = Path(f"/proc/self/task/{thread.native_id}/stat").read_bytes()
    except OSError:
        return False
    return status.rpartition(b") ")[2][:1] in (b"R", b"D")
