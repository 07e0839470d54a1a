"""When calls share a cold prefix, one writes it and the others wait to read it."""

import asyncio
import contextlib
from collections.abc import Iterable
from concurrent.futures import Future

WORTH_WAITING = 2048
"""Tokens. For fewer, the saving is not worth a user's time."""
POLL_S = 0.05
"""How often to ask a shared store whether another worker has written."""

Writing = Future[bool]
"""Settles when the entry can be read, or with false if it never will be."""


class Writers:
    """The prefixes that this process is writing. Take the store's lock first."""

    def __init__(self) -> None:
        self._writing: dict[bytes, Writing] = {}

    def of(self, key: bytes) -> Writing | None:
        return self._writing.get(key)

    def begin(self, keys: Iterable[bytes]) -> Writing:
        writing = Writing()
        writing.set_running_or_notify_cancel()  # a waiter that gives up must not cancel it
        self._writing |= dict.fromkeys(keys, writing)
        return writing

    def end(self, keys: Iterable[bytes], writing: Writing, written: bool) -> None:
        for key in keys:
            if self._writing.get(key) is writing:
                del self._writing[key]
        writing.set_result(written)


def wait(writing: Writing, seconds: float) -> bool:
    with contextlib.suppress(TimeoutError):
        return writing.result(seconds)
    return False


async def await_(writing: Writing, seconds: float) -> bool:
    with contextlib.suppress(TimeoutError):
        return await asyncio.wait_for(asyncio.wrap_future(writing), seconds)
    return False


def on_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
