"""Guards that set a context variable around the application's own function.

For a generator it is set for each step, and not for its consumer. If `value` fails, the variable
stays as it is. Like those in `guard`, these call nothing of ours unguarded.
"""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, closing
from contextvars import ContextVar
from functools import partial
from operator import methodcaller
from typing import Any

from langcache.hooks.guard import Function, guard_before

Value = Callable[[], object]


def around_call(target: Function, variable: ContextVar[Any], value: Value) -> Function:
    """Wrap a function, so that `variable` holds `value()` while it runs."""
    value = guard_before(partial(methodcaller("get"), variable), value)

    def guarded(*args: Any, **kwargs: Any) -> Any:
        token = variable.set(value())
        try:
            return target(*args, **kwargs)
        finally:
            variable.reset(token)

    return guarded


def around_async_call(target: Function, variable: ContextVar[Any], value: Value) -> Function:
    """Wrap a coroutine function, as `around_call` does."""
    value = guard_before(partial(methodcaller("get"), variable), value)

    async def guarded(*args: Any, **kwargs: Any) -> Any:
        token = variable.set(value())
        try:
            return await target(*args, **kwargs)
        finally:
            variable.reset(token)

    return guarded


def around_steps(target: Function, variable: ContextVar[Any], value: Value) -> Function:
    """Wrap a generator function, so that `variable` holds `value()` during each step."""
    step = around_call(next, variable, value)

    def guarded(*args: Any, **kwargs: Any) -> Iterator[Any]:
        with closing(target(*args, **kwargs)) as steps:
            while (item := step(steps, steps)) is not steps:
                yield item

    return guarded


def around_async_steps(target: Function, variable: ContextVar[Any], value: Value) -> Function:
    """Wrap an async generator function, as `around_steps` does."""
    step = around_async_call(anext, variable, value)

    async def guarded(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        async with aclosing(target(*args, **kwargs)) as steps:
            while (item := await step(steps, steps)) is not steps:
                yield item

    return guarded
