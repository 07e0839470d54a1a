"""The messages that the model sees, given a history and a record. Part of the record's format."""

from collections.abc import Sequence
from typing import Any

from langchain_core.messages import BaseMessage, HumanMessage

from langcache.compaction.record import CompactionRecord
from langcache.compaction.text import text_of
from langcache.providers.attachments import attachment_in
from langcache.providers.signed_thinking import without_thinking
from langcache.records.replies import REPLIES

SUMMARY = "Here is a summary of the earlier part of this conversation:\n\n"
REMOVED = "[Earlier messages were removed to save space.]"
CLEARED = "[Result cleared to save space.]"
RECALL = "recall_history"
"""The name of the tool that searches what is left out."""
OFFER = f" [The tool {RECALL} finds the exact text.]"
SHORTENED = (
    "\n\n[{count:,} characters are left out here to save space. The tool {tool} searches them, "
    'and returns them all in pages if its text is "{id}".]\n\n'
)
RESULTS = frozenset({"tool", "ToolMessageChunk"})
QUESTIONS = frozenset({"human", "HumanMessageChunk"})


def lead(
    history: Sequence[BaseMessage], record: CompactionRecord, *, recall: bool
) -> list[BaseMessage]:
    """Make what stands for the messages left out. A request must open with a user's turn."""
    messages: list[BaseMessage] = []
    if record.summary is not None:
        messages.append(HumanMessage(SUMMARY + record.summary + f"\n{OFFER}" * recall))
    elif record.dropped and recall:
        messages.append(HumanMessage(REMOVED + OFFER))
    if record.task is not None:
        messages.append(history[record.task])
    opening = history[record.dropped : record.dropped + 1]
    if record.dropped and not messages and not (opening and opening[0].type in QUESTIONS):
        messages.append(HumanMessage(REMOVED))
    return messages


def kept(
    history: Sequence[BaseMessage], record: CompactionRecord, *, recall: bool
) -> list[BaseMessage]:
    """List the messages from `record.dropped` on, as the model sees them."""
    messages = list(history[record.dropped :])
    for index, message in enumerate(history[record.dropped : record.shortened]):
        if message.type in RESULTS:
            messages[index] = _shortened(message, record.limit)
    placeholder = placeholder_for(recall=recall)
    for index, message in enumerate(history[record.dropped : record.cleared]):
        if message.type in RESULTS and is_clearable(message, placeholder):
            messages[index] = message.model_copy(update={"content": placeholder})
    for index, message in enumerate(history[record.dropped : record.seen * record.unsigned]):
        if message.type in REPLIES:
            messages[index] = without_thinking(message)
    return messages


def placeholder_for(*, recall: bool) -> str:
    """Word what stands for a cleared result."""
    return CLEARED + OFFER * recall


def is_clearable(result: BaseMessage, placeholder: str) -> bool:
    """Whether a tool's result can give way to the placeholder, and is longer than that."""
    content = result.content
    if isinstance(content, str):
        return len(content) > len(placeholder)
    return result.additional_kwargs.get("type") != "computer_call_output"  # must stay an image


def _shortened(result: BaseMessage, limit: int) -> BaseMessage:
    """Keep the two ends of a long result's text, and its attachments."""
    if len(text := text_of(result)) <= limit:
        return result
    call_id, half = vars(result)["tool_call_id"], limit // 2
    pointer = SHORTENED.format(count=len(text) - 2 * half, tool=RECALL, id=call_id)
    content: Any = text[:half] + pointer + text[len(text) - half :]
    if isinstance(result.content, list):
        others = (b for b in result.content if isinstance(b, dict) and attachment_in(b))
        content = [{"type": "text", "text": content}, *others]
    return result.model_copy(update={"content": content})
