"""The text that a model reads in a message, for searching and for shortening."""

from collections.abc import Iterator

from langchain_core.messages import BaseMessage

from langcache.compaction.transcript import BOOKKEEPING
from langcache.providers.attachments import attachment_in
from langcache.providers.message_tokens import CALLS
from langcache.providers.reply_formats import THINKING

_UNREAD = BOOKKEEPING | {"type", "extras", "encrypted_content", "tool_use_id", "tool_call_id"}


def text_of(message: BaseMessage) -> str:
    """Join the text of all of a message's blocks, without thinking, attachments or tool calls."""
    return "\n".join(_texts(message.content, bool(vars(message).get("tool_calls"))))


def _texts(content: object, has_calls: bool) -> Iterator[str]:
    """A reply's own list of calls repeats those among its blocks."""
    if isinstance(content, str):
        yield content
    elif isinstance(content, list):
        for each in content:
            yield from _texts(each, has_calls)
    elif isinstance(content, dict) and not _is_unread(content, has_calls):
        for name, value in content.items():
            if name not in _UNREAD:
                yield from strings_in(value) if name == "json" else _texts(value, has_calls)


def _is_unread(block: dict[str, object], has_calls: bool) -> bool:
    kind = str(block.get("type"))
    is_thinking = kind in THINKING or block.get("thought") or "reasoningContent" in block
    return bool(is_thinking or (has_calls and kind in CALLS) or attachment_in(block))


def strings_in(data: object) -> Iterator[str]:
    """List data's values. Strings stay unescaped, so that code can be found as it was written."""
    if isinstance(data, dict):
        for name, value in data.items():
            yield f"{name}: " + "\n".join(strings_in(value))
    elif isinstance(data, list | tuple):
        for each in data:
            yield from strings_in(each)
    else:
        yield str(data)
