"""Shims that compact, outside all others, on every chat model class. Inert without a ticket."""

import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, closing, contextmanager
from functools import partial
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessageChunk, BaseMessage
from langchain_core.outputs import ChatGenerationChunk, ChatResult

from langcache.compaction import recall
from langcache.compaction.history import footprint, split
from langcache.compaction.summary import Steps, overflowed
from langcache.compaction.turn import Turn
from langcache.engine.requests import Offer
from langcache.hooks import seam
from langcache.hooks.asking import INSIDE, Asker
from langcache.hooks.seam import Messages, Method
from langcache.hooks.stepping import astepped, stepped
from langcache.hooks.tickets import Ticket, claim, inherited, peek, setting
from langcache.hooks.wires import FLIGHT
from langcache.ledger.records import Call
from langcache.providers.base import without

_installing = threading.Lock()


def install() -> None:
    seam.install()  # first, so that its shims end up inside these
    with _installing:
        for cls in seam.model_classes():
            seam.patch(cls, _SHIMS, "langcache_layer")


class Passage:
    """One call on its way through compaction."""

    def __init__(self, ticket: Ticket, turn: Turn, streams: bool) -> None:
        self._ticket, self._turn, self._engine = ticket, turn, turn.engine
        self.asker = Asker(ticket.handler.plain, ticket.metadata, turn.model if streams else None)
        self.shown = False
        """Part of the answer has reached the caller, so there can be no second try."""
        self._held: ChatGenerationChunk | None = None
        self._tokens = 0

    def prepare(self) -> Steps[None]:
        try:
            yield from self._turn.prepare()
        except Exception as error:
            self._engine.notices.fault("compacting", error)

    def recover(self, error: Exception) -> Steps[None]:
        if self.shown or self._ticket.intent.kind != "call" or not overflowed(error):
            raise error
        self._held = None
        return self._turn.recover(error)

    @contextmanager
    def sending(self) -> Iterator[list[BaseMessage]]:
        view = self._turn.view()
        with self.asker.ticket(view, self._ticket.intent) as inner:
            yield view
        self._ticket.taken_over = inner is None or inner.taken_over

    def stamped(self, result: ChatResult) -> ChatResult:
        self._count(result.generations[0].message)
        stamp = self._conclude()
        for generation in result.generations:
            generation.message = _stamped(generation.message, stamp)
        return result

    def passing(self, chunk: ChatGenerationChunk) -> list[ChatGenerationChunk]:
        """What may go to the caller now. A chunk that may be the last waits to carry the stamp."""
        message = chunk.message
        self._count(message)
        has_tokens = message.content or getattr(message, "tool_call_chunks", None)
        waits = not has_tokens or getattr(message, "chunk_position", None) == "last"
        ready = [each for each in (self._held, None if waits else chunk) if each is not None]
        self._held, self.shown = chunk if waits else None, self.shown or bool(ready)
        return ready

    def ending(self) -> list[ChatGenerationChunk]:
        stamp, last = self._conclude(), self._held
        if last is None and stamp and self.shown:
            last = ChatGenerationChunk(message=AIMessageChunk(content="", chunk_position="last"))
        if last is None:
            return []
        last.message = _stamped(last.message, stamp)
        return [last]

    def _count(self, message: BaseMessage) -> None:
        if usage := getattr(message, "usage_metadata", None):
            self._tokens += usage["input_tokens"]

    def _conclude(self) -> dict[str, Any]:
        stamp = {}
        try:
            stamp = self._turn.conclude(self._tokens)
            if self._engine.keep_alive:
                self._offer_summary()
        except Exception as error:
            self._engine.notices.fault("recording a compaction", error)
        return stamp

    def _offer_summary(self) -> None:
        turn, calls = self._turn, self._turn.intent.calls
        if calls and calls[-1].conversation and (costs := turn.pause_costs()):
            assert self._engine.keep_alive
            size = footprint(turn.messages)
            offer = Offer(costs, size, partial(_summarize_in_pause, self.asker, turn))
            self._engine.keep_alive.offer(bytes.fromhex(calls[-1].conversation), offer)


