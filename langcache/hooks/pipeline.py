"""Runs a call through its stages and then its model. It is the one way to call a model."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from langchain_core.language_models import BaseChatModel
from langchain_core.messages.ai import UsageMetadata, add_usage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk
from langchain_core.runnables import RunnableBinding

from langcache.engine.engine import Engine
from langcache.engine.io import IO
from langcache.engine.preparation import quote_request
from langcache.engine.stages import ModelCall, Response, Stage, for_caller, has_tokens
from langcache.hooks import sdk_patches
from langcache.hooks.runs import BaseHandler
from langcache.hooks.sdk_patches.active import ACTIVE, ActiveCall
from langcache.ledger.booking import new_call, reported_usage
from langcache.ledger.records import Call
from langcache.planning.context import CallContext, CallKind, Quote
from langcache.providers.base import CannotWarmError, without
from langcache.providers.model_classes import Integration, integration_of
from langcache.providers.signed_thinking import withhold_thinking
from langcache.providers.strip_markers import strip_arguments, strip_messages
from langcache.repair.history import fitted

METHODS = {
    (True, False): "_generate",
    (False, False): "_agenerate",
    (True, True): "_stream",
    (False, True): "_astream",
}
"""By whether the caller blocks, and whether it streams."""


class Intercepted(NamedTuple):
    """The application's own call of a model's method."""

    model: BaseChatModel
    kind: CallKind
    streams: bool
    method: Callable[..., Any]
    """The one that was patched, with the model and the run's manager bound."""
    kept: list[Any]
    """For the guard: the answer, as soon as there is one."""


class Pipeline(NamedTuple):
    """The stages that remain, down to the model."""

    engine: Engine
    stages: tuple[Stage, ...]
    io: IO
    intercepted: Intercepted | None = None

    async def send(self, call: ModelCall) -> Response:
        if stages := self.stages or own_stages(call.model):
            return await stages[0].send(call, self._replace(stages=stages[1:]))
        return await _Invocation(self, fitted(call, self.engine.settings)).start()

    async def quote(self, call: ModelCall) -> Quote | None:
        if stages := self.stages or own_stages(call.model):
            return await stages[0].quote(call, self._replace(stages=stages[1:]))
        integration = integration_of(type(call.model))
        if integration is None or call.context.mode == "off":
            return None
        call = fitted(call, self.engine.settings)
        messages, arguments = as_accepted(call.context, integration, call.messages, call.arguments)
        try:
            request = sdk_patches.build_request(integration, call.model, messages, arguments)
            if request is None:
                return None
            return await quote_request(self.engine, request, call, self.io)
        except CannotWarmError:
            raise
        except Exception:  # what is wrong with the call will show if it is ever sent
            return None

    def blocking(self) -> "Pipeline":
        return Pipeline(self.engine, self.stages, self.engine.blocking)


def own_handler(model: BaseChatModel) -> BaseHandler | None:
    """That of a model which is itself made of stages, as a fallback is."""
    return vars(model).get("langcache_handler")


def own_stages(model: BaseChatModel) -> tuple[Stage, ...]:
    return handler.stages if (handler := own_handler(model)) else ()


def unbound(runnable: object) -> tuple[BaseChatModel, dict[str, Any]] | None:
    """The chat model behind what `bind` or `bind_tools` returned, and the arguments bound to it."""
    if isinstance(runnable, BaseChatModel):
        return runnable, {}
    if isinstance(runnable, RunnableBinding) and (found := unbound(runnable.bound)):
        arguments = {**found[1], **runnable.kwargs}
        arguments.pop("ls_structured_output_format", None)
        return found[0], arguments
    return None


def as_accepted(
    context: CallContext,
    integration: Integration,
    messages: Any,
    arguments: Mapping[str, Any],
) -> tuple[Any, Mapping[str, Any]]:
    """Without other providers' markers and arguments, which this integration would choke on."""
    if context.mode != "optimize":
        return messages, arguments
    if not integration.takes_stream_flag:
        arguments = without(dict(arguments), "stream")
    accepted = integration.native | integration.carried
    return strip_messages(messages, accepted), strip_arguments(arguments, accepted)


def book_unreached(
    engine: Engine,
    context: CallContext,
    call: Call,
    counts: Mapping[str, Any] | None,
    model_class: str,
) -> None:
    """Book a call whose request never passed through our hands, by LangChain's own counts."""
    if call.error is None:
        engine.notices.warn(
            model_class,
            "langcache cannot reach the requests of %s: it is not a supported class, or a private "
            "method has moved. Its calls go out unchanged, and are priced where they report usage.",
            model_class,
        )
    call.duration_s = engine.clock.now() - call.at
    if counts:
        engine.ledger.price(call, reported_usage(counts))
    engine.ledger.add(call, context.origin.observers)


