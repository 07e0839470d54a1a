"""The handler as agent middleware."""

from collections.abc import Awaitable, Callable, Sequence
from functools import cache, wraps
from operator import call
from typing import Any

from langchain.agents.middleware import AgentMiddleware
from langgraph.graph import StateGraph

from langcache.compaction.recall import recall_tool
from langcache.compaction.stage import CompactionStage
from langcache.fallback.model import Backups, Model
from langcache.hooks.graphs import with_handlers
from langcache.hooks.guard import guard_before, guard_listener
from langcache.hooks.handler import AMBIENT, Handler
from langcache.hooks.scopes import around_async_call, around_call
from langcache.hooks.stack import agent_being_created

MAX_MODELS = 16
"""Of the latest agents that share one middleware. An application may make one for each request."""


class LangCacheMiddleware(AgentMiddleware[Any, Any, Any]):
    """Covers the agent's model calls, and those of its tools, sub-agents and other middleware.

    Markers are placed as the request leaves, so its position in the list does not matter.
    Only the agent's own calls are compacted.
    """

    def __init__(self, handler: Handler, fallback: Sequence[Model] = ()) -> None:
        super().__init__()
        self._model = around_call(call, AMBIENT, handler.ambient)
        self._amodel = around_async_call(call, AMBIENT, handler.ambient)
        self._routed = guard_before(_unchanged, self._with_backups) if fallback else _unchanged
        _attach_when_compiled()
        self._handler, self._backups = handler, Backups(handler.plain, fallback)
        self._models: list[Any] = []
        """Their API keys open what another worker has sealed for the recall tool."""
        stages = (each for each in handler.stages if isinstance(each, CompactionStage))
        if any(each.settings.recall for each in stages):
            self.tools = [recall_tool(handler.engine, self._models)]

    def wrap_model_call(self, request: Any, handler: Callable[[Any], Any]) -> Any:
        return self._model(handler, self._routed(request))

    async def awrap_model_call(self, request: Any, handler: Callable[[Any], Awaitable[Any]]) -> Any:
        return await self._amodel(handler, self._routed(request))

    def _with_backups(self, request: Any) -> Any:
        model = self._backups.behind(request.model)
        return request if model is request.model else request.override(model=model)


def _unchanged(request: Any) -> Any:
    return request


@cache
def _attach_when_compiled() -> None:
    """No middleware hook surrounds earlier middleware, so the whole graph gets the handler."""
    compile_graph = StateGraph.compile

    @wraps(compile_graph)
    def compile_and_attach(*args: Any, **kwargs: Any) -> Any:
        graph = compile_graph(*args, **kwargs)
        _attach(graph)
        return graph

    StateGraph.compile = compile_and_attach  # type: ignore[method-assign]


@guard_listener
def _attach(graph: Any) -> None:
    listed, model, tools = agent_being_created()
    if not (ours := [each for each in listed if isinstance(each, LangCacheMiddleware)]):
        return
    for each in ours:
        each._models[:] = [model, *each._models][:MAX_MODELS]
    graph.config = with_handlers(graph, [each._handler.plain for each in ours]).config
    # With `wrap_tool_call`, an agent whose caller runs its tools would get a tool node.
    if tools:
        ambient = ours[-1]._handler.plain.ambient
        tools.func = around_call(tools.func, AMBIENT, ambient)
        tools.afunc = around_async_call(tools.afunc, AMBIENT, ambient)
