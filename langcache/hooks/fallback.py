"""A chat model that sends each call to one of several, by what is warm, healthy and cheap."""

from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import aclosing, closing
from operator import itemgetter
from typing import Any

from langchain_core.callbacks import AsyncCallbackManagerForLLMRun, CallbackManagerForLLMRun
from langchain_core.language_models import BaseChatModel, LangSmithParams, LanguageModelInput
from langchain_core.language_models.chat_models import _ChatModelBinding
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGenerationChunk, ChatResult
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

from langcache.engine.requests import Intent, profile_of
from langcache.fallback import loop
from langcache.fallback.estimates import RouteEstimate, estimates
from langcache.fallback.journey import Journey
from langcache.fallback.options import Options
from langcache.fallback.router import Router
from langcache.fallback.routes import BOUND, STAMP, Bound, Json, Route, Target, routes_of
from langcache.fallback.standing import Standing
from langcache.fallback.structured import RouteParser
from langcache.hooks import seam, tickets
from langcache.hooks.handler import Handler
from langcache.providers.base import without

Messages = list[BaseMessage]
Model = str | Runnable[LanguageModelInput, AIMessage]
PARALLEL = "parallel_tool_calls"
ALWAYS_PARALLEL = ("bedrock", "bedrock_converse", "google_genai")


def fallback(handler: Handler, models: Sequence[Model], options: Options) -> "FallbackModel":
    routes = routes_of(models, handler.engine.digest)
    for route in routes:
        _check_callbacks(route)
    if handler.engine.settings.mode != "off":
        seam.install()
    router = Router(handler, routes, options)
    return FallbackModel(router=router, callbacks=[handler], profile=_profile(routes))


def _check_callbacks(route: Route) -> None:
    """A route's own callbacks are never called, so a compaction among them would never happen."""
    callbacks = route.model.callbacks
    handlers = callbacks if isinstance(callbacks, list) else getattr(callbacks, "handlers", ())
    if any(isinstance(each, Handler) and each.plain is not each for each in handlers):
        raise ValueError(
            f"The route {route.name} was wrapped with a Compaction, which cannot work there. Wrap "
            "the whole model instead: cache.wrap(cache.fallback(...), compact=...)."
        )


def _profile(routes: Sequence[Route]) -> Any:
    """The primary's. Agents ask for a provider's own structured output only if all have it."""
    profile = dict(profile_of(routes[0].model))
    # ChatBedrock's profile has it, but the class cannot ask for it.
    if not all(
        profile_of(r.model).get("structured_output") and r.family != "bedrock" for r in routes
    ):
        profile.pop("structured_output", None)
    return profile or None


