"""Gives each of an SDK's own retries a record, since each may be billed.

These patches only watch. Where a function has moved, the retries share one record.
"""

import inspect
import sys
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial, wraps
from typing import Any

from langcache.engine.sender import Sender
from langcache.hooks.guard import guard_async_call, guard_call
from langcache.hooks.sdk_patches.active import ACTIVE, call_sdk

Proceed = Callable[[], Awaitable[Any]]


class HTTPStatusError(Exception):
    """An error response that the SDK retried without making an exception of it."""

    def __init__(self, response: Any) -> None:
        self.status_code, self.headers = response.status_code, response.headers


def watch(owner: object, name: str, watcher: Callable[..., Coroutine[Any, Any, Any]]) -> None:
    """Patch a function that an SDK calls for each attempt or retry, if it is still there.

    During a send, `watcher` gets the sender, a way to proceed, and the function's arguments.
    """
    original: Any = getattr(owner, name, None)

    def offer(blocking: bool, kept: list[Any], /, *args: Any, **kwargs: Any) -> Any:
        if (active := ACTIVE.get()) and active.sender and not active.listening:
            proceed = partial(call_sdk, original, blocking, kept, *args, **kwargs)
            return watcher(active.sender, proceed, *args, **kwargs)
        return None

    if original:
        guarded = guard_async_call if inspect.iscoroutinefunction(original) else guard_call
        setattr(owner, name, wraps(original)(guarded(original, offer)))


async def back_off(sender: Sender, proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
    """Watch an SDK's pause between two attempts: end one record, and open the next.

    The SDK calls it with the failed response, or else inside an `except`.
    """
    response = kwargs.get("response")
    error = sys.exception() if response is None else HTTPStatusError(response)
    sender.end_attempt(error or ConnectionError())
    result = await proceed()
    sender.begin_attempt()
    return result
