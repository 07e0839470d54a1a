"""The only place where prompt text is kept: in this process, bounded in bytes, and not for long."""

import threading
import weakref
from typing import Any

from langcache import forking
from langcache.clock import Clock, Timer, schedule
from langcache.planning.tables import TEXTS, Update
from langcache.state.bounded import Bounded

SWEEP_S = 600
"""An idle process keeps expired text for at most this long."""


class Texts:
    """Values that hold prompt text, by any key."""

    def __init__(self, clock: Clock, max_bytes: int = TEXTS.capacity) -> None:
        self._clock, self._max_bytes = clock, max_bytes
        self.after_fork()
        forking.watch(self)

    def after_fork(self) -> None:
        """Start empty, since the parent may have been halfway through a change."""
        self._held = Bounded(self._max_bytes)
        self._lock = threading.RLock()  # dropping a value can run a finaliser
        self._sweep: Timer | None = None

    def get(self, key: object) -> Any:
        """Give a value, or `None` if it is gone. One that is read is the last to be pushed out."""
        with self._lock:
            held = self._held.get(key)
            if held is None or held[1] <= self._clock.now():
                return None
            self._held.move_to_end(key)
            return held[0]

    def apply(self, update: Update) -> None:
        """Carry out an update of `TEXTS`. A value that would push out all others is not kept."""
        if update.weight > self._max_bytes:
            return
        with self._lock:
            self._held.apply(update, self._clock.now())
            if self._sweep is None and self._held:
                self._schedule_sweep()

    def put(self, key: object, value: object, size: int) -> None:
        """Hold a value of about `size` bytes."""
        self.apply(TEXTS.put(key, value, weight=size))

    def setdefault(self, key: object, value: object, size: int) -> Any:
        """Give the value that is held already, or else hold this one and give that."""
        with self._lock:
            if self.get(key) is None:
                self.put(key, value, size)
            return self.get(key)

    def drop(self, key: object) -> None:
        """Forget a value."""
        self.apply(TEXTS.drop(key))

    def clear(self) -> None:
        """Forget every value."""
        with self._lock:
            self._held = Bounded(self._max_bytes)
            if self._sweep:
                self._sweep.cancel()
            self._sweep = None

    def _schedule_sweep(self) -> None:
        """Text must expire in an idle process too, and the timer must not keep it alive."""
        expire = weakref.WeakMethod(self._expire)
        when = self._clock.now() + SWEEP_S
        self._sweep = schedule(self._clock, when, lambda: (alive := expire()) and alive())

    def _expire(self) -> None:
        with self._lock:
            now = self._clock.now()
            for key, (_, expires, _) in list(self._held.items()):
                if expires <= now:
                    self.drop(key)
            self._sweep = None
            if self._held:
                self._schedule_sweep()
