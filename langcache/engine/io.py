"""Lets one coroutine serve blocking and async callers alike.

For a blocking caller every `await` completes at once, by blocking, so no event loop is involved.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from langcache.clock import Clock, schedule

T = TypeVar("T")


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine whose I/O is all blocking."""
    try:
        coroutine.send(None)
    except StopIteration as done:
        result: T = done.value
        return result
    raise RuntimeError("A blocking call awaited something async.")


class IO(NamedTuple):
    """The ways to wait, for one kind of caller."""

    clock: Clock
    blocking: bool

    async def call(
        self, blocking: Callable[..., T], asynchronous: Callable[..., Awaitable[T]], *args: Any
    ) -> T:
        """Call whichever of two twin functions suits the caller."""
        return blocking(*args) if self.blocking else await asynchronous(*args)

    async def off_loop(self, function: Callable[[], T]) -> T:
        """Call a blocking function without holding up an event loop."""
        return function() if self.blocking else await asyncio.to_thread(function)

    async def sleep(self, seconds: float) -> None:
        """Wait for so many seconds."""
        if seconds > 0:
            await self.call(self.clock.sleep, self.clock.asleep, seconds)

    async def let_others_run(self) -> None:
        """Give the event loop a turn, if there is one."""
        if not self.blocking:
            await asyncio.sleep(0)

    async def wait(self, future: Future[Any], seconds: float) -> bool:
        """Whether another call has settled `future` within so many seconds."""
        if self.blocking and on_event_loop():  # the other call may need this very loop
            return future.done()
        over: Future[None] = Future()

        def end(*_: object) -> None:
            with suppress(Exception):  # it has ended already
                over.set_result(None)

        timer = schedule(self.clock, self.clock.now() + seconds, end)
        future.add_done_callback(end)
        try:
            with suppress(TimeoutError):  # a virtual clock may stand still
                if self.blocking:
                    over.result(seconds)
                else:
                    await asyncio.wait_for(asyncio.wrap_future(over), seconds)
        finally:
            timer.cancel()
        return future.done()


def on_event_loop() -> bool:
    """Whether this thread is running an event loop, which a blocking wait would stall."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