class _Invocation:
    """The last stage: one call of a model's own method, with the SDK's patches active."""

    def __init__(self, pipeline: Pipeline, call: ModelCall) -> None:
        self._engine, self._io, self._call = pipeline.engine, pipeline.io, call
        self._intercepted = pipeline.intercepted
        self.active = ActiveCall(pipeline.engine, call.context, call.model, call.messages)
        self._response = Response()
        self._usage: UsageMetadata | None = None
        self._began = self._io.clock.now()

    async def start(self) -> Response:
        call, io, response, active = self._call, self._io, self._response, self.active
        model, messages, arguments = call.model, call.messages, call.arguments
        own = self._intercepted
        if own and not (call.context.kind == own.kind and model is own.model):
            own = None
        if own and call.streams == own.streams:
            method, streams = own.method, own.streams
        else:
            options = {**arguments, "stream": True} if call.streams else arguments
            streams = model._should_stream(async_api=not io.blocking, **options)
            if not streams and getattr(model, "streaming", False):  # it would ask for one anyway
                model = model.model_copy(update={"streaming": False})
            method = getattr(model, METHODS[io.blocking, streams])
            arguments = {name: value for name, value in arguments.items() if name != "stream"}
        if not own and model.rate_limiter:  # for its own call, LangChain has seen to that
            await io.call(model.rate_limiter.acquire, model.rate_limiter.aacquire)
        if integration := active.reach(model):
            messages, arguments = as_accepted(call.context, integration, messages, arguments)
        response.on_end(self._end)
        keep = self._keeper(streams)
        if streams:
            response.stream, response.pull = method(messages, **arguments), self._pull
            keep(response)
            await response.read()
        else:
            try:
                response.result = await self._step(partial(method, messages, **arguments))
            except BaseException as error:
                response.end(error)
                raise
            keep(response.result)
            for generation in response.result.generations[:1]:
                self._count(generation)
            response.end(None)
        if (sender := active.sender) and (plan := sender.outgoing.plan):
            response.quote = plan.quote
            if sender.outgoing.withholds_thinking:
                response.on_output(withhold_thinking)
            if records := sender.records():
                response.stamp(records)
        return response

    def _keeper(self, streams: bool) -> Callable[[object], None]:
        """What hands the answer to the guard. It is no function of ours, so it cannot fail."""
        own = self._intercepted
        is_wanted = own and own.streams == streams and own.kind == self._call.context.kind
        return (own.kept if own and is_wanted else []).append

    async def _step(self, step: Callable[[], Any]) -> Any:
        """Run the model's own code. Its errors are the caller's."""
        token = ACTIVE.set(self.active)
        try:
            return step() if self._io.blocking else await step()
        except Exception as error:
            if self._intercepted:  # an attempt that failed is no answer
                self._intercepted.kept.clear()
            if (sender := self.active.sender) and sender.note:
                error.add_note(sender.note)
            for_caller(error)
            raise
        finally:
            ACTIVE.reset(token)

    async def _pull(self) -> ChatGenerationChunk | None:
        response, active = self._response, self.active
        step = partial(next if self._io.blocking else anext, response.stream, None)
        while (chunk := await self._step(step)) is not None:
            response.pending.append(chunk)
            self._count(chunk)
            if active.sender is None or active.sender.shows_chunk(has_tokens(chunk)):
                break
            response.pending.pop()
        received: ChatGenerationChunk | None = chunk
        return received

    def _count(self, generation: ChatGeneration) -> None:
        usage = self.active.sender is None and getattr(generation.message, "usage_metadata", None)
        if usage:
            self._usage = add_usage(self._usage, usage)

    def _end(self, error: BaseException | None) -> None:
        call, response, sender = self._call, self._response, self.active.sender
        if sender:
            sender.finish(error)
            response.calls, response.after = sender.calls, sender.after
        elif call.context.mode != "off" and (error is None or call.context.in_fallback):
            params: Mapping[str, Any] = {}
            with suppress(Exception):
                params = call.model._get_ls_params(**call.arguments)
            name = type(call.model).__name__
            provider = params.get("ls_provider") or "unknown"
            record = new_call(
                call.context, provider, params.get("ls_model_name") or name, self._began
            )
            record.error = None if isinstance(error, GeneratorExit | None) else type(error).__name__
            book_unreached(self._engine, call.context, record, self._usage, name)
            response.calls = [record]
