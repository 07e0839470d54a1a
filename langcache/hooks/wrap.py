"""Attaches the handler to a model, graph, chain or node, each in the way that it keeps."""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from langchain_core.callbacks import BaseCallbackManager
from langchain_core.language_models import BaseChatModel
from langchain_core.runnables import Runnable, RunnableBinding, RunnableConfig
from langchain_core.tools import StructuredTool, Tool

from langcache.hooks import scopes
from langcache.hooks.graphs import with_handlers
from langcache.hooks.handler import AMBIENT, Handler
from langcache.providers.copies import copy_of


class Attached(RunnableBinding[Any, Any]):
    """Keeps the handler on what the bound runnable's own methods make, such as `bind_tools`."""

    def __getattr__(self, name: str) -> Any:
        found = super().__getattr__(name)
        if name.startswith("_") or not inspect.isroutine(found):
            return found

        @wraps(found)
        def attached(*args: Any, **kwargs: Any) -> Any:
            made = found(*args, **kwargs)
            if isinstance(made, Runnable):
                return Attached(bound=made, config_factories=self.config_factories)
            return made

        return attached


def wrap(target: Any, handler: Handler) -> Any:
    """Copy or wrap `target`, so that the handler joins each model call that it makes."""
    if isinstance(target, BaseChatModel):
        return _wrap_model(target, handler)
    if isinstance(target, RunnableBinding) and isinstance(target.bound, BaseChatModel):
        return target.model_copy(update={"bound": _wrap_model(target.bound, handler)})
    if isinstance(target, StructuredTool | Tool):
        functions = {name: getattr(target, name) for name in ("func", "coroutine")}
        wrapped = {name: _wrap_function(f, handler) for name, f in functions.items() if f}
        return target.model_copy(update=wrapped)
    if isinstance(target, Runnable):
        from langgraph.pregel import Pregel

        if isinstance(target, Pregel):
            return with_handlers(target, [handler])
        # `with_config` would replace the callbacks of the run around it, and stop its streaming.
        return Attached(bound=target, config_factories=[partial(_config_with, handler)])
    if callable(target) and not isinstance(target, type):
        return _wrap_function(target, handler)
    hint = " Compile the graph first." if hasattr(target, "compile") else ""
    raise TypeError(
        "wrap() takes a chat model, a chain, a compiled graph or a node function, "
        f"not {type(target).__name__}.{hint}"
    )


def _config_with(handler: Handler, config: object) -> RunnableConfig:
    return {"callbacks": [handler]}


def _wrap_model(model: BaseChatModel, handler: Handler) -> BaseChatModel:
    """Put the handler in the model's own field, where it survives `bind_tools` and the like."""
    if isinstance(model.callbacks, BaseCallbackManager):
        manager = model.callbacks.copy()
        manager.add_handler(handler, inherit=False)
        return copy_of(model, callbacks=manager)
    return copy_of(model, callbacks=[*(model.callbacks or []), handler])


def _wrap_function(target: Callable[..., Any], handler: Handler) -> Callable[..., Any]:
    is_object = not (inspect.isroutine(target) or isinstance(target, partial))
    function = target.__call__ if is_object else target  # type: ignore[operator]
    around = scopes.around_call
    if inspect.iscoroutinefunction(function):
        around = scopes.around_async_call
    elif inspect.isgeneratorfunction(function):
        around = scopes.around_steps
    elif inspect.isasyncgenfunction(function):
        around = scopes.around_async_steps
    wrapper = around(target, AMBIENT, handler.ambient)
    # LangGraph reads the name, the signature and the type hints through `__wrapped__`.
    wraps(function)(wrapper)
    wrapper.__name__ = getattr(target, "__name__", type(target).__name__)
    return wrapper
