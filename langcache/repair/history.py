"""Puts a history into a form that its model's class takes, on a copy.

What only the host minds is left to `Dialect.conform`. The same history always gives the same copy,
or its cache would never be read.
"""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import compress, count, repeat
from operator import attrgetter
from typing import Any, cast

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, SystemMessage, ToolMessage
from msgspec.structs import replace

from langcache.engine.requests import profile_of
from langcache.engine.stages import ModelCall
from langcache.planning.context import Settings
from langcache.providers.base import Json, without
from langcache.providers.call_ids import CallIds
from langcache.providers.claude import is_budgeted
from langcache.providers.copies import copy_of
from langcache.providers.model_classes import FAMILIES, family_of
from langcache.providers.signed_thinking import without_thinking_blocks
from langcache.records.replies import REPLIES
from langcache.records.stamps import ROUTE
from langcache.repair.system_messages import as_user_text, misplaced_runs

_PORTABLE_ID = re.compile(r"[a-zA-Z0-9_-]{1,40}")
_CLAUDES = frozenset({"anthropic", "bedrock"})
"""The families that speak Claude's Messages format."""
_OTHERS_BLOCKS = re.compile(r"thinking|reasoning(_content)?|executable_code|\w+_call")
_metadata, _type = attrgetter("response_metadata"), attrgetter("type")


def fitted(call: ModelCall, settings: Settings) -> ModelCall:
    """Repair what the call's model would refuse in its messages. All else stays as it is."""
    context, family = call.context, family_of(call.model)
    if not (context.in_fallback or (settings.repair and context.mode == "optimize")):
        return call
    if family == "deepseek":
        return _for_deepseek(call)
    if family not in _CLAUDES or (family == "bedrock" and not _is_claude(call.model)):
        return call
    if (unreadable := _unreadable_replies(call.messages, family)) and _is_claude(call.model):
        change = "left out the reasoning and server tool blocks of another provider's replies"
        call = _noted(with_plain_replies(call, unreadable), change)
    # These classes move one run of system messages to the top, and raise at a second.
    return with_system_in_place(call, spare=1)


def with_system_in_place(call: ModelCall, spare: int = 0) -> ModelCall:
    """Send as user text the system messages that the model's class cannot keep in their place.

    The first `spare` of them are left to the class if the history has no opening system message.
    """
    messages = call.messages
    classes = set(map(type, messages[1:]))  # a third of the time of reading each one's `type`
    if not any(map(issubclass, classes, repeat(SystemMessage))):
        return call
    family = family_of(call.model)
    if family not in (*_CLAUDES, "bedrock_converse", "google_genai"):
        return call
    # Converse takes none as the last message, so there one would change its form after a turn.
    takes = family == "anthropic" and profile_of(call.model).get("mid_conversation_system_messages")
    runs = misplaced_runs(messages, takes_some=bool(takes))
    if not (runs := runs[spare:] if runs and messages[0].type != "system" else runs):
        return call
    call = replace(call, messages=as_user_text(messages, runs))
    return _noted(call, "sent a later system message as user text")


def with_plain_replies(call: ModelCall, foreign: set[int]) -> ModelCall:
    """Rewrite the replies at these positions, which others wrote, for the call's model."""
    arguments, family = dict(call.arguments), family_of(call.model)
    model, arguments = without_budgeted_thinking(call.model, arguments, call.messages, foreign)
    ids, sent = CallIds(_PORTABLE_ID, "call_", 24), []
    for index, message in enumerate(call.messages):
        if index in foreign:
            renamed = ids.rename(each["id"] for each in _calls(message))
            message = _neutral(cast(AIMessage, message), renamed, family)
            if not (message.content or renamed):
                continue
        elif message.type in REPLIES:
            ids.keep(each["id"] for each in _calls(message))
        elif isinstance(message, ToolMessage):
            answers = ids.of_result(message.tool_call_id)
            if answers != message.tool_call_id:
                message = message.model_copy(update={"tool_call_id": answers})
        sent.append(message)
    return replace(call, model=model, arguments=arguments, messages=sent)


def _noted(call: ModelCall, change: str) -> ModelCall:
    return replace(call, context=replace(call.context, repaired=(*call.context.repaired, change)))


def _is_claude(model: BaseChatModel) -> bool:
    fields = "model", "model_name", "model_id", "base_model_id"
    return "claude" in str([*map(vars(model).get, fields)])


