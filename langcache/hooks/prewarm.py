"""Writes a prefix ahead of traffic, by sending it as traffic will."""

from collections.abc import Mapping
from typing import Any

from langchain_core.language_models import LanguageModelInput
from langchain_core.messages import HumanMessage
from msgspec.structs import replace

from langcache.engine.engine import Engine
from langcache.engine.io import IO
from langcache.engine.stages import ModelCall
from langcache.hooks.handler import context_outside_run
from langcache.hooks.pipeline import Pipeline, unbound
from langcache.ledger.records import Call
from langcache.providers.base import CannotWarmError


async def prewarm(
    engine: Engine, io: IO, bound: Any, prompt: LanguageModelInput, metadata: Mapping[str, Any]
) -> Call | None:
    """Write `prompt` to the provider's cache. Returns the record, or `None` if nothing was sent."""
    if (found := unbound(bound)) is None:
        raise TypeError(
            "prewarm() takes a chat model, or the result of its bind_tools(), "
            f"not {type(bound).__name__}."
        )
    (model, arguments), pipeline = found, Pipeline(engine, (), io)
    call = ModelCall(
        model=model,
        # A request must end in a user's turn, and that must lie beyond the marker.
        messages=[*model._convert_input(prompt).to_messages(), HumanMessage(".")],
        arguments=arguments | {"stream": False},
        context=replace(context_outside_run(engine, metadata), kind="prewarm"),
        metadata=metadata,
    )
    if call.context.mode != "optimize" or call.context.origin.held_out:
        return None
    try:
        if await pipeline.quote(call) is None:
            raise CannotWarmError(f"langcache cannot build the requests of {type(model).__name__}")
    except CannotWarmError as why:
        engine.notices.warn(("prewarm", str(why)), "Cannot prewarm: %s.", why)
        return None
    response = await pipeline.send(call)
    await response.whole()
    return next(reversed(response.calls), None)
