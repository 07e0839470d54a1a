"""A chat model that sends each call to one of several, by what is warm, healthy and cheap."""

from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, Self

from langchain_core.globals import get_llm_cache
from langchain_core.language_models import BaseChatModel, LangSmithParams, LanguageModelInput
from langchain_core.language_models.chat_models import _ChatModelBinding
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.runnables import (
    Runnable,
    RunnableConfig,
    RunnableMap,
    RunnablePassthrough,
    ensure_config,
    run_in_executor,
)
from langchain_core.tools import BaseTool
from pydantic import Field

from langcache.engine.io import run
from langcache.engine.stages import ModelCall, as_chunk
from langcache.fallback.estimates import Estimator, RouteEstimate
from langcache.fallback.options import Options
from langcache.fallback.router import Router
from langcache.fallback.routes import (
    BOUND,
    SELECTED,
    TRACED,
    Bound,
    FallbackRoute,
    Target,
    bind_tools,
    is_forced,
    target_for,
)
from langcache.fallback.selector import selected_route
from langcache.fallback.structured import RouteParser
from langcache.hooks import model_patches
from langcache.hooks.guard import or_else
from langcache.hooks.handler import AMBIENT, Handler
from langcache.hooks.origin import context_of
from langcache.hooks.pipeline import Pipeline, unbound
from langcache.hooks.sdk_patches.common import account_of, address_of
from langcache.providers.base import Json, without
from langcache.providers.copies import copy_of
from langcache.providers.model_classes import family_of
from langcache.records.stamps import ROUTE

Messages = list[BaseMessage]
Model = str | Runnable[LanguageModelInput, AIMessage]
_NOT_LENT = ("__", "_stream", "_astream")
"""LangChain looks for optional streaming methods, and the primary's would bypass the router."""


def fallback(
    handler: Handler, models: Sequence[Model], options: Options, **fields: Any
) -> "FallbackModel":
    """Make a fallback model of these routes. `fields` are those of any chat model."""
    routes: list[FallbackRoute] = []
    seen: Counter[str] = Counter()
    for given in map(_built, models):
        model, arguments = target = _target_of(given)
        params = model._get_ls_params(**arguments)
        name = f"{params.get('ls_provider')}:{params.get('ls_model_name') or type(model).__name__}"
        # One customer's spent key must not open the circuit of the same model for the others.
        key = handler.engine.digest(ascii((name, address_of(model), account_of(model))).encode())
        seen[name] += 1
        name += f"#{seen[name]}" if seen[name] > 1 else ""
        kept = model.callbacks is fields.get("callbacks")
        if not kept and any(each.stages for each in _handlers(model.callbacks)):
            raise ValueError(
                f"The route {name} was wrapped with a Compaction, which cannot work there. Wrap "
                "the whole model instead: cache.wrap(cache.fallback(...), compact=...)."
            )
        signals = _needs_finish_signal(model)
        routes.append(
            FallbackRoute(len(routes), name, key, given, target, signals, model._should_stream)
        )
    router = Router(handler.engine, routes, options)
    fields = {"callbacks": [handler], "name": "FallbackModel", **fields}
    return FallbackModel(
        router=router,
        langcache_handler=handler.with_stages(router),
        profile=routes[0].model.profile,
        **fields,
    )


def _needs_finish_signal(model: Any) -> bool:
    """What the model was told, or else whether its API is known to end each stream with one."""
    if (wanted := getattr(model, "require_finish_signal", None)) is not None:
        return bool(wanted)
    family = family_of(model)
    known = model._model_is_anthropic if family == "bedrock" else family is not None
    return bool(known or getattr(model, "_requires_finish_signal", lambda: False)())


class Backups:
    """The routes that a middleware puts behind whichever model an agent is about to call."""

    def __init__(self, handler: Handler, models: Sequence[Model]) -> None:
        if not isinstance(models, list | tuple):
            raise TypeError(f"fallback must be a list of routes, not {type(models).__name__}.")
        self._handler, self._models = handler, list(map(_built, models))
        self._latest: tuple[object, object] = None, None
        if models:  # so that a bad route is named now, and not at the first call
            fallback(handler, self._models, Options())

    def behind(self, model: Any) -> Any:
        """Make a fallback with `model` as its primary, or reuse the last one if it had that."""
        if not self._models:
            return model
        primary, made = self._latest
        if primary is not model:
            # That of `init_chat_model` with configurable fields is only a recipe for a model.
            own = model._model(ensure_config()) if hasattr(type(model), "_model") else model
            bare = _target_of(own).model
            # The run is still the agent's own model's, so its callbacks go on working.
            fields = {name: getattr(bare, name) for name in _RUN_FIELDS}
            made = fallback(self._handler, [own, *self._models], Options(), **fields)
            self._latest = own, made
        return made


_RUN_FIELDS = ("name", "callbacks", "tags", "metadata", "cache", "disable_streaming")


def _built(given: Model) -> Runnable[LanguageModelInput, AIMessage]:
    if not isinstance(given, str):
        return given
    from langchain.chat_models import init_chat_model

    return init_chat_model(given)