def _summarize_in_pause(asker: Asker, turn: Turn, avoided_usd: float) -> list[Call]:
    background = Asker(asker.handler, asker.metadata, asker.streams)
    try:
        background.run(turn.compact_in_pause(avoided_usd))
    except Exception as error:
        turn.report_failed_summary(error)
    return background.calls


def _stamped(message: Any, stamp: dict[str, Any]) -> Any:
    return message.model_copy(update={"response_metadata": message.response_metadata | stamp})


def _passage(
    model: BaseChatModel, messages: Messages, kwargs: dict[str, Any], streams: bool = False
) -> Passage | None:
    if INSIDE.get() or FLIGHT.get():
        return None
    ticket = peek(messages) or inherited(messages)
    if ticket is None or not ticket.is_conversation:
        return None
    handler, metadata = ticket.handler, ticket.metadata
    arguments = without(kwargs, "stop", "run_manager", "stream")
    try:
        if handler.plain.recalls and ticket.model_class and ticket.intent.kind == "call":
            sent = recall.Sent(model, *split(messages), arguments, metadata)
            recall.remember(handler.engine.texts, ticket.origin, sent)
        if (turn := handler.turn(ticket, model, messages, arguments)) is None:
            return None
    except Exception as error:
        handler.engine.notices.fault("compacting", error)
        return None
    claim(messages)
    return Passage(ticket, turn, streams)


def _generate(original: Method) -> Method:
    def generate(model: BaseChatModel, /, messages: Messages, *args: Any, **kwargs: Any) -> Any:
        if (passage := _passage(model, messages, kwargs)) is None:
            return original(model, messages, *args, **kwargs)
        steps = passage.prepare()
        while True:
            passage.asker.run(steps)
            try:
                with passage.sending() as view, setting(INSIDE, True):
                    result = original(model, view, *args, **kwargs)
                return passage.stamped(result)
            except Exception as error:
                steps = passage.recover(error)

    return generate


def _agenerate(original: Method) -> Method:
    async def agenerate(
        model: BaseChatModel, /, messages: Messages, *args: Any, **kwargs: Any
    ) -> Any:
        if (passage := _passage(model, messages, kwargs)) is None:
            return await original(model, messages, *args, **kwargs)
        steps = passage.prepare()
        while True:
            await passage.asker.arun(steps)
            try:
                with passage.sending() as view, setting(INSIDE, True):
                    result = await original(model, view, *args, **kwargs)
                return passage.stamped(result)
            except Exception as error:
                steps = passage.recover(error)

    return agenerate


def _stream(original: Method) -> Method:
    def stream(
        model: BaseChatModel, /, messages: Messages, *args: Any, **kwargs: Any
    ) -> Iterator[ChatGenerationChunk]:
        if (passage := _passage(model, messages, kwargs, streams=True)) is None:
            yield from original(model, messages, *args, **kwargs)
            return
        steps = passage.prepare()
        while True:
            passage.asker.run(steps)
            try:
                with passage.sending() as view:
                    chunks = stepped(INSIDE, True, original(model, view, *args, **kwargs))
                    with closing(chunks):
                        for chunk in chunks:
                            yield from passage.passing(chunk)
                break
            except Exception as error:
                steps = passage.recover(error)
        yield from passage.ending()

    return stream


def _astream(original: Method) -> Method:
    async def astream(
        model: BaseChatModel, /, messages: Messages, *args: Any, **kwargs: Any
    ) -> AsyncIterator[ChatGenerationChunk]:
        if (passage := _passage(model, messages, kwargs, streams=True)) is None:
            chunks = astepped(INSIDE, INSIDE.get(), original(model, messages, *args, **kwargs))
            async with aclosing(chunks):
                async for chunk in chunks:
                    yield chunk
            return
        steps = passage.prepare()
        while True:
            await passage.asker.arun(steps)
            try:
                with passage.sending() as view:
                    chunks = astepped(INSIDE, True, original(model, view, *args, **kwargs))
                    async with aclosing(chunks):
                        async for chunk in chunks:
                            for ready in passage.passing(chunk):
                                yield ready
                break
            except Exception as error:
                steps = passage.recover(error)
        for ready in passage.ending():
            yield ready

    return astream


_SHIMS = {
    "_generate": _generate,
    "_agenerate": _agenerate,
    "_stream": _stream,
    "_astream": _astream,
}
