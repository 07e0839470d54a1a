"""Estimates the tokens of LangChain messages, for use before any request has been built."""

from collections.abc import Sequence
from itertools import chain, compress, filterfalse, repeat
from operator import itemgetter, not_
from typing import Any

from langchain_core.messages import BaseMessage

from langcache.planning.hashing import encode
from langcache.planning.prompt import CHARS_PER_TOKEN
from langcache.providers.base import MEDIA_TOKENS
from langcache.providers.reply_formats import THINKING

MEDIA = frozenset({"image", "image_url", "file", "document", "audio", "input_audio", "video"})
CALLS = frozenset({"tool_use", "tool_call", "function_call"})
FEW = 6
"""Messages, which are quicker to size one by one."""

_content, _name, _args = itemgetter("content"), itemgetter("name"), itemgetter("args")


def estimate(message: BaseMessage) -> float:
    """Estimate a message's tokens: its text, attachments, thinking and tool calls."""
    fields = vars(message)
    size = _length(text) if isinstance(text := fields["content"], str) else _blocks_length(fields)
    for call in fields.get("tool_calls") or ():
        size += len(call["name"]) + len(encode(call["args"]))
    return size / CHARS_PER_TOKEN


def total(messages: Sequence[BaseMessage]) -> float:
    """Add up the messages' estimates, with no Python step for one of plain text."""
    if len(messages) <= FEW:
        return sum(map(estimate, messages))
    fields = list(map(vars, messages))
    contents = list(map(_content, fields))
    is_text = list(map(isinstance, contents, repeat(str)))
    texts = list(compress(contents, is_text))
    size = sum(map(len, texts))
    size += sum(_length(text) - len(text) for text in filterfalse(str.isascii, texts))
    if len(texts) < len(contents):
        size += sum(map(_blocks_length, compress(fields, map(not_, is_text))))
    calls: list[Any] = list(filter(None, map(dict.get, fields, repeat("tool_calls"))))
    if calls := list(chain.from_iterable(calls)):
        punctuation = len(calls) + 1
        size += sum(map(len, map(_name, calls))) + len(encode([*map(_args, calls)])) - punctuation
    return size / CHARS_PER_TOKEN


def _length(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def _blocks_length(fields: dict[str, Any]) -> int:
    return sum(map(_block_length, fields["content"], repeat(bool(fields.get("tool_calls")))))


def _block_length(block: Any, has_calls: bool) -> int:
    if isinstance(block, str):
        return _length(block)
    kind = block.get("type")
    if isinstance(text := block.get("text"), str):
        return _length(text)
    if has_calls and kind in CALLS:
        return 0
    if kind in THINKING:
        return len(str(block.get("thinking") or block.get("reasoning") or ""))
    if kind in MEDIA and (block.get("source") or {}).get("type") != "text":
        return MEDIA_TOKENS * CHARS_PER_TOKEN
    return len(encode(block))
