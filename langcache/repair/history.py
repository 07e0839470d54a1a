"""Makes a history that other routes wrote acceptable to this one, on a copy.

The same history always gives the same copy, or the route's cache would never be read.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from hashlib import blake2b
from itertools import compress, count, repeat
from operator import attrgetter
from typing import Any, cast

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage

from langcache.engine.stages import ModelCall
from langcache.planning.context import Settings
from langcache.providers.base import Json, without
from langcache.providers.copies import copy_of
from langcache.providers.integrations import FAMILIES
from langcache.providers.reply_formats import REPLIES, THINKING

STAMP = "langcache_route"
"""In a reply's `response_metadata`: the name of the route that wrote it."""
_PORTABLE_ID = re.compile(r"[a-zA-Z0-9_-]{1,40}")
_SIGNATURE = STAMP, "model_provider"
_metadata, _type = attrgetter("response_metadata"), attrgetter("type")


def fitted(call: ModelCall, settings: Settings) -> ModelCall:
    """Put a call's messages into a form that its model's class takes."""
    return call


def replies_in(messages: Sequence[BaseMessage]) -> list[int]:
    return list(compress(count(), map(REPLIES.__contains__, map(_type, messages))))


def foreign_replies(
    route: str,
    families: Mapping[str, str | None],
    messages: Sequence[BaseMessage],
    replies: Sequence[int],
) -> set[int]:
    """Which replies `route` did not write. `families` has each route's, the primary's first."""

    def author(name: Any, family: Any) -> str | None:
        """A reply from before the fallback is taken for that of the first route of its format."""
        if name in families:
            return str(name)
        alike = family if family in FAMILIES and family in families.values() else None
        found = next((name for name, its in families.items() if its == alike), None)
        if family is None or (found is None and family not in FAMILIES):
            return next(iter(families))
        return found

    # There are many replies, and few authors.
    metadata = list(map(_metadata, map(messages.__getitem__, replies)))
    columns: Iterable[Any] = (map(dict.get, metadata, repeat(key)) for key in _SIGNATURE)
    signatures = list(zip(*columns, strict=True))
    others = {signature for signature in set(signatures) if author(*signature) != route}
    return set(compress(replies, map(others.__contains__, signatures))) if others else set()


def convert_history(
    messages: list[BaseMessage], foreign: set[int], family: str | None
) -> list[BaseMessage]:
    """Rewrite the foreign replies for a route of this family. Its own stay as they are."""
    sent: list[BaseMessage] = []
    used: set[str] = set()
    ids: dict[str, str] = {}
    for index, message in enumerate(messages):
        if index in foreign:
            ids = {call["id"]: _portable(call["id"], used) for call in _calls(message)}
            message = _neutral(cast(AIMessage, message), ids, family)
            if not (message.content or ids):
                continue
        elif message.type in REPLIES:
            ids = {}
            used.update(call["id"] for call in _calls(message))
        elif ids and isinstance(message, ToolMessage):
            mapped = ids.get(message.tool_call_id, message.tool_call_id)
            if mapped != message.tool_call_id:
                message = message.model_copy(update={"tool_call_id": mapped})
        sent.append(message)
    return sent


def _calls(reply: Any) -> list[Json]:
    return [*reply.tool_calls, *reply.invalid_tool_calls]


def _portable(call_id: str | None, used: set[str]) -> str:
    """Some providers limit an id's length and characters, and some refuse one used twice."""
    mapped = call_id or ""
    while mapped in used or not _PORTABLE_ID.fullmatch(mapped):
        seed = ascii((mapped, len(used))).encode()
        mapped = "call_" + blake2b(seed, digest_size=12).hexdigest()
    used.add(mapped)
    return mapped


def _neutral(reply: AIMessage, ids: dict[str, str], family: str | None) -> AIMessage:
    """Its text and tool calls. Between Claude's own endpoints, all but its reasoning."""
    same_ids = all(old == new for old, new in ids.items())
    its = reply.response_metadata.get("model_provider")
    if its == family == "anthropic" and same_ids and isinstance(reply.content, list):
        kept = [b for b in reply.content if isinstance(b, str) or b.get("type") not in THINKING]
        return reply.model_copy(update={"content": kept})
    # A call whose arguments did not parse has a result too, which must not be left an orphan.
    calls = [
        {
            "type": "tool_call",
            "id": ids[call["id"]],
            "name": call["name"] or "unknown",
            "args": call["args"] if isinstance(call["args"], dict) else {},
        }
        for call in _calls(reply)
    ]
    text = str(reply.text)
    return AIMessage(text if text.strip() else "", tool_calls=calls, name=reply.name)


def without_budgeted_thinking(
    model: BaseChatModel, arguments: Json, messages: Sequence[BaseMessage], foreign: set[int]
) -> tuple[BaseChatModel, Json]:
    """With thinking "enabled", Claude wants its own thinking in a tool turn that is under way."""
    if any(message.type not in (*REPLIES, "tool") for message in messages[max(foreign) :]):
        return model, arguments

    def budgeted(thinking: object) -> bool:
        return isinstance(thinking, dict) and thinking.get("type") == "enabled"

    changes: Json = {"thinking": None} if budgeted(getattr(model, "thinking", None)) else {}
    for field in "additional_model_request_fields", "model_kwargs":
        if budgeted((fields := getattr(model, field, None) or {}).get("thinking")):
            changes[field] = without(fields, "thinking")
    if budgeted(arguments.get("thinking")):
        arguments = without(arguments, "thinking")
    return copy_of(model, **changes) if changes else model, arguments


def without_unreturned_thinking(
    family: str | None, model: BaseChatModel, arguments: Json, messages: Sequence[BaseMessage]
) -> Json:
    """DeepSeek's thinking mode wants each tool call's reasoning, which ChatDeepSeek never sends."""
    if family != "deepseek" or not any(
        getattr(message, "tool_calls", None) for message in messages
    ):
        return arguments
    extra = arguments.get("extra_body") or getattr(model, "extra_body", None) or {}
    return arguments | {"extra_body": {**extra, "thinking": {"type": "disabled"}}}


def chains_responses(model: object) -> bool:
    """Whether the model leaves its history with the provider, and names it by a response's id."""
    return bool(getattr(model, "use_previous_response_id", False))


def unchained(messages: Sequence[BaseMessage]) -> list[BaseMessage]:
    """Without the response ids by which OpenAI would take up its own, uncompacted copy."""
    return [
        m.model_copy(update={"response_metadata": without(m.response_metadata, "id")})
        for m in messages
    ]
