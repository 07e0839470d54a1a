"""The model call that is running in this context, and the one patch that SDKs get for it."""

import inspect
from collections.abc import Callable, Coroutine
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, NamedTuple

from msgspec import Struct

from langcache.engine.engine import Engine
from langcache.engine.io import IO
from langcache.engine.requests import SdkRequest
from langcache.engine.sender import Sender
from langcache.engine.stages import for_caller
from langcache.hooks import sdk_patches
from langcache.hooks.guard import Function, guard_async_call, guard_call, guard_listener
from langcache.planning.context import CallContext
from langcache.providers.base import Json
from langcache.providers.model_classes import ModelClass, model_class_of


class ActiveCall(Struct, eq=False):
    """A call of a model's method, for the patch inside its SDK to find."""

    engine: Engine
    context: CallContext
    model: Any
    messages: Any
    sender: Sender | None = None
    """That of its latest request."""
    listening: bool = False
    """Whether the SDK's patch is to take the next request."""

    def reach(self, model: Any) -> ModelClass | None:
        """Take `model` for the one that sends, if its SDK can be patched."""
        if (model_class := model_class_of(model.__class__)) is None:
            return None
        # Hosts of OpenAI's format may demand fields that another route's replies lack.
        conforms = self.context.in_fallback and model_class.sdk == "openai"
        if self.context.mode == "off" and not (conforms or self.engine.must_repair(self.messages)):
            return None
        if not sdk_patches.install(model_class.module, model_class.sdk):
            return None
        self.model, self.listening = model, True
        return model_class

    @property
    def timeout(self) -> float | None:
        """The timeout to impose: a model's own comes first."""
        names = ("default_request_timeout", "request_timeout", "timeout")
        if not self.context.timeout or any(getattr(self.model, name, None) for name in names):
            return None
        return self.context.timeout


ACTIVE: ContextVar[ActiveCall | None] = ContextVar("langcache_active_call", default=None)

Send = Callable[..., Coroutine[Any, Any, Any]]


class PendingSend(NamedTuple):
    """A model's request at an SDK's send method."""

    request: SdkRequest
    transmit: Callable[[Send, IO, Json | None], Coroutine[Any, Any, Any]]
    """Given the method, it sends a body in the request's place, or with `None` the request."""
    recover: Callable[[Exception], Any] | None = None
    """Where the method returns an error's response instead of raising: that response, or `None`."""


def patch_send(
    owner: type, name: str, read: Callable[..., PendingSend | None], like: type | None = None
) -> None:
    """Patch a send method. `read` gets the active call and the method's arguments.

    Someone's wrapper may hide that a method is async. The same method of `like` shows it.
    """
    original = getattr(owner, name)
    is_async = inspect.iscoroutinefunction(inspect.unwrap(getattr(like or owner, name)))
    guarded = guard_async_call if is_async else guard_call
    patched = wraps(original)(guarded(original, partial(_intercept, original, read)))
    vars(patched)["langcache_patch"] = True
    setattr(owner, name, patched)


def expected(owner: object, name: str, *parameters: str) -> Any:
    """Get an SDK's private function. AttributeError if it has moved or takes other arguments."""
    function = getattr(owner, name)
    found = [p for p in inspect.signature(function).parameters if p != "self"]
    if found != list(parameters):
        raise AttributeError(f"{name} now takes {found}")
    return function


@guard_listener
def feed(event: object) -> None:
    """Show a response's body, or one event of its stream, to the active call."""
    if (active := ACTIVE.get()) and active.sender:
        active.sender.feed(event)


async def call_sdk(
    original: Function, blocking: bool, kept: list[Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call the SDK's own function. Its result goes to the guard, and its errors to the caller."""
    kept.clear()
    try:
        kept.append(original(*args, **kwargs) if blocking else await original(*args, **kwargs))
    except Exception as error:
        for_caller(error)
        raise
    return kept[-1]


def _intercept(
    original: Function,
    read: Callable[..., PendingSend | None],
    blocking: bool,
    kept: list[Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Coroutine[Any, Any, Any] | None:
    active = ACTIVE.get()
    if active and active.listening and (exchange := read(active, *args, **kwargs)):
        io = active.engine.blocking if blocking else active.engine.asynchronous
        return _exchange(active, exchange, original, io, kept)
    return None


async def _exchange(
    active: ActiveCall, exchange: PendingSend, original: Function, io: IO, kept: list[Any]
) -> Any:
    send = partial(call_sdk, original, io.blocking, kept)
    if active.sender:  # a model class may send more than once
        active.sender.finish(None)
    active.sender = Sender(
        active.engine, active.context, active.model, active.messages, exchange.request, io
    )
    active.listening = False  # the method may be patched on a base class too
    try:
        return await active.sender.send(partial(exchange.transmit, send, io))
    except Exception as error:
        if exchange.recover and (response := exchange.recover(error)) is not None:
            return response
        raise
    finally:
        active.listening = True
