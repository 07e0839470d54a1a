"""Keeps our work out of the garbage collector, which can interrupt a thread that holds any lock."""

import _thread
import gc
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from langcache import forking


class _Collector:
    """Knows which thread is collecting, and holds the work that its finalisers put off."""

    def __init__(self) -> None:
        self.after_fork()
        forking.watch(self)

    def after_fork(self) -> None:
        self.thread: int | None = None
        self.queued: list[Callable[[], object]] = []

    def on_phase(
        self, phase: str, info: object, ident: Callable[[], int] = _thread.get_ident
    ) -> None:
        self.thread = ident() if phase == "start" else None  # globals are gone at exit
        if self.queued:
            queued, self.queued = self.queued, []
            worker = threading.Thread(target=_run, args=[queued], name="langcache", daemon=True)
            with suppress(RuntimeError):  # the interpreter is exiting
                _thread.start_new_thread(worker.start, ())  # `start` itself takes locks


_collector = _Collector()


@cache
def watch() -> None:
    """Start to follow collections. Until a call is handled, no finaliser has work for us."""
    gc.callbacks.append(_collector.on_phase)


def outside_collection(work: Callable[[], object]) -> None:
    """Do `work` now, or from a finaliser, in another thread once the collection is over."""
    if _collector.thread == _thread.get_ident():
        _collector.queued.append(work)
    else:
        work()


def _run(queued: list[Callable[[], object]]) -> None:
    for work in queued:
        with suppress(Exception):  # nobody is left to tell
            work()
