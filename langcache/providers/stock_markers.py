"""Marks a call as LangChain's caching middleware does, for a conversation that is held out."""

from collections.abc import Mapping
from operator import is_
from typing import Any

from langchain_core.messages import BaseMessage

from langcache.providers.model_classes import model_class_of
from langcache.providers.strip_markers import MARKERS, strip_messages

_CONTROL = {"cache_control": {"type": "ephemeral", "ttl": "5m"}}
_ON_BEDROCK = ("anthropic", "amazon.nova")

Marked = tuple[list[BaseMessage], Mapping[str, Any]]


def with_stock_markers(
    model: Any, messages: list[BaseMessage], arguments: Mapping[str, Any]
) -> Marked | None:
    """Copy a call's messages and arguments with the markers.

    `None` if it has markers already, or if no middleware marks this model's calls.
    """
    model_class = model_class_of(model.__class__)
    if model_class is None or _has_markers(model, messages, arguments, model_class.native):
        return None
    if model_class.module == "boto":
        name = getattr(model, "base_model_id", None) or model.model_id
        takes_markers = any(maker in name.lower() for maker in _ON_BEDROCK)
        return (messages, {**arguments, **_CONTROL}) if takes_markers else None
    if (model_class.family, model_class.module) != ("anthropic", "stainless"):
        return None
    marked: dict[str, Any] = {**arguments, **_CONTROL}
    if tools := arguments.get("tools"):
        marked["tools"] = _marked_tools(tools, arguments.get("tool_choice"))
    if messages and messages[0].type == "system" and messages[0].content:
        messages = [_marked(messages[0]), *messages[1:]]
    return messages, marked


def _has_markers(
    model: Any, messages: list[BaseMessage], arguments: Mapping[str, Any], native: frozenset[str]
) -> bool:
    """Another provider's markers do not count, since they will be left out."""
    holders = [arguments, getattr(model, "model_kwargs", None), *(arguments.get("tools") or ())]
    if any(isinstance(each, Mapping) and not MARKERS.isdisjoint(each) for each in holders):
        return True
    return not all(map(is_, strip_messages(messages, MARKERS - native), messages))


def _marked_tools(tools: list[Any], choice: object) -> list[Any]:
    """An agent that must call some tool has added the one for its answer after the middleware."""
    at = len(tools) - 1 - (choice == {"type": "any"})
    # The middleware passes over a server tool, and a deferred one may have no marker.
    if at < 0 or "input_schema" not in tools[at] or tools[at].get("defer_loading"):
        return tools
    return [*tools[:at], tools[at] | _CONTROL, *tools[at + 1 :]]


def _marked(message: BaseMessage) -> BaseMessage:
    *blocks, last = [message.content] if isinstance(message.content, str) else message.content
    last = {"type": "text", "text": last} if isinstance(last, str) else last
    return message.model_copy(update={"content": [*blocks, last | _CONTROL]})
