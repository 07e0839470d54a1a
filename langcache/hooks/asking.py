"""Sends the requests that compaction asks for. They start no run, so nothing streams to a user."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from langchain_core.exceptions import IncompleteStreamError
from langchain_core.language_models import BaseChatModel
from langchain_core.language_models.chat_models import agenerate_from_stream, generate_from_stream
from langchain_core.messages import BaseMessage
from langchain_core.outputs import ChatResult

from langcache.compaction.summary import Ask, Steps
from langcache.engine.requests import Intent, Unsent
from langcache.hooks.handler import Handler
from langcache.hooks.seam import reaches
from langcache.hooks.tickets import Ticket, issued, setting
from langcache.ledger.records import Call

T = TypeVar("T")
INSIDE: ContextVar[bool] = ContextVar("langcache_inside_compaction", default=False)
"""The messages have been compacted, so a model that this one delegates to must not do it again."""


@dataclass
class Asker:
    handler: Handler
    """One that does not compact."""
    metadata: Mapping[str, Any]
    streams: BaseChatModel | None = None
    """A model that is being streamed. An SDK may refuse to send it a long request otherwise."""
    calls: list[Call] = field(default_factory=list)
    """The ledger's records of the replies that it got."""

    def run(self, steps: Steps[T]) -> T:
        try:
            ask = next(steps)
            while True:
                try:
                    reply = self._send(ask)
                except Exception as error:
                    ask = steps.throw(error)
                else:
                    ask = steps.send(reply)
        except StopIteration as done:
            result: T = done.value
            return result

    async def arun(self, steps: Steps[T]) -> T:
        try:
            ask = next(steps)
            while True:
                try:
                    reply = await self._asend(ask)
                except Exception as error:
                    ask = steps.throw(error)
                else:
                    ask = steps.send(reply)
        except StopIteration as done:
            result: T = done.value
            return result

    @contextmanager
    def ticket(self, messages: list[BaseMessage], intent: Intent) -> Iterator[Ticket | None]:
        if self.handler.engine.settings.mode == "off":
            yield None
        else:
            with issued(self.handler, messages, self.metadata, intent) as ticket:
                yield ticket

    def _send(self, ask: Ask) -> BaseMessage | None:
        model, messages, arguments, intent = ask
        if intent.only_quote and not self._quotes(model):
            return None
        if model.rate_limiter and not intent.only_quote:
            model.rate_limiter.acquire()
        with suppress(Unsent), setting(INSIDE, True), self.ticket(messages, intent) as ticket:
            if self._streams(model):
                result = generate_from_stream(model._stream(messages, **arguments))
            else:
                result = model._generate(messages, **arguments)
            return self._reply(ask, ticket, result)
        return None

    async def _asend(self, ask: Ask) -> BaseMessage | None:
        model, messages, arguments, intent = ask
        if intent.only_quote and not self._quotes(model):
            return None
        if model.rate_limiter and not intent.only_quote:
            await model.rate_limiter.aacquire()
        with suppress(Unsent), setting(INSIDE, True), self.ticket(messages, intent) as ticket:
            if self._streams(model):
                result = await agenerate_from_stream(model._astream(messages, **arguments))
            else:
                result = await model._agenerate(messages, **arguments)
            return self._reply(ask, ticket, result)
        return None

    def _quotes(self, model: BaseChatModel) -> bool:
        """Otherwise the request would be sent."""
        return reaches(model) and self.handler.engine.settings.mode != "off"

    def _streams(self, model: BaseChatModel) -> bool:
        return model is self.streams or model._should_stream(async_api=False)

    def _reply(self, ask: Ask, ticket: Ticket | None, result: ChatResult) -> BaseMessage:
        generation = result.generations[0]
        reply = generation.message
        if ticket and not ticket.accounted_for:
            ticket.model_class = type(ask.model).__name__
            ticket.metadata = {**ticket.metadata, **ask.model._get_ls_params()}
            self.handler.book_unreached(ticket, reply)
        self.calls += ask.intent.calls
        if ask.intent.calls and ask.intent.calls[-1].error:
            raise IncompleteStreamError("The summary's stream ended early.")
        found = (result.llm_output or {}) | (generation.generation_info or {})
        return reply.model_copy(update={"response_metadata": found | reply.response_metadata})