def _target_of(runnable: object) -> Target:
    if (found := unbound(runnable)) is None:
        raise TypeError(
            'A route must be a chat model, the result of its bind(), or a "provider:model" string, '
            f"not {type(runnable).__name__}."
        )
    traced = {k: v for k, v in getattr(runnable, "kwargs", {}).items() if k == TRACED}
    return Target(found[0], found[1] | traced)


def _result(reply: AIMessage) -> ChatResult:
    return ChatResult(generations=[ChatGeneration(message=reply)])


def _nothing(*args: Any, **kwargs: Any) -> Json:
    return {}


def _handlers(callbacks: Any) -> list[Handler]:
    handlers = callbacks if isinstance(callbacks, list) else getattr(callbacks, "handlers", ())
    return [each for each in handlers if isinstance(each, Handler)]


class FallbackModel(BaseChatModel):
    """The chat model that `LangCache.fallback` makes.

    Agents and their middleware shape a request by the model's class, profile and fields. So that
    the primary gets what it would get alone, this passes for an instance of its class, and lends
    out its attributes.
    """

    router: Router = Field(exclude=True)
    langcache_handler: Handler = Field(exclude=True, repr=False)

    @property  # type: ignore[misc]
    @or_else(type)
    def __class__(self) -> type:
        return self._primary.__class__ if "router" in vars(self) else type(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith(_NOT_LENT) or "router" not in vars(self):
            raise AttributeError(name)
        return getattr(self._primary, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in type(self).model_fields:
            super().__setattr__(name, value)
        else:
            setattr(self._primary, name, value)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Copy the model. A field that only the primary has is changed in a copy of that."""
        own = {k: v for k, v in (update or {}).items() if k in type(self).model_fields}
        if lent := without(dict(update or {}), *own):
            first, *rest = self.router.routes
            primary = copy_of(first.model, **lent).bind(**first.target.arguments)
            made = fallback(self._handler, [primary, *(r.given for r in rest)], self.router.options)
            own |= {"router": made.router, "langcache_handler": made.langcache_handler}
        return super().model_copy(update=own, deep=deep)

    def __repr__(self) -> str:
        return f"FallbackModel(routes={self.routes})"

    @property
    def _handler(self) -> Handler:
        return self.langcache_handler.plain

    @property
    def _primary(self) -> BaseChatModel:
        return self.router.routes[0].model

    @property
    def routes(self) -> list[str]:
        """The routes' names, as the ledger and each reply's `response_metadata` give them."""
        return [route.name for route in self.router.routes]

    def estimate(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> list[RouteEstimate]:
        """Estimate this call's cost on each route. Nothing is sent."""
        config, engine = ensure_config(config), self.router.engine
        metadata = {"thread_id": config["configurable"].get("thread_id"), **config["metadata"]}
        call = ModelCall(
            model=self,
            messages=self._convert_input(input).to_messages(),
            arguments=kwargs,
            context=context_of(engine, metadata),
            metadata=metadata,
        )
        attached = self.callbacks, config.get("callbacks"), [AMBIENT.get(), self._handler]
        handler = max((h for each in attached for h in _handlers(each)), key=lambda h: h.precedence)
        estimator = Estimator(self.router)
        run(Pipeline(engine, (*handler.stages, estimator), engine.blocking).quote(call))
        return estimator.estimates

    async def aestimate(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> list[RouteEstimate]:
        """Run `estimate` in a worker thread."""
        return await run_in_executor(None, self.estimate, input, config, **kwargs)

    def author_of(self, reply: BaseMessage) -> Target:
        """Find the route's model that wrote one of our replies, and what is bound to it."""
        return self.router.routes[self.routes.index(reply.response_metadata[ROUTE])].target

    def get_token_ids(self, text: str) -> list[int]:
        return self._primary.get_token_ids(text)

    def get_num_tokens(self, text: str) -> int:
        return self._primary.get_num_tokens(text)

    def get_num_tokens_from_messages(self, messages: Messages, *args: Any, **kwargs: Any) -> int:
        return self._primary.get_num_tokens_from_messages(messages, *args, **kwargs)

    def bind(self, **kwargs: Any) -> "FallbackBinding":
        return FallbackBinding(bound=self, kwargs=kwargs, config={})

    def bind_tools(
        self,
        tools: Sequence[Json | type | Callable[..., Any] | BaseTool],
        *,
        tool_choice: Any = None,
        **kwargs: Any,
    ) -> "FallbackBinding":
        tools, primary = list(tools), self.router.routes[0]
        options = kwargs if tool_choice is None else {"tool_choice": tool_choice, **kwargs}
        notices = self.router.engine.notices
        return self._bind_each(
            lambda route: bind_tools(route, primary, tools, options, notices),
            forces_tool=is_forced(tool_choice),
        )

    def with_structured_output(
        self, schema: Json | type, *, include_raw: bool = False, **kwargs: Any
    ) -> Runnable[LanguageModelInput, Any]:
        parser = RouteParser(self.router.routes, schema, kwargs)
        parse = None if include_raw else partial(parser.invoke, config={"callbacks": []})
        model = self._bind_each(lambda route: parser.split(route)[0], parse=parse)
        if not include_raw:
            return model | parser
        parsed = RunnablePassthrough.assign(
            parsed=itemgetter("raw") | parser, parsing_error=lambda _: None
        )
        unparsed = RunnablePassthrough.assign(parsed=lambda _: None)
        return RunnableMap(raw=model) | parsed.with_fallbacks(
            [unparsed], exception_key="parsing_error"
        )

    # The shim on these four methods sends a call to the router. Their own bodies run only after a
    # fault of ours, and fall back as LangChain does.

    def _generate(self, messages: Messages, *args: Any, **kwargs: Any) -> ChatResult:
        reply = self._plainly(kwargs).invoke(messages, {"callbacks": []})
        return _result(reply)

    async def _agenerate(self, messages: Messages, *args: Any, **kwargs: Any) -> ChatResult:
        reply = await self._plainly(kwargs).ainvoke(messages, {"callbacks": []})
        return _result(reply)

    def _stream(
        self, messages: Messages, *args: Any, **kwargs: Any
    ) -> Iterator[ChatGenerationChunk]:
        reply = self._plainly(kwargs).invoke(messages, {"callbacks": []})
        yield as_chunk(_result(reply))

    async def _astream(
        self, messages: Messages, *args: Any, **kwargs: Any
    ) -> AsyncIterator[ChatGenerationChunk]:
        reply = await self._plainly(kwargs).ainvoke(messages, {"callbacks": []})
        yield as_chunk(_result(reply))

    def _plainly(self, kwargs: Json) -> Runnable[LanguageModelInput, AIMessage]:
        given = without(kwargs, "run_manager", "stream")
        targets = (target_for(route, given) for route in self.router.routes)
        first, *rest = (model.bind(**arguments) for model, arguments in targets)
        return first.with_fallbacks(rest)

    def _generate_with_cache(self, messages: Messages, *args: Any, **kwargs: Any) -> ChatResult:
        return super()._generate_with_cache(messages, *args, **self._keyed(messages, kwargs))

    async def _agenerate_with_cache(
        self, messages: Messages, *args: Any, **kwargs: Any
    ) -> ChatResult:
        return await super()._agenerate_with_cache(messages, *args, **self._keyed(messages, kwargs))

    @or_else(lambda self, messages, kwargs: kwargs)
    def _keyed(self, messages: Messages, kwargs: Json) -> Json:
        """LangChain's response cache must keep the replies of selected routes apart."""
        select, routes = self.router.options.select, self.router.routes
        if select is None or (self.cache is None and get_llm_cache() is None):
            return kwargs
        metadata = getattr(kwargs.get("run_manager"), "metadata", {})
        route = selected_route(select(messages, metadata), routes)
        return {**kwargs, SELECTED: route and route.name}

    def _bind_each(
        self, bind: Callable[[FallbackRoute], object], **options: Any
    ) -> "FallbackBinding":
        bound = Bound(self.router.routes[0], lambda route: _target_of(bind(route)), **options)
        return self.bind(**bound.shown | {BOUND: bound})

    @property
    def _llm_type(self) -> str:
        return self._primary._llm_type

    @property
    def _identifying_params(self) -> Json:
        return {"routes": self.routes}

    @or_else(_nothing)
    def _get_invocation_params(self, stop: list[str] | None = None, **kwargs: Any) -> Json:
        return {"_type": "langcache-fallback", "routes": self.routes, "stop": stop} | without(
            kwargs, BOUND
        )

    def _get_llm_string(self, stop: list[str] | None = None, **kwargs: Any) -> str:
        """For LangChain's response cache, to which the routes' own settings matter."""
        routes = [r.model._get_llm_string(**r.target.arguments) for r in self.router.routes]
        return str([routes, stop, sorted(without(kwargs, BOUND).items())])

    @or_else(_nothing)
    def _get_ls_params(self, stop: list[str] | None = None, **kwargs: Any) -> LangSmithParams:
        return self._primary._get_ls_params(stop, **kwargs)

    @or_else(_nothing)
    def _combine_llm_outputs(self, llm_outputs: list[Json | None], /) -> Json:
        return llm_outputs[0] or {} if len(llm_outputs) == 1 else {}


class FallbackBinding(_ChatModelBinding):
    """A fallback model with tools or arguments, which its estimates take into account."""

    def estimate(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> list[RouteEstimate]:
        """Estimate this call's cost on each route, with what is bound. Nothing is sent."""
        assert isinstance(self.bound, FallbackModel)
        return self.bound.estimate(input, self._merge_configs(config), **{**self.kwargs, **kwargs})

    async def aestimate(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> list[RouteEstimate]:
        """Run `estimate` in a worker thread."""
        return await run_in_executor(None, self.estimate, input, config, **kwargs)


model_patches.patch(FallbackModel)
