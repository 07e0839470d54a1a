"""Structured output, asked for and parsed in each route's own way."""

from collections.abc import AsyncIterator, Iterator, Sequence
from functools import cache
from itertools import chain
from typing import Any

from langchain_core.messages import BaseMessage
from langchain_core.runnables import Runnable, RunnableConfig, RunnableSequence

from langcache.fallback.routes import FallbackRoute
from langcache.providers.base import Json
from langcache.records.stamps import ROUTE


class RouteParser(Runnable[BaseMessage, Any]):
    """Hands a reply to the parser of the route that wrote it."""

    def __init__(self, routes: Sequence[FallbackRoute], schema: Any, options: Json) -> None:
        self._routes, self._schema, self._options = routes, schema, options
        self.split = cache(self._split)

    def invoke(self, input: BaseMessage, config: RunnableConfig | None = None, **_: Any) -> Any:
        return self._parser(input).invoke(input, config)

    async def ainvoke(
        self, input: BaseMessage, config: RunnableConfig | None = None, **_: Any
    ) -> Any:
        return await self._parser(input).ainvoke(input, config)

    def transform(
        self, input: Iterator[BaseMessage], config: RunnableConfig | None = None, **_: Any
    ) -> Iterator[Any]:
        first = next(input)
        yield from self._parser(first).transform(chain([first], input), config)

    async def atransform(
        self, input: AsyncIterator[BaseMessage], config: RunnableConfig | None = None, **_: Any
    ) -> AsyncIterator[Any]:
        first = await anext(input)

        async def chunks() -> AsyncIterator[BaseMessage]:
            yield first
            async for chunk in input:
                yield chunk

        async for parsed in self._parser(first).atransform(chunks(), config):
            yield parsed

    def _parser(self, reply: BaseMessage) -> Runnable[Any, Any]:
        name = reply.response_metadata.get(ROUTE)
        return self.split(next((r for r in self._routes if r.name == name), self._routes[0]))[1]

    def _split(self, route: FallbackRoute) -> tuple[Runnable[Any, Any], Runnable[Any, Any]]:
        """The route's bound model, and what follows it."""
        whole = route.model.with_structured_output(self._schema, **self._options)
        if not isinstance(whole, RunnableSequence):
            raise TypeError(f"The structured output of {route.name} is not a model and a parser.")
        model, *rest = whole.steps
        return model, RunnableSequence(*rest) if len(rest) > 1 else rest[0]
