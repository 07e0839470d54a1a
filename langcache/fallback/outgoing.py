"""Makes the copy of a call that one route can take."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from langcache.engine.stages import ModelCall
from langcache.fallback.routes import ANSWER_TOOL, FallbackRoute, target_for
from langcache.providers.base import without
from langcache.providers.model_classes import model_class_of
from langcache.providers.output_limits import NAMES, limit_of, with_limit
from langcache.providers.strip_markers import strip_arguments, strip_messages
from langcache.repair import history


def outgoing_call(
    route: FallbackRoute,
    routes: Mapping[str, FallbackRoute],
    call: ModelCall,
    replies: Sequence[int],
) -> ModelCall:
    """Adapt a call to a route, in what depends on the other routes. `history.fitted` follows."""
    (model, arguments), messages = target_for(route, call.arguments), call.messages
    metadata = call.metadata
    if tool := arguments.pop(ANSWER_TOOL, None):
        metadata = {**metadata, ANSWER_TOOL: tool}
    if route.position:  # the caller's own cache controls and model name were meant for the primary
        model_class = model_class_of(model.__class__)
        native = model_class.native if model_class else frozenset()
        messages = strip_messages(messages, native)
        arguments = route.target.arguments | without(
            dict(strip_arguments(arguments, native)), "model"
        )
    if route.family and not NAMES.isdisjoint(arguments) and (limit := limit_of(model, arguments)):
        model, arguments = with_limit(model, arguments, limit)
    sent = ModelCall(
        model=model,
        messages=messages,
        arguments=arguments,
        context=replace(call.context, in_fallback=True),
        metadata=metadata,
        streams=call.streams and not tool,
    )
    families = {name: each.family for name, each in routes.items()}
    if foreign := history.foreign_replies(route.name, families, messages, replies):
        sent = history.with_plain_replies(sent, foreign)
    # Moved to the top, each would cost a backup its cache, and Gemini's class may even drop one.
    return history.with_system_in_place(sent) if route.position else sent
