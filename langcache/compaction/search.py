"""Finds text in the messages that compaction has left out, and lays it out in pages."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from langchain_core.messages import BaseMessage

from langcache.compaction import view
from langcache.compaction.record import CompactionRecord
from langcache.compaction.text import strings_in, text_of
from langcache.records.replies import REPLIES

PAGE_CHARS = 12_000
"""About 3,000 tokens."""
EXCERPTS = 5
"""The most on one page. Fewer matches each get more of it."""
QUERY_CHARS = 500
"""Only so much of a longer text is looked for."""


class Passage(NamedTuple):
    """The text of one message that the model no longer sees in full."""

    label: str
    text: str
    call_id: str | None


def left_out(history: Sequence[BaseMessage], record: CompactionRecord) -> list[Passage]:
    """List what a record removes, the newest first, without thinking or system messages."""
    shown, passages, recalls = view.kept(history, record, recall=True), [], set[str | None]()
    for index, message in enumerate(history[: record.covers]):
        fields = vars(message)
        calls, call_id = fields.get("tool_calls", ()), fields.get("tool_call_id")
        if calls:  # some hosts use the same ids in every reply
            recalls = {call["id"] for call in calls if call["name"] == view.RECALL}
        is_removed = index < record.dropped and index != record.task
        is_cut = call_id and index >= record.dropped
        is_cut = is_cut and shown[index - record.dropped].content != message.content
        if (is_removed or is_cut) and call_id not in recalls and (who := _speaker(message)):
            asked = [[call["name"], call["args"]] for call in calls if call["id"] not in recalls]
            text = "\n".join([text_of(message), *strings_in(asked)])
            passages.append(Passage(f"message {index + 1}, from {who}", text, call_id))
    return passages[::-1]


def search(passages: Sequence[Passage], text: str, page: int) -> str:
    """Word one page of the excerpts around a text, or of the result of the call with that id."""
    if not passages:
        return "Nothing has been left out of this conversation yet."
    if result := next((each for each in passages if each.call_id == text.strip()), None):
        starts = range(0, len(result.text), PAGE_CHARS)
        return _page((_excerpt(result, at, at + PAGE_CHARS) for at in starts), page, 1)
    if not (words := text[:QUERY_CHARS].split()):
        return "Give some text to look for."
    pattern = _pattern(words)
    if not any(pattern.search(each.text) for each in passages):
        passages = [each for each in passages if _has_all(each.text.lower(), words)]
        pattern = _pattern([max(words, key=len)])
    least = PAGE_CHARS // EXCERPTS
    count = len([*islice(_excerpts(passages, pattern, least), EXCERPTS)])
    if not count:
        return "That is not in what was left out. Try fewer words, or other ones."
    # A long quotation needs room around it too.
    count = max(1, min(count, PAGE_CHARS // (2 * len(text))))
    return _page(_excerpts(passages, pattern, PAGE_CHARS // count), page, count)


def _pattern(words: Sequence[str]) -> re.Pattern[str]:
    return re.compile(r"\s+".join(map(re.escape, words)), re.IGNORECASE)


def _has_all(text: str, words: Sequence[str]) -> bool:
    return all(word.lower() in text for word in words)


def _excerpts(passages: Sequence[Passage], pattern: re.Pattern[str], width: int) -> Iterator[str]:
    """Most of an excerpt follows its match, which is often the start of what is wanted."""
    for passage in passages:
        position = 0
        while match := pattern.search(passage.text, position):
            spare = max(0, width - len(match[0]))
            start = max(0, match.start() - spare // 4)
            yield _excerpt(passage, start, start + width)
            if start + width >= len(passage.text):
                break
            position = max(match.end(), start + width // 2)


def _excerpt(passage: Passage, start: int, end: int) -> str:
    size = len(passage.text)
    part = f", characters {start:,} to {min(end, size):,} of {size:,}" * (end - start < size)
    return f"[{passage.label}{part}]\n{passage.text[start:end]}"


def _page(excerpts: Iterator[str], page: int, size: int) -> str:
    found = [*islice(excerpts, (page - 1) * size, page * size + 1)] if 0 < page < 10**6 else []
    if not found:
        return f"There is no page {page}."
    more = [f"[There is more: ask for page {page + 1}.]"] * (len(found) > size)
    return "\n\n".join([*found[:size], *more])


def _speaker(message: BaseMessage) -> str | None:
    """`None` for the application's own instructions, in any of their forms."""
    role = vars(message).get("role")
    if message.type in view.RESULTS or message.type == "function":
        return f"the tool {message.name}" if message.name else "a tool"
    if message.type in REPLIES or role == "assistant":
        return "you"
    return "the user" if message.type in view.QUESTIONS or role == "user" else None
