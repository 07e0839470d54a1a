"""The messages that the model sees, given a history and a record. Part of the record's format."""

from collections.abc import Sequence

from langchain_core.messages import BaseMessage, HumanMessage

from langcache.compaction.record import CompactionRecord
from langcache.providers.signed_thinking import without_thinking
from langcache.records.replies import REPLIES

SUMMARY = "Here is a summary of the earlier part of this conversation:\n\n"
REMOVED = "[Earlier messages were removed to save space.]"
CLEARED = "[Result cleared to save space.]"
RESULTS = frozenset({"tool", "ToolMessageChunk"})
QUESTIONS = frozenset({"human", "HumanMessageChunk"})


def lead(history: Sequence[BaseMessage], record: CompactionRecord) -> list[BaseMessage]:
    """Make what stands for the messages left out. A request must open with a user's turn."""
    messages: list[BaseMessage] = []
    if record.summary is not None:
        messages.append(HumanMessage(SUMMARY + record.summary))
    if record.task is not None:
        messages.append(history[record.task])
    opening = history[record.dropped : record.dropped + 1]
    if record.dropped and not messages and not (opening and opening[0].type in QUESTIONS):
        messages.append(HumanMessage(REMOVED))
    return messages


def kept(history: Sequence[BaseMessage], record: CompactionRecord) -> list[BaseMessage]:
    """List the messages from `record.dropped` on, as the model sees them."""
    messages = list(history[record.dropped :])
    for index, message in enumerate(history[record.dropped : record.cleared]):
        if message.type in RESULTS and is_clearable(message):
            messages[index] = message.model_copy(update={"content": CLEARED})
    for index, message in enumerate(history[record.dropped : record.seen * record.unsigned]):
        if message.type in REPLIES:
            messages[index] = without_thinking(message)
    return messages


def is_clearable(result: BaseMessage) -> bool:
    """Whether a tool's result can give way to the placeholder, and is longer than that."""
    content = result.content
    if isinstance(content, str):
        return len(content) > len(CLEARED)
    return result.additional_kwargs.get("type") != "computer_call_output"  # must stay an image