def _for_deepseek(call: ModelCall) -> ModelCall:
    """Hand the dialect the reasoning that ChatDeepSeek stores with a tool call, but never sends."""
    stored = {
        calls[0]["id"]: text
        for message in reversed(call.messages)  # if an id recurs, its first use must not change
        if (text := message.additional_kwargs.get("reasoning_content"))
        and (calls := getattr(message, "tool_calls", None))
    }
    return replace(call, context=replace(call.context, reasoning=stored))


def _unreadable_replies(messages: Sequence[BaseMessage], family: str | None) -> set[int]:
    """Other providers' replies with blocks that LangChain would pass on, and Claude refuse."""
    authors = list(map(dict.get, map(_metadata, messages), repeat("model_provider")))
    if not (others := set(authors) - _CLAUDES - {None}):
        return set()
    dropped = ("reasoning", "function_call") if family == "anthropic" else ()
    return {
        index
        for index in compress(count(), map(others.__contains__, authors))
        if isinstance(content := messages[index].content, list)
        and messages[index].response_metadata.get("output_version") != "v1"  # that is translated
        for kind in (block.get("type") for block in content if isinstance(block, dict))
        if kind not in dropped and _OTHERS_BLOCKS.fullmatch(str(kind))
    }


def replies_in(messages: Sequence[BaseMessage]) -> list[int]:
    """Find the positions of the model's replies."""
    return list(compress(count(), map(REPLIES.__contains__, map(_type, messages))))


def foreign_replies(
    route: str,
    families: Mapping[str, str | None],
    messages: Sequence[BaseMessage],
    replies: Sequence[int],
) -> set[int]:
    """Find the replies that `route` did not write.

    `families` has each route's, the primary's first.
    """

    @cache  # there are many replies, and few authors
    def author(name: Any, family: Any) -> str | None:
        """A reply from before the fallback is taken for that of the first route of its format."""
        if name in families:
            return str(name)
        alike = family if family in FAMILIES and family in families.values() else None
        found = next((name for name, its in families.items() if its == alike), None)
        if family is None or (found is None and family not in FAMILIES):
            return next(iter(families))
        return found

    stamps = ((index, messages[index].response_metadata) for index in replies)
    return {i for i, its in stamps if author(its.get(ROUTE), its.get("model_provider")) != route}


def _calls(reply: Any) -> list[Json]:
    return [*reply.tool_calls, *reply.invalid_tool_calls]


def _neutral(reply: AIMessage, ids: list[str], family: str | None) -> AIMessage:
    """Its text and tool calls. Between Claude's own endpoints, all but its reasoning."""
    same_ids = [call["id"] for call in _calls(reply)] == ids
    its = reply.response_metadata.get("model_provider")
    if its == family == "anthropic" and same_ids and isinstance(reply.content, list):
        return reply.model_copy(update={"content": without_thinking_blocks(reply.content)})
    # A call whose arguments did not parse has a result too, which must not be left an orphan.
    calls = [
        {
            "type": "tool_call",
            "id": call_id,
            "name": call["name"] or "unknown",
            "args": call["args"] if isinstance(call["args"], dict) else {},
        }
        for call, call_id in zip(_calls(reply), ids, strict=True)
    ]
    text = str(reply.text)
    return AIMessage(text if text.strip() else "", tool_calls=calls, name=reply.name)


def without_budgeted_thinking(
    model: BaseChatModel, arguments: Json, messages: Sequence[BaseMessage], foreign: set[int]
) -> tuple[BaseChatModel, Json]:
    """Turn off Claude's thinking budget in a tool turn that lacks the thinking which it demands."""
    if any(message.type not in (*REPLIES, "tool") for message in messages[max(foreign) :]):
        return model, arguments
    changes: Json = {"thinking": None} if is_budgeted(getattr(model, "thinking", None)) else {}
    for field in "additional_model_request_fields", "model_kwargs":
        if is_budgeted((fields := getattr(model, field, None) or {}).get("thinking")):
            changes[field] = without(fields, "thinking")
    if is_budgeted(arguments.get("thinking")):
        arguments = without(arguments, "thinking")
    return copy_of(model, **changes) if changes else model, arguments


def chains_responses(model: object) -> bool:
    """Whether the model leaves its history with the provider, and names it by a response's id."""
    return bool(getattr(model, "use_previous_response_id", False))


def unchained(messages: Sequence[BaseMessage]) -> list[BaseMessage]:
    """Copy messages without the response ids by which OpenAI would take up its uncompacted copy."""
    return [
        m.model_copy(update={"response_metadata": without(m.response_metadata, "id")})
        for m in messages
    ]
