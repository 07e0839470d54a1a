"""Runs a call through its stages and then its model. It is the one way to call a model."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from langchain_core.language_models import BaseChatModel
from langchain_core.messages.ai import UsageMetadata, add_usage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk
from langchain_core.runnables import RunnableBinding
from msgspec.structs import replace

from langcache.engine.engine import Engine
from langcache.engine.io import IO
from langcache.engine.preparation import quote_request
from langcache.engine.spending import Estimate, Hold
from langcache.engine.stages import ModelCall, Response, Stage, for_caller, has_tokens
from langcache.hooks import sdk_patches
from langcache.hooks.sdk_patches.active import ACTIVE, ActiveCall
from langcache.ledger.booking import new_call, reported_usage
from langcache.ledger.records import Call
from langcache.planning.context import CallContext, CallKind, Quote
from langcache.providers.base import CannotWarmError, without
from langcache.providers.message_tokens import total
from langcache.providers.model_classes import ModelClass, model_class_of
from langcache.providers.output_limits import limit_of
from langcache.providers.refusals import refusal_of
from langcache.providers.signed_thinking import withhold_thinking
from langcache.providers.stock_markers import with_stock_markers
from langcache.providers.strip_markers import strip_arguments, strip_messages
from langcache.repair.history import fitted

METHODS = {
    (True, False): "_generate",
    (False, False): "_agenerate",
    (True, True): "_stream",
    (False, True): "_astream",
}
"""By whether the caller blocks, and whether it streams."""
OWN_HANDLER = "langcache_handler"
"""The field in which a model that is made of stages holds their handler."""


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
        """Pass a call to the next stage, or after the last one to its model."""
        if stages := self.stages or own_stages(call.model):
            return await stages[0].send(call, self._replace(stages=stages[1:]))
        call = fitted(call, self.engine.settings)
        if call.context.origin.held_out and (marked := _as_stock(call)):
            try:
                return await _Invocation(self, marked).start()
            except Exception as error:  # the markers must not fail a call that would succeed
                refusal = refusal_of(error)
                if refusal is None or refusal.overflow or refusal.reasoning:
                    raise
        return await _Invocation(self, call).start()

    async def quote(self, call: ModelCall) -> Quote | None:
        """Price a call without sending it. `None` if its request cannot be built."""
        if stages := self.stages or own_stages(call.model):
            return await stages[0].quote(call, self._replace(stages=stages[1:]))
        model_class = model_class_of(type(call.model))
        if model_class is None or call.context.mode == "off":
            return None
        call = fitted(call, self.engine.settings)
        call = (call.context.origin.held_out and _as_stock(call)) or call
        messages, arguments = as_accepted(call.context, model_class, call.messages, call.arguments)
        try:
            request = sdk_patches.build_request(model_class, call.model, messages, arguments)
            if request is None:
                return None
            return await quote_request(self.engine, request, call, self.io)
        except CannotWarmError:
            raise
        except Exception:  # what is wrong with the call will show if it is ever sent
            return None

    def blocking(self) -> "Pipeline":
        """Copy the pipeline, for use later from a background thread."""
        return Pipeline(self.engine, self.stages, self.engine.blocking)


def own_stages(model: BaseChatModel) -> tuple[Stage, ...]:
    """Find the stages that a model is itself made of, as a fallback is."""
    return handler.stages if (handler := vars(model).get(OWN_HANDLER)) else ()


def unbound(runnable: object) -> tuple[BaseChatModel, dict[str, Any]] | None:
    """Find the chat model behind the result of `bind` or `bind_tools`, and its bound arguments."""
    if isinstance(runnable, BaseChatModel):
        return runnable, {}
    if isinstance(runnable, RunnableBinding) and (found := unbound(runnable.bound)):
        arguments = {**found[1], **runnable.kwargs}
        arguments.pop("ls_structured_output_format", None)
        return found[0], arguments
    return None


def as_accepted(
    context: CallContext,
    model_class: ModelClass,
    messages: Any,
    arguments: Mapping[str, Any],
) -> tuple[Any, Mapping[str, Any]]:
    """Leave out other providers' markers and arguments, which this model class would choke on."""
    if context.mode != "optimize":
        return messages, arguments
    if not model_class.takes_stream_flag:
        arguments = without(arguments, "stream")
    accepted = model_class.native | model_class.carried
    return strip_messages(messages, accepted), strip_arguments(arguments, accepted)


def _as_stock(call: ModelCall) -> ModelCall | None:
    """A held-out call with stock's markers, if it needs them. No middleware marks a summary."""
    if call.context.kind != "call":
        return None
    marked = with_stock_markers(call.model, call.messages, call.arguments)
    return marked and replace(call, messages=marked[0], arguments=marked[1])


