"""Repeats attempts as a journey says. A stream is past repeating once its first chunk is out."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from langchain_core.outputs import ChatGenerationChunk, ChatResult
from tenacity import AsyncRetrying, Retrying, retry_if_exception

from langcache.fallback.attempt import AsyncChunks, Attempt, Chunks
from langcache.fallback.journey import Journey

T = TypeVar("T")


def generate(journey: Journey) -> ChatResult:
    return _repeat(journey, lambda: Attempt(journey, streamed=False, asynchronous=False).generate())


async def agenerate(journey: Journey) -> ChatResult:
    async def attempt() -> ChatResult:
        return await Attempt(journey, streamed=False, asynchronous=True).agenerate()

    return await _arepeat(journey, attempt)


def open_stream(journey: Journey) -> tuple[ChatGenerationChunk, Chunks]:
    def attempt() -> tuple[ChatGenerationChunk, Chunks]:
        chunks = Attempt(journey, streamed=True, asynchronous=False).stream()
        return next(chunks), chunks

    return _repeat(journey, attempt)


async def aopen_stream(journey: Journey) -> tuple[ChatGenerationChunk, AsyncChunks]:
    async def attempt() -> tuple[ChatGenerationChunk, AsyncChunks]:
        chunks = Attempt(journey, streamed=True, asynchronous=True).astream()
        return await anext(chunks), chunks

    return await _arepeat(journey, attempt)


def _repeat(journey: Journey, attempt: Callable[[], T]) -> T:
    """The first attempt is made without tenacity, which a healthy call should not pay for."""
    clock = journey.router.engine.clock

    def sleep(seconds: float) -> None:
        if seconds:
            clock.sleep(seconds)

    try:
        sleep(journey.step.pause)
        return attempt()
    except BaseException as error:
        if not journey.goes_on(error):
            raise
    sleep(journey.step.pause)
    return Retrying(sleep=sleep, **_as_told(journey))(attempt)


async def _arepeat(journey: Journey, attempt: Callable[[], Awaitable[T]]) -> T:
    clock = journey.router.engine.clock

    async def sleep(seconds: float) -> None:
        if seconds:
            await clock.asleep(seconds)

    try:
        await sleep(journey.step.pause)
        return await attempt()
    except BaseException as error:
        if not journey.goes_on(error):
            raise
    await sleep(journey.step.pause)
    answer: T = await AsyncRetrying(sleep=sleep, **_as_told(journey))(attempt)
    return answer


def _as_told(journey: Journey) -> dict[str, Any]:
    return {"retry": retry_if_exception(journey.goes_on), "wait": lambda _: journey.step.pause}
