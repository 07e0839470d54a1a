"""Binds the handler to a compiled graph, beside whatever callbacks a run brings."""

from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables.config import merge_configs

from langcache.hooks.guard import guard_listener
from langcache.hooks.runs import BaseHandler


def with_handlers(graph: Any, handlers: Sequence[BaseCallbackHandler]) -> Any:
    """Copy a compiled graph, with these handlers on each of its runs."""
    _merge_bound_handlers()
    return graph.with_config(callbacks=list(handlers))


@cache
@guard_listener
def _merge_bound_handlers() -> None:
    """Patch early releases of LangGraph, where a run's callbacks replace those of its graph."""
    module: Any = import_module("langgraph.pregel.main")
    if ensure := getattr(module, "ensure_config", None):
        bound, given = BaseCallbackHandler(), BaseCallbackHandler()
        if ensure({"callbacks": [bound]}, {"callbacks": [given]})["callbacks"] == [given]:
            module.ensure_config = _merging(ensure)


def _merging(ensure: Callable[..., Any]) -> Callable[..., Any]:
    def ensure_config(bound: Any = None, *given: Any) -> Any:
        listed = (bound or {}).get("callbacks")
        listed = listed if isinstance(listed, list) else []
        if not (ours := [each for each in listed if isinstance(each, BaseHandler)]):
            return ensure(bound, *given)
        config = ensure(
            bound | {"callbacks": [each for each in listed if each not in ours]}, *given
        )
        both = merge_configs({"callbacks": config.get("callbacks")}, {"callbacks": [*ours]})
        return config | {"callbacks": both["callbacks"]}

    return ensure_config
