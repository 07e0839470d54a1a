"""Shims on the chat model classes. Each is inert unless the call holds a ticket."""

import inspect
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import aclosing, closing
from functools import cache, wraps
from importlib import import_module
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.outputs import ChatGenerationChunk

from langcache.engine.flight import Flight
from langcache.hooks import foreign
from langcache.hooks.stepping import astepped, stepped
from langcache.hooks.tickets import Ticket, claim, inherited
from langcache.hooks.wires import FLIGHT, integration_of

Messages = list[BaseMessage]
Method = Callable[..., Any]

_installing = threading.Lock()


def install() -> None:
    """Patch each supported class that has been imported, once."""
    with _installing:
        for cls in model_classes():
            if (integration := integration_of(cls)) and _install_wire(*integration[:2]):
                patch(cls, _SHIMS, "langcache_shim")


def patch(cls: type, shims: Mapping[str, Callable[[Method], Method]], label: str) -> None:
    """Wrap the class's own methods once each, unless they no longer take the messages first."""
    for name, shim in shims.items():
        method = vars(cls).get(name)
        if inspect.isfunction(method) and not hasattr(method, label):
            first = [*inspect.signature(method).parameters.values()][1:2]
            if any(each.name == "messages" or each.kind == each.VAR_POSITIONAL for each in first):
                setattr(cls, name, wraps(method)(shim(method)))
                setattr(getattr(cls, name), label, True)


def model_classes() -> list[type]:
    classes: list[type] = [*BaseChatModel.__subclasses__()]
    for cls in classes:
        classes += cls.__subclasses__()
    return classes


@cache
def _install_wire(wire: str, sdk: str) -> bool:
    try:
        import_module(f"langcache.hooks.wires.{wire}").install(sdk)
    except (ImportError, AttributeError):  # it has moved; the handler reports each such model
        return False
    return True


def reaches(model: BaseChatModel) -> bool:
    """Whether this model's requests pass through our hands, so that we can hold one back."""
    if integration := integration_of(type(model)):
        return _install_wire(integration.wire, integration.sdk)
    return model._llm_type == "langcache-fallback"


def _ticket_for(messages: Sequence[BaseMessage]) -> Ticket | None:
    if (flight := FLIGHT.get()) and flight.attempt is None:
        return None  # a call of `super()`, or of a model that this one delegates to
    ticket = claim(messages) or (None if flight else inherited(messages))
    return ticket if ticket and ticket.handler.engine.settings.mode != "off" else None


def _take_off(
    ticket: Ticket, model: BaseChatModel, messages: Messages, kwargs: dict[str, Any]
) -> tuple[Flight, Messages, dict[str, Any]]:
    engine, integration = ticket.handler.engine, integration_of(type(model))
    if engine.optimizes and integration:
        try:
            messages = foreign.clean_messages(messages, integration.markers)
            kwargs = foreign.clean_arguments(kwargs, integration.sdk)
        except Exception as error:
            engine.notices.fault("removing other providers' markers", error)
    ticket.flight = Flight(engine, ticket.origin, ticket.intent, model)
    return ticket.flight, messages, kwargs


def _generate(original: Method) -> Method:
    def generate(model: BaseChatModel, /, messages: Messages, *args: Any, **kwargs: Any) -> Any:
        if (ticket := _ticket_for(messages)) is None:
            return original(model, messages, *args, **kwargs)
        flight, messages, kwargs = _take_off(ticket, model, messages, kwargs)
        token = FLIGHT.set(flight)
        try:
            with flight:
                return original(model, messages, *args, **kwargs)
        finally:
            FLIGHT.reset(token)

    return generate


def _agenerate(original: Method) -> Method:
    async def agenerate(
        model: BaseChatModel, /, messages: Messages, *args: Any, **kwargs: Any
    ) -> Any:
        if (ticket := _ticket_for(messages)) is None:
            return await original(model, messages, *args, **kwargs)
        flight, messages, kwargs = _take_off(ticket, model, messages, kwargs)
        token = FLIGHT.set(flight)
        try:
            with flight:
                return await original(model, messages, *args, **kwargs)
        finally:
            FLIGHT.reset(token)

    return agenerate


def _stream(original: Method) -> Method:
    def stream(
        model: BaseChatModel, /, messages: Messages, *args: Any, **kwargs: Any
    ) -> Iterator[ChatGenerationChunk]:
        if (ticket := _ticket_for(messages)) is None:
            yield from original(model, messages, *args, **kwargs)
            return
        flight, messages, kwargs = _take_off(ticket, model, messages, kwargs)
        chunks = stepped(FLIGHT, flight, original(model, messages, *args, **kwargs))
        with flight, closing(chunks):
            for chunk in chunks:
                if _passes(flight, chunk):
                    yield chunk

    return stream


def _astream(original: Method) -> Method:
    async def astream(
        model: BaseChatModel, /, messages: Messages, *args: Any, **kwargs: Any
    ) -> AsyncIterator[ChatGenerationChunk]:
        if (ticket := _ticket_for(messages)) is None:
            async with aclosing(original(model, messages, *args, **kwargs)) as chunks:
                async for chunk in chunks:
                    yield chunk
            return
        flight, messages, kwargs = _take_off(ticket, model, messages, kwargs)
        with flight:
            steps = astepped(FLIGHT, flight, original(model, messages, *args, **kwargs))
            async with aclosing(steps):
                async for chunk in steps:
                    if _passes(flight, chunk):
                        yield chunk

    return astream


def _passes(flight: Flight, chunk: ChatGenerationChunk) -> bool:
    message = chunk.message
    has_tokens = bool(message.content or getattr(message, "tool_call_chunks", None))
    return flight.attempt is None or flight.attempt.shows_chunk(has_tokens)


_SHIMS = {
    "_generate": _generate,
    "_agenerate": _agenerate,
    "_stream": _stream,
    "_astream": _astream,
}
