"""Wraps another library's function so that no fault of ours can reach its caller.

Each wrapper offers the call to `ours(blocking, kept, *args, **kwargs)`, which returns a coroutine
that does the work, or `None` to let the call pass. That coroutine puts what the original function
gives it into `kept`. After a fault the caller gets that, or else the original is called as it was.
The handlers here call nothing of ours unguarded, since any of it may be what failed.
"""

from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import aclosing, suppress
from functools import wraps
from typing import Any, TypeVar, cast

from langcache.engine.fan_out import release_all
from langcache.engine.io import run
from langcache.engine.stages import FOR_CALLER
from langcache.warn_once import WarnOnce

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)
Ours = Callable[..., Coroutine[Any, Any, Any] | None]

_faults = WarnOnce()


def _on_fault(error: Exception) -> None:
    """Log a fault once, and free the calls that wait for this one. It never raises."""
    with suppress(Exception):
        _faults.fault("handling a call", error)
    with suppress(Exception):
        release_all()


def guard_call(original: Function, ours: Ours) -> Function:
    """Wrap a blocking function, offering each call to `ours`."""

    def guarded(*args: Any, **kwargs: Any) -> Any:
        kept: list[Any] = []
        try:
            if work := ours(True, kept, *args, **kwargs):
                return run(work)
        except Exception as error:
            if FOR_CALLER in vars(error):
                raise
            _on_fault(error)
        return kept[-1] if kept else original(*args, **kwargs)

    return guarded


def guard_async_call(original: Function, ours: Ours) -> Function:
    """Wrap a coroutine function, offering each call to `ours`."""

    async def guarded(*args: Any, **kwargs: Any) -> Any:
        kept: list[Any] = []
        try:
            if work := ours(False, kept, *args, **kwargs):
                return await work
        except Exception as error:
            if FOR_CALLER in vars(error):
                raise
            _on_fault(error)
        return kept[-1] if kept else await original(*args, **kwargs)

    return guarded


def guard_stream(original: Function, ours: Ours) -> Function:
    """Wrap a generator function. Here the coroutine of `ours` returns and keeps a `Response`."""

    def guarded(*args: Any, **kwargs: Any) -> Iterator[Any]:
        kept: list[Any] = []
        try:
            if work := ours(True, kept, *args, **kwargs):
                response = run(work)
                while run(response.has_chunk()):
                    yield response.pending.popleft()
                return
        except GeneratorExit as closed:
            with suppress(Exception):
                response.end(closed)
            with suppress(AttributeError):
                response.stream.close()
            raise
        except Exception as error:
            if FOR_CALLER in vars(error):
                raise
            _on_fault(error)
        yield from kept[-1].pending if kept else ()
        yield from kept[-1].stream if kept else original(*args, **kwargs)

    return guarded


def guard_async_stream(original: Function, ours: Ours) -> Function:
    """Wrap an async generator function, as `guard_stream` does."""

    async def guarded(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        kept: list[Any] = []
        try:
            if work := ours(False, kept, *args, **kwargs):
                response = await work
                while await response.has_chunk():
                    yield response.pending.popleft()
                return
        except GeneratorExit as closed:
            with suppress(Exception):
                response.end(closed)
            with suppress(AttributeError):
                await response.stream.aclose()
            raise
        except Exception as error:
            if FOR_CALLER in vars(error):
                raise
            _on_fault(error)
        for chunk in kept[-1].pending if kept else ():
            yield chunk
        async with aclosing(kept[-1].stream if kept else original(*args, **kwargs)) as rest:
            async for chunk in rest:
                yield chunk

    return guarded


def guard_listener(listener: Function) -> Function:
    """Wrap a function of ours whose result nobody needs, so that it never raises."""

    def guarded(*args: Any, **kwargs: Any) -> None:
        try:
            listener(*args, **kwargs)
        except Exception as error:
            _on_fault(error)

    return guarded


def guard_before(original: Function, ours: Function) -> Function:
    """Wrap `original`, so that `ours` answers first, unless it gives `None` or fails."""

    @wraps(original)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        try:
            if (answer := ours(*args, **kwargs)) is not None:
                return answer
        except Exception as error:
            _on_fault(error)
        return original(*args, **kwargs)

    return guarded


def or_else(default: Function) -> Callable[[F], F]:
    """Decorates a method of ours that LangChain calls. After a fault, `default` answers instead."""

    def decorate(ours: F) -> F:
        return cast(F, wraps(ours)(guard_before(default, ours)))

    return decorate


def guard_events(original: Function, listener: Function) -> Function:
    """Wrap a generator function, showing `listener` each event and the function's arguments."""

    def guarded(*args: Any) -> Iterator[Any]:
        for event in original(*args):
            try:
                listener(event, *args)
            except Exception as error:
                _on_fault(error)
            yield event

    return guarded


def guard_async_events(original: Callable[[], Any], listener: Function) -> Function:
    """Wrap an async generator function, showing `listener` each event."""

    async def guarded() -> AsyncIterator[Any]:
        async with aclosing(original()) as events:
            async for event in events:
                try:
                    listener(event)
                except Exception as error:
                    _on_fault(error)
                yield event

    return guarded