def book_unreached(
    engine: Engine,
    context: CallContext,
    call: Call,
    counts: Mapping[str, Any] | None,
    class_name: str,
) -> None:
    """Book a call whose request never passed through our hands, by LangChain's own counts."""
    if call.error is None:
        engine.notices.warn(
            class_name,
            "langcache cannot reach the requests of %s: it is not a supported class, or a private "
            "method has moved. Its calls go out unchanged, and are priced where they report usage.",
            class_name,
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
        self._kept = pipeline.intercepted.kept if pipeline.intercepted else []
        """The guard's answer. A failed attempt clears it before any function of ours can fail."""
        self._active = ActiveCall(pipeline.engine, call.context, call.model, call.messages)
        self._response = Response()
        self._usage: UsageMetadata | None = None
        """LangChain's own counts, for a call whose request we never see."""
        self._hold: Hold | None = None
        self._began = self._io.clock.now()

    async def start(self) -> Response:
        """Call the model, and return once its whole answer or its first chunk has come."""
        call, response, outer = self._call, self._response, self._intercepted
        is_callers = outer is not None and outer.kind == call.context.kind  # not, say, a summary
        method, streams = await self._bound_method(outer if is_callers else None)
        # The guard can only use an answer to the caller's call, in the form that was asked for.
        kept = self._kept if outer and is_callers and outer.streams == streams else []
        if call.context.origin.budgets:
            await self._hold_cost()
        response.on_end(self._end)
        if streams:
            response.stream, response.pull = method(), self._pull
            kept.append(response)
            await response.read()
        else:
            await self._generate(method, kept)
        if (sender := self._active.sender) and (plan := sender.outgoing.plan):
            response.quote = plan.quote
            if sender.outgoing.withholds_thinking:
                response.on_output(withhold_thinking)
            if records := sender.records():
                response.stamp(records)
        return response

    async def _bound_method(self, outer: Intercepted | None) -> tuple[Callable[[], Any], bool]:
        """Bind the call to the model's method that suits it. Also says whether that streams."""
        call, io = self._call, self._io
        model, messages, arguments = call.model, call.messages, call.arguments
        is_intercepted = outer is not None and model is outer.model
        if outer and is_intercepted and call.streams == outer.streams:
            method, streams = outer.method, outer.streams
        else:
            options = {**arguments, "stream": True} if call.streams else arguments
            streams = model._should_stream(async_api=not io.blocking, **options)
            if not streams and getattr(model, "streaming", False):  # it would ask for one anyway
                model = model.model_copy(update={"streaming": False})
            method = getattr(model, METHODS[io.blocking, streams])
            arguments = without(arguments, "stream")
        if model.rate_limiter and not is_intercepted:  # LangChain has waited for its own call
            await io.call(model.rate_limiter.acquire, model.rate_limiter.aacquire)
        if model_class := self._active.reach(model):
            messages, arguments = as_accepted(call.context, model_class, messages, arguments)
        return partial(method, messages, **arguments), streams

    async def _hold_cost(self) -> None:
        """Count a call against the budgets by its messages, unless a sender will by its request."""
        call = self._call
        provider, name = _names_of(call)
        if self._active.listening and sdk_patches.sees(call.model, name, call.messages):
            return
        tokens = total(call.messages)
        rates = self._engine.prices.rates(provider, name, round(tokens), self._began)
        cost = Estimate.uncached(tokens, rates, limit_of(call.model, call.arguments))
        self._hold = await Hold.take(call.context, name, cost, self._io)

    async def _generate(self, method: Callable[[], Any], kept: list[Any]) -> None:
        response, token = self._response, ACTIVE.set(self._active)
        try:
            try:
                response.result = method() if self._io.blocking else await method()
            except Exception as error:
                self._kept.clear()
                self._hand_to_caller(error)
                raise
            finally:
                ACTIVE.reset(token)
        except BaseException as error:
            response.end(error)
            raise
        kept.append(response.result)
        if self._active.sender is None and response.result.generations:
            self._count(response.result.generations[0])
        response.end(None)

    async def _pull(self) -> ChatGenerationChunk | None:
        """Receive the next chunk that the caller is to see."""
        active, pending = self._active, self._response.pending
        stream: Any = self._response.stream
        while True:
            token = ACTIVE.set(active)
            try:
                chunk = next(stream, None) if self._io.blocking else await anext(stream, None)
            except Exception as error:
                self._kept.clear()
                self._hand_to_caller(error)
                raise
            finally:
                ACTIVE.reset(token)
            if chunk is None:
                return None
            pending.append(chunk)  # first, so that the guard has it after a fault of ours
            if active.sender is None:
                self._count(chunk)
            elif not active.sender.shows_chunk(has_tokens(chunk)):
                pending.pop()
                continue
            return chunk  # type: ignore[no-any-return]

    def _hand_to_caller(self, error: Exception) -> None:
        """Mark an error of the model's own code as one that the guard must let through."""
        if (sender := self._active.sender) and sender.note:
            error.add_note(sender.note)
        for_caller(error)

    def _count(self, generation: ChatGeneration) -> None:
        if usage := getattr(generation.message, "usage_metadata", None):
            self._usage = add_usage(self._usage, usage)

    def _end(self, error: BaseException | None) -> None:
        call, response, sender = self._call, self._response, self._active.sender
        if sender:
            sender.finish(error)
            response.calls, response.after = sender.calls, sender.after
        elif call.context.mode != "off" and (error is None or call.context.in_fallback):
            name = type(call.model).__name__
            record = new_call(call.context, *_names_of(call), self._began)
            record.error = None if isinstance(error, GeneratorExit | None) else type(error).__name__
            book_unreached(self._engine, call.context, record, self._usage, name)
            response.calls = [record]
            if self._hold:
                self._hold.booked(record)
        if call.context.origin.budgets and error is None and bool(sender) == bool(self._hold):
            # It was held twice, or not at all.
            sdk_patches.note_seen(call.model, _names_of(call)[1], seen=bool(sender))
        # A call that was abandoned may be billed, so with no record its expected cost stays.
        if self._hold and (response.calls or isinstance(error, Exception | None)):
            self._hold.release()


def _names_of(call: ModelCall) -> tuple[str, str]:
    """A call's provider and model, as its class names them."""
    params: Mapping[str, Any] = {}
    with suppress(Exception):
        params = call.model._get_ls_params(**call.arguments)
    provider = params.get("ls_provider") or "unknown"
    return provider, params.get("ls_model_name") or type(call.model).__name__
