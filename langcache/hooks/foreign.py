"""Removes markers that an integration would choke on, or pass to the model as content."""

from collections.abc import Sequence
from typing import Any

from langchain_core.messages import BaseMessage

from langcache.providers.base import without

MARKERS = frozenset({"cache_control", "prompt_cache_breakpoint", "cachePoint"})
ARGUMENTS = {
    "anthropic": ("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    "openai": ("cache_control",),
}
"""By SDK: other providers' cache arguments, for which it raises a TypeError."""


def clean_messages(messages: Sequence[BaseMessage], native: frozenset[str]) -> list[BaseMessage]:
    foreign, cleaned = MARKERS - native, list(messages)
    for index, message in enumerate(messages):
        if isinstance(content := message.content, str):
            continue
        if any(isinstance(block, dict) and not foreign.isdisjoint(block) for block in content):
            blocks = [without(b, *foreign) if isinstance(b, dict) else b for b in content]
            kept = [b for b in blocks if b not in ({}, {"type": "cachePoint"})]
            cleaned[index] = message.model_copy(update={"content": kept})
    return cleaned


def clean_arguments(kwargs: dict[str, Any], sdk: str) -> dict[str, Any]:
    return without(kwargs, *ARGUMENTS.get(sdk, ()))
