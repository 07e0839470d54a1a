"""One invocation of a chat model: the blocking and the async way through each of its requests."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from langcache.engine.attempt import Attempt
from langcache.engine.engine import Engine
from langcache.engine.requests import Intent, Origin, Request, Unsent
from langcache.providers.base import Json

T = TypeVar("T")


class Flight:
    """No method raises but for the provider's own error: a fault of ours is logged once."""

    def __init__(self, engine: Engine, origin: Origin, intent: Intent, model: Any) -> None:
        self.engine, self.origin, self.intent, self.model = engine, origin, intent, model
        self.attempt: Attempt | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(error)

    def send(self, request: Request, transmit: Callable[[Json | None], T]) -> T:
        """`transmit` sends a body, or with `None` the original request."""
        if (attempt := self._begin(request)) is None:
            return transmit(None)
        try:
            if self.engine.store.shared:
                attempt.pulled(self.engine.store.pull(*attempt.rehearse()))
            attempt.prepare()
            if attempt.turn.awaits:
                attempt.waited(attempt.turn.wait())
        except Exception as error:
            attempt.give_up(error)
        while True:
            try:
                return transmit(attempt.depart())
            except Exception as error:
                if not attempt.retries_after(error):
                    self.close(error)
                    raise

    async def asend(self, request: Request, transmit: Callable[[Json | None], Awaitable[T]]) -> T:
        if (attempt := self._begin(request)) is None:
            return await transmit(None)
        try:
            await attempt.read_in_slices()
            if self.engine.store.shared:
                attempt.pulled(await self.engine.store.apull(*attempt.rehearse()))
            attempt.prepare()
            if attempt.turn.awaits:
                attempt.waited(await attempt.turn.await_())
        except Exception as error:
            attempt.give_up(error)
        while True:
            try:
                return await transmit(attempt.depart())
            except Exception as error:
                if not attempt.retries_after(error):
                    self.close(error)
                    raise

    def feed(self, event: object) -> None:
        """Take the response's body, or one event of its stream."""
        if self.attempt and isinstance(event, dict):
            try:
                self.attempt.feed(event)
            except Exception as error:
                self.engine.notices.fault("reading a response", error)

    def close(self, error: BaseException | None = None) -> None:
        if self.attempt:
            try:
                self.attempt.finish(error)
            except Exception as fault:
                self.engine.notices.fault("accounting for a call", fault)

    def _begin(self, request: Request) -> Attempt | None:
        self.close()  # an integration may send more than once
        try:
            self.attempt = Attempt(self.engine, self.origin, self.intent, self.model, request)
        except Exception as error:
            self.attempt = None
            self.engine.notices.fault("reading a request", error)
            if self.intent.is_ours:
                raise Unsent from None
        return self.attempt
