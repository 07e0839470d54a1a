"""Claude's signed thinking in LangChain's messages, which is valid only after its own prompt."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from langchain_core.messages import BaseMessage
from langchain_core.outputs import ChatGeneration

from langcache.providers.base import without
from langcache.providers.claude import claude_rules, is_budgeted
from langcache.providers.reply_formats import THINKING


def author(reply: BaseMessage) -> str:
    """Name the model that wrote a reply, or give "" if it does not say."""
    metadata = reply.response_metadata
    return str(metadata.get("model_name") or metadata.get("model") or "")


@lru_cache(maxsize=256)
def binds_thinking(model: str) -> bool:
    """Whether a model refuses thinking whose prompt has changed, whichever host serves it."""
    return _may_be_claude(model) and claude_rules(model).binds_thinking


def requires_thinking(model: object, arguments: Mapping[str, Any]) -> bool:
    """Whether a tool turn must keep its thinking, as under a thinking budget.

    Models that bind their thinking take no budget.
    """
    return is_budgeted(arguments.get("thinking") or getattr(model, "thinking", None))


def without_thinking_blocks(content: str | list[Any]) -> str | list[Any]:
    """Leave the thinking out of a message's content."""
    if isinstance(content, str):
        return content
    return [b for b in content if isinstance(b, str) or b.get("type") not in THINKING]


def without_thinking(reply: BaseMessage) -> BaseMessage:
    """Copy a stored reply without Claude's thinking. Other makers' reasoning stays."""
    content, extras = without_thinking_blocks(reply.content), reply.additional_kwargs
    if len(content) == len(reply.content) and "reasoning_details" not in extras:
        return reply
    if not _may_be_claude(author(reply)):
        return reply  # others' reasoning is not bound, and their tool calls may need it
    extras = without(extras, "reasoning_details", "reasoning_content")
    return reply.model_copy(update={"content": content or "", "additional_kwargs": extras})


def withhold_thinking(generation: ChatGeneration) -> None:
    """Take the thinking out of a reply, or out of one chunk of it, keeping its content's type."""
    message = generation.message
    content = without_thinking_blocks(message.content)
    extras = without(message.additional_kwargs, "reasoning_details", "reasoning_content")
    generation.message = message.model_copy(
        update={"content": content, "additional_kwargs": extras}
    )


def _may_be_claude(model: str) -> bool:
    return not model or "claude" in model.lower() or model.startswith("arn:")
