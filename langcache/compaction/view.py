"""The messages that the model sees, given a history and a record. Part of the record's format."""

from collections.abc import Sequence
from functools import lru_cache

from langchain_core.messages import BaseMessage, HumanMessage

from langcache.compaction.record import Record
from langcache.providers import dialect_for
from langcache.providers.base import Endpoint, without

SUMMARY = "Here is a summary of the earlier part of this conversation:\n\n"
REMOVED = "[Earlier messages were removed to save space.]"
CLEARED = "[Result cleared to save space.]"
THINKING = frozenset({"thinking", "redacted_thinking", "reasoning", "reasoning_content"})
REPLIES = frozenset({"ai", "AIMessageChunk"})
RESULTS = frozenset({"tool", "ToolMessageChunk"})
QUESTIONS = frozenset({"human", "HumanMessageChunk"})


def lead(history: Sequence[BaseMessage], record: Record) -> list[BaseMessage]:
    """What stands for the messages that are left out. A request must open with a user's turn."""
    messages: list[BaseMessage] = []
    if record.summary is not None:
        messages.append(HumanMessage(SUMMARY + record.summary))
    if record.task is not None:
        messages.append(history[record.task])
    opening = history[record.dropped : record.dropped + 1]
    if record.dropped and not messages and not (opening and opening[0].type in QUESTIONS):
        messages.append(HumanMessage(REMOVED))
    return messages


def kept(history: Sequence[BaseMessage], record: Record) -> list[BaseMessage]:
    """One message for each of `history[record.dropped:]`."""
    messages = list(history[record.dropped :])
    for index, message in enumerate(history[record.dropped : record.cleared]):
        if message.type in RESULTS and clearable(message):
            messages[index] = message.model_copy(update={"content": CLEARED})
    for index, message in enumerate(history[record.dropped : record.seen * record.unsigned]):
        if message.type in REPLIES:
            messages[index] = _without_thinking(message)
    return messages


def clearable(result: BaseMessage) -> bool:
    content = result.content
    if isinstance(content, str):
        return len(content) > len(CLEARED)
    return result.additional_kwargs.get("type") != "computer_call_output"  # must stay an image


def unchained(messages: Sequence[BaseMessage]) -> list[BaseMessage]:
    """Without the response ids by which OpenAI would take up its own, uncompacted copy."""
    return [
        m.model_copy(update={"response_metadata": without(m.response_metadata, "id")})
        for m in messages
    ]


def author(message: BaseMessage) -> str:
    metadata = message.response_metadata
    return str(metadata.get("model_name") or metadata.get("model") or "")


@lru_cache(maxsize=256)
def binds_thinking(model: str) -> bool:
    """It is a property of the model, whichever host serves it."""
    if not _may_be_claude(model):
        return False
    endpoint = Endpoint("messages", "https://api.anthropic.com", "api.anthropic.com", model, {})
    return dialect_for(endpoint).rules.binds_thinking


def _may_be_claude(model: str) -> bool:
    return not model or "claude" in model.lower() or model.startswith("arn:")


def _without_thinking(reply: BaseMessage) -> BaseMessage:
    content, extras = reply.content, reply.additional_kwargs
    if not isinstance(content, str):
        content = [b for b in content if isinstance(b, str) or b.get("type") not in THINKING]
    if len(content) == len(reply.content) and "reasoning_details" not in extras:
        return reply
    if not _may_be_claude(author(reply)):
        return reply  # others' reasoning is not bound, and their tool calls may need it
    extras = without(extras, "reasoning_details", "reasoning_content")
    return reply.model_copy(update={"content": content or "", "additional_kwargs": extras})
