"""Estimates the tokens of LangChain messages, for use before any request has been built."""

from collections.abc import Sequence
from typing import Any

from langchain_core.messages import BaseMessage

from langcache.planning.hashing import encode
from langcache.planning.prompt import CHARS_PER_TOKEN
from langcache.providers.base import MEDIA_TOKENS
from langcache.providers.reply_formats import THINKING

MEDIA = frozenset({"image", "image_url", "file", "document", "audio", "input_audio", "video"})
CALLS = frozenset({"tool_use", "tool_call", "function_call"})


def estimate(message: BaseMessage) -> float:
    """Estimate a message's tokens: its text, attachments, thinking and tool calls."""
    content, calls = message.content, vars(message).get("tool_calls") or ()
    if isinstance(content, str):
        size = _length(content)
    else:
        size = sum(_block_length(block, bool(calls)) for block in content)
    for call in calls:
        size += len(call["name"]) + len(encode(call["args"]))
    return size / CHARS_PER_TOKEN


def total(messages: Sequence[BaseMessage]) -> float:
    """Add up the messages' estimates."""
    return sum(map(estimate, messages))


def _length(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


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