class FallbackModel(BaseChatModel):
    """Made by `LangCache.fallback`."""

    router: Router = Field(exclude=True)

    @property
    def routes(self) -> list[str]:
        """The routes' names, as the ledger and each reply's `response_metadata` give them."""
        return list(self.router.by_name)

    def estimate(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> list[RouteEstimate]:
        """What this call would cost on each route. Nothing is sent."""
        messages, metadata = self._convert_input(input).to_messages(), _metadata(config)
        return estimates(Standing(self.router, messages, kwargs, metadata, Intent()))

    async def aestimate(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> list[RouteEstimate]:
        return await run_in_executor(None, self.estimate, input, config, **kwargs)

    def author_of(self, reply: BaseMessage) -> Target:
        """The route's model that wrote one of this model's replies, and what is bound to it."""
        return self.router.by_name[reply.response_metadata[STAMP]].target

    def get_token_ids(self, text: str) -> list[int]:
        return self.router.routes[0].model.get_token_ids(text)

    def get_num_tokens(self, text: str) -> int:
        return self.router.routes[0].model.get_num_tokens(text)

    def get_num_tokens_from_messages(self, messages: Messages, *args: Any, **kwargs: Any) -> int:
        return self.router.routes[0].model.get_num_tokens_from_messages(messages, *args, **kwargs)

    def bind(self, **kwargs: Any) -> "FallbackBinding":
        return FallbackBinding(bound=self, kwargs=kwargs, config={})

    def bind_tools(
        self,
        tools: Sequence[Json | type | Callable[..., Any] | BaseTool],
        *,
        tool_choice: Any = None,
        **kwargs: Any,
    ) -> "FallbackBinding":
        tools = list(tools)

        def bind(route: Route) -> object:
            return route.model.bind_tools(tools, **self._tool_options(route, tool_choice, kwargs))

        return self._bind_each(bind)

    def with_structured_output(
        self, schema: Json | type, *, include_raw: bool = False, **kwargs: Any
    ) -> Runnable[LanguageModelInput, Any]:
        parser = RouteParser(self.router, schema, kwargs)
        model = self._bind_each(lambda route: parser.split(route)[0])
        if not include_raw:
            return model | parser
        parsed = RunnablePassthrough.assign(
            parsed=itemgetter("raw") | parser, parsing_error=lambda _: None
        )
        unparsed = RunnablePassthrough.assign(parsed=lambda _: None)
        return RunnableMap(raw=model) | parsed.with_fallbacks(
            [unparsed], exception_key="parsing_error"
        )

    def _generate(
        self,
        messages: Messages,
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        return loop.generate(self._journey(messages, stop, run_manager, kwargs))

    async def _agenerate(
        self,
        messages: Messages,
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        return await loop.agenerate(self._journey(messages, stop, run_manager, kwargs))

    def _stream(
        self,
        messages: Messages,
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> Iterator[ChatGenerationChunk]:
        first, rest = loop.open_stream(self._journey(messages, stop, run_manager, kwargs))
        with closing(rest):
            yield first
            yield from rest

    async def _astream(
        self,
        messages: Messages,
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> AsyncIterator[ChatGenerationChunk]:
        first, rest = await loop.aopen_stream(self._journey(messages, stop, run_manager, kwargs))
        async with aclosing(rest):
            yield first
            async for chunk in rest:
                yield chunk

    def _journey(self, messages: Messages, stop: object, run_manager: Any, kwargs: Json) -> Journey:
        if ticket := tickets.claim(messages):
            metadata, intent = ticket.metadata, ticket.intent
        else:  # langcache is off, or someone replaced this model's callbacks
            metadata = run_manager.metadata if run_manager else _metadata(None)
            intent = tickets.INTENT.get() or Intent()
        if stop is not None:
            kwargs["stop"] = stop
        return Journey(Standing(self.router, messages, kwargs, metadata, intent))

    def _bind_each(self, bind: Callable[[Route], object]) -> "FallbackBinding":
        bound = Bound(self.router.routes[0], bind)
        return self.bind(**bound.shown | {BOUND: bound})

    def _tool_options(self, route: Route, choice: Any, kwargs: Json) -> Json:
        """Without those that the route would refuse."""
        warn = self.router.engine.notices.warn
        if PARALLEL in kwargs and route.family in ALWAYS_PARALLEL:
            if kwargs[PARALLEL] is False:
                message = "%s cannot be held to one tool call at a time."
                warn((PARALLEL, route.name), message, route.name)
            kwargs = without(kwargs, PARALLEL)
        forced = choice and choice not in ("auto", "none", {"type": "auto"}, {"type": "none"})
        if forced and profile_of(route.model).get("tool_choice") is False:
            message = "%s cannot be made to call a tool, so it is left to choose."
            warn(("tool_choice", route.name), message, route.name)
            return kwargs
        return kwargs if choice is None else {"tool_choice": choice, **kwargs}

    @property
    def _llm_type(self) -> str:
        return "langcache-fallback"

    @property
    def _identifying_params(self) -> Json:
        return {"routes": self.routes}

    def _get_invocation_params(self, stop: list[str] | None = None, **kwargs: Any) -> Json:
        return {"_type": self._llm_type, "routes": self.routes, "stop": stop} | without(
            kwargs, BOUND
        )

    def _get_llm_string(self, stop: list[str] | None = None, **kwargs: Any) -> str:
        """For LangChain's response cache, to which the routes' own settings matter."""
        routes = [r.model._get_llm_string(**r.target.kwargs) for r in self.router.routes]
        return str([routes, stop, sorted(without(kwargs, BOUND).items())])

    def _get_ls_params(self, stop: list[str] | None = None, **kwargs: Any) -> LangSmithParams:
        return self.router.routes[0].model._get_ls_params(stop, **kwargs)

    def _combine_llm_outputs(self, llm_outputs: list[Json | None], /) -> Json:
        return llm_outputs[0] or {} if len(llm_outputs) == 1 else {}


class FallbackBinding(_ChatModelBinding):
    """A fallback model with tools or arguments, which its estimates take into account."""

    def estimate(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> list[RouteEstimate]:
        assert isinstance(self.bound, FallbackModel)
        return self.bound.estimate(input, self._merge_configs(config), **{**self.kwargs, **kwargs})

    async def aestimate(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> list[RouteEstimate]:
        return await run_in_executor(None, self.estimate, input, config, **kwargs)


def _metadata(config: RunnableConfig | None) -> Json:
    config = ensure_config(config)
    return {"thread_id": config["configurable"].get("thread_id"), **config["metadata"]}
