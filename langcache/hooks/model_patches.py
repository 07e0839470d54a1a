"""The shim on chat model classes. It is inert unless a handler has announced the call."""

import inspect
from collections.abc import Callable, Coroutine, Iterator
from functools import partial, wraps
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage

from langcache.engine.stages import ModelCall
from langcache.hooks import guard, runs
from langcache.hooks.pipeline import OWN_HANDLER, Intercepted, Pipeline
from langcache.hooks.sdk_patches.active import ACTIVE
from langcache.providers.model_classes import model_class_of

_GUARDS = {
    "_generate": guard.guard_call,
    "_agenerate": guard.guard_async_call,
    "_stream": guard.guard_stream,
    "_astream": guard.guard_async_stream,
}


def install(*, every_class: bool = False) -> None:
    """Patch the supported classes that have been imported, or for a stage's sake all of them."""
    for cls in subclasses(BaseChatModel):
        if every_class or model_class_of(cls):
            patch(cls)


def patch(cls: type) -> None:
    """Wrap the class's own methods once each, unless they no longer take the messages first."""
    for name, guarded in _GUARDS.items():
        method = vars(cls).get(name)
        if inspect.isfunction(method) and not hasattr(method, "langcache_shim"):
            first = [*inspect.signature(method).parameters.values()][1:2]
            if any(each.name == "messages" or each.kind == each.VAR_POSITIONAL for each in first):
                shim = wraps(method)(guarded(method, partial(_shim, method, "stream" in name)))
                vars(shim)["langcache_shim"] = True
                setattr(cls, name, shim)


def subclasses(base: Any) -> Iterator[type]:
    """Give every class that derives from `base`, however indirectly."""
    for cls in base.__subclasses__():
        yield cls
        yield from subclasses(cls)


def _shim(
    original: Callable[..., Any],
    streams: bool,
    blocking: bool,
    kept: list[Any],
    model: BaseChatModel,
    /,
    messages: list[BaseMessage],
    *args: Any,
    **kwargs: Any,
) -> Coroutine[Any, Any, Any] | None:
    """Start a model's call down the pipeline: compact, route, send."""
    run, outer, own = runs.claim(messages), ACTIVE.get(), vars(model).get(OWN_HANDLER)
    # A call of `super()`, or of a model that the outer one delegates to, is not a call of its own.
    if outer and not own and (outer.sender is None or run is None):
        outer.reach(model)
        return None
    run = run or runs.inherited(messages) or (runs.Run(own, messages, {}) if own else None)
    if run is None:
        return None
    engine, stages = run.handler.engine, () if outer else run.handler.stages
    if run.context.mode == "off" and not (stages or own or engine.must_repair(messages)):
        return None
    if engine.holdout:
        stages = (engine.holdout, *stages)
    arguments = dict(zip(("stop", "run_manager"), args, strict=False), **kwargs)
    if arguments.get("stop") is None:
        arguments.pop("stop", None)
    manager = {"run_manager": arguments.pop("run_manager")} if "run_manager" in arguments else {}
    call = ModelCall(
        model=model,
        messages=messages,
        arguments=arguments,
        context=run.context,
        metadata=run.metadata,
        streams=streams,
    )
    method = partial(original, model, **manager)
    intercepted = Intercepted(model, run.context.kind, streams, method, kept)
    io = engine.blocking if blocking else engine.asynchronous
    pipeline = Pipeline(engine, stages, io, intercepted)
    return pipeline.send(call) if streams else _whole(pipeline, call)


async def _whole(pipeline: Pipeline, call: ModelCall) -> Any:
    return await (await pipeline.send(call)).whole()
